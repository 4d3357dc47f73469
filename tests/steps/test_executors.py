"""With `spark.driver_rows: 0`, the executors do what the driver does for a small night."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from project import THIRD, UNRUN

from gme_pipeline.jobs.errors import GateFailed
from gme_pipeline.jobs.state import opening, stored
from gme_pipeline.jobs.steps.score import on_executors, starts

pytestmark = pytest.mark.slow
EVERYTHING = {"driver_rows": 0}


def assert_alike(one, other):
    """But for rounding, and the 0.005 within which a level is steered to."""
    pd.testing.assert_frame_equal(*(each.select_dtypes(exclude=[float]).map(repr_of) for each in (one, other)))
    for name in one:
        if one[name].dtype == float or isinstance(one[name].iloc[0], list | np.ndarray):
            np.testing.assert_allclose(np.stack(one[name]), np.stack(other[name]), atol=2e-3, err_msg=name)


def repr_of(cell):
    return len(cell) if isinstance(cell, list | np.ndarray) else repr(cell)


def table(project, name, ds):
    return pd.DataFrame(project.rows(name, ds))


def test_a_night_and_its_refresh_are_the_drivers(finished, tmp_path, monkeypatch):
    for module in (stored, on_executors):
        monkeypatch.setattr(module, "BLOCK_ADS", 16)
    monkeypatch.setattr(opening, "IDLE_HOURS", 2)  # so that there are ads of both kinds
    driver, executors = finished.copy(tmp_path / "driver"), finished.copy(tmp_path / "executors", spark=EVERYTHING)
    for project in (driver, executors):
        project.run(THIRD, "score", "publish", accept_unusual=True)
    assert executors.manifest(THIRD, "score").counts.pop("ads_computed") == len(finished.rows("ad_split", THIRD))
    for name in ("vectors", "warmed"):
        assert_alike(table(driver, name, THIRD), table(executors, name, THIRD))
    assert_alike(driver.current(), executors.current())
    for hour in ("01", "12"):
        for project in (driver, executors):
            project.gme("refresh", "--as-of", f"{UNRUN}T{hour}:00", "--accept-unusual")
        assert_alike(driver.current(), executors.current())


@pytest.mark.long
def test_only_the_ads_whose_inputs_changed_are_computed_again(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(starts, "MOST_RECENT", 1)
    project = finished.copy(tmp_path / "kept", spark=EVERYTHING)
    project.run(THIRD, "score")
    assert project.run(THIRD, "score").counts["ads_computed"] == 0

    def inputs(ds):
        catalog = {ad["ad_id"]: ad for ad in project.rows("ads", ds)}
        found = {ad["ad_id"]: [ad["impressions"], catalog.get(ad["ad_id"])] for ad in project.rows("ad_split", ds)}
        for ad, rank, neighbor in project.rows("neighbors", ds, "ad_id", "rank", "neighbor_id"):
            found[ad].append((rank, catalog.get(neighbor)))
        for row in project.rows("samples/warmup", ds):
            found[row["ad_id"]].append(row)
        return found

    # The next day has a few rows, and a new ad and an old one, a neighbor of others, change their prices.
    log, catalog = (pd.read_csv(finished.given[name]["path"].format(ds=UNRUN)) for name in ("impressions", "ads"))
    for ds in finished.night(THIRD).warehouse.days("impressions"):
        project.write(f"logs/{ds}.csv", Path(finished.given["impressions"]["path"].format(ds=ds)).read_text())
    project.write(f"logs/{UNRUN}.csv", log[:5].to_csv(index=False))
    renamed = [finished.rows("neighbors", THIRD, "neighbor_id")[0][0], finished.published(THIRD)[0]["ad_id"]]
    catalog.loc[catalog.ad_id.astype(str).isin(renamed), "price"] *= 1.0001
    project.write("ads.csv", catalog.to_csv(index=False))
    project.change(impressions={"path": "logs/{ds}.csv"}, ads={"path": "ads.csv"})
    project.run(UNRUN, "ingest", "split", "graph", "samples", "train", accept_unusual=True)
    anew = project.copy(tmp_path / "anew", spark={"driver_rows": 10**9})
    before, after = inputs(THIRD), inputs(UNRUN)
    changed = sum(before.get(ad) != after[ad] for ad in after)
    assert 5 < project.run(UNRUN, "score", accept_unusual=True).counts["ads_computed"] == changed < len(after)
    anew.run(UNRUN, "score", accept_unusual=True)
    assert_alike(table(project, "vectors", UNRUN), table(anew, "vectors", UNRUN))
    assert [*project.warehouse.glob(f"states/ds={UNRUN}/starts-*/recent")]
    monkeypatch.setattr(starts, "MOST_RECENT", 0)  # so both layers become one
    assert project.run(UNRUN, "score", accept_unusual=True).counts["ads_computed"] == 0
    assert not [*project.warehouse.glob(f"states/ds={UNRUN}/starts-*/recent")]
    assert_alike(table(project, "vectors", UNRUN), table(anew, "vectors", UNRUN))


@pytest.mark.long
def test_a_damaged_cache_is_passed_over_and_lost_rows_fail_the_gate(finished, tmp_path, monkeypatch):
    project = finished.copy(tmp_path, spark=EVERYTHING)
    count = project.run(THIRD, "score").counts["ads_computed"]
    next(project.warehouse.glob(f"states/ds={THIRD}/starts-*/base/*.parquet")).write_bytes(b"PAR1")
    whole = on_executors.write_starts

    def lossy(night, draft, *more):
        starts = whole(night, draft, *more)
        assert draft.findings.counts["ads_computed"] == count
        return starts.limit(count - 1)

    monkeypatch.setattr(on_executors, "write_starts", lossy)
    with pytest.raises(GateFailed, match=rf"ads scored: exactly {count}\) saw {count - 1}"):
        project.run(THIRD, "score")
