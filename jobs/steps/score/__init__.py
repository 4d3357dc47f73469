"""The `score` step, which makes a vector for every ad that the night's model has no trained one for."""

from gme_pipeline.jobs.steps.score.step import run

__all__ = ["run"]
