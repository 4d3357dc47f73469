"""Opening Delta tables, wherever they lie."""

from deltalake import CommitProperties, DeltaTable

from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.jobs.warehouse.objects import delta_options


def open_table(path: str) -> DeltaTable | None:
    exists = storage_of(path).exists(path) and DeltaTable.is_deltatable(path, delta_options(path))
    return DeltaTable(path, storage_options=delta_options(path)) if exists else None


def in_turn(path: str) -> CommitProperties:
    """For a commit to a table that is open. It fails if another has come since, as one may have if we stalled."""
    storage_of(path).require_turn()
    return CommitProperties(max_commit_retries=0)
