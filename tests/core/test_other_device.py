"""Mistakes of device, found without a GPU. Graph capture, pinned memory and NCCL are beyond it."""

import sys
from pathlib import Path

import pytest
from processes import output_of

SCRIPT = """
import tempfile
from pathlib import Path
import pytest, torch
from other_device import DEVICE, Arrival, Construction
from synthetic_log import make_log
from gme_core import BACKBONES, GENERATORS, Model, Recipe, train
from gme_core.training import backbone, prior
from gme_core.training.trainer import Trainer

log, backbone.FEWEST_STEPS_PER_PASS, prior.MOST_MOVES = make_log(old=40), 2, 1
small = {"passes": 1, "batch_size": 4096, "meta_steps": 2, "mixed_precision": False}
recipes = [Recipe(backbone=b, generator=g, **small) for b, g in zip([*BACKBONES] * 2, GENERATORS)]
with Construction(), Arrival():
    for recipe in [*recipes, Recipe(warm_up="gradient", cold_aware=False, generator="gme-a", **small)]:
        model, attributes = train(log.data, recipe, str(DEVICE)), log.data.ads.attributes[log.new]
        assert model.ranker.ad_vectors.device == DEVICE
        with tempfile.TemporaryDirectory() as folder:
            model.save(Path(folder))
            answers = []
            for each in (model, Model.load(Path(folder), "cpu")):
                warmed = each.warm_up(each.generate(log.data.ads, log.new), attributes, log.rows)
                answers.append(each.predict(warmed[log.rows.ad], attributes[log.rows.ad], log.rows.context))
        torch.testing.assert_close(*answers, atol=2e-3, rtol=0)
    Trainer.popularity_effect = lambda self, ad: torch.zeros(len(ad), 1) * self.trend
    with pytest.raises(RuntimeError, match="two devices"):
        train(log.data, recipes[0], str(DEVICE))
print(len(recipes))
"""


@pytest.mark.slow
def test_every_backbone_and_generator_trains_and_serves_on_another_device_where_a_stray_tensor_fails():
    assert output_of(sys.executable, "-c", SCRIPT, cwd=Path(__file__).parent).split() == ["7"]
