"""Turning the `model` settings into gme_core's recipe."""

from dataclasses import fields, replace

from gme_core import RECIPES, Recipe
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.sections import ModelSettings


def recipe_of(model: ModelSettings) -> Recipe:
    """Return the named preset of training options, overridden by those that the settings give."""
    given = model.model_dump(include={field.name for field in fields(Recipe)}, exclude_none=True)
    try:
        return replace(RECIPES[model.recipe], **given)
    except ValueError as error:  # its message starts with the option's name
        raise PipelineError(f"model.{error}.") from None
