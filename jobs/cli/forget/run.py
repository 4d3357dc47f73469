"""The users are shut out first and then erased, place by place, so a run that was cut short can be repeated."""

from pathlib import Path

from gme_pipeline.jobs.cli.forget.days import days_of, erase_days
from gme_pipeline.jobs.cli.forget.traces import Traces
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.migrations import migrate
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.sources.mapping import STAND_INS
from gme_pipeline.jobs.steps.report.page import page_path, render_page
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import INGEST, MODELS, REFRESH, STORE, Warehouse
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.manifests import MANIFESTS
from gme_pipeline.jobs.warehouse.models import EXPORTS, RECORD, VOCABULARY_FILE, Models
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.states import PUBLISHED, REFRESH_FAILURE, SCORED
from gme_pipeline.jobs.warehouse.weights import WeightsTable
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import QUARANTINE, SHARDS, TASKS, USERS, VOCABULARY, WARMUP


def forget_users(settings: Settings, ids: list[str], file: Path | None, feature: str | None) -> None:
    night = Night(settings, settings.today().isoformat())
    warehouse, traces = night.warehouse, _traces(night, ids, file, feature)
    migrate(settings)
    with night.lock(INGEST):
        Staging(warehouse, INGEST).settle()
        forgotten, days = Forgotten.read(warehouse), days_of(night, traces)
        for field in traces.fields:
            forgotten.digests[field] = sorted({*forgotten.digests.get(field, []), *map(forgotten.digest, traces.users)})
        forgotten.models = sorted({*forgotten.models, *_models_since(warehouse, days)})
        forgotten.write(warehouse)
        erase_days(night, traces, sorted(days))
        warehouse.storage.delete(warehouse.path(STAND_INS))
    nights = sorted({*night.manifests.nights(), *warehouse.days(SCORED)})  # `prune` leaves one night only its state
    files = sum(_erase_night(Night(settings, ds), traces, min(days, default=None)) for ds in nights)
    with night.lock(MODELS):
        Staging(warehouse, MODELS).settle()
        taught = _erase_models(warehouse, traces) | _models_since(warehouse, days)
    with night.lock(INGEST):  # which guards the list
        forgotten = Forgotten.read(warehouse)
        forgotten.models = sorted(taught | {*forgotten.models})
        forgotten.write(warehouse)
    with night.lock(REFRESH), night.lock(STORE):
        for name in (REFRESH, STORE):
            Staging(warehouse, name).settle()
        files += sum(traces.erase_below(warehouse.path(folder)) for folder in (PUBLISHED, EXPORTS))
        store = FeatureStore(warehouse)
        record = store.state(store.nights())
        WeightsTable(warehouse).rewrite(record.latest if record else None)
        if failure := warehouse.storage.read_text(warehouse.path(REFRESH_FAILURE)):
            warehouse.storage.write_text(warehouse.path(REFRESH_FAILURE), traces.unquoted(failure))
    print(
        f"Erased {len(traces.users):,} users: {sum(days.values()):,} rows of {len(days):,} days, and their traces in "
        f"{files:,} other files. Their rows will be passed over from now on."
    )
    if taught:
        print(f"{len(taught):,} models learned from them. The next night trains another; so does a rerun of the last.")


def _traces(night: Night, ids: list[str], file: Path | None, feature: str | None) -> Traces:
    settings = night.settings
    try:
        lines = file.read_text("utf-8-sig").splitlines() if file else []
    except UnicodeError:
        raise PipelineError(f"{file} is not UTF-8 text. Save it so, with one ID a line.") from None
    if not (users := {each.strip() for each in (*ids, *lines)} - {""}):
        raise PipelineError("Name a user with --user, or a file with one ID a line with --file.")
    columns = {name: each.column or name for name, each in settings.row_fields.items() if each.type == "category"}
    if (feature := feature or (settings.users.id if settings.users else "")) not in columns:
        raise PipelineError(
            f"Give --feature, the log's feature that holds the user's ID: {', '.join(columns) or 'none'}."
        )
    fields = {name for name, column in columns.items() if column == columns[feature]}
    people = settings.users
    in_users_file = people and people.id in fields and str(people.column or people.id_in_log)
    return Traces(night.warehouse, users, fields, {columns[feature], in_users_file or feature})


def _models_since(warehouse: Warehouse, days: dict[str, int]) -> set[str]:
    return {version for version in Models(warehouse).versions() if days and version[:10] >= min(days)}


def _erase_night(night: Night, traces: Traces, first_day: str | None) -> int:
    warehouse, ds = night.warehouse, night.ds
    with night.lock():
        for step in STEPS:
            Staging(warehouse, f"{ds}-{step.name}").settle()
        if first_day and first_day <= ds:  # these hold the users' rows as codes
            for table in (SHARDS, TASKS):
                warehouse.storage.delete(warehouse.partition(table.name, ds))
        folders = [SCORED, *(table.name for table in (USERS, QUARANTINE, WARMUP, VOCABULARY))]
        files = sum(traces.erase_below(warehouse.partition(folder, ds)) for folder in folders)
        if quoting := sum(map(traces.erase_from_messages, warehouse.storage.sizes(warehouse.partition(MANIFESTS, ds)))):
            warehouse.storage.write_text(page_path(night), render_page(night))
    return files + quoting


def _erase_models(warehouse: Warehouse, traces: Traces) -> set[str]:
    """Returns those that named a user. They serve on without the name, until they are replaced."""
    models, named = Models(warehouse), set()
    for version in models.versions():
        record, folder = models.record(version), models.folder(version)
        was_intact = record and models.is_intact(record)
        if traces.erase_below(folder):
            named.add(version)
            if record and was_intact:
                record.checksums[VOCABULARY_FILE] = models.checksums(folder)[VOCABULARY_FILE]
                warehouse.storage.write_text(f"{folder}/{RECORD}", record.model_dump_json(indent=2))
    return named
