"""`logit_offset`, on a synthetic log whose ranker is blind to the ads until it is replaced by a perfect one."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from campaigns import campaign_project
from project import csv_of
from scipy.special import expit

from gme_core.online.weights import Weights
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.catalog import no_ads
from gme_pipeline.jobs.features.delay_curve import Delay
from gme_pipeline.jobs.state.admission import AdAdmitter
from gme_pipeline.jobs.state.advancing import advance_state
from gme_pipeline.jobs.state.offset import OffsetModel
from gme_pipeline.jobs.state.pending import Pending, Totals
from gme_pipeline.jobs.state.stored import load_state
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore

START = pd.Timestamp("2024-03-01", tz="UTC")
NIGHT, REPLACED_AT = "2024-03-03", START + pd.Timedelta(days=3)
RANDOM = np.random.default_rng(0)
ADS = pd.DataFrame({"ad": [f"a{n}" for n in range(48)], "campaign": [f"c{n % 8}" for n in range(48)], "created": START})
ERRORS = pd.Series(np.linspace(-0.8, 0.8, 8)[np.arange(48) % 8] + RANDOM.normal(0, 0.25, 48), ADS.ad)
UNSHOWN = ADS.ad[40:]


def log_of_two_rankers(rows=60_000):
    ad = ADS.ad[RANDOM.integers(40, size=rows)].to_numpy()
    slot = RANDOM.integers(3, size=rows)
    times = START + pd.to_timedelta(RANDOM.integers(5 * 86_400, size=rows), "s")
    blind = -1.5 + 0.4 * slot
    truth = expit(blind + ERRORS[ad].to_numpy())
    score = np.where(times < REPLACED_AT, expit(blind), truth)
    score[::10] = np.nan
    return pd.DataFrame(
        {"ad": ad, "ts": times, "slot": slot, "pctr": score, "click": 1 * (RANDOM.random(rows) < truth)}
    )


@pytest.mark.slow
def test_it_finds_a_rankers_errors_and_recovers_when_the_ranker_is_replaced(spark, tmp_path):
    project = campaign_project(tmp_path, ADS, log_of_two_rankers()).change(impressions={"score": "pctr"})
    project.run(NIGHT)
    offsets = project.current().logit_offset
    assert (offsets - ERRORS).drop(UNSHOWN).abs().mean() < 0.35 * ERRORS.abs().mean()
    assert (offsets - ERRORS)[UNSHOWN].abs().mean() < 0.7 * ERRORS[UNSHOWN].abs().mean()

    project.gme("refresh", "--as-of", (REPLACED_AT + pd.Timedelta(hours=23)).isoformat())
    assert project.current().logit_offset.abs().mean() < 0.3 * ERRORS.abs().mean()

    # All of that day was served with the old ranker's offsets but for its last hour, and the report says so.
    report = project.run("2024-03-04")
    assert report.offset_change.low > 0 and "The offset clearly raised" in " ".join(report.warnings)
    assert "<b>Yes.</b>" not in (project.warehouse / "reports/ds=2024-03-04/index.html").read_text()


def test_clicks_that_come_apart_move_the_offset_only_if_their_impressions_had_a_score(evening):
    night = evening.night(NIGHT)
    state = load_state(night, FeatureStore(night.warehouse).state([NIGHT]).night)
    online, now = state.online, state.as_of + pd.Timedelta(hours=1)
    pending = Pending(Delay(np.ones(1), 0.01), Totals.concatenate(), online.hour)
    priors = np.tile([0, 0.1, 18], (len(online.families) + 1, 1))
    offset = OffsetModel(Weights.untrained(priors), -1.5, replace(pending, are_scored=True))
    state = replace(state, online=replace(online, pending=pending, offset=offset))

    # The ranker is right about its 1,000 impressions. The 1,000 that it did not score are clicked five times as often.
    ad, time = state.ads["ad_id"][0].as_py(), state.as_of + pd.Timedelta(minutes=1)
    shown = pd.DataFrame({"ad_id": ad, "event_time": time, "label": 0, "_score": [0.01] * 1000 + [None] * 1000})
    labels = pd.DataFrame({"ad_id": ad, "event_time": time, "has_score": [True] * 10 + [False] * 50})
    shown, labels = (pa.table(rows.astype({"event_time": "datetime64[us, UTC]"})) for rows in (shown, labels))
    after = advance_state(state, AdAdmitter(night, state), now, no_ads(night.settings), [shown], labels).state
    assert after.column("clicks")[0] == state.column("clicks")[0] + 60 and abs(after.column("logit_offset")[0]) < 0.05


@pytest.mark.parametrize("score", ["1.5", "-0.2", "3%"])
def test_a_score_that_is_no_probability_stops_the_load(project, score):
    rows = "a,2024-03-01 10:00,0,0.1", f"a,2024-03-01 11:00,1,{score}"
    project.change(impressions={"score": "pctr"}).write("logs/2024-03-01.csv", csv_of(*rows, header="ad,ts,click,pctr"))
    with pytest.raises(PipelineError, match=f"'pctr' holds '{score}'.* probability from 0 to 1"):
        project.run("2024-03-01", "ingest")


def test_older_files_may_lack_the_score_but_not_all_files(project):
    project.change(impressions={"score": "pctr"}).write("logs/2024-03-01.csv", csv_of("a,2024-03-01 10:00,0"))
    with pytest.raises(PipelineError, match="pctr"):
        project.run("2024-03-01", "ingest")
    rows = "a,2024-03-02 10:00,0,1e-3", "a,2024-03-02 11:00,1,"
    project.write("logs/2024-03-02.csv", csv_of(*rows, header="ad,ts,click,pctr"))
    project.run("2024-03-02", "ingest")
    assert project.rows("impressions", "2024-03-01", "_score") == [(None,)]
    assert project.rows("impressions", "2024-03-02", "_score") == [(0.001,), (None,)]
