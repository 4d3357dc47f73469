"""The gate limits whose breach an operator accepted in a refresh. Later refreshes and the night accept them too."""

import json

from gme_pipeline.jobs.warehouse.files import Warehouse

ACCEPTED = "accepted.json"


def read_accepted(warehouse: Warehouse) -> set[str]:
    """Return the limits' names, which include their day. A damaged file reads as empty, so nothing stays accepted."""
    return warehouse.storage.read_json(warehouse.path(ACCEPTED), set[str]) or set()


def add_accepted(warehouse: Warehouse, names: set[str]) -> None:
    """Record these limits as accepted. The caller must hold the lock `REFRESH`."""
    warehouse.storage.write_text(warehouse.path(ACCEPTED), json.dumps(sorted(read_accepted(warehouse) | names)))
