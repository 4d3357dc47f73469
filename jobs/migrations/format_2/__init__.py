"""Upgrades format 2 to format 3, whose states hold the online model. No published row and no model changes."""

from gme_pipeline.jobs.migrations.format_2.snapshots import Converter
from gme_pipeline.jobs.migrations.states import convert_states
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE
from gme_pipeline.jobs.warehouse.weights import WeightsTable


def upgrade(night: Night) -> None:
    warehouse = night.warehouse
    with night.lock(STORE):
        convert_states(warehouse, lambda folder, snapshots: [*map(Converter(folder).convert, snapshots)])
        store = FeatureStore(warehouse)
        record = store.state(store.nights())
        if record and record.latest.weights:  # a damaged state was not converted, and has no weights
            WeightsTable(warehouse).sync_to(record.latest)
