"""The names that programs may import from `gme_pipeline.jobs`. Everything else in that package is internal."""

from datetime import date
from typing import TYPE_CHECKING

from gme_pipeline.jobs.errors import GateFailed, PipelineError
from gme_pipeline.jobs.migrations import migrate, migrate_states
from gme_pipeline.jobs.models.own_ranker import OwnRanker, forget_rankers
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import run_night as _run_night
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.warehouse.feature_store import read_current, read_vectors
from gme_pipeline.schemas import Settings

if TYPE_CHECKING:
    from gme_pipeline.jobs.state.embedder import Embedder

__all__ = ["GateFailed", "OwnRanker", "PipelineError", "load_embedder", "read_current", "read_vectors", "run_night"]


def run_night(settings: Settings, ds: str, *, retrain: bool = False) -> None:
    """Run every step of night `ds`, an ISO date, as `gme run` does."""
    from gme_pipeline.jobs.runtime.spark import borrowed_session  # readers of vectors need not load Spark

    forget_rankers()  # the user's own ranker may have changed since the last call, so it is loaded again
    with borrowed_session(settings.spark):  # the caller's Spark session, if any, gets its properties back afterwards
        migrate(settings)
        day = date.fromisoformat(ds).isoformat()  # checks the date, and spells it as YYYY-MM-DD
        _run_night(Night(settings, day), Flags(retrain=retrain))


def load_embedder(settings: Settings) -> "Embedder":
    """Load the serving model, whose `vector(attributes)` then gives a new ad's vector without Spark."""
    from gme_pipeline.jobs.state.embedder import Embedder  # imported late, since it loads torch

    migrate_states(settings)
    return Embedder(settings)
