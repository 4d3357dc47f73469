"""ID embeddings for new ads: backbones, generators, meta-learning and warm-up, on plain tensors."""

from gme_core.backbones import BACKBONES
from gme_core.data import MISSING, PADDING, UNSEEN, Ads, Field, Layout, Rows, TooLittleData, TrainingData
from gme_core.evaluation import Evaluation
from gme_core.generators import GENERATORS
from gme_core.generators.base import Blueprint, Generator, Neighborhood
from gme_core.metrics import Scores, intervals, scores
from gme_core.model import Model
from gme_core.ranker import Ranker
from gme_core.recipe import RECIPES, Recipe
from gme_core.training.stages import train
from gme_core.warmup.bayesian import bayesian_warm_up
from gme_core.warmup.gradient import gradient_warm_up

__all__ = [
    "BACKBONES",
    "GENERATORS",
    "MISSING",
    "PADDING",
    "RECIPES",
    "UNSEEN",
    "Ads",
    "Blueprint",
    "Evaluation",
    "Field",
    "Generator",
    "Layout",
    "Model",
    "Neighborhood",
    "Ranker",
    "Recipe",
    "Rows",
    "Scores",
    "TooLittleData",
    "TrainingData",
    "bayesian_warm_up",
    "gradient_warm_up",
    "intervals",
    "scores",
    "train",
]
