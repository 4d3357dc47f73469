"""Rows that are totals, row filters and labels by SQL."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from project import csv_of
from rows_read import read

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.steps.samples.rows import cap_totals, downsample

DS = "2024-03-04"


def test_totals_give_the_counts_of_their_impressions(project):
    rows = ['a,"1,200",30', "a,800,", "b,5.0,5", "c,0,0", "d,3,4", "e,2.5,0.25", "e,1.5,0.75", "f,-1,0", "g,0,2"]
    project.write(f"logs/{DS}.csv", csv_of(*(f"{DS},{row}" for row in rows), header="ts,ad,shown,click"))
    counts = project.change(impressions={"count": "shown"}).run(DS, "ingest").counts
    assert (counts["kept"], counts["filtered"], counts["quarantined"]) == (7, 1, 1)
    assert project.rows("daily_counts", DS, "ad_id", "_impressions", "_clicks") == [
        ("a", 2000, 30),
        ("b", 5, 5),
        ("d", 4, 4),
        ("e", 4, 1),
        ("g", 2, 2),
    ]


def test_a_count_that_may_be_thousands_or_a_fraction_is_refused(project):
    project.change(impressions={"count": "shown"})
    project.write(f"logs/{DS}.csv", csv_of(f"{DS},a,1.200,3", header="ts,ad,shown,click"))
    with pytest.raises(PipelineError, match=r"'1\.200', where the '\.' may mark decimals or thousands; set `decimal`"):
        read(project)
    assert read(project.change(impressions={"decimal": ","}))[0]["_impressions"] == 1200


@pytest.mark.parametrize("setting", [{"weight": "n"}, {"label": {"column": "n", "at_least": 2}}])
def test_a_weight_or_a_rating_whose_point_may_mark_thousands_gets_a_warning(project, setting):
    project.change(impressions=setting).write(f"logs/{DS}.csv", csv_of(f"{DS};a;1.000;1", header="ts;ad;n;click"))
    read(project)
    assert "'1.000', whose point was read as a decimal mark" in project.warnings[0]


def test_a_filter_and_a_label_by_sql_read_text_as_it_is_meant(project):
    rows = ["a,click\u00a0,false,0.5", "b,view,false,10", "c,click,true,0.5", "d,click,false,0", "e,click,,1"]
    project.write(f"logs/{DS}.csv", csv_of(*(f"{DS},{row}" for row in rows), header="ts,ad,event,is_bot,bid"))
    project.change(impressions={"where": "NOT is_bot AND bid > 0", "label": {"sql": "event = 'click'"}})
    assert project.run(DS, "ingest").counts["filtered"] == 3
    assert project.rows("impressions", DS, "ad_id", "label") == [("a", 1), ("b", 0)]


def test_impressions_drawn_from_totals_have_their_number_and_rate(spark):
    totals = [("few", 1, 1, 7, 2), ("few", 0, 2, 3, 0), ("many", 1, 3, 4 * 10**9, 10**9), ("many", 0, 4, 10**9, 0)]
    rows = spark.createDataFrame(totals, "ad_id string, label int, draw long, _impressions long, _clicks long")

    def drawn(frame):
        found = frame.collect()
        assert len({row.draw for row in found}) == len(found)
        return Counter((row.ad_id, row.label) for row in found)

    assert drawn(cap_totals(rows, 100)) == {("few", 0): 8, ("few", 1): 2, ("many", 0): 80, ("many", 1): 20}
    assert drawn(downsample(rows.where("ad_id = 'many'"), 1e-7, 0.5, 0)) == {("many", 0): 200, ("many", 1): 100}


@pytest.mark.long
def test_a_night_on_totals_that_do_not_add_up_loses_no_click(project):
    """Synthetic."""
    draw, ad = np.random.default_rng(0), np.arange(120).repeat(12)
    rows = pd.DataFrame({"ts": [f"{DS} {hour}:00" for hour in range(12)] * 120, "ad": ad, "kind": ad % 4})
    rows["shown"] = (np.where(ad < 80, 40, 4) * draw.random(len(ad)) * (draw.random(len(ad)) > 0.1)).round(2)
    rows["click"] = draw.poisson(0.05 * rows.shown + 0.1) / 2
    project.change(impressions={"count": "shown"}, ads={"attributes": {"kind": "category"}}, split={"threshold": 80})
    project.change(model={"generator": "meta-emb"}).write(f"logs/{DS}.csv", rows.to_csv())
    project.run(DS)
    assert sum(clicks for (clicks,) in project.rows("impressions", DS, "_clicks")) == rows.click.sum()
    assert project.current().click_rate.mean() == pytest.approx(rows.click.sum() / rows.shown.sum(), rel=0.3)


@pytest.mark.slow
def test_a_night_on_billions_of_impressions_as_totals_finds_each_ads_rate(project, monkeypatch):
    """Synthetic."""
    monkeypatch.setattr("gme_pipeline.jobs.steps.samples.training.DRAWN_FROM_TOTALS", 20_000)
    draw, ad = np.random.default_rng(0), np.arange(120).repeat(2)
    rows = pd.DataFrame({"ts": DS, "ad": ad, "kind": ad % 4, "slot": np.arange(240) % 2})
    rows["shown"], rate = np.where(ad < 80, 10**7, 10**4), 0.02 * (1 + ad % 4) * draw.uniform(0.8, 1.25, 120)[ad]
    rows["click"] = draw.binomial(rows.shown, rate * (0.5 + rows.slot))
    log = {"count": "shown", "features": {"slot": "category"}}
    project.change(impressions=log, ads={"attributes": {"kind": "category"}}, split={"threshold": 10**5})
    project.change(model={"generator": "meta-emb", "rows_per_ad": 200}).write(f"logs/{DS}.csv", rows.to_csv())
    project.run(DS)
    assert project.manifest(DS, "samples").counts["training_rows"] <= 20_500

    def ratios():
        found, ads = project.current(), rows.groupby(rows.ad.astype(str)).sum(numeric_only=True)
        return found.click_rate / (ads.click / ads.shown), found.impressions / ads.shown

    assert ratios()[0].to_numpy() == pytest.approx(1, abs=0.1) and (ratios()[1] == 1).all()
    project.write("logs/2024-03-05.csv", rows.assign(ts="2024-03-05").to_csv())
    project.gme("refresh", "--as-of", "2024-03-05T12:00:00+00:00")
    assert ratios()[0].to_numpy() == pytest.approx(1, abs=0.1) and (ratios()[1] == 2).all()
    grown = rows.assign(ts="2024-03-05", shown=2 * rows.shown, click=2 * rows.click)
    project.write("logs/2024-03-05.csv", grown.to_csv())
    project.gme("refresh", "--as-of", "2024-03-05T18:00:00+00:00")
    assert ratios()[0].to_numpy() == pytest.approx(1, abs=0.1) and (ratios()[1] == 3).all()
