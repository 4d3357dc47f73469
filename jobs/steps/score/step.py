"""The `score` step."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Rows
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.shown import own_day, shown_rows
from gme_pipeline.jobs.features.storms import storms_of
from gme_pipeline.jobs.gates.daily import named
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.vectors import vector_limits
from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.models.tensors import BATCH_ROWS, numbered, positions
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.opening import opened
from gme_pipeline.jobs.state.stored import saved
from gme_pipeline.jobs.steps.score.drift import judge_drift
from gme_pipeline.jobs.steps.score.unseen import judge_attributes, judge_context
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.states import SCORED, SCORED_SNAPSHOT, StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, VECTORS, WARMED, WARMUP

SAMPLE_ROWS = 20_000  # of the day, for the gates


def run(night: Night, draft: Draft) -> None:
    model = load_model(night, finished(night, "train").model_version)
    split = night.read(AD_SPLIT).sort_by("ad_id")
    ads = model.ads(night, split["ad_id"].combine_chunks())
    which = (ads.slot < 0).nonzero()[:, 0]
    new, attributes = split.take(which.numpy()), ads.attributes[which]
    judge_attributes(night, draft, model)
    cold = model.core.generate(ads, torch.arange(len(ads)))
    generated = cold[which]
    vectors = generated.clone()

    used = torch.zeros(len(new), dtype=torch.int64)
    for rows in _warmup_rows(night, model, new["ad_id"].combine_chunks()):
        chosen, local, counts = rows.ad.unique_consecutive(return_inverse=True, return_counts=True)
        vectors[chosen] = model.core.warm_up(vectors[chosen], attributes[chosen], Rows(local, rows.context, rows.label))
        used[chosen] = counts
    wanted = np.minimum(new["impressions"], night.settings.model.rows_per_ad)
    if night.settings.clicks:  # of the young impressions without a label, any number may be left out
        wanted = np.maximum(np.minimum(wanted, used.numpy()), np.minimum(new["clicks"], 1))
    if not np.array_equal(used, wanted):
        raise PipelineError(
            f"The warm-up rows do not cover the new ads of model {model.version}. Run `gme run --date {night.ds}`."
        )
    _calm_storms(night, draft, new["ad_id"].combine_chunks(), generated, vectors)
    draft.write_batches(WARMED, [pa.table({"ad_id": new["ad_id"], "embedding": list_column(vectors.numpy())})])
    not_finite = 0
    if vectors.isfinite().all():  # or else the gate says so
        state = opened(night, model, split, model.core.ad_vectors[ads.slot].index_copy(0, which, vectors), cold)
        vectors, not_finite = state.tensor("embedding", state.places(new["ad_id"])), state.not_finite()
        folder = StateFolder(
            night.warehouse, night.ds, draft.staging.stage(night.warehouse.partition(SCORED, night.ds))
        )
        night.warehouse.storage.write_text(folder.path(SCORED_SNAPSHOT), saved(folder, state).model_dump_json())

    def repeated(value: object) -> pa.Array:
        return pa.repeat(value, len(new))

    table = {
        "ad_id": new["ad_id"],
        "embedding": list_column(vectors.numpy()),
        "source": pc.if_else(used.numpy() > 0, "warmed", "generated"),
        "generator": repeated(model.core.generator_name),
        "model_version": repeated(model.version),
        "impressions": new["impressions"],
        "neighbor_count": (ads.neighbors[which] >= 0).sum(1).numpy(),
        "event_timestamp": repeated(night.settings.end_of_day(night.ds)),
    }
    files = draft.write_batches(VECTORS, [pa.table(table)])
    expected = len(split) - pc.sum(pc.is_in(model.ad_ids, split["ad_id"].combine_chunks())).as_py()
    limits = vector_limits(night.warehouse, files, expected, model.core.ad_vectors.shape[1])
    draft.gate.require(VECTORS, *limits, Limit.exactly("numbers of all ads' states that are not finite", not_finite, 0))
    if sample := [*shown_rows(night, own_day(night), split.select(["ad_id"]), SAMPLE_ROWS)]:
        judge_context(night, draft, model, pa.concat_tables(sample))
        judge_drift(night, draft, model, pa.table(table), pa.concat_tables(sample))
    shown = int(used.count_nonzero())
    draft.findings.model_version, draft.findings.vector_length = model.version, vectors.shape[1]
    draft.findings.counts = {"generated": len(new) - shown, "warmed": shown}


def _calm_storms(night: Night, draft: Draft, ids: pa.Array, generated: Tensor, vectors: Tensor) -> None:
    """Shortens the warm-up of an ad that a storm hit to that of the median other ad."""
    storms = storms_of(night)
    place = positions(pa.array([storm.ad_id for storm in storms], pa.string()), ids)
    if not len(hit := place[place >= 0].unique()):
        return
    moves = vectors - generated
    lengths = moves.norm(dim=1)
    others = lengths.index_fill(0, hit, 0)
    longest = others[others > 0].median().nan_to_num()
    vectors[hit] = generated[hit] + moves[hit] * (longest / lengths[hit, None].clamp(min=1e-12)).clamp(max=1)
    storms = [storm for storm, row in zip(storms, place.tolist(), strict=True) if row >= 0]
    draft.findings.warn(f"After a storm of clicks, warm-up was held to an ordinary ad's length for {named(storms)}.")


def _warmup_rows(night: Night, model: LoadedModel, ids: pa.Array) -> Iterator[Rows]:
    """In batches of whole ads, whose `ad` indexes `ids`."""
    with duck.connect() as connection:
        connection.register("ids", numbered(ids))
        connection.register("warmup", night.dataset(WARMUP.with_fields(night.settings.context_features)))
        ordered = connection.sql("FROM warmup JOIN ids USING (ad_id) ORDER BY _row, draw").to_arrow_reader(BATCH_ROWS)
        pending = ordered.schema.empty_table()
        for batch in ordered:
            pending = pa.concat_tables([pending, pa.table(batch)])
            ad = pending["_row"].to_numpy()
            if whole := int(np.searchsorted(ad, ad[-1])):  # the last ad may go on in the next batch
                yield _as_rows(model, pending[:whole])
                pending = pending[whole:]
        if len(pending):
            yield _as_rows(model, pending)


def _as_rows(model: LoadedModel, rows: pa.Table) -> Rows:
    def tensor(name: str) -> Tensor:
        return torch.tensor(rows[name].to_numpy())

    return Rows(tensor("_row"), model.context(rows), tensor("label").float())
