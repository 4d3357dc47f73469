"""Keeping Feast in step with the Delta table, when the settings ask for it."""

from importlib.util import find_spec

from jobs.errors import PipelineError
from jobs.store.delta import FeatureStore
from schemas import Settings


def sync_feast(settings: Settings, store: FeatureStore, nights: list[str]) -> None:
    """`nights` are the published ones. The caller holds the store's lock."""
    if not settings.feast:
        return
    if not find_spec("feast"):
        raise PipelineError("The `feast` setting needs the feast extra: pip install 'feast[duckdb,redis]'.")
    from jobs.store.feast_repo import FeastRepo

    FeastRepo(settings, store).sync(nights)
