"""The features that describe users, under every name that the warehouse has stored them by."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.schemas.sources import Feature, Sql, origin_of


class Identity(NamedTuple):
    """What identifies a feature across renames: its section of the settings, its source and its type."""

    section: str  # "impressions" or "users"
    origin: str | Sql  # the source's column, or the expression, that it is read from
    type: str


def identities(night: Night) -> dict[str, Identity]:
    """Return the features of the log and of the users' file by name. A name that was reused has its latest meaning."""
    # Start from the features by which users were erased before. If one has been dropped from the settings, and the
    # nights have been run again since, no other record of it is left.
    origins_by_name = Forgotten.read(night.warehouse).origins
    found = {name: Identity("impressions", origins[-1], "category") for name, origins in origins_by_name.items()}
    for settings in _settings_over_time(night):
        users = settings.get("users") or {}
        # The column that joins the log to the users' file is stored like one of the log's features.
        join_key = {users["id"]: {"type": "category", "sql": users.get("id_sql")}} if users else {}
        sections = {"impressions": join_key | settings["impressions"]["features"], "users": users.get("features", {})}
        for section, features in sections.items():
            for name, definition in features.items():
                feature = Feature.model_construct(**definition)
                found[name] = Identity(section, origin_of(name, feature), feature.type)
    return found


def _settings_over_time(night: Night) -> Iterator[dict[str, Any]]:
    """Yield the settings of the stored models and nights, and then today's."""
    models = Models(night.warehouse)
    records = [models.record(version) for version in models.versions()]
    manifests = [night.manifests.get(ds, "ingest") for ds in night.manifests.nights()]
    yield from (record.settings for record in records if record)
    yield from (manifest.settings for manifest in sorted(filter(None, manifests), key=lambda run: run.started_at))
    yield night.settings.without_secrets()
