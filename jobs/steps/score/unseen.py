"""Checks that the serving model's vocabulary still covers the night's ads and impressions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gme_pipeline.jobs.features.shown import sample_ad_ids
from gme_pipeline.jobs.features.vocabulary import FIRST_KNOWN_CODE, MISSING, UNSEEN
from gme_pipeline.jobs.gates.usual import share_limit, share_limits
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import attributes_of
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.models import training_day_of
from gme_pipeline.schemas.tables import ADS, VECTORS

MOST_ADS = 20_000
MOST_CATEGORY_VALUES = 100  # a field with more is like an ID, of which every day brings new ones
RETRAIN = " For a model that knows the new values, rerun the night with --retrain."


def check_attributes(night: Night, draft: Draft, model: LoadedModel) -> None:
    """Check each attribute's share of unseen values against the catalog that the model was trained with.

    Only ads that are in both catalogs are compared, since new ads may well bring new values.
    """
    catalog_days = [ds for ds in night.warehouse.days(ADS.name) if ds < night.ds]
    if not catalog_days:
        return
    training_day = training_day_of(model.version)
    # If that day's catalog is gone, the next one stands in. If tonight trained the model, the last earlier one does.
    training_night = Night(night.settings, next((ds for ds in catalog_days if ds >= training_day), catalog_days[-1]))
    ingested = night.manifests.get(training_night.ds, "ingest")
    attributes = night.settings.ads.attributes
    stored_attributes = ingested.settings["ads"]["attributes"] if ingested else {}
    if any(stored_attributes.get(name, {}).get("type") != attribute.type for name, attribute in attributes.items()):
        return  # that catalog was read with other settings
    one_in = 1 + finished_manifest(night, "ingest").rows[ADS.name] // MOST_ADS
    ids = sample_ad_ids(night.dataset(ADS), one_in)
    earlier_ids = sample_ad_ids(training_night.dataset(ADS), one_in)
    ids = ids.filter(pc.is_in(ids, earlier_ids))
    if not len(ids):
        return
    before = model.vocabulary.codes_by_field("attribute", attributes_of(training_night, model.vocabulary, ids).numpy())
    after = model.vocabulary.codes_by_field("attribute", attributes_of(night, model.vocabulary, ids).numpy())
    limits = []
    for name, codes in after.items():
        had_value = before[name][:, 0] != MISSING
        if had_value.any():
            usual = float(_unseen_share(before[name][had_value]).mean())
            unseen_count = round(_unseen_share(codes[had_value]).sum())
            total = int(had_value.sum())
            max_rise = night.settings.gates.max_unseen_jump
            limits.append(share_limit(f"share of unseen values of {name}", unseen_count, total, usual, max_rise))
    draft.gate.require(VECTORS, *limits, advice=RETRAIN)


def check_context(night: Night, draft: Draft, model: LoadedModel, rows: pa.Table) -> None:
    """Check the shares of impressions whose context features are missing or unseen.

    A feature that vanishes stops the night. New values only warn: a weekday or a new placement is no fault.
    """
    max_rise = night.settings.gates.max_unseen_jump
    missing_limits = []
    codes = model.vocabulary.codes_by_field("context", model.vocabulary.encode("context", rows))
    for field in model.vocabulary.fields("context"):
        name = field.name
        absent = int((codes[name][:, 0] == MISSING).sum())
        limit_name = f"share of impressions without {name}"
        missing_limits += share_limits(draft.findings, draft.gate.earlier, limit_name, absent, len(rows), max_rise)
        if len(field.values) > MOST_CATEGORY_VALUES and training_day_of(model.version) == night.ds:
            continue  # the model has seen this day's values, so they say nothing of what is usual
        unseen = round(_unseen_share(codes[name]).sum())
        limit_name = f"share of impressions with an unseen {name}"
        for limit in share_limits(draft.findings, draft.gate.earlier, limit_name, unseen, len(rows), max_rise):
            if not limit.holds:
                draft.findings.warn(f"The {limit.name} is {limit.finding}.{RETRAIN}")
    draft.gate.require(VECTORS, *missing_limits)


def _unseen_share(codes: NDArray) -> NDArray:
    """Return the share of each row's values that the vocabulary lacks."""
    unseen = (codes == UNSEEN).sum(1)
    known = (codes >= FIRST_KNOWN_CODE).sum(1)  # the lower codes mean padding, missing or unseen
    return unseen / np.maximum(unseen + known, 1)
