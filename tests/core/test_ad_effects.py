"""Variance components and the regression on content, on synthetic ads whose true effects are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.special import expit
from synthetic_log import make_log

from gme_core import Field, Recipe, train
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


@pytest.mark.parametrize("recency", [1.0, 0.0])
def test_a_generator_learns_content_from_ads_under_the_threshold_unless_they_have_no_weight(recency):
    """Only those ads have content, so the old ads' vectors say nothing of it."""
    data = make_log(young=300).data
    is_young = (data.ads.slot < 0) & (data.impressions > 0)
    rate = (data.clicks + 1) / (data.impressions + 2)
    signal = torch.where(is_young, rate.logit() - rate[is_young].logit().mean(), 0)
    content = torch.column_stack([signal, torch.randn(len(signal), generator=torch.Generator().manual_seed(0))])
    data = replace(
        data,
        layout=replace(data.layout, content=(Field("image", 3, 2),)),
        ads=replace(data.ads, content=content),
        recency=torch.where(is_young, recency, 1.0),
    )
    model = train(data, Recipe(passes=1, meta_steps=5))
    first = torch.arange(50)
    context = data.tasks.context[first]

    def logits(value):
        ads = replace(data.ads, content=torch.tensor([value, 0.0]).expand(len(signal), 2))
        return model.logits(model.generate(ads, first), data.ads.attributes[first], context)

    assert float((logits(0.5) - logits(-0.5)).mean()) == pytest.approx(recency * 0.9, abs=0.25)
