"""init and check, as a new user meets them."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from project import FIRST, UNRUN, csv_of

from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.errors import PipelineError


def types_of(features):
    return {name: feature.type for name, feature in features.items()}


@pytest.mark.long
def test_init_then_check_then_ingest_on_the_demos_files(project, synthetic):
    project.config.unlink()
    logs = Path(synthetic["impressions"]["path"]).parent
    project.gme("init", logs, "--ads", synthetic["ads"]["path"], "--users", synthetic["users"]["path"])
    settings, log = project.settings, project.settings.impressions

    assert (log.ad_id, log.time.column, log.label.column, log.event_id) == ("ad_id", "ts", "click", "impression_id")
    assert log.path.endswith("logs/{ds}.csv") and settings.ads.created.column == "created_at"
    assert types_of(log.features) == synthetic["impressions"]["features"]
    assert types_of(settings.user_features) == synthetic["users"]["features"]
    expected = {"brand": "category", "category": "category", "title": "text", "tags": "list", "price": "number"}
    assert types_of(settings.ads.attributes) == expected
    assert project.config.read_text().count("# guess") >= 8
    with pytest.raises(PipelineError, match="exists already"):
        project.gme("init", logs)

    said = project.gme("check")
    assert not project.warehouse.exists() and "WARNING" not in said and f"Night {UNRUN} would run" in said
    counts = project.run(UNRUN, "ingest", "split").counts
    assert f"{counts['old_ads']} ads are old" in said and f"{counts['new_ads']} are new" in said


def awkward_log():
    draw = random.Random(0)
    for row in range(600):
        ad, click = draw.randrange(20), draw.random() < 0.2
        yield {
            "Creative ID": ad,
            "when": f"{FIRST} 10:{row % 60:02}",
            "Clicked": click,
            "label": f"line {ad % 4}",
            "trace": f"t{row}",
            "dwell": draw.uniform(1, 60) * click,
            "device": {"os": draw.choice(["ios", "android"])},
        }


def test_init_without_a_catalog_finds_attributes_and_leaves_out_what_would_harm(project):
    project.config.unlink()
    project.gme("init", project.write("log.jsonl", "\n".join(map(json.dumps, awkward_log()))))
    settings, text = project.settings, project.config.read_text()
    assert (settings.impressions.ad_id, settings.impressions.label.column) == ("Creative ID", "Clicked")
    assert list(settings.impressions.features) == ["device.os"]
    assert {name: each.column for name, each in settings.ads.attributes.items()} == {"the_label": "label"}
    assert "dwell: number  # left out: it gives the label away" in text and "trace: category  # left out" in text


def test_check_warns_of_leaks_and_says_what_would_fail(project):
    features = {"trace": "category", "dwell": "number", "device.os": "category"}
    log = {"path": "log.jsonl", "ad_id": "creative id", "time": "when", "label": "clicked", "features": features}
    project.change(impressions=log).write("log.jsonl", "\n".join(map(json.dumps, awkward_log())))
    said = project.gme("check")
    assert "'dwell' gives the label away" in said and "'trace' is unique" in said and "'device.os'" not in said
    with pytest.raises(PipelineError, match=f"would fail. The log has no impressions for {UNRUN}. No ad is old"):
        project.change(split={"threshold": 1000}).gme("check", "--date", UNRUN)
    with pytest.raises(PipelineError, match="not a writable folder"):
        project.change(warehouse="log.jsonl/warehouse").gme("check")


@pytest.mark.slow
def test_check_allows_as_many_faulty_rows_as_the_night_does(project):
    rows = [f"a{n % 3},{FIRST} 10:00:{n % 60:02},{n % 2 if n < 40 else 'maybe'}" for n in range(100)]
    project.write(f"logs/{FIRST}.csv", csv_of(*rows))
    with pytest.raises(PipelineError, match=r"would fail\. 60 rows would go to quarantine"):
        project.gme("check")
    assert "60 rows would go to quarantine" in project.change(gates={"max_quarantined_jump": 0.7}).gme("check")
    assert project.run(FIRST, "ingest").counts["quarantined"] == 60


def test_init_says_what_it_cannot_find(project):
    project.config.unlink()
    with pytest.raises(PipelineError, match="matches no file"):
        project.gme("init", project.folder / "nothing")
    with pytest.raises(PipelineError, match=r"looks like the time or .*; it has a, b\. Name it with --time"):
        project.gme("init", project.write("log.csv", csv_of("x,1", "y,0", header="a,b")))
    with pytest.raises(PipelineError, match="--ad-id: the log has no column 'c'"):
        project.gme("init", project.folder / "log.csv", "--ad-id", "c")


def test_init_asks_for_the_columns_that_it_cannot_tell_and_writes_what_it_found(project):
    project.config.unlink()
    rows = (f"{row};{row % 7}.0;{row % 3};{FIRST};{row % 5};{row % 9},5" for row in range(200))
    log = project.write("log.csv", csv_of(*rows, header="RatingID;MovieID;StudioID;Day;Rating;Price"))
    with pytest.raises(PipelineError, match=r"looks like the ad's ID;"):
        project.gme("init", log)
    project.gme("init", log, "--ad-id", "movieid")
    found = project.settings.impressions
    assert (found.label.column, found.delimiter, found.decimal, found.whole_numbers) == ("Rating", ";", ",", True)
    assert project.settings.split.retire_after_days


def test_init_and_check_notice_totals(project):
    rows = (f"a{row % 4},{FIRST},{100 + row},{row % 5}" for row in range(20))
    log = project.write("log.csv", csv_of(*rows, header="ad,ts,Impressions,click"))
    project.change(impressions={"path": "log.csv", "label": {"column": "click", "at_least": 1}})
    assert "look like totals, of 2,190 impressions with 1.8% clicked" in project.gme("check")
    project.config.unlink()
    project.gme("init", log)
    assert project.settings.impressions.count == "Impressions" and "(40 of 2,190)" in project.gme("check")


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("tag", ["20,43", "20", "43", "39", "39"], "list"),
        ("tag", ["39,68"] * 50 + ["39"] * 149 + ["12,54,60"], "list"),
        ("size", ["39,68"] * 50 + ["39"] * 149 + ["NA"], "number"),
        ("size", ["20,43", "7,5", "12"], "number"),
        ("likes", [str(n) for n in range(50)], "number"),
        ("zone", [str(n) for n in range(50)], "category"),
        ("image", ["[0.5, -1.25, 3e-2, 1]"] * 2, "vector"),
        ("image", [np.array(["0.5", "1", "2.5", "-1"], object)] * 2, "vector"),
        ("years", ["[1990, 1991, 1992, 1993]"] * 2, "list"),
    ],
)
def test_feature_types(name, values, kind):
    assert guesses.feature_type(name, pd.Series(values)) == kind


@pytest.mark.parametrize(
    ("values", "formats"),
    [
        (["2024-03-04T10:00:00Z"], [None]),
        (["14102100"], ["yyMMddHH"]),
        (["1709546400000"], ["epoch_millis"]),
        (["03/04/2024 10:00", "25/04/2024 11:00"], ["d/M/yyyy H:mm"]),
        (["03/04/2024"], ["d/M/yyyy", "M/d/yyyy"]),
    ],
)
def test_time_formats(values, formats):
    assert guesses.time_formats(pd.Series(values)) == formats


@pytest.mark.parametrize(("counts", "threshold"), [(range(1, 1000), 600), ([5] * 9, 4), ([10**6] * 9, 1000)])
def test_the_suggested_threshold_leaves_some_ads_old(counts, threshold):
    assert guesses.threshold_for(np.array(counts)) == threshold


@pytest.mark.parametrize(("logged", "column"), [("abcd", "creative"), ("1234", "ad"), ("1xyz", "ad"), ("wxyz", "ad")])
def test_the_column_that_holds_the_logs_ids_beats_a_namesake_that_holds_none(logged, column):
    catalog = pd.DataFrame({"ad": [*"1234"], "creative": [*"abcd"]})
    assert guesses.joining_column(catalog, pd.Series([*logged], name="ad")) == column


def test_init_and_check_notice_a_feature_that_only_some_clicks_set(project):
    draw = random.Random(0)
    clicks = [draw.random() < 0.1 for _ in range(1500)]
    rows = (
        f"a{n % 20},{FIRST} 10:{n % 60:02},{click:d},{click and n % 3 == 0:d},{n % 7 == 0:d}"
        for n, click in enumerate(clicks)
    )
    log = project.write("log.csv", csv_of(*rows, header="ad_id,ts,click,liked,is_video"))
    project.config.unlink()
    project.gme("init", log)
    assert [*project.settings.impressions.features] == ["is_video"]
    project.write("gme.yml", project.config.read_text().replace("# liked:", "liked:"))
    assert "'liked' is set only on clicked rows" in project.gme("check")


def test_init_joins_clicks_by_the_finest_id_and_leaves_out_an_ads_running_totals(project):
    rows = [f"r{2 * n // 3},e{n},u{n - n % 20 // 19},a{n % 30},{FIRST} 10:{n % 60:02}" for n in range(600)]
    log = project.write("log.csv", csv_of(*rows, header="request_id,uuid,user_id,ad_id,ts"))
    clicks = project.write("clicks.csv", csv_of(*rows[::7], header="request_id,ref,user_id,ad_id,clicked_at"))
    ads = project.write(
        "ads.csv", csv_of(*(f"a{n},b{n % 4},{n * 7}" for n in range(30)), header="ad_id,brand,all_clicks")
    )
    project.config.unlink()
    project.gme("init", log, "--clicks", clicks, "--ads", ads)
    settings = project.settings
    assert (settings.impressions.event_id, settings.clicks.event_id) == ("uuid", "ref")
    assert [*settings.ads.attributes] == ["brand"]
    project.write("gme.yml", project.config.read_text().replace("# all_clicks:", "all_clicks:"))
    assert "'all_clicks' seems to count the ad's results" in project.gme("check")


def test_init_refuses_clicks_that_do_not_join_the_log(project):
    log = project.write("log.csv", csv_of(*(f"e{n},a{n % 5},{FIRST} 10:00" for n in range(50)), header="id,ad_id,ts"))
    project.config.unlink()
    with pytest.raises(PipelineError, match="holds the log's event IDs"):
        project.gme("init", log, "--clicks", project.write("c.csv", csv_of(f"x1,{FIRST} 10:01", header="id,ts")))
    with pytest.raises(PipelineError, match="holds a time"):
        project.gme("init", log, "--clicks", project.write("c.csv", csv_of("e1,phone", header="id,device")))
    with pytest.raises(PipelineError, match="leave out --label"):
        project.gme("init", log, "--clicks", log, "--label", "click")
