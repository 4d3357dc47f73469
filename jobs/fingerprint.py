"""Short digests that tell whether inputs or settings have changed."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel

from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Source


def fingerprint(*parts: Any) -> str:
    """Return a short digest of JSON values and sections of the settings."""

    def to_json(section: BaseModel) -> Any:
        # Defaults are left out, so that a setting added by a later release changes no fingerprint.
        return section.model_dump(mode="json", exclude_defaults=True)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=to_json).encode()).hexdigest()[:16]


def mapping_key(settings: Settings) -> str:
    """Return a digest of the settings that determine the impression log's stored rows."""
    log = settings.impressions
    parsing_options = {"columns", "decimal", "delimiter", "encoding", "nulls", "quoted", "where"}
    parsing = log.model_dump(include=parsing_options, exclude_defaults=True) | _whole_numbers(log)
    return fingerprint(log.ad_id, log.time, log.label, log.event_id, settings.log_fields, parsing)


def clicks_key(settings: Settings) -> str:
    """Return a digest of the settings that determine the stored labels, or "" if there is no click source."""
    clicks = settings.clicks
    if not clicks:
        return ""
    return fingerprint(clicks.model_dump(exclude={"path"}, exclude_defaults=True) | _whole_numbers(clicks))


def _whole_numbers(source: Source) -> dict[str, bool]:
    """Return the `whole_numbers` setting if the user wrote it, even with the default value.

    Its default was once false. Leaving it out when it is unset keeps the fingerprints of that time valid, and writing
    `whole_numbers: true` changes the fingerprint, so that the stored rows are read again.
    """
    return source.model_dump(include={"whole_numbers"}, exclude_unset=True)


def model_key(settings: Settings) -> str:
    """Return a digest of the settings that call for a new model when they change."""
    model = settings.model.model_dump(exclude={"retrain_every_days", "device", "torchrun"}, exclude_defaults=True)
    # Where clicks come in files of their own, it is their attribution window that defines the label.
    label = settings.impressions.label or (settings.clicks and settings.clicks.window_days)
    features = (label, settings.context_features, settings.ads.attributes)
    return fingerprint(features, settings.split, settings.graph.neighbors, model)


def step_key(settings: Settings, step: str) -> str:
    """Return a digest of the settings that determine the step's output.

    Settings that only shape an earlier step are left out, since a step is also stale when its input has changed.
    """
    # These two add nothing by default, so that digests which were stored before those settings existed stay valid.
    optional_ingest_settings = filter(
        None, (clicks_key(settings), settings.ads.active, settings.split.retire_after_days)
    )
    graph_recipe = ["paper"] if settings.model.uses_paper_recipe else []
    settings_by_step = {
        "ingest": (mapping_key(settings), settings.ads.attributes, settings.user_features, *optional_ingest_settings),
        "split": settings.split,
        "graph": (settings.graph, settings.model.seed, *graph_recipe),
        "samples": (model_key(settings), settings.row_fields),
        "train": model_key(settings),
        "score": settings.gates.model_dump(include={"max_ad_odds_ratio"}, exclude_defaults=True) or None,
    }
    return fingerprint(settings_by_step.get(step))  # no setting shapes the other steps
