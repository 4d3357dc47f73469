"""Upgrades format 3 to format 4, whose ledgers know each file's times and whose states have the ads' effects."""

from gme_pipeline.jobs.migrations.format_3.ledgers import upgrade_ledgers
from gme_pipeline.jobs.migrations.format_3.states import add_effects, rename_history
from gme_pipeline.jobs.migrations.states import convert_states
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import STORE


def upgrade(night: Night) -> None:
    """Upgrade the ledgers, the states and the history. No stored value changes, and each write can be repeated."""
    upgrade_ledgers(night)
    with night.lock(STORE):
        convert_states(night.warehouse, add_effects)
        rename_history(night.warehouse)
