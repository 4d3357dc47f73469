"""Upgrades format 3 to format 4, whose ledgers know each file's times and whose states have the ads' effects."""

from gme_pipeline.jobs.migrations.format_3.ledgers import upgrade_ledgers
from gme_pipeline.jobs.migrations.format_3.states import rename_history, upgrade_states
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import FORMAT_FILE, STORE, format_stamp
from gme_pipeline.jobs.warehouse.staging import Staging


def upgrade(night: Night, staging: Staging) -> None:
    """Upgrade the ledgers, the states and the history. No stored value changes, and each write can be repeated."""
    upgrade_ledgers(night)
    with night.lock(STORE):
        upgrade_states(night.warehouse)
        rename_history(night.warehouse)
    night.warehouse.storage.write_text(night.warehouse.path(FORMAT_FILE), format_stamp(4))
