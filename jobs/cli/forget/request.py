"""Whom `gme forget` was asked to erase, and under which names the warehouse knows them.

A feature's `Identity` is what stays when it is renamed: its section of the settings, its source column and its type.
"""

from pathlib import Path

from gme_pipeline.jobs.cli.forget.features import Identity
from gme_pipeline.jobs.cli.forget.traces import USER_ID, Traces
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.normal_form import normalize
from gme_pipeline.jobs.warehouse.day_files import stored_day_files
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sources import Feature
from gme_pipeline.schemas.tables import IMPRESSIONS


def requested_ids(settings: Settings, ids: list[str], file: Path | None) -> dict[str, str]:
    """Return each ID as it was given, with the form in which the log's reader stores it, such as `12` for `12.0`."""
    try:
        lines = file.read_text("utf-8-sig").splitlines() if file else []
    except UnicodeError:
        raise PipelineError(f"{file} is not UTF-8 text. Save it so, with one ID a line.") from None
    users = {line.strip() for line in (*ids, *lines)} - {""}
    if not users:
        raise PipelineError("Name a user with --user, or a file with one ID a line with --file.")
    return {user: normalize(user, settings.impressions.whole_numbers) or user for user in users}


def id_feature(settings: Settings, features: dict[str, Identity], given: str | None) -> str:
    """Return the name of the feature that holds the IDs. It may be one that the settings no longer have."""
    choices = [name for name, (section, _, kind) in features.items() if (section, kind) == ("impressions", "category")]
    name = given or (settings.users.id if settings.users else "")
    if name not in choices:
        raise PipelineError(
            f"Give --feature, the log's feature that holds the user's ID: {', '.join(choices) or 'none'}."
        )
    return name


def traces_of(night: Night, users: set[str], features: dict[str, Identity], feature: str) -> Traces:
    """Return the users' IDs with every field and column that may hold them. The caller holds the lock `INGEST`."""
    settings = night.settings
    warehouse = night.warehouse
    # These are all the names that the feature has had.
    id_fields = {name for name, identity in features.items() if identity == features[feature]}
    # Of those, the stored days have the ones that are still features of an impression, and may have former ones.
    fields_in_days = id_fields & settings.row_fields.keys()
    if former_names := id_fields - settings.log_fields.keys():
        for day_file in stored_day_files(warehouse, IMPRESSIONS):
            with warehouse.parquet(day_file.path) as file:
                fields_in_days |= former_names.intersection(file.schema_arrow.names)
    source_columns = {str(features[feature].origin)}
    # If this is the feature that joins the log to the users' file, the IDs are also in that file and in its table.
    if settings.users and settings.users.id in id_fields:
        id_fields.add(USER_ID)
        source_columns.add(str(settings.users.id_in_file))
    return Traces(warehouse, users, fields=fields_in_days, id_fields=id_fields, columns=source_columns)


def with_former_fields(night: Night, traces: Traces) -> Night:
    """Return a night that reads the IDs from days that were stored before their feature was renamed or dropped."""
    settings = night.settings
    former_features = dict.fromkeys(traces.fields - settings.log_fields.keys(), Feature(type="category"))
    log = settings.impressions.model_copy(update={"features": settings.impressions.features | former_features})
    return Night(settings.model_copy(update={"impressions": log}), night.ds)
