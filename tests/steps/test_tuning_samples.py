"""The samples of a large log on which the online model's priors are tuned."""

from collections import Counter

import numpy as np
import pytest
from project import THIRD

from gme_core.online.tuning import SearchSpace
from gme_pipeline.jobs.gates.daily import spike_table
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.state import priors, tuning_samples
from gme_pipeline.schemas.tables import IMPRESSIONS


def test_a_large_log_keeps_whole_ads_for_the_ads_priors_and_whole_users_for_the_users(finished, monkeypatch):
    night = finished.night(THIRD)
    model = load_model(night, finished.manifest(THIRD, "train").model_version)
    day_files = night.day_files(IMPRESSIONS)
    monkeypatch.setattr(tuning_samples, "FEWEST_NON_CLICKS", 10**9)
    whole = tuning_samples.tuning_samples(night, model.vocabulary, day_files, spike_table([]))
    assert (whole.user_field, len(whole.by_ad), whole.by_user) == ("user_id", 6 * 4000, None)

    monkeypatch.setattr(tuning_samples, "TUNING_ROWS", 8000)
    monkeypatch.setattr(tuning_samples, "FEWEST_SAMPLED_UNITS", 10)
    samples = tuning_samples.tuning_samples(night, model.vocabulary, day_files, spike_table([]))
    for unit, sample in (("ad_id", samples.by_ad), ("user_id", samples.by_user)):
        assert Counter(sample[unit].to_pylist()).items() < Counter(whole.by_ad[unit].to_pylist()).items()
        assert len(sample) == pytest.approx(8000, rel=0.6)

    # Each family must get its priors from the sample that holds its keys whole.
    monkeypatch.setattr(priors, "_sample_events", lambda night, vocabulary, families, rows: len(rows))
    monkeypatch.setattr(priors, "_best_priors", lambda rows, search: np.full(search.start.shape, float(rows)))
    online = priors.tuned_online_model(night, model, model.contexts, day_files, spike_table([]), 0)
    tuned_on = {family[:2]: rows for family, rows in zip(online.families, online.weights.priors[:, 2], strict=True)}
    assert tuned_on["ad", ""] == tuned_on["attribute", "brand"] == len(samples.by_ad)
    assert tuned_on["context", "user_id"] == tuned_on["activity", ""] == len(samples.by_user) != len(samples.by_ad)


def test_a_search_of_some_families_holds_the_others_at_their_start():
    whole = SearchSpace.for_clicks(np.zeros(6, bool))
    search = whole.only(np.arange(6) == 2)
    assert (search.lowest != search.highest).any(1).tolist() == [False, False, True, False, False, False]
    assert (search.lowest[0] == whole.start[0]).all() and (search.highest[2] == whole.highest[2]).all()
