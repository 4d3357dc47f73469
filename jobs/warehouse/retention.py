"""How far back `gme prune` has left impressions."""

from datetime import date

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.history import FIRST_DAY_FILE
from gme_pipeline.schemas.tables import IMPRESSIONS


def pruned_before(warehouse: Warehouse) -> str | None:
    """The day before which they are deleted. A damaged note of it is rebuilt from the first day that is left."""
    path = warehouse.path(FIRST_DAY_FILE)
    try:
        text = warehouse.storage.read_text(path)
        return None if text is None else date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        if first := min(warehouse.days(IMPRESSIONS.name), default=None):
            warehouse.storage.write_text(path, first)
        return first
