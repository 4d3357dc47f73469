"""`gme features`, `history` and Feast all give what `current` held at each impression. The log is synthetic."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from campaigns import campaign_log, campaign_project

from gme_pipeline.jobs.api import load_embedder

ADS, LOG = campaign_log(days=5)
LOG = LOG.assign(id=[f"e{number}" for number in LOG.index], pctr=(0.1 + 0.05 * LOG.slot).where(LOG.index % 5 > 0))
DELAYS = pd.to_timedelta(np.random.default_rng(0).integers(1, 3 * 3600, len(LOG)), "s")
CLICKS = LOG.assign(clicked=LOG.ts + DELAYS).query("click == 1")[["id", "clicked"]]
NIGHT, FIRST, LAST = "2024-03-03", "2024-03-04", "2024-03-05"
FEATURES = [
    *("click_rate", "click_rate_sd", "impressions", "clicks", "age_hours", "prior_click_rate"),
    *("own_effect", "age_effect", "effect_campaign", "logit_offset"),
]
THEIR_STORE = """
project: shop
registry: data/registry.db
provider: local
online_store: {type: sqlite, path: data/online.db}
entity_key_serialization_version: 3
"""
THEIR_ENTITY = "from feast import Entity\n\nad = Entity(name='ad', join_keys=['creative'])\n"


def at(hours):
    return pd.Timestamp(FIRST, tz="UTC") + pd.Timedelta(hours=hours)


def with_click_files(folder, clicks):
    project = campaign_project(folder, ADS, LOG.drop(columns="click"))
    (folder / "clicks").mkdir()
    clicks.to_parquet(folder / "clicks/all.parquet", coerce_timestamps="us")
    return project.change(
        impressions={"label": None, "event_id": "id", "score": "pctr"},
        clicks={"path": "clicks", "event_id": "id", "time": "clicked", "window_days": 1},
    )


def training_set(project, *flags, first=FIRST):
    project.gme("features", "--from", first, "--until", LAST, "--out", project.folder / "out", *flags)
    return pd.read_parquet(project.folder / "out/features.parquet").set_index("event_id").sort_index()


def assert_same(found, expected):
    assert len(expected) > 1000
    found = found.loc[expected.index, FEATURES].astype(float)
    pd.testing.assert_frame_equal(found, expected[FEATURES].astype(float), atol=1e-5, check_names=False)


@pytest.mark.slow
def test_the_training_set_history_and_feast_have_what_current_held(spark, tmp_path):
    from feast import FeatureStore

    project = with_click_files(tmp_path, CLICKS).change(feast={"repo": "repo"})
    project.write("repo/feature_store.yaml", THEIR_STORE)
    project.write("repo/entities.py", THEIR_ENTITY)
    (tmp_path / "repo/data").mkdir()
    computed = training_set(project, "--every", 8 * 60)
    assert not project.warehouse.exists()
    assert {*computed.index} == {*LOG.id[LOG.ts.between(at(0), at(48), "left")]}
    assert (computed.label == LOG.set_index("id").click[computed.index]).all() and computed.click_rate.notna().all()

    def served_until(start, end):
        """Return the impressions of these hours, with the rows that `current` has now."""
        shown = LOG[LOG.ts.between(at(start), at(end), "left") & (LOG.ts > at(start))]
        return shown.set_index("id")[["ad", "ts"]].join(project.current(), on="ad", how="inner")

    held = []
    project.run(NIGHT)
    for hour in range(0, 40, 8):
        if hour == 24:
            project.run(FIRST)
        project.gme("refresh", "--as-of", at(hour).isoformat())
        held.append(served_until(hour, hour + 8))
    assert_same(computed, pd.concat(held))

    # The night is run again, with clicks that it had missed, while ads that were launched since are being served.
    project.gme("refresh", "--as-of", at(40).isoformat())
    before = project.current()
    missed = LOG[LOG.ts.between(at(12), at(20)) & (LOG.click == 0)].head(40)
    missed.assign(clicked=missed.ts)[["id", "clicked"]].to_parquet(tmp_path / "clicks/late.parquet")
    project.run(FIRST, reload=True)
    after = project.current()
    assert after.impressions.equals(before.impressions) and after.clicks.sum() == before.clicks.sum() + 40
    held = pd.concat([*held, served_until(40, 48)])

    history = pd.read_parquet(project.warehouse / "feature_store/history").sort_values("as_of")
    asked = held[["ad", "ts"]].rename(columns={"ad": "ad_id"}).reset_index().sort_values("ts")
    asked["ts"] = asked.ts.dt.as_unit("us")
    assert_same(pd.merge_asof(asked, history, by="ad_id", left_on="ts", right_on="as_of").set_index("id"), held)

    # Their own `feast apply` deletes whatever their repository does not define.
    subprocess.run([Path(sys.executable).with_name("feast"), "apply"], cwd=tmp_path / "repo", check=True)
    feast = FeatureStore(repo_path=str(tmp_path / "repo"))
    names = [f"current:{name}" for name in FEATURES]
    asked = asked.drop_duplicates(["ad_id", "ts"]).rename(columns={"ts": "event_timestamp"})
    assert_same(feast.get_historical_features(asked, names).to_df().set_index("id"), held.loc[asked.id])
    online = feast.get_online_features(names, [{"ad_id": ad} for ad in after.index]).to_df().set_index("ad_id")
    pd.testing.assert_frame_equal(online[FEATURES].astype(float), after[FEATURES].astype(float))
    assert feast.project == "shop" and feast.get_entity("ad").join_key == "creative"

    # The embedder gives the same features for an unknown ad, here of the campaign with the most clicked ad.
    best = ADS.set_index("ad").campaign[after.clicks.idxmax()]
    unborn = load_embedder(project.settings).features({"campaign": best})
    assert unborn.keys() == {*FEATURES} and unborn["age_hours"] is None
    assert unborn["effect_campaign"] > 0 and unborn["click_rate"] > after.click_rate.median()


@pytest.mark.long
def test_no_feature_knows_an_event_that_had_not_landed(spark, tmp_path):
    """The night too must wait for the last hour of its day."""
    moment = at(23)
    flipped = LOG.assign(click=np.where(LOG.ts >= moment, np.random.default_rng(0).permutation(LOG.click), LOG.click))
    plain, changed = (
        training_set(campaign_project(tmp_path / name, ADS, log).change(impressions={"event_id": "id"}), *flags)
        for name, log in (("plain", LOG), ("changed", flipped))
        for flags in [("--every", 60, "--lag", 120)]
    )
    # The refresh at 01:00 serves until 02:00, and is the last that has read nothing from after 23:00.
    is_early = plain.event_time < at(26)
    assert plain.click_rate[is_early].to_numpy() == pytest.approx(changed.click_rate[is_early], abs=1e-6)
    next_hour = plain.event_time.between(at(26), at(27), "left")
    assert plain.click_rate[next_hour].to_numpy() != pytest.approx(changed.click_rate[next_hour], abs=1e-3)
