"""Short digests that tell whether inputs or settings have changed."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel

from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Source


def fingerprint(*parts: Any) -> str:
    # Defaults are left out, so that a setting added by a later release changes no fingerprint.
    def plain(section: BaseModel) -> Any:
        return section.model_dump(mode="json", exclude_defaults=True)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()[:16]


def mapping_key(settings: Settings) -> str:
    """Changes when the log's stored rows would."""
    log = settings.impressions
    reading = {"columns", "decimal", "delimiter", "encoding", "nulls", "quoted", "where"}
    dialect = log.model_dump(include=reading, exclude_defaults=True) | _whole_numbers(log)
    return fingerprint(log.ad_id, log.time, log.label, log.event_id, settings.log_fields, dialect)


def clicks_key(settings: Settings) -> str:
    """Changes when the stored labels would."""
    if not (clicks := settings.clicks):
        return ""
    return fingerprint(clicks.model_dump(exclude={"path"}, exclude_defaults=True) | _whole_numbers(clicks))


def _whole_numbers(source: Source) -> dict[str, bool]:
    """Count this setting wherever it is written, since stored fingerprints were taken under another default."""
    return source.model_dump(include={"whole_numbers"}, exclude_unset=True)


def model_key(settings: Settings) -> str:
    """Changes when a new model is called for."""
    model = settings.model.model_dump(exclude={"retrain_every_days", "device", "torchrun"}, exclude_defaults=True)
    label = settings.impressions.label or (settings.clicks and settings.clicks.window_days)
    features = (label, settings.context_features, settings.ads.attributes)
    return fingerprint(features, settings.split, settings.graph.neighbors, model)


def step_key(settings: Settings, step: str) -> str:
    """Changes when the step's output would. Later steps inherit it through the manifests' chain."""
    optional = filter(None, (clicks_key(settings), settings.ads.active, settings.split.retire_after_days))
    relevant = {
        "ingest": (mapping_key(settings), settings.ads.attributes, settings.user_features, *optional),
        "split": settings.split,
        "graph": (settings.graph, settings.model.seed),
        "samples": (model_key(settings), settings.row_fields),
        "train": model_key(settings),
        "score": settings.gates.model_dump(include={"max_ad_odds_ratio"}, exclude_defaults=True) or None,
    }
    return fingerprint(relevant.get(step))
