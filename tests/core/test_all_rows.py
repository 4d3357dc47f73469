"""The ranker's linear half, content and steering, on synthetic logs."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from synthetic_log import make_log

from gme_core import Field, Model, Recipe, train
from gme_core.state.steering import lines_through, steered

QUICK = Recipe(generator="gme-r", meta_steps=10)


@pytest.fixture(scope="module")
def sparse_log():
    """Most of what is known of its users is in the rows of small ads."""
    return make_log(old=40, young=900, new=200, rows_per_ad=60, users=1500, signal=0.3, quality=0.1)


@pytest.fixture(scope="module")
def model(sparse_log):
    return train(sparse_log.data, QUICK, "cpu")


def test_small_ads_rows_teach_the_ranker(sparse_log, model):
    ours, without = sparse_log.score(model), sparse_log.score(train(sparse_log.data, replace(QUICK, all_rows=False)))
    assert ours.auc > without.auc + 0.02 and ours.calibration == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_the_judges_labels_change_no_weight(sparse_log, model):
    tasks = sparse_log.data.tasks
    is_judged = torch.isin(tasks.ad, model.judges)
    label = tasks.label.clone()
    label[is_judged] = label[is_judged].flip(0)
    other = train(replace(sparse_log.data, tasks=replace(tasks, label=label)), QUICK, "cpu")
    assert other.evaluation.cold != model.evaluation.cold
    torch.testing.assert_close(other.weights(), model.weights(), rtol=0, atol=0)


def test_sampled_non_clicks_leave_the_linear_half_calibrated():
    log = make_log(old=150, young=600, rows_per_ad=60, users=1500, signal=0.3, quality=0.1, negative_rate=0.3)
    model, rows = train(log.data, QUICK, "cpu"), log.data.tasks[log.data.tasks.ad < 150]
    predicted = model.predict(model.ad_vectors[rows.ad], log.data.ads.attributes[rows.ad], rows.context)
    assert model.ranker.wide.share > 0.5 and predicted.mean() / rows.label.mean() == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_a_users_taste_for_a_place_is_learned_saved_and_exported(tmp_path):
    log, random = make_log(old=60, young=900, rows_per_ad=90, users=1200), torch.Generator().manual_seed(0)
    taste, tasks = torch.randn(1203, 7, generator=random), log.data.tasks
    label = torch.bernoulli(taste[tasks.context[:, 0], tasks.context[:, 1]].sigmoid(), generator=random)
    tasks = replace(tasks, label=label)
    train(replace(log.data, tasks=tasks, shards=[lambda: tasks[tasks.ad < 60]]), QUICK, "cpu").save(tmp_path)
    loaded, rows = Model.load(tmp_path), log.rows
    vectors, attributes = loaded.generate(log.data.ads, log.new), log.data.ads.attributes[log.new]
    logits = loaded.predict(vectors[rows.ad], attributes[rows.ad], rows.context).logit()
    assert np.corrcoef(logits, taste[rows.context[:, 0], rows.context[:, 1]])[0, 1] > 0.7

    codes = torch.cat([attributes[rows.ad], rows.context], 1)
    torch.onnx.export(loaded.ranker.wide.eval(), (codes,), tmp_path / "wide.onnx", input_names=["codes"], verbose=False)
    [exported] = InferenceSession(tmp_path / "wide.onnx").run(None, {"codes": codes.numpy()})
    assert exported == pytest.approx(loaded.ranker.wide(codes).numpy(), abs=1e-5)


@pytest.mark.parametrize("own_ranker", [False, True])
def test_content_tells_new_ads_apart_in_any_rankers_space(own_ranker, tmp_path):
    log, random = make_log(old=300, young=100, signal=0, quality=1.0), torch.Generator().manual_seed(0)
    plain, everyone = train(log.data, QUICK, "cpu"), len(log.data.ads)
    rate = torch.cat([(log.data.clicks / log.data.impressions)[:400], log.truth.view(60, -1).mean(1)])
    content = 50 + rate[:, None] * torch.randn(16, generator=random) + 0.1 * torch.randn(everyone, 16, generator=random)
    content[::10] = torch.nan
    layout = replace(log.data.layout, content=(Field("image", 3, 16),))
    log.data, blind = replace(log.data, layout=layout, ads=replace(log.data.ads, content=content)), log.score(plain)
    ranker = plain.ranker if own_ranker else None
    train(log.data, QUICK, "cpu", ranker=ranker).save(tmp_path)
    loaded = Model.load(tmp_path, ranker=ranker)
    assert log.score(loaded).auc > blind.auc + 0.08
    with pytest.raises(ValueError, match="expected 16 columns of content, got 3"):
        loaded.generate(replace(log.data.ads, content=content[:, :3]), log.new)


@pytest.mark.parametrize(("all_rows", "error"), [(False, 0.01), (True, 1e-4)])
def test_steering_adds_to_the_logit_what_was_asked(all_rows, error):
    model = train((log := make_log()).data, replace(QUICK, all_rows=all_rows), "cpu")
    vectors, attributes = model.generate(log.data.ads, log.new), log.data.ads.attributes[log.new]
    contexts, shift = log.rows.context[:8], torch.linspace(-2, 2, len(vectors))
    after = steered(model, lines_through(model, vectors, attributes, contexts), attributes, contexts, shift)
    moves = [
        model.predict(after, attributes, rows).logit() - model.predict(vectors, attributes, rows).logit()
        for rows in contexts[:, None].expand(-1, len(vectors), -1)
    ]
    assert torch.stack(moves).mean(0).numpy() == pytest.approx(shift.numpy(), abs=error)
