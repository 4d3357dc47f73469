"""The ways that a large load and a long, thin one take must store what the plain way stores."""

import shutil
from random import Random
from types import SimpleNamespace as Like

import pytest
from project import Project, csv_of

from gme_pipeline.jobs.events import rows as rule
from gme_pipeline.jobs.sources.matching import SourceFile
from gme_pipeline.jobs.steps.ingest import file_layout

pytestmark = pytest.mark.slow
DAYS = "2024-03-04", "2024-03-05", "2024-03-06"


@pytest.mark.long
@pytest.mark.parametrize("log", [{}, {"event_id": "id"}])
def test_no_way_of_joining_or_cutting_changes_a_row(spark, tmp_path, monkeypatch, log):
    features = {"source_file": {"type": "category", "column": "ad"}}  # as a column of `origins` is named
    draw, project = Random(0), Project(tmp_path, impressions={"path": "logs", "features": features} | log)
    project.change(impressions={"lateness_days": 1, "overlap": "merge"})
    times = [f"{day} 0{hour}:00" for day in DAYS for hour in range(3)]
    cells = [f"a{ad}" for ad in range(20)], times, "000001x", range(900)
    rows = [",".join(str(draw.choice(each)) for each in cells) for _ in range(400)]
    clean = [f"b{ad},{DAYS[2]},0,e{ad}" for ad in range(10)]
    loads = [*rows[:250], *rows[:20]], rows[230:], clean

    def stored(name):
        project.change(warehouse=name).warehouse = tmp_path / name
        shutil.rmtree(tmp_path / "logs", ignore_errors=True)
        found = []
        for number, (ds, load) in enumerate(zip([*DAYS[1:], DAYS[2]], loads, strict=True)):
            project.write(f"logs/{number}.csv", csv_of(*load, header="ad,ts,click,id"))
            found.append(project.run(ds, "ingest", accept_unusual=True).counts)
        tables = "impressions", "daily_counts", "origins", "quarantine"
        return found, {table: [project.rows(table, ds) for ds in DAYS] for table in tables}

    plain = stored("plain")
    assert all(sum(counts[fate] for counts in plain[0]) for fate in ("kept", "quarantined", "duplicate"))
    with monkeypatch.context() as patch:
        patch.setattr(file_layout, "MANY_DAYS", 1)
        patch.setattr(rule, "MOST_BROADCAST_KEYS", 0)
        assert stored("thin") == plain
    monkeypatch.setattr(file_layout, "FULL_FILE_ROWS", 1)
    assert stored("as read") == plain


@pytest.mark.parametrize(
    ("days", "rows", "file_bytes", "cores", "is_first", "is_as_read", "expected"),
    [
        (40, 100, 1e3, 2, True, False, "ON_DRIVER"),
        (40, 100, 1e3, 2, False, False, "SHUFFLED"),
        (4, 1e6, 6e7, 2, False, True, "AS_READ"),
        (4, 1e6, 6e7, 2, False, False, "SHUFFLED"),
        (1, 5e5, 1e8, 64, False, True, "SHUFFLED"),  # each of many tasks would write a small file
        (1, 1e8, 1e10, 2, False, True, "SHUFFLED"),  # one task might write a huge one
    ],
)
def test_a_load_is_cut_by_its_shape(days, rows, file_bytes, cores, is_first, is_as_read, expected):
    files = [SourceFile(str(day), file_bytes, 0) for day in range(days)]
    plan = Like(deliveries=[Like(day=file.path, file=file) for file in files])
    load = Like(plan=plan, rows=days * rows, removed={}, repeated_keys=0 if is_as_read else 10**6)
    assert file_layout.file_layout_for(load, 2e6, cores, is_first).name == expected
