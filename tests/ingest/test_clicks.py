"""Labels in files of their own."""

import numpy as np
import pandas as pd
import pytest
from project import Project, csv_of

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.delay_curve import Delay, step_of
from gme_pipeline.jobs.warehouse.states import StateFolder
from gme_pipeline.schemas import SettingsError

MONDAY, TUESDAY, WEDNESDAY, THURSDAY = (f"2024-03-0{day}" for day in range(4, 8))
SETTINGS = {
    "impressions": {"path": "logs/{ds}.csv", "ad_id": "ad", "time": "ts", "event_id": "id"},
    "clicks": {"path": "clicks", "event_id": "id", "time": "ts", "window_days": 1},
    "split": {"threshold": 3},
}


@pytest.mark.slow
def test_a_label_counts_once_from_the_night_on_which_it_comes(project):
    project = Project(project.folder, SETTINGS)

    def night(ds, shown, *clicks):
        project.write(f"logs/{ds}.csv", csv_of(*(f"{id},{id[0]},{ds} 10:00" for id in shown), header="id,ad,ts"))
        project.write(f"clicks/{ds}.csv", csv_of(*clicks, header="id,ts"))
        return project.run(ds, "ingest").counts

    def clicks_by_ad(ds):
        project.run(ds, "split")
        return dict(project.rows("ad_split", ds, "ad_id", "clicks"))

    twice, early, unknown = f"a1,{MONDAY} 10:01", f"c1,{MONDAY} 23:59", f"zz,{MONDAY} 11:00"
    counts = night(MONDAY, ["a1", "a2", "b1", "b2"], twice, twice, f"a1,{MONDAY} 10:02", early, unknown, "b1,soon")
    assert [counts[name] for name in ("clicks", "labels", "clicks_unmatched", "clicks_quarantined")] == [4, 1, 2, 1]

    in_time, late, held_up = f"b1,{TUESDAY} 09:00", f"b2,{TUESDAY} 10:01", f"a2,{MONDAY} 12:00"
    counts = night(TUESDAY, ["c1"], twice, in_time, late, held_up)
    assert [counts[name] for name in ("clicks", "labels", "clicks_late")] == [3, 3, 1]
    assert clicks_by_ad(TUESDAY) == {"a": 2, "b": 1, "c": 1}
    assert project.run(MONDAY, "ingest").counts["labels"] == 1 and clicks_by_ad(MONDAY) == {"a": 1, "b": 0}
    assert len(project.rows("clicks", MONDAY)) == 5 and project.rows("quarantine", MONDAY, "reason")

    project.write(
        f"logs/{MONDAY}.csv", csv_of(*(f"{id},b,{MONDAY} 10:00" for id in ("a1", "b1", "b2")), header="id,ad,ts")
    )
    project.run(TUESDAY, "ingest")
    assert clicks_by_ad(TUESDAY) == {"b": 2, "c": 1}

    with pytest.raises(PipelineError, match=r"share of clicks without an impression.*event_id match"):
        night(WEDNESDAY, ["d1"], *(f"other{n},{WEDNESDAY} 11:00" for n in range(30)))
    with pytest.raises(PipelineError, match=r"2024-03-06\.csv.*clicks\.time\.format"):
        night(WEDNESDAY, ["d1"], "d1,6.3.24", "d1,7.3.24")
    with pytest.raises(PipelineError, match="share of faulty clicks"):
        night(WEDNESDAY, ["d1"], f"d1,{WEDNESDAY} 11:00", *(f"d{n},soon" for n in range(30)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"impressions": {"label": "click"}}, "either impressions.label or"),
        ({"clicks": None}, "either impressions.label or"),
        ({"impressions": {"event_id": None}}, "joined by impressions.event_id"),
        ({"impressions": {"count": "n"}}, "number of clicks"),
        ({"ads": {"active": "true"}}, "needs `path`"),
    ],
)
def test_settings_that_do_not_go_together(tmp_path, changes, message):
    with pytest.raises(SettingsError, match=message):
        Project(tmp_path, SETTINGS, **changes).night(MONDAY)


