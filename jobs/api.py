"""What programs may import from `jobs`. Everything else in it is internal."""

from datetime import date

from jobs.errors import GateFailed, PipelineError
from jobs.models.own_ranker import OwnRanker
from jobs.night import Night
from jobs.runner import run_night as _run_night
from jobs.store.delta import read_vectors
from schemas import Settings

__all__ = ["GateFailed", "OwnRanker", "PipelineError", "read_vectors", "run_night"]


def run_night(settings: Settings, ds: str, *, retrain: bool = False) -> None:
    """Runs every step of night `ds`, an ISO date, as `gme run` does."""
    _run_night(Night(settings, date.fromisoformat(ds).isoformat(), retrain))
