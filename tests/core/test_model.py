"""A trained model: what it stores, and what it refuses."""

import json
from dataclasses import replace

import pytest
import torch
from synthetic_log import make_log
from torch import nn

from gme_core import GENERATORS, Ads, Field, Model, Recipe, Rows, train
from gme_core.training.stages import fit_generator_model
from gme_core.training.trained_backbone import prepare_backbone

LOG = make_log(old=60, young=30)
DATA, ADS, ROWS = LOG.data, LOG.data.ads, LOG.rows
RECIPE = Recipe(generator="gme-a", passes=1, meta_steps=3)


@pytest.fixture(scope="module")
def trained_backbone():
    return prepare_backbone(DATA, RECIPE, None, print, None)


@pytest.fixture(scope="module")
def model(trained_backbone):
    return fit_generator_model(trained_backbone, RECIPE, print)


def outputs(model):
    prior, attributes = model.generate(ADS, LOG.new), ADS.attributes[LOG.new]
    warmed = model.warm_up(prior, attributes, ROWS[:300])
    return prior, warmed, model.predict(warmed[ROWS.ad], attributes[ROWS.ad], ROWS.context), model.ad_vectors


@pytest.mark.parametrize("generator", GENERATORS)
def test_a_loaded_model_gives_the_same_answers(trained_backbone, generator, tmp_path):
    model = fit_generator_model(trained_backbone, replace(RECIPE, generator=generator), print)
    model.save(tmp_path)
    loaded = Model.load(tmp_path, "cpu")
    torch.testing.assert_close(outputs(loaded), outputs(model), rtol=0, atol=0)
    assert (loaded.recipe, loaded.layout, loaded.evaluation) == (model.recipe, model.layout, model.evaluation)


def test_an_unknown_format_is_refused(model, tmp_path):
    model.save(tmp_path)
    description = tmp_path / "model.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="model format 99"):
        Model.load(tmp_path)


def test_a_models_ranker_can_serve_as_the_frozen_one_of_another(model, tmp_path):
    again = train(DATA, RECIPE, ranker=model.ranker)
    torch.testing.assert_close(outputs(again), outputs(model), rtol=0, atol=0)
    model.save(tmp_path / "whole")
    with pytest.raises(ValueError, match="holds its ranker"):
        Model.load(tmp_path / "whole", ranker=model.ranker)
    again.save(tmp_path / "part")
    with pytest.raises(ValueError, match="do not fit"):
        Model.load(tmp_path / "part", ranker=FactorizationMachine())


def test_a_vector_does_not_depend_on_the_other_ads_asked_for(model):
    torch.testing.assert_close(model.generate(ADS, LOG.new[[5, 2]]), model.generate(ADS, LOG.new)[[5, 2]])
    assert model.generate(ADS, LOG.new[:0]).shape == (0, 10)


def test_attention_is_given_by_generators_that_have_it(trained_backbone, model):
    torch.testing.assert_close(model.attention(ADS, LOG.new).sum(1), torch.ones(len(LOG.new)))
    assert (
        fit_generator_model(trained_backbone, replace(RECIPE, generator="meta-emb"), print).attention(ADS, LOG.new)
        is None
    )


def test_baseline_vectors(model):
    torch.testing.assert_close(model.baseline_vectors("mean", 2)[1], model.ad_vectors.sum(0) / 60)
    assert model.baseline_vectors("random", 1000).std() == pytest.approx(0.01, rel=0.05)


