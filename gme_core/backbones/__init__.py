"""The networks that turn field embeddings into a logit, by name."""

from collections.abc import Callable

from gme_core.backbones.autoint import AutoInt
from gme_core.backbones.deepfm import DeepFM
from gme_core.backbones.dnn import DNN
from gme_core.backbones.layers import Backbone
from gme_core.backbones.pnn import PNN
from gme_core.backbones.wide_deep import WideDeep

BACKBONES: dict[str, Callable[[int, int], Backbone]] = {
    "dnn": DNN,
    "pnn": PNN,
    "wide-deep": WideDeep,
    "deepfm": DeepFM,
    "autoint": AutoInt,
}
