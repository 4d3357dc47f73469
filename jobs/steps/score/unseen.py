"""Whether the serving model can still read the night's ads and impressions."""

from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gme_pipeline.jobs.features.shown import some_ads
from gme_pipeline.jobs.features.vocabulary import FIRST_CODE, MISSING, UNSEEN, Role, Vocabulary
from gme_pipeline.jobs.gates.usual import share_limit, share_limits
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import attributes_of
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import ADS, VECTORS

MOST_ADS = 20_000
FEW_VALUES = 100  # a field with more is like an ID, of which every day brings new ones
RETRAIN = " For a model that knows the new values, rerun the night with --retrain."


def check_attributes(night: Night, draft: Draft, model: LoadedModel) -> None:
    """Against the same ads in the catalog that the model was trained with. New ads may well bring new values."""
    nights = [ds for ds in night.warehouse.days(ADS.name) if ds < night.ds]
    if not nights:
        return
    then = Night(night.settings, next((ds for ds in nights if ds >= model.version[:10]), nights[-1]))
    ingested, attributes = night.manifests.get(then.ds, "ingest"), night.settings.ads.attributes
    stored = ingested.settings["ads"]["attributes"] if ingested else {}
    if any(stored.get(name, {}).get("type") != each.type for name, each in attributes.items()):
        return  # that catalog was read with other settings
    one_in = 1 + finished_manifest(night, "ingest").rows[ADS.name] // MOST_ADS
    ids, earlier = (some_ads(each.dataset(ADS), one_in) for each in (night, then))
    if not len(ids := ids.filter(pc.is_in(ids, earlier))):
        return
    before, after = (
        _by_field(model.vocabulary, "attribute", attributes_of(each, model.vocabulary, ids).numpy())
        for each in (then, night)
    )
    limits = []
    for name, codes in after.items():
        if (described := before[name][:, 0] != MISSING).any():
            usual = float(_unseen_share(before[name][described]).mean())
            cases, total = round(_unseen_share(codes[described]).sum()), int(described.sum())
            jump = night.settings.gates.max_unseen_jump
            limits.append(share_limit(f"share of unseen values of {name}", cases, total, usual, jump))
    draft.gate.require(VECTORS, *limits, advice=RETRAIN)


def check_context(night: Night, draft: Draft, model: LoadedModel, rows: pa.Table) -> None:
    """A feature that vanishes stops the night. New values only warn: a weekday or a new placement is no fault."""
    jump, missing = night.settings.gates.max_unseen_jump, []
    codes = _by_field(model.vocabulary, "context", model.vocabulary.encode("context", rows))
    for field in model.vocabulary.fields("context"):
        name, history = field.name, (draft.findings, draft.gate.earlier)
        absent = int((codes[name][:, 0] == MISSING).sum())
        missing += share_limits(*history, f"share of impressions without {name}", absent, len(rows), jump)
        if len(field.values) > FEW_VALUES and model.version[:10] == night.ds:
            continue  # the model has seen this day's values, so they say nothing of what is usual
        unseen = round(_unseen_share(codes[name]).sum())
        for limit in share_limits(*history, f"share of impressions with an unseen {name}", unseen, len(rows), jump):
            if not limit.holds:
                draft.findings.warn(f"The {limit.name} is {limit.finding}.{RETRAIN}")
    draft.gate.require(VECTORS, *missing)


def _by_field(vocabulary: Vocabulary, role: Role, codes: NDArray) -> dict[str, NDArray]:
    fields = vocabulary.fields(role)
    ends = accumulate(field.width for field in fields)
    return {field.name: codes[:, end - field.width : end] for field, end in zip(fields, ends, strict=True)}


def _unseen_share(codes: NDArray) -> NDArray:
    """Of each row's values."""
    unseen = (codes == UNSEEN).sum(1)
    return unseen / np.maximum(unseen + (codes >= FIRST_CODE).sum(1), 1)