class FactorizationMachine(nn.Module):
    """A ranker of the user's own, trained by plain PyTorch, with vectors of another length than ours."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.ads, self.brands, self.users = (nn.Embedding(size, 4) for size in (60, 15, 53))
        for table in self.parameters():
            table.data *= 0.05
        optimizer, rows = torch.optim.Adam(self.parameters(), 0.03, weight_decay=1e-3), DATA.shards[0]()
        for _ in range(60):
            optimizer.zero_grad()
            logits = self.logits(self.ads(rows.ad), ADS.attributes[rows.ad], rows.context)
            nn.functional.binary_cross_entropy_with_logits(logits, rows.label).backward()
            optimizer.step()

    @property
    def ad_vectors(self):
        return self.ads.weight

    def embed_attributes(self, attributes):
        return self.brands(attributes[:, 0])

    def logits(self, vectors, attributes, context):
        return (vectors * (1 + self.users(context[:, 0]) + self.embed_attributes(attributes))).sum(1)


def test_a_ranker_of_the_users_own_gets_better_vectors_and_is_left_untouched(tmp_path):
    ranker = FactorizationMachine()
    ranker.zero_grad()
    before = {name: value.clone() for name, value in ranker.state_dict().items()}
    model = train(replace(DATA, shards=[]), Recipe(meta_steps=10), ranker=ranker)
    untrained = model.baseline_vectors("random", len(LOG.new))
    assert LOG.score(model).auc > LOG.score(model, untrained).auc + 0.1
    torch.testing.assert_close(ranker.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in ranker.parameters())

    model.save(tmp_path)
    torch.testing.assert_close(outputs(Model.load(tmp_path, ranker=ranker)), outputs(model), rtol=0, atol=0)
    with pytest.raises(ValueError, match="ranker of your own"):
        Model.load(tmp_path)
    other = make_log(old=20).data
    with pytest.raises(ValueError, match="60 vectors for 20 old ads"):
        train(other, RECIPE, ranker=ranker)


def test_a_model_refuses_input_that_does_not_fit_it(model):
    vectors, attributes, context = torch.zeros(2, 10), ADS.attributes[:2], ROWS.context[:2]
    for call, message in [
        (lambda: model.predict(vectors[:, :3], attributes, context), r"vectors of shape \(2, 10\)"),
        (lambda: model.predict(vectors, attributes, context[:1]), "2 rows of context"),
        (lambda: model.predict(vectors, attributes[:, :1], context), "3 code columns"),
        (lambda: model.predict(vectors, attributes, context + 99), "field 'user' must be from 0 to 52"),
        (lambda: model.generate(replace(ADS, attributes=-ADS.attributes), LOG.new), "field 'brand'"),
        (lambda: model.warm_up(vectors, attributes, Rows(ROWS.ad[:2], context, torch.full((2,), 5))), "0 or 1"),
        (lambda: model.baseline_vectors("zero", 1), "random, mean"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match="finds no CUDA device"):
        train(DATA, RECIPE, "cuda:1")


def with_shard(**change):
    return train(replace(DATA, shards=[lambda: replace(DATA.shards[0](), **change)]), RECIPE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Field("brand", 2), "size of at least 3"),
        (lambda: Rows(ROWS.ad[:1], ROWS.context, ROWS.label), "one entry per row"),
        (lambda: Ads(ADS.attributes, ADS.neighbors, ADS.slot[:1]), "one entry per ad"),
        (lambda: Ads(ADS.attributes, ADS.neighbors + 500, ADS.slot), "neighbors must index"),
        (lambda: replace(DATA, negative_rate=0), "negative_rate"),
        (lambda: replace(DATA, clicks=DATA.clicks[:1]), "one entry per ad"),
        (lambda: replace(DATA, ads=replace(ADS, slot=ADS.slot.flip(0))), "old ads must come first"),
        (lambda: replace(DATA, tasks=replace(ROWS, ad=ROWS.ad + 500)), "tasks.ad must index"),
        (lambda: replace(DATA, tasks=replace(ROWS, label=ROWS.label * 2)), "0 or 1"),
        (lambda: with_shard(ad=torch.full((3000,), 60)), "must belong to the old ads"),
        (lambda: with_shard(label=torch.full((3000,), torch.nan)), "0 or 1"),
        (lambda: with_shard(context=torch.full((3000, 2), 40)), "field 'place'"),
    ],
)
def test_inconsistent_data_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("backbone", "dcn"), ("generator", "gme"), ("warm_up", "none"), ("passes", 0), ("task_size", 1.5)],
        *[("learning_rate", 0), ("seed", -1), ("gamma", 0), ("beta", 2), ("eta", float("nan"))],
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .*, not {value!r}"):
        Recipe(**{name: value})
