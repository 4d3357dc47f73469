"""`gme prune`."""

from collections.abc import Iterable

from jobs.days import shifted
from jobs.errors import PipelineError
from jobs.models.records import MODELS, Models
from jobs.night import Night
from jobs.report.page import REPORTS
from jobs.steps import STEPS
from jobs.store.delta import STORE, FeatureStore
from jobs.store.feast_sync import sync_feast
from jobs.warehouse.files import Warehouse
from jobs.warehouse.history import FIRST_DAY_FILE, INGEST
from jobs.warehouse.manifests import MANIFESTS, Manifests
from jobs.warehouse.staging import Staging
from jobs.warehouse.withdrawals import Withdrawals
from schemas import Settings
from schemas.tables import AD_EMBEDDINGS, DAILY_COUNTS, IMPRESSIONS, TABLES

# Manifests go first, so that a night is never marked finished without its tables.
NIGHTLY = [
    MANIFESTS,
    REPORTS,
    *(each.name for each in TABLES if each not in (AD_EMBEDDINGS, IMPRESSIONS, DAILY_COUNTS)),
]


def prune_warehouse(settings: Settings, keep_days: int, dry_run: bool) -> None:
    warehouse = Warehouse(settings.warehouse)
    store, sizes = FeatureStore(warehouse), []
    if not store.nights():
        raise PipelineError(f"No night is published in {warehouse.root}, so nothing counts as old.")
    first_kept = shifted(store.nights()[-1], 1 - keep_days)

    def delete(paths: Iterable[str]) -> None:
        for path in filter(warehouse.exists, paths):
            sizes.append(sum(warehouse.sizes(path).values()))
            (print if dry_run else warehouse.delete)(path)

    old = sorted({ds for table in NIGHTLY for ds in warehouse.days(table) if ds < first_kept})
    for ds in old:
        with warehouse.lock(Night(settings, ds).lock_name):
            delete(warehouse.partition(table, ds) for table in NIGHTLY)
            delete(Staging(warehouse, f"{ds}-{step.name}").folder for step in STEPS)
    with warehouse.lock(STORE):
        unpublished = [ds for ds in store.files() if ds < first_kept]
        if not dry_run and (table := store.table()):
            table.vacuum(dry_run=False)  # files replaced over a week ago, which no reader can be using
            store.remove(unpublished)
            sync_feast(settings, store, store.nights())
    with warehouse.lock(MODELS):
        delete(map(Models(warehouse).folder, _unneeded_models(store, first_kept)))
    with warehouse.lock(INGEST):
        Staging(warehouse, INGEST).settle()
        first_day = _first_day_needed(settings, first_kept)
        days = [ds for ds in warehouse.days(IMPRESSIONS.name) if ds < first_day]
        if days and not dry_run:
            warehouse.write_text(warehouse.path(FIRST_DAY_FILE), first_day)
        delete(warehouse.partition(IMPRESSIONS.name, ds) for ds in days)
    print(
        f"{'Would delete' if dry_run else 'Deleted'} {len(old)} nights before {first_kept} ({len(unpublished)} with "
        f"published vectors) and {len(days)} days of impressions: {len(sizes):,} folders, {sum(sizes) / 1e6:,.1f} MB."
    )


def _first_day_needed(settings: Settings, first_kept: str) -> str:
    """Without a window, every model trains on all history. Late events are compared with their neighbors."""
    window = settings.split.window_days
    return shifted(first_kept, -max(window - 1, 2 * settings.impressions.lateness_days)) if window else ""


def _unneeded_models(store: FeatureStore, first_kept: str) -> list[str]:
    """Needed are the kept nights' models, and the one before them, which a rollback falls back on."""
    models, manifests = Models(store.warehouse), Manifests(store.warehouse)
    used = {store.model_version(ds) for ds in store.nights() if ds >= first_kept}
    used |= {
        each.model_version for ds in manifests.nights() if ds >= first_kept and (each := manifests.get(ds, "train"))
    }
    unused = [version for version in models.versions() if version[:10] < first_kept and version not in used]
    promoted = [version for version in unused if (record := models.record(version)) and record.verdict != "rejected"]
    withdrawn = Withdrawals.read(store.warehouse).models
    fallback = [version for version in promoted if version not in withdrawn][-1:]
    return [version for version in unused if version not in fallback]
