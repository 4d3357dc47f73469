"""Variance components and the regression on content, on synthetic ads whose true effects are known."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from gme_core.ad_effects import fit_effects, observe, variance_components

ADS, CAMPAIGNS, WIDTH = 4000, 800, 32


def campaign_ads(content_variance, seed=0):
    """A campaign's five ads have like content, so its own effect could be taken for the content's."""
    random = np.random.default_rng(seed)
    campaign = np.arange(ADS) % CAMPAIGNS
    content = (random.normal(size=(CAMPAIGNS, WIDTH))[campaign] + random.normal(size=(ADS, WIDTH))) / np.sqrt(2 * WIDTH)
    effect = random.normal(0, np.sqrt(content_variance), WIDTH)
    logit = -4 + content @ effect + random.normal(0, 0.5, CAMPAIGNS)[campaign] + random.normal(0, 0.2, ADS)
    impressions = np.ceil(random.lognormal(5.5, 1.5, ADS)).astype(int)
    observed = observe(impressions, random.binomial(impressions, expit(logit)), np.ones(ADS))
    return [sparse.eye_array(CAMPAIGNS, format="csr")[campaign], content], observed, effect


@pytest.mark.parametrize("content_variance", [0, 0.2])
def test_each_group_gets_its_true_variance(content_variance):
    groups, observed, effect = campaign_ads(content_variance)
    assert variance_components(groups, observed) == pytest.approx([0.25, np.mean(effect**2)], abs=0.05)


def test_the_contents_effect_is_found_and_none_is_made_up():
    groups, observed, effect = campaign_ads(0.2)
    assert np.square(fit_effects(groups, observed)[1] - effect).mean() < 0.1 * np.square(effect).mean()
    groups, observed, _ = campaign_ads(0)
    assert fit_effects(groups, observed)[1].std() < 0.05


def test_recent_ads_count_for_more():
    content = np.tile([[1.0], [-1.0]], (100, 1))
    is_recent = np.arange(200) < 100
    clicks = 200 * expit(-2 + content[:, 0] * np.where(is_recent, 0.5, -0.5))
    [[effect]] = fit_effects([content], observe(np.full(200, 200), clicks, np.where(is_recent, 1, 0.01)))
    assert effect > 0.3
