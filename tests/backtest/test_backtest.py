"""`gme backtest`, on a synthetic log."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from campaigns import campaign_log, campaign_project
from project import Project
from scipy.special import expit, logit
from sklearn.metrics import log_loss, roc_auc_score

from gme_pipeline.jobs.backtest import results
from gme_pipeline.jobs.backtest.baselines.counters import Counter
from gme_pipeline.jobs.backtest.baselines.trees import Trees
from gme_pipeline.jobs.backtest.comparison import Period
from gme_pipeline.jobs.backtest.verdict import advice_of, verdict_of
from gme_pipeline.jobs.errors import PipelineError

ADS, LOG = campaign_log()
FIRST, LAST, AFTER = "2024-03-05", "2024-03-06", "2024-03-07"
slow = pytest.mark.slow


def replay(project, *flags, first=FIRST, last=LAST):
    project.output = project.gme("backtest", "--from", first, "--until", last, "--out", project.folder / "out", *flags)
    project.predictions = pd.read_parquet(project.folder / "out/predictions.parquet")
    project.results = pd.read_parquet(project.folder / "out/results.parquet")
    project.page = (project.folder / "out/index.html").read_text()
    return project


def overall(project, metric):
    return project.results[(project.results.by == "all") & (project.results.metric == metric)].set_index("method")


@pytest.fixture(scope="module")
def hourly(spark, tmp_path_factory):
    project = campaign_project(tmp_path_factory.mktemp("hourly"), ADS, LOG)
    return replay(project, "--every", 60, "--baseline-column", "truth")


@slow
def test_every_impression_is_predicted_once_by_each_method_and_measured_rightly(hourly):
    judged = LOG[(LOG.ts >= FIRST) & (LOG.ts < AFTER)]
    assert {*hourly.predictions.method} == {
        "gme",
        "constant",
        "counters",
        "logistic",
        "trees",
        "trees+gme",
        "logged",
        "logged+gme",
    }
    for method, rows in hourly.predictions.groupby("method"):
        assert sorted(zip(rows.ad_id, rows.event_time, rows.label, strict=True)) == sorted(
            zip(judged.ad, judged.ts, judged.click, strict=True)
        )
        assert overall(hourly, "auc").value[method] == pytest.approx(roc_auc_score(rows.label, rows.probability))
        assert overall(hourly, "logloss").value[method] == pytest.approx(log_loss(rows.label, rows.probability))
    assert overall(hourly, "logloss").value["logged"] == pytest.approx(log_loss(judged.click, judged.truth))
    last = hourly.predictions.query("method == 'constant'").iloc[-1]
    assert last.probability == pytest.approx(LOG.click[LOG.ts < last.event_time.floor("h")].mean(), abs=1e-4)
    assert not hourly.warehouse.exists() and len([*(hourly.folder / "out").iterdir()]) == 3


@slow
def test_siblings_beat_counters_and_a_loss_to_the_truth_is_said_plainly(hourly):
    assert overall(hourly, "logloss").difference_low["counters"] > 0
    assert overall(hourly, "calibration").value["gme"] == pytest.approx(1, abs=0.05)
    assert "gme loses to logged" in hourly.output and "gme loses to logged" in hourly.page
    assert "Neither way in clearly helps" in hourly.output and "Neither way in clearly helps" in hourly.page
    assert "&lt;b&gt;" in hourly.page and "<b>5" not in hourly.page.partition("By campaign")[2]


@slow
def test_shuffling_all_labels_after_a_moment_changes_no_earlier_prediction(hourly, tmp_path):
    moment, log = pd.Timestamp(f"{LAST} 09:00", tz="UTC"), LOG.copy()
    log.loc[log.ts >= moment, "click"] = np.random.default_rng(0).permutation(log.click[log.ts >= moment])
    shuffled = replay(campaign_project(tmp_path, ADS, log), "--every", 60, "--baseline-column", "truth")

    def served(project, start, hours):
        rows = project.predictions.query("method != 'logged'")
        rows = rows[(rows.event_time >= start) & (rows.event_time < start + pd.Timedelta(hours=hours))]
        return rows.sort_values(["method", "ad_id", "event_time", "probability"]).probability.to_numpy()

    # The refresh at that moment serves for an hour.
    start = pd.Timestamp(FIRST, tz="UTC")
    assert served(shuffled, start, 34) == pytest.approx(served(hourly, start, 34), abs=1e-6)
    assert served(shuffled, start, 36) != pytest.approx(served(hourly, start, 36), abs=1e-3)


@slow
def test_real_refreshes_publish_what_the_backtest_predicted_with(hourly, tmp_path):
    project = campaign_project(tmp_path, ADS, LOG).change(impressions={"score": "truth"})
    project.run("2024-03-04")
    for hour in pd.date_range(FIRST, periods=8, freq="h", tz="UTC"):
        project.gme("refresh", "--as-of", hour.isoformat())
        if hour.hour % 4 != 3:
            continue
        end = hour + pd.Timedelta(hours=1)
        LOG[LOG.ts.between(hour, end, "left")].to_parquet(tmp_path / "in.parquet", coerce_timestamps="us")
        project.gme("predict", "--current", "--input", tmp_path / "in.parquet", "--output", tmp_path / "out.parquet")
        real = pd.read_parquet(tmp_path / "out.parquet").sort_values(["ad", "ts", "probability"])
        replayed = hourly.predictions.query("method == 'gme' and @hour <= event_time < @end")
        replayed = replayed.sort_values(["ad_id", "event_time", "probability"])
        assert len(real) > 100 and real.probability.to_numpy() == pytest.approx(replayed.probability, abs=1e-5)


@pytest.mark.long
def test_nights_alone_serve_what_predict_gives_and_outlast_an_empty_day(project):
    log = LOG[LOG.ts.dt.day != 5]
    project = campaign_project(project.folder, ADS, log).change(ads={"created": None})
    other = Project(
        project.folder / "other",
        project.given,
        impressions={"path": "../log.parquet", "features": {"truth": "number"}},
        ads={"path": "../ads.parquet"},
    )
    replay(project, "--compare", other.config)
    assert f"Night {FIRST} of gme was refused" in project.page
    assert f"The last state of gme served on after the refused nights {FIRST}." in project.output
    assert overall(project, "logloss").difference_high["compare"] < 0

    project.run("2024-03-04")
    log[log.ts.dt.day == 6].to_parquet(rows := project.folder / "rows.parquet", coerce_timestamps="us")
    project.gme(
        "predict", "--date", "2024-03-04", "--input", rows, "--output", scored := project.folder / "scored.parquet"
    )
    ours = project.predictions.query("method == 'gme'").probability
    assert np.sort(ours) == pytest.approx(np.sort(pd.read_parquet(scored).probability), abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "days", "error"),
    [
        (["--baseline-column", "slot"], (FIRST, LAST), "must be a probability"),
        ([], ("2024-04-01", "2024-04-02"), "no impressions from 2024-04-01"),
        (["--lag", 1440], (FIRST, FIRST), "first 1,440 minutes of --lag are not judged"),
    ],
)
def test_a_log_that_cannot_answer_is_refused(project, flags, days, error):
    with pytest.raises(PipelineError, match=error):
        replay(campaign_project(project.folder, ADS, LOG), *flags, first=days[0], last=days[1])


def test_senseless_questions_are_refused(tmp_path):
    project, other = Project(tmp_path), Project(tmp_path / "other", impressions={"label": "sale"})
    with pytest.raises(PipelineError, match="is before --from"):
        replay(project, first=AFTER)
    with pytest.raises(PipelineError, match="takes no --every"):
        replay(project, "--frozen", "--every", 5)
    with pytest.raises(PipelineError, match="must describe the same log"):
        replay(project, "--compare", other.config)


def test_the_trees_learn_what_holds_for_new_ads_and_do_not_memorize_the_old_ones():
    random = np.random.default_rng(0)
    features, own_effect = random.random((400, 5)), random.normal(0, 0.8, 400)
    ad = random.integers(200, size=40_000)

    def logits_of_new_ads(shared_effect):
        label = random.random(len(ad)) < expit(shared_effect + own_effect)[ad]
        trees = Trees(features[ad], label.astype(int), ad, np.zeros(len(ad)), seed=0)
        return logit(trees.predict(features[200:], 0.0))

    assert logits_of_new_ads(0).std() < 0.15
    effect = 4 * (features[:, 0] - 0.5)
    assert np.corrcoef(logits_of_new_ads(effect), effect[200:])[0, 1] > 0.8


def measured(ours, theirs, rows=4000, **others):
    random = np.random.default_rng(0)
    truth = random.uniform(0.1, 0.6, rows)
    columns = {"ad_id": (np.arange(rows) % 100).astype(str), "label": 1 * (random.random(rows) < truth)}
    table, sample = pa.table({**columns, "draw": random.integers(2**63, size=rows)}), results.Sample([])
    methods = {name: method(truth) for name, method in ({"gme": ours, "trees": theirs} | others).items()}
    sample.add(Period(table, np.zeros(rows), np.zeros(rows), methods))
    return sample.results().query("by == 'all'")


def flat(p):
    return np.full(len(p), 0.35)


@pytest.mark.parametrize(
    ("ours", "theirs", "rows", "word"),
    [
        (np.array, flat, 4000, "gme wins"),
        (flat, np.array, 4000, "gme loses to trees"),
        (np.array, np.array, 4000, "Too close to tell"),
        (lambda p: 1.2 * p, flat, 4000, "gme is ahead, but miscalibrated"),
        (np.array, flat, 200, "Too few rows"),
    ],
)
def test_the_verdict(ours, theirs, rows, word):
    assert verdict_of(measured(ours, theirs, rows)).word == word


def halfway(p):
    return (p + 0.35) / 2


@pytest.mark.parametrize(
    ("with_features", "logged", "with_offset", "word"),
    [
        (np.array, flat, halfway, "Use the features"),
        (halfway, flat, np.array, "Use the offset"),
        (flat, flat, flat, "Neither way in clearly helps"),
        (halfway, np.array, np.array, "Neither way in clearly helps"),  # the trees gain, but their ranker is better
    ],
)
def test_the_advice(with_features, logged, with_offset, word):
    found = measured(flat, flat, **{"trees+gme": with_features, "logged": logged, "logged+gme": with_offset})
    assert advice_of(found).word == word
    losses = found[found.metric == "logloss"].set_index("method")
    assert losses.change["logged+gme"] == pytest.approx(losses.value["logged+gme"] - losses.value["logged"])


def test_too_many_rows_are_sampled(monkeypatch):
    monkeypatch.setattr(results, "MOST_ROWS", 1500)
    assert measured(np.array, flat).impressions.iloc[0] == pytest.approx(1000, rel=0.1)


def test_a_late_row_is_faded_and_fades_no_other():
    counter, key = Counter(half_life=6), np.zeros(1, np.uint64)
    for hour in (48.0, 36.0):
        counter.add(key, np.ones(1), np.array([hour]))
    assert counter.look_up(key, 54)[1][0, :4].tolist() == [2, 2, 0.5 + 0.125, 0.5 + 0.125]
