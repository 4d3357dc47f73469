"""`gme prune`: delete old nights, and the models and impressions that no kept night needs."""

from collections.abc import Iterable

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.migrations import migrate_states
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.steps.report.page import REPORTS
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.day_files import FIRST_DAY_FILE, RECORD, REPLACED, Correction
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import INGEST, MODELS, STORE, Warehouse
from gme_pipeline.jobs.warehouse.manifests import MANIFESTS, Manifests
from gme_pipeline.jobs.warehouse.models import EXPORTS, Models, training_day_of
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.states import PUBLISHED, SCORED
from gme_pipeline.jobs.warehouse.weights import WeightsTable
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import (
    AD_EMBEDDINGS,
    CLICK_ORIGINS,
    CLICKS,
    CURRENT,
    DAILY_COUNTS,
    HISTORY,
    IMPRESSIONS,
    LABELS,
    ORIGINS,
    TABLES,
    WEIGHTS,
)

# These tables do not go with a night: they are kept for good, or pruned by rules of their own.
LASTING = (AD_EMBEDDINGS, CURRENT, WEIGHTS, HISTORY, IMPRESSIONS, CLICKS, LABELS, DAILY_COUNTS, ORIGINS, CLICK_ORIGINS)
# The folders that have a partition for each night. `SCORED` holds the state that each night's `score` step made.
# Manifests are deleted first, so that a night is never marked finished without its tables.
NIGHTLY = [MANIFESTS, REPORTS, SCORED, *(table.name for table in TABLES if table not in LASTING)]


def prune_warehouse(settings: Settings, keep_days: int | None, dry_run: bool) -> None:
    """Delete all but the last `keep_days` nights, or with None only the Delta tables' replaced files."""
    migrate_states(settings)
    warehouse = Warehouse(settings.warehouse)
    store = FeatureStore(warehouse)
    if not store.nights():
        raise PipelineError(f"No night is published in {warehouse.root}, so nothing counts as old.")
    if not dry_run:
        _delete_replaced_files(store)
    verb = "Would delete" if dry_run else "Deleted"
    if not keep_days:
        print(f"{verb} the Delta tables' replaced files, and nothing else.")
        return
    first_kept = shift_day(store.nights()[-1], 1 - keep_days)
    deleted_sizes = []

    def delete(paths: Iterable[str]) -> None:
        for path in filter(warehouse.storage.exists, paths):
            deleted_sizes.append(sum(warehouse.storage.sizes(path).values()))
            if dry_run:
                print(path)
            else:
                warehouse.storage.delete(path)

    partitions = {(table, ds) for table in NIGHTLY for ds in warehouse.days(table) if ds < first_kept}
    # A rerun of the first kept night continues the online model from the last state before it.
    last_old_state = max(((table, ds) for table, ds in partitions if table == SCORED), default=None)
    partitions.discard(last_old_state)
    old_nights = sorted({ds for _, ds in partitions})
    for ds in old_nights:
        with warehouse.night_lock(ds):
            delete(warehouse.partition(table, ds) for table in NIGHTLY if (table, ds) in partitions)
            delete(folder for step in STEPS for folder in Staging(warehouse, step.staging_name(ds)).folders())
    with warehouse.lock(STORE):
        old_published_nights = [ds for ds in store.files() if ds < first_kept]
        if not dry_run:
            store.remove(old_published_nights)
            store.sync_tables(settings, store.nights())
        for name in (PUBLISHED, HISTORY.name):  # `PUBLISHED` holds the states that have served
            delete(warehouse.partition(name, ds) for ds in warehouse.days(name) if ds < first_kept)
    with warehouse.lock(MODELS):
        unneeded = _unneeded_models(store, first_kept)
        delete(warehouse.path(folder, version) for folder in (EXPORTS, MODELS) for version in unneeded)
    with warehouse.lock(INGEST):
        Staging(warehouse, INGEST).recover()
        first_day = _first_day_needed(settings, first_kept)
        old_days = [ds for ds in warehouse.days(IMPRESSIONS.name) if ds < first_day]
        if old_days and not dry_run:  # the file tells `ingest` that those days were pruned, and not lost
            warehouse.storage.write_text(warehouse.path(FIRST_DAY_FILE), first_day)
        for table_name in (IMPRESSIONS.name, CLICKS.name, ORIGINS.name, CLICK_ORIGINS.name, REPLACED):
            delete(warehouse.partition(table_name, ds) for ds in warehouse.days(table_name) if ds < first_day)
        delete(_old_corrections(warehouse, first_kept))
    print(
        f"{verb} {len(old_nights)} nights before {first_kept} ({len(old_published_nights)} with "
        f"published vectors) and {len(old_days)} days of impressions: "
        f"{len(deleted_sizes):,} folders, {sum(deleted_sizes) / 1e6:,.1f} MB."
    )


def _delete_replaced_files(store: FeatureStore) -> None:
    """Vacuum the Delta tables. Each keeps a replaced file for as long as a reader may be using it."""
    with store.warehouse.lock(STORE):
        if table := store.table():
            table.vacuum(dry_run=False, full=True)
        Current(store.warehouse).vacuum()
        WeightsTable(store.warehouse).vacuum()


def _old_corrections(warehouse: Warehouse, first_kept: str) -> list[str]:
    """Return the folders of corrections made before `first_kept` was the newest night, whichever day they corrected.

    A correction is a load that took rows out of a stored day. Its folder keeps the earlier rows for `gme restore`.
    """
    records = [path for path in warehouse.storage.sizes(warehouse.path(REPLACED)) if path.endswith(RECORD)]
    folders = [path.rpartition("/")[0] for path in records]
    return [folder for folder in folders if Correction.read(warehouse, folder).night < first_kept]


def _first_day_needed(settings: Settings, first_kept: str) -> str:
    """Return the first day of impressions to keep, or "" to keep them all.

    Without a training window, every model trains on all history. Some earlier days stay in any case, because late
    events are compared with those of the neighboring days.
    """
    window_days = settings.split.window_days
    if not window_days:
        return ""
    earlier_days = max(window_days - 1, 2 * settings.impressions.lateness_days)
    return shift_day(first_kept, -earlier_days)


def _unneeded_models(store: FeatureStore, first_kept: str) -> list[str]:
    """Return all old models but those of the kept nights and the one before them, which a rollback falls back on."""
    models = Models(store.warehouse)
    manifests = Manifests(store.warehouse)
    used = {store.model_version(ds) for ds in store.nights() if ds >= first_kept}
    trainings = [manifests.get(ds, "train") for ds in manifests.nights() if ds >= first_kept]
    used |= {manifest.model_version for manifest in trainings if manifest}
    # A version starts with the date of the night that trained it.
    unused = [version for version in models.versions() if training_day_of(version) < first_kept and version not in used]
    records = {version: models.record(version) for version in unused}
    promoted = [version for version, record in records.items() if record and record.verdict != "rejected"]
    withdrawn = Withdrawals.read(store.warehouse).models
    fallback = [version for version in promoted if version not in withdrawn][-1:]
    return [version for version in unused if version not in fallback]
