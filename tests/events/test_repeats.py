"""Telling new events from repeated rows, on synthetic files without keys whose truth is known."""

from collections import Counter
from random import Random

import pytest
from small_store import Event, File, SmallStore

from gme_pipeline.jobs.errors import PipelineError

DAY = "2024-03-04"


def log(rows, ads, seconds=3600, resolution=1):
    draw = Random(0)
    times = sorted(draw.randrange(seconds) // resolution * resolution for _ in range(rows))
    return [Event(DAY, time, 0, ad=draw.randrange(ads)) for time in times]


def stored_after(*loads, **request):
    """Each load has the events of its files, by name."""
    store = SmallStore(**request)
    for written, files in enumerate(loads):
        store.night({name: File(None, tuple(events), written) for name, events in files.items()}, DAY)
    return store.events()


def corrected(events, every):
    return [event._replace(label=1) if place % every == 1 else event for place, event in enumerate(events)]


@pytest.mark.parametrize(("ads", "resolution", "files"), [(300, 3600, 20), (3, 3600, 20), (2, 1, 20), (300, 3600, 300)])
def test_rows_of_different_files_that_are_equal_by_chance_all_count(ads, resolution, files):
    rows, draw = log(6000, ads, resolution=resolution), Random(1)
    shards = {str(number): [] for number in range(files)}
    for row in rows:
        shards[str(draw.randrange(files))].append(row)
    assert len({*rows}) < 0.85 * len(rows)
    assert stored_after(dict([*shards.items()][: files // 2]), shards) == Counter(rows)


@pytest.mark.parametrize(
    "loads",
    [
        [{"a": (0, 500)}, {"a": (0, 900)}],
        [{"a": (0, 900), "b": (0, 900)}],
        [{"a": (0, 500)}, {"a": (0, 500), "b": (400, 900)}],
        [{"a": (0, 500)}, {"b": (400, 900)}],
        [{"a": (0, 500), "b": (400, 900)}],
        [{"a": (0, 300), "b": (300, 600)}, {"c": (0, 900)}],
        [{"a": (0, 900)}, {"a": (0, 900), "b": (100, 110)}],
        [{"a": (0, 500)}, {"a": (0, 700), "b": (0, 700)}, {"b": (0, 900)}],
        [{"a": (0, 300)}, {"a": (300, 600)}, {"a": (595, 900)}],  # it is overwritten with each new stretch of time
        [{"a": (0, 600)}, {"a": (100, 900)}],
    ],
)
def test_rows_that_come_again_count_once(loads):
    rows = log(900, 20, seconds=600)
    given = [{name: rows[start:end] for name, (start, end) in files.items()} for files in loads]
    assert stored_after(*given) == Counter(rows)


@pytest.mark.parametrize("resolution", [1, 3600])
def test_files_that_are_merged_or_cut_anew_count_once(resolution):
    rows = log(1000, 10, seconds=7200, resolution=resolution)
    shards = {str(start): rows[start::4] for start in range(4)}
    by_ad = {f"ads-{odd}": [row for row in rows if row.ad % 2 == odd] for odd in (0, 1)}
    for loads in (
        [shards, by_ad],
        [shards, shards | {"all": rows}],
        [shards | {"all": rows}],
        [shards, shards | by_ad],
    ):
        assert stored_after(*loads) == Counter(rows)


def test_a_reissued_file_replaces_one_that_is_gone_and_is_refused_beside_it():
    first = log(300, 30)
    second = corrected(first[:140] + first[160:], 3)
    assert stored_after({"a": first}, {"a": second}) == stored_after({"a": first}, {"b": second}) == Counter(second)
    both = {"a.csv": first, "b.csv": second}
    for loads in ([{"a.csv": first}, both], [both]):
        with pytest.raises(PipelineError, match=r"a\.csv and b\.csv cover the same time.*impressions\.overlap"):
            stored_after(*loads)
        assert stored_after(*loads, both, overlap="replace") == Counter(second)
        assert stored_after(*loads, overlap="merge") == Counter(first) | Counter(second)
        assert stored_after(*loads, overlap="add") == Counter(first + second)


def test_coarse_rows_that_may_replace_a_gone_file_are_refused():
    first = log(300, 5, resolution=3600)
    with pytest.raises(PipelineError, match="equal rows prove nothing"):
        stored_after({"a": first}, {"b": corrected(first, 8)})
    assert stored_after({"a": first}, {"b": corrected(first, 8)}, overlap="replace") == Counter(corrected(first, 8))


def test_an_id_that_names_many_rows_is_refused():
    rows = [event._replace(id=place + 2 if place % 20 else 1) for place, event in enumerate(log(2000, 5))]
    with pytest.raises(PipelineError, match=r"does not identify an event.*the ID '1'"):
        stored_after({"a": rows})
    sessions = [event._replace(id=place // 20 + 1) for place, event in enumerate(log(2000, 5))]
    with pytest.raises(PipelineError, match="does not identify an event"):
        stored_after({"a": sessions})


def test_an_id_may_be_used_again_after_the_lateness():
    store, events = SmallStore(reach_days=1), [Event(day, 0, 0, 7) for day in (DAY, "2024-03-08")]
    store.night({"a": File(None, tuple(events))}, "2024-03-08")
    assert store.events() == Counter(events)


def test_totals_that_may_be_shards_of_one_report_are_refused():
    def report(*counts):
        return [Event(DAY, 0, 0, ad=1, shown=count) for count in counts]

    assert stored_after({"a": report(5, 7)}, {"a": report(5, 7), "b": report(5, 9)}) == Counter(report(5, 9))
    assert stored_after({"a": report(5), "b": report(9)}) == Counter(report(9))
    for files in ({"a": report(9), "b": report(5)}, {"a": report(1, 2), "b": report(9)}):
        with pytest.raises(PipelineError, match=r"a and b came together.*impressions\.overlap"):
            stored_after(files)
        assert stored_after(files, overlap="replace") == Counter(files["b"])
