"""Whole trainings on synthetic logs with a planted signal."""

import statistics
from dataclasses import replace
from functools import cache

import pytest
import torch
from synthetic_log import make_log

from gme_core import BACKBONES, GENERATORS, RECIPES, Ads, Layout, Recipe, TooLittleData, scores, train
from gme_core.training.stages import fit_generator_model
from gme_core.training.tasks import hold_out
from gme_core.training.trained_backbone import prepare_backbone

QUICK = Recipe(generator="gme-r", passes=1, meta_steps=10)


@cache
def planted():
    return make_log(young=120)


def best_possible(log):
    return scores(log.rows.label.numpy(), log.truth.numpy())


@pytest.mark.parametrize("backbone", BACKBONES)
def test_each_backbone_learns_the_planted_signal(backbone):
    model = train(planted().data, replace(QUICK, backbone=backbone))
    assert model.evaluation.verdict == "passed"
    assert planted().score(model).auc > best_possible(planted()).auc - 0.05


class BlindRanker:
    """Knows the ads only by their vectors, so whatever it gets right about a new ad is the generator's doing."""

    def __init__(self, data):
        rate = (data.clicks + 0.5) / (data.impressions + 1)
        self.ad_vectors = (rate.logit()[: data.old_ads, None] + 1).repeat(1, 4) / 8
        self.table = torch.randn(15, 16, generator=torch.Generator().manual_seed(0)) / 10

    def embed_attributes(self, attributes):
        return self.table[attributes[:, 0]]

    def logits(self, vectors, attributes, context):
        return 2 * vectors.sum(1) - 1


@cache
def blind_backbone():
    return prepare_backbone(planted().data, Recipe(), None, print, BlindRanker(planted().data))


def test_a_generator_that_is_mostly_noise_is_drawn_to_the_mean():
    log = make_log(young=120, signal=0, quality=0)
    ranker = BlindRanker(log.data)
    ranker.table *= 10
    model = train(log.data, Recipe(generator="meta-emb", meta_steps=1), ranker=ranker)
    assert model.generator.scale < 1 and model.evaluation.verdict == "passed"
    assert log.score(model).calibration == pytest.approx(1, abs=0.1)
    assert fit_generator_model(blind_backbone(), Recipe(generator="gme-r"), print).generator.scale == 1


@pytest.mark.parametrize("generator", GENERATORS)
def test_each_generator_but_the_random_one_learns_the_planted_signal(generator):
    model = fit_generator_model(blind_backbone(), Recipe(generator=generator, meta_learning_rate=0.03), print)
    assert model.generator_name == generator
    auc = planted().score(model).auc
    assert auc < 0.56 if generator == "rnd-emb" else auc > 0.64


def test_auto_picks_on_some_held_out_ads_and_the_others_judge_just_what_serves():
    trained, recipe = blind_backbone(), Recipe(generator="auto", meta_steps=5)
    model = fit_generator_model(trained, recipe, print)
    losses = {name: model.evaluation.cold[name].logloss for name in GENERATORS}
    assert losses[model.generator_name] < statistics.median(losses.values())

    is_judge = torch.isin(trained.test.ads, model.judges)
    judges = trained.with_mean_popularity(trained.test.only(is_judge))
    predicted = judges.logits(model.ranker, model.generate(trained.ads, judges.ads)).sigmoid()
    assert scores(judges.rows.label.numpy(), predicted.numpy()) == model.evaluation.cold[model.generator_name]

    rows = trained.test.rows
    flipped = replace(rows, label=torch.where(is_judge[rows.ad], 1 - rows.label, rows.label))
    other = fit_generator_model(replace(trained, test=replace(trained.test, rows=flipped)), recipe, print)
    torch.testing.assert_close(other.weights(), model.weights(), rtol=0, atol=0)
    assert (model.evaluation.verdict, other.evaluation.verdict) == ("passed", "rejected")


def test_auto_does_not_serve_random_vectors_when_the_judges_happen_to_suit_them():
    data = make_log(young=120, signal=0, quality=0).data
    fit = torch.isin(data.tasks.ad, hold_out(data, Recipe(), 4).training.ads)
    unlucky = replace(data, tasks=replace(data.tasks, label=data.tasks.label * ~(fit & (data.tasks.positions() > 25))))
    model = train(unlucky, Recipe(generator="auto", meta_steps=2), ranker=BlindRanker(data))
    assert min(GENERATORS, key=lambda name: model.evaluation.cold[name].logloss) == "rnd-emb" != model.generator_name


def test_withheld_old_ads_are_judged_without_bias_when_popular_ads_do_better():
    data = make_log(old=600, new=0, rows_per_ad=200, base=-0.4, signal=0, quality=0.8).data
    rank = data.clicks.argsort().argsort()
    rows = data.tasks[data.tasks.positions() < (20 * 10 ** (rank / 600))[data.tasks.ad]]
    counts = {"impressions": rows.ad.bincount(), "clicks": rows.ad[rows.label > 0].bincount(minlength=600)}
    cold = train(replace(data, shards=[lambda: rows], tasks=rows, **counts), QUICK).evaluation.cold
    assert [cold[name].calibration for name in ("gme-r", "mean-vector")] == pytest.approx([1, 1], abs=0.1)


