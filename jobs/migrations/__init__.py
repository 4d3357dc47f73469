"""One-time upgrades of a warehouse that an earlier release wrote. All other code knows only the current format."""

import importlib

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import FORMAT_FILE, FORMAT_VERSION, INGEST, format_stamp
from gme_pipeline.schemas import Settings


def migrate(settings: Settings) -> None:
    """Bring the warehouse to the current format, one version at a time.

    The folder `format_N` upgrades from version N, and the new version number is written last.
    So a migration that is killed is either finished or started again by the next call.
    """
    night = Night(settings, ds="")  # an upgrade needs only its warehouse, locks and Spark
    warehouse = night.warehouse
    if warehouse.stored_format() == FORMAT_VERSION:
        return
    with night.lock_and_recover(INGEST) as staging:
        for version in range(warehouse.stored_format(), FORMAT_VERSION):
            say(f"Upgrading {warehouse.root} from format {version} to format {version + 1}.")
            migration = importlib.import_module(f"{__name__}.format_{version}")
            try:
                migration.upgrade(night)
            finally:
                staging.recover()
            warehouse.storage.write_text(warehouse.path(FORMAT_FILE), format_stamp(version + 1))


def migrate_states(settings: Settings) -> None:
    """Prepare the warehouse for a reader of its states. Format 1 has none, and its migration would need Spark."""
    if Night(settings, ds="").warehouse.stored_format() > 1:
        migrate(settings)
