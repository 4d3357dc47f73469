"""Upgrades format 2 to format 3, whose states hold the online model. No published row and no model changes."""

from gme_pipeline.jobs.migrations.format_2.snapshots import Converter
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import FORMAT_FILE, STORE, format_stamp
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.states import PUBLISHED, SCORED, SCORED_SNAPSHOT, StateFolder
from gme_pipeline.jobs.warehouse.weights import WeightsTable


def upgrade(night: Night, staging: Staging) -> None:
    """Convert one state at a time. Writing a state's record commits it, so a second run skips those that are done."""
    warehouse = night.warehouse
    with night.lock(STORE):
        for ds in warehouse.days(PUBLISHED):
            folder = StateFolder(warehouse, ds)
            record = folder.record()
            if record and not record.night.weights:
                converter = Converter(folder)
                folder.commit(converter.convert(record.night), converter.convert(record.latest), folder.folder)
        for ds in warehouse.days(SCORED):
            folder = StateFolder(warehouse, ds, warehouse.partition(SCORED, ds))
            old = folder.scored_snapshot()
            if old and not old.weights:
                new = Converter(folder).convert(old)
                warehouse.storage.write_text(folder.path(SCORED_SNAPSHOT), new.model_dump_json())
                for name in old.files - new.files:
                    warehouse.storage.delete(folder.path(name))
        store = FeatureStore(warehouse)
        record = store.state(store.nights())
        if record and record.latest.weights:
            WeightsTable(warehouse).sync_with_record(record.latest)
    warehouse.storage.write_text(warehouse.path(FORMAT_FILE), format_stamp(3))
