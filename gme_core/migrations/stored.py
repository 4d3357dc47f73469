"""Reading a stored model of any format."""

from typing import Any

from torch import Tensor

from gme_core.data import Layout
from gme_core.migrations.wide_component import PREFIX, BlendedRanker
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe


def stored_recipe(stored: dict[str, Any]) -> Recipe:
    """Return the `Recipe` for the training settings that were stored with a model.

    Model format 1 had neither `all_rows` nor `levels`, which apply the online model's weights. It worked as if both
    were off.
    """
    return Recipe(**{"all_rows": False, "levels": False, **stored})


def ranker_for(weights: dict[str, Tensor], layout: Layout, recipe: Recipe) -> BackboneRanker:
    """Return a ranker that the stored `weights` can be loaded into."""
    old_ads = len(weights["ranker.ad_vectors"])
    has_wide_component = any(name.startswith(PREFIX) for name in weights)
    if has_wide_component:
        return BlendedRanker(layout, old_ads, recipe, weights)
    return BackboneRanker(layout, old_ads, recipe)
