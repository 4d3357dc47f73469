"""What the page may say of a day's live metrics."""

import numpy as np
import pytest
from project import THIRD, Project

from gme_pipeline.jobs.steps.report.live import Outcomes, metric_rows
from gme_pipeline.jobs.steps.report.page import render_page
from gme_pipeline.jobs.steps.report.verdicts import answer, faults, reason_for_doubt
from gme_pipeline.jobs.warehouse.manifests import Findings

RANDOM = np.random.default_rng(0)
AD = np.arange(20_000) % 200
HAD = np.where(np.arange(200) < 30, 0, 50)
TRUTH = RANDOM.uniform(0.01, 0.2, 200)[AD]
LABEL = (RANDOM.random(len(AD)) < TRUTH).astype(int)


def measured(predicted=TRUTH, label=LABEL, rows=slice(None), counters=0.1, had=HAD, group=AD):
    methods = {"published": predicted, "mean-vector": 0.1, "random": 0.1, "counters": counters}
    probabilities = {name: np.broadcast_to(each, len(AD))[rows] for name, each in methods.items()}
    return metric_rows(Outcomes(AD[rows], group[rows], had[AD][rows], label[rows], probabilities), "m")


def page_of(folder, metrics):
    return render_page(Project(folder).night(THIRD), Findings(), metrics)


def test_healthy_and_yes_need_enough_rows(tmp_path):
    page = page_of(tmp_path, measured())
    assert ">Healthy<" in page and "<b>Yes.</b>" in page and faults(measured().to_pylist()) == []
    page = page_of(tmp_path, measured(np.where(LABEL, 0.9, 0.01), rows=slice(13)))
    assert "Published, too few clicks to judge" in page and "<b>Too few clicks to tell.</b>" in page
    assert "clearly" not in page
    assert "Published, not yet measured" in page_of(tmp_path, measured()[:0])


def test_one_miscalibrated_bucket_is_neither_healthy_nor_a_yes(tmp_path):
    metrics = measured(TRUTH * np.where(HAD[AD] == 0, 1.57, 1))
    [fault] = faults(metrics.to_pylist())
    assert "never-shown ads were predicted at 1." in fault
    page = page_of(tmp_path, metrics)
    assert "Healthy" not in page and "Yes." not in page


@pytest.mark.parametrize(
    ("predicted", "label", "words"),
    [(0.21 - TRUTH, LABEL, "worse than by chance"), (TRUTH, LABEL * (HAD[AD] > 0), "of never-shown ads was clicked")],
)
def test_reversed_ranks_and_a_bucket_without_clicks_are_faults(predicted, label, words):
    assert words in " ".join(faults(measured(predicted, label).to_pylist()))


def test_beating_the_mean_vector_is_no_yes_when_counters_do_better(tmp_path):
    metrics = measured((TRUTH + 0.2) / 3, counters=TRUTH)
    assert faults(metrics.to_pylist()) == ["The vectors clearly did worse than smoothed click counters."]
    assert "<b>No.</b>" in page_of(tmp_path, metrics)


def test_one_day_on_which_a_baseline_is_better_is_no_yes():
    good, bad = measured().to_pylist(), measured(TRUTH * 1.03 + 0.01, counters=TRUTH).to_pylist()
    rows = [row | {"ds": ds} for ds, day in enumerate([good, bad, good, good]) for row in day]
    assert answer(rows)["word"] == "Not on every day."


def test_ads_without_a_vector_are_counted_apart(tmp_path):
    metrics = measured(had=np.where(HAD, HAD, -1))
    assert {(row["bucket"], row["impressions"]) for row in metrics.to_pylist()} == {
        ("all", 17_000),
        ("20-99", 17_000),
        ("no-vector", 3000),
    }
    assert "had no vector" in page_of(tmp_path, metrics)


def test_a_few_campaigns_are_judged_over_several_days_and_a_lasting_miss_is_still_a_doubt():
    def day(ratio):
        launched = HAD[AD] == 0
        had, group = np.where(HAD, HAD, -1), np.where(launched, AD % 3, AD)
        return measured(TRUTH * np.where(launched, ratio, 1), had=had, group=group).to_pylist()

    assert reason_for_doubt(day(0.5), []) == reason_for_doubt(day(0.5), day(0.6) + day(0.6)) == "predictions in doubt"
    assert reason_for_doubt(day(0.5), day(1) + day(1.1)) is None
