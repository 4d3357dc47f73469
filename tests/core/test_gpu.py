"""The CUDA path against the CPU's. These need only `gme_core`."""

from dataclasses import replace

import pytest
import torch
from synthetic_log import make_log

from gme_core import BACKBONES, GENERATORS, Model, Recipe, train
from gme_core.training.cuda_graph import CudaGraphStep
from gme_core.training.feature_counts import count_features
from gme_core.training.shards import Shards
from gme_core.training.trainer import Trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
RECIPE = Recipe(generator="gme-r", passes=2)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_graphed_steps_match_the_cpus(backbone):
    data, logits = make_log().data, []
    shards, recipe = Shards(data, data.ads.slot[:120] >= 0), Recipe(backbone=backbone, mixed_precision=False)
    for device in map(torch.device, ("cpu", "cuda")):
        trainer = Trainer(data, recipe, count_features(shards, device), device)
        step = CudaGraphStep(trainer.step, device) if device.type == "cuda" else trainer.step
        for number, batch in enumerate(shards.batches(1024, 0.5, torch.Generator().manual_seed(0), device)):
            trainer.learning_rate.fill_(0.005 / (1 + number))
            step(batch)
        ranker, rows = trainer.frozen().cpu(), data.tasks
        logits.append(ranker.logits(ranker.ad_vectors[rows.ad], data.ads.attributes[rows.ad], rows.context))
    torch.testing.assert_close(*logits, atol=0.01, rtol=0)


def test_training_reaches_the_cpus_quality():
    log = make_log(young=120)
    on_cpu, on_gpu = (log.score(train(log.data, RECIPE, device)) for device in ("cpu", "cuda"))
    assert on_gpu.auc == pytest.approx(on_cpu.auc, abs=0.01)
    assert on_gpu.logloss == pytest.approx(on_cpu.logloss, abs=0.01)


@pytest.mark.parametrize("warm_up", ["bayesian", "gradient"])
@pytest.mark.parametrize("generator", GENERATORS)
def test_a_model_trained_on_the_gpu_answers_alike_on_both(generator, warm_up, tmp_path):
    log, answers = make_log(old=40), []
    train(log.data, replace(RECIPE, generator=generator, warm_up=warm_up), "cuda").save(tmp_path)
    for device in ("cpu", "cuda"):
        model, attributes = Model.load(tmp_path, device), log.data.ads.attributes[log.new]
        prior = model.generate(log.data.ads, log.new)
        warmed = model.warm_up(prior, attributes, log.rows)
        answers.append((prior, model.predict(warmed[log.rows.ad], attributes[log.rows.ad], log.rows.context)))
    torch.testing.assert_close(*answers, atol=2e-3, rtol=0)