def test_a_generator_that_is_worse_than_the_baselines_is_rejected():
    log = make_log(young=120, base=-3)
    model = train(log.data, Recipe(generator="rnd-emb"), ranker=BlindRanker(log.data))
    assert model.evaluation.verdict == "rejected"


def test_weights_that_are_not_finite_are_rejected():
    model = train(make_log(old=30).data, replace(QUICK, learning_rate=1e30))
    assert model.evaluation.verdict == "rejected"
    assert "not finite" in model.evaluation.reason


@pytest.mark.parametrize("recipe", [QUICK, replace(RECIPES["paper"], meta_steps=50)], ids=["ours", "paper"])
def test_warm_up_improves_on_the_generated_vectors(recipe):
    log = make_log(old=60, new=200, quality=1.0)
    model, early = train(log.data, recipe), log.rows.positions() < 60
    prior = model.generate(log.data.ads, log.new)
    warmed = model.warm_up(prior, log.data.ads.attributes[log.new], log.rows[early])
    gain = log.score(model, prior, ~early).logloss - log.score(model, warmed, ~early).logloss
    assert gain > (0.03 if recipe is QUICK else 0.001)


@pytest.mark.parametrize("negative_rate", [1.0, 0.1])
def test_old_and_new_ads_are_calibrated_though_non_clicks_are_dropped_and_new_ads_do_worse(negative_rate):
    log = make_log(old=300, young=900, new=600, base=-2.5, signal=0.3, young_shift=-0.6, negative_rate=negative_rate)
    model, data = train(log.data, QUICK), log.data
    assert log.score(model).calibration == pytest.approx(1, abs=0.1)
    rows = data.tasks[data.tasks.ad < data.old_ads]
    predicted = model.predict(model.ad_vectors[rows.ad], data.ads.attributes[rows.ad], rows.context)
    assert predicted.mean() / rows.label.mean() == pytest.approx(1, abs=0.1)


def test_on_a_sparse_log_it_stays_near_a_regression_that_is_spared_the_noisy_user_field():
    log = make_log(old=200, young=300, new=300, rows_per_ad=300, base=-5, users=30_000)
    model = train(log.data, Recipe(generator="gme-r"))
    assert log.rows.label.mean() < 0.015
    ours, reference = log.score(model), log.logistic_regression()
    assert ours.auc > reference.auc - 0.02
    assert ours.logloss < reference.logloss * 1.02


def test_the_same_seed_gives_the_same_model_and_another_seed_another():
    data = make_log(old=20).data
    first, again, other = (train(data, replace(QUICK, seed=seed)).weights() for seed in (0, 0, 1))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["ranker.ad_vectors"], other["ranker.ad_vectors"])


@pytest.mark.parametrize(("young", "reach", "held"), [(0, 1, 30), (20, 1, 30), (200, 1, 0), (200, 0.4, 30)])
def test_old_ads_are_held_out_unless_enough_new_ones_come_near_the_threshold(young, reach, held):
    data = make_log(old=200, young=young).data
    impressions = torch.where(data.ads.slot < 0, int(100 * reach), data.impressions)
    holdout = hold_out(replace(data, impressions=impressions), Recipe(), 10)
    fit, judge = set(holdout.training.ads.tolist()), set(holdout.test.ads.tolist())
    assert (~holdout.known).sum() == held
    assert len(fit) == len(judge) == len(fit | judge) / 2 == (held + young) / 2
    assert not (fit | judge) & set(holdout.known.nonzero()[:, 0].tolist())


def test_held_out_ads_get_vectors_of_their_own():
    log = make_log(quality=1.5, signal=0)
    held = ~hold_out(log.data, QUICK, 10).known
    model, rate = train(log.data, QUICK), log.data.clicks / log.data.impressions
    assert torch.stack([model.ad_vectors[held, 0], rate[:120][held]]).corrcoef()[0, 1] > 0.7


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("old", [1, 8])
def test_tiny_data_gives_finite_vectors_and_no_verdict(recipe, old):
    log = make_log(old=old, new=3, rows_per_ad=8, base=0, signal=0)
    model = train(log.data, RECIPES[recipe])
    assert model.evaluation.verdict == "too_few_rows"
    assert model.generate(log.data.ads, log.new).isfinite().all()


def test_ads_without_attributes_or_neighbors_and_rows_without_context():
    log = make_log(old=20, rows_per_ad=20)
    rows, ads = replace(log.data.tasks, context=log.data.tasks.context[:, :0]), log.data.ads
    ads = Ads(ads.attributes[:, :0], torch.full_like(ads.neighbors, -1), ads.slot)
    bare = replace(log.data, layout=Layout((), ()), ads=ads, shards=[lambda: rows], tasks=rows)
    assert train(bare, Recipe(passes=1)).generate(ads, log.new).isfinite().all()


def test_nothing_to_learn_from_is_said():
    data = make_log(old=5).data
    no_old_ads = replace(data, ads=replace(data.ads, slot=torch.full_like(data.ads.slot, -1)))
    for bad, message in [
        (no_old_ads, "no old ad"),
        (replace(data, clicks=0 * data.clicks), "hold no clicks"),
        (replace(data, clicks=data.impressions), "hold no non-clicks"),
        (replace(data, shards=[]), "0 training rows"),
    ]:
        with pytest.raises(TooLittleData, match=message):
            train(bad, QUICK)
