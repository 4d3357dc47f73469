"""The steps of `gme forget`.

The users' future rows are blocked first. Then they are erased place by place, so a run that was cut short can be
repeated. A trace is a user's ID or one of their private values, which are those that no other user has, such as an
e-mail address. A model is tainted if it learned from the users.
"""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from gme_pipeline.jobs.cli.forget.days import days_of, erase_days
from gme_pipeline.jobs.cli.forget.features import identities
from gme_pipeline.jobs.cli.forget.private_values import private_values
from gme_pipeline.jobs.cli.forget.request import id_feature, requested_ids, traces_of, with_former_fields
from gme_pipeline.jobs.cli.forget.traces import Traces
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.migrations import migrate
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.sources.mapping import TRANSCODED_FOLDER
from gme_pipeline.jobs.steps.report.page import page_path, render_page
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import INGEST, MODELS, REFRESH, STORE, Warehouse
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.manifests import MANIFESTS
from gme_pipeline.jobs.warehouse.models import EXPORTS, RECORD, VOCABULARY_FILE, Models, training_day_of
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.states import PUBLISHED, REFRESH_FAILURE, SCORED, StateFolder
from gme_pipeline.jobs.warehouse.weights import WeightsTable
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import QUARANTINE, SHARDS, TASKS, USERS, VOCABULARY, WARMUP

# What a run has learned from rows that it is about to erase, for the next run if this one is cut short.
UNFINISHED = "forget_unfinished.json"
MOST_LISTED = 5


class Unfinished(BaseModel):
    private: dict[str, set[str]] = {}
    rows_by_day: dict[str, int] = {}


def forget_users(settings: Settings, ids: list[str], file: Path | None, feature: str | None) -> None:
    """Erase the users whose `ids` are given or are in the file. `feature` is the log's feature that holds such IDs."""
    night = Night(settings, settings.today().isoformat())
    warehouse = night.warehouse
    requested = requested_ids(settings, ids, file)
    # Both the given and the normalized IDs are erased, since an earlier release stored IDs as they were written.
    users = {*requested, *requested.values()}
    features = identities(night)
    feature = id_feature(settings, features, feature)
    migrate(settings)
    with night.lock("forget"):
        with night.lock_and_recover(INGEST):
            traces = traces_of(night, users, features, feature)
            reading_night = with_former_fields(night, traces)
            rows_by_day = days_of(reading_night, traces)
            unfinished = _note_unfinished(warehouse, private_values(traces, features), rows_by_day)
            traces = replace(traces, private=unfinished.private)
            first_day = min(unfinished.rows_by_day, default=None)
            forgotten = Forgotten.read(warehouse)
            forgotten.add(settings, feature, features[feature].origin, users)
            forgotten.models = sorted({*forgotten.models, *_models_since(warehouse, first_day)})
            forgotten.write(warehouse)
            erase_days(reading_night, traces, sorted(rows_by_day))
            warehouse.storage.delete(warehouse.path(TRANSCODED_FOLDER))  # it holds copies of source files
        # `gme prune` keeps the state of the last night that it deletes, so a state may have no manifests.
        nights = {*night.manifests.nights(), *warehouse.days(SCORED)}
        changed_files = sum(_erase_night(Night(settings, ds), traces, first_day) for ds in sorted(nights))
        tainted_models = _retire_models(night, traces, first_day)
        changed_files += _erase_published(night, traces)
        warehouse.storage.delete(warehouse.path(UNFINISHED))
    _print_summary(requested, traces, feature, unfinished.rows_by_day, changed_files, tainted_models)


def _note_unfinished(warehouse: Warehouse, private: dict[str, set[str]], rows_by_day: dict[str, int]) -> Unfinished:
    """Merge these findings with those that an interrupted run has left, and store and return the result."""
    path = warehouse.path(UNFINISHED)
    unfinished = warehouse.storage.read_json(path, Unfinished) or Unfinished()
    unfinished.rows_by_day |= rows_by_day
    for name, values in private.items():
        unfinished.private.setdefault(name, set()).update(values)
    warehouse.storage.write_text(path, unfinished.model_dump_json())
    return unfinished


