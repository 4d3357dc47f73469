import math

import numpy as np
import pytest

from gme_core import Scores, intervals, scores


def test_scores_of_four_rows_worked_out_by_hand():
    found = scores(np.array([1, 0, 1, 0]), np.array([0.8, 0.4, 0.4, 0.1]))
    assert found.auc == pytest.approx(3.5 / 4)
    assert found.logloss == pytest.approx(-math.log(0.8 * 0.6 * 0.4 * 0.9) / 4)
    assert found.calibration == pytest.approx(1.7 / 2)


def test_undefined_figures_are_none_and_certain_errors_are_finite():
    assert scores(np.zeros(2), np.full(2, 0.5)) == Scores(None, pytest.approx(math.log(2)), None)
    assert math.isfinite(scores(np.array([1, 0]), np.array([0.0, 1.0])).logloss)


@pytest.mark.parametrize(
    ("label", "probability", "message"),
    [([], [], "at least one row"), ([1], [0.5, 0.5], "one probability per label"), ([1], [np.nan], "finite")],
)
def test_bad_input_is_refused(label, probability, message):
    with pytest.raises(ValueError, match=message):
        scores(np.array(label), np.array(probability))


def clustered(ads=80, rows=40):
    random = np.random.default_rng(0)
    ad = np.repeat(np.arange(ads), rows)
    known = random.normal(size=len(ad))
    label = random.random(len(ad)) < 1 / (1 + np.exp(-known - 1.5 * random.normal(size=ads)[ad]))
    return label, 1 / (1 + np.exp(-known)), ad


def test_intervals_match_a_plain_bootstrap_of_whole_ads():
    label, probability, ad = clustered()
    random = np.random.default_rng(5)
    resamples = (np.arange(len(ad)).reshape(80, -1)[random.integers(80, size=80)].ravel() for _ in range(300))
    figures = [scores(label[rows], probability[rows]) for rows in resamples]
    for name, found in intervals(label, probability, ad).items():
        low, high = np.quantile([getattr(each, name) for each in figures], [0.025, 0.975])
        assert found == pytest.approx((low, high), abs=0.2 * (high - low))


def test_rows_of_one_ad_are_not_taken_for_independent():
    label, probability, ad = clustered()
    by_ad, by_row = (np.ptp(intervals(label, probability, g)["calibration"]) for g in (ad, np.arange(len(ad))))
    assert by_ad > 2 * by_row


def test_no_interval_from_one_ad_or_from_a_single_click():
    label, probability, ad = clustered()
    assert set(intervals(label, probability, np.zeros_like(ad)).values()) == {None}
    found = intervals(np.arange(len(ad)) == 0, probability, ad)
    assert found["auc"] is None
    assert found["logloss"] is not None
