"""Turning the `model` settings into gme_core's recipe."""

from dataclasses import fields, replace

from gme_core import RECIPES, Recipe
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.settings import ModelSettings


def recipe_of(model: ModelSettings) -> Recipe:
    given = model.model_dump(include={field.name for field in fields(Recipe)}, exclude_none=True)
    try:
        return replace(RECIPES[model.recipe], **given)
    except ValueError as error:
        raise PipelineError(f"model.{error}.") from None
