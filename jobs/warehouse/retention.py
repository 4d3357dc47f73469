"""The record of how far `gme prune` has deleted impressions."""

from datetime import date

from gme_pipeline.jobs.warehouse.day_files import FIRST_DAY_FILE
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.tables import IMPRESSIONS


def pruned_before(warehouse: Warehouse) -> str | None:
    """Return the day before which impressions are deleted. A damaged record is rebuilt from the first day left."""
    path = warehouse.path(FIRST_DAY_FILE)
    try:
        text = warehouse.storage.read_text(path)
        return None if text is None else date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        if first := min(warehouse.days(IMPRESSIONS.name), default=None):
            warehouse.storage.write_text(path, first)
        return first