def _print_summary(
    requested: dict[str, str],
    traces: Traces,
    feature: str,
    rows_by_day: dict[str, int],
    changed_files: int,
    tainted_models: set[str],
) -> None:
    unknown = sorted(given for given, stored in requested.items() if traces.found.isdisjoint((given, stored)))
    if found := len(requested) - len(unknown):
        print(
            f"Erased {found:,} of {len(requested):,} users: {sum(rows_by_day.values()):,} rows of "
            f"{len(rows_by_day):,} days, and their traces in {changed_files:,} other files. "
            "Their rows will be passed over from now on."
        )
    if unknown:
        listed = ", ".join(map(repr, unknown[:MOST_LISTED]))
        if len(unknown) > MOST_LISTED:
            listed += ", ..."
        say(
            f"WARNING: nothing that is stored has {listed} as its '{feature}' ({len(unknown):,} of "
            f"{len(requested):,} IDs). Unless they were erased before, check the spelling and --feature. "
            "Any rows that they get will be passed over."
        )
    if not traces.fields:
        say(
            f"WARNING: the stored days no longer have '{feature}', so these users' rows there cannot be told from "
            "others. To drop those rows too, run their nights again with --reload."
        )
    if tainted_models:
        print(
            f"{len(tainted_models):,} models learned from them. "
            "The next night trains another; so does a rerun of the last."
        )


def _models_since(warehouse: Warehouse, first_day: str | None) -> set[str]:
    """Return the models trained from `first_day` on, or none without it. A version starts with its night's date."""
    return {version for version in Models(warehouse).versions() if first_day and training_day_of(version) >= first_day}


def _retire_models(night: Night, traces: Traces, first_day: str | None) -> set[str]:
    """Record the models that learned from the users, so that the next night replaces them, and return those."""
    warehouse = night.warehouse
    with night.lock_and_recover(MODELS):
        tainted_models = _erase_models(warehouse, traces) | _models_since(warehouse, first_day)
    with night.lock(INGEST):  # this lock guards the list of forgotten users
        forgotten = Forgotten.read(warehouse)
        forgotten.models = sorted(tainted_models | {*forgotten.models})
        forgotten.write(warehouse)
    return tainted_models


def _erase_published(night: Night, traces: Traces) -> int:
    """Erase the users from what serves, and return how many files had a trace."""
    warehouse = night.warehouse
    with night.lock_and_recover(REFRESH), night.lock_and_recover(STORE):
        files = sum(traces.erase_below(warehouse.path(folder)) for folder in (PUBLISHED, EXPORTS))
        for ds in warehouse.days(PUBLISHED):
            StateFolder(warehouse, ds).forget_inbox()  # the inbox holds the events that refreshes have read
        store = FeatureStore(warehouse)
        record = store.state(store.nights())
        WeightsTable(warehouse).rewrite(record.latest if record else None)
        if failure := warehouse.storage.read_text(warehouse.path(REFRESH_FAILURE)):
            warehouse.storage.write_text(warehouse.path(REFRESH_FAILURE), traces.redact(failure))
    return files


def _erase_night(night: Night, traces: Traces, first_day: str | None) -> int:
    """Erase the users from one night's tables and manifests, and return how many files had a trace."""
    warehouse = night.warehouse
    ds = night.ds
    with night.lock():
        for step in STEPS:
            Staging(warehouse, step.staging_name(ds)).recover()
        if first_day and first_day <= ds:  # the training samples hold the users' rows in encoded form
            for table in (SHARDS, TASKS):
                warehouse.storage.delete(warehouse.partition(table.name, ds))
        folders = [SCORED, *(table.name for table in (USERS, QUARANTINE, WARMUP, VOCABULARY))]
        files = sum(traces.erase_below(warehouse.partition(folder, ds)) for folder in folders)
        manifest_files = warehouse.storage.sizes(warehouse.partition(MANIFESTS, ds))
        changed_manifests = sum(map(traces.erase_from_messages, manifest_files))
        if changed_manifests:
            warehouse.storage.write_text(page_path(night), render_page(night))
    return files + changed_manifests


def _erase_models(warehouse: Warehouse, traces: Traces) -> set[str]:
    """Erase the users from the models' vocabularies, and return the versions that held one of their values.

    Those models keep serving without the value until they are replaced.
    """
    models = Models(warehouse)
    changed = set()
    for version in models.versions():
        record = models.record(version)
        folder = models.folder(version)
        was_intact = record and models.is_intact(record)
        if traces.erase_below(folder):
            changed.add(version)
            if record and was_intact:  # a model that was damaged before must not pass for intact now
                record.checksums[VOCABULARY_FILE] = models.checksums(folder)[VOCABULARY_FILE]
                warehouse.storage.write_text(f"{folder}/{RECORD}", record.model_dump_json(indent=2))
    return changed
