"""Upgrades format 1 to format 2, which knows the source file of every stored row. No stored row changes."""

from gme_pipeline.jobs.migrations.format_1.ledger import OldLedger
from gme_pipeline.jobs.migrations.format_1.origins import stage_origins
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import FORMAT_FILE, INGEST, STORE, format_stamp
from gme_pipeline.jobs.warehouse.ledger import LEDGER
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.withdrawals import repair_withdrawals


def upgrade(night: Night) -> None:
    warehouse = night.warehouse
    storage = warehouse.storage
    with night.lock(STORE):
        # This copies the vectors of nights that were rolled back aside, before a rerun can overwrite them.
        repair_withdrawals(warehouse)
    old_ledger = storage.read_json(warehouse.path(LEDGER), OldLedger)
    if old_ledger is None:  # `ingest` rebuilds a lost ledger
        return
    staging = Staging(warehouse, INGEST)
    ledger = stage_origins(night, staging, old_ledger)
    # The version changes in the same commit as the ledger, since this upgrade cannot read the new ledger.
    storage.write_text(staging.stage(warehouse.path(FORMAT_FILE)), format_stamp(2))
    storage.write_text(staging.stage(warehouse.path(LEDGER)), ledger.model_dump_json())
    staging.commit(mark=warehouse.path(FORMAT_FILE))