def test_the_delay_is_learned_although_young_impressions_hide_the_long_ones():
    draw = np.random.default_rng(0)
    delay, age = draw.uniform(0, 100, 200_000), draw.uniform(0, 200, 200_000)
    seen = delay <= age
    learned = Delay.learned(np.ceil(step_of(delay[seen])), np.floor(step_of(age[seen])), np.ones(seen.sum()), rate=0.2)
    hours = np.array([10, 40, 70])
    assert learned.share(hours) == pytest.approx(hours / 100, abs=0.02) and (delay[seen] < 40).mean() > 0.46
    labelled = 0.2 * learned.share(hours)
    assert labelled / (labelled + (1 - labelled) * learned.weight(hours)) == pytest.approx(0.2)


@pytest.mark.slow
def test_conversions_that_take_days_leave_nights_and_refreshes_calibrated(project):
    """Synthetic. Most impressions are of the last days, and a conversion takes up to five."""
    draw, midnight, size = np.random.default_rng(1), pd.Timestamp(THURSDAY), 40_000
    days = pd.Timedelta(days=1)
    rows = pd.DataFrame({"id": np.arange(size), "ts": midnight + (1 - 9 * draw.random(size) ** 1.5) * days})
    rows["ad"] = (rows.ts.dt.day * 20 + draw.integers(0, 60, size)) * np.where(draw.random(size) < 0.3, 7, 1)
    rows["kind"], rows["rate"] = rows.ad % 3, 0.1 + 0.05 * (rows.ad % 3)
    clicks = rows[draw.random(size) < rows.rate]
    clicks = clicks[["id"]].assign(ts=clicks.ts + draw.uniform(0, 5, len(clicks)) * days)
    settings = {"impressions": {"path": "log.csv"}, "clicks": {"path": "clicks.csv", "window_days": 5}}
    project = Project(
        project.folder, SETTINGS, **settings, split={"threshold": 150}, ads={"attributes": {"kind": "category"}}
    )
    project.change(model={"generator": "meta-emb"}).write("log.csv", rows.to_csv())
    project.write("clicks.csv", clicks.to_csv())
    project.run(WEDNESDAY)

    def calibration():
        return project.current().click_rate.reindex(young.ad.astype(str)).mean() / young.rate.mean()

    young, past = rows[rows.ts.between(midnight - 2 * days, midnight)], rows[rows.ts < midnight]
    assert (clicks.ts < midnight).sum() / past.rate.sum() < 0.7  # the naive join
    assert calibration() == pytest.approx(1, abs=0.1)
    at_night = calibration()
    project.write("clicks.csv", clicks[clicks.ts < midnight].to_csv())
    assert "clicks has gone quiet" in project.gme("refresh", "--as-of", f"{THURSDAY}T11:00:00+00:00")
    assert calibration() == pytest.approx(at_night, rel=0.02)
    project.write("clicks.csv", clicks.to_csv())
    project.gme("refresh", "--as-of", f"{THURSDAY}T12:00:00+00:00")
    project.write("clicks.csv", pd.concat([clicks, clicks.assign(ts=clicks.ts + pd.Timedelta(seconds=1))]).to_csv())
    project.gme("refresh", "--as-of", f"{THURSDAY}T23:59:00+00:00")
    assert calibration() == pytest.approx(1, abs=0.1)

    night = project.night(WEDNESDAY)
    folder = StateFolder(night.warehouse, WEDNESDAY)
    before, after = (folder.arrays(each.outlook) for each in (folder.record().night, folder.record().latest))
    counted = next(folder.blocks([folder.record().latest.inbox.labels])).to_pandas()
    # Those with an earlier click have their label from the night.
    due = clicks[clicks.ts.between(midnight, midnight + days - pd.Timedelta(minutes=1))]
    assert sorted(counted.event_id) == sorted(due.id.astype(str))
    assert after["waiting.hour"].max() > before["waiting.hour"].max()
