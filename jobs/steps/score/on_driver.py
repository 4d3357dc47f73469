"""Scoring a night whose ads fit in one process."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import BATCH_ROWS, numbered
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.opening import open_state
from gme_pipeline.jobs.state.stored import save_night
from gme_pipeline.jobs.steps.score.scored import Scored
from gme_pipeline.jobs.steps.score.warming import Coverage, not_covered, warm_up
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.states import StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, WARMUP


def score(night: Night, draft: Draft, model: LoadedModel, folder: StateFolder) -> Scored:
    split = night.read(AD_SPLIT).sort_by("ad_id")
    ads = model.ads(night, ids := split["ad_id"].combine_chunks())
    which = (ads.slot < 0).nonzero()[:, 0]
    new, codes = split.take(which.numpy()), ads.attributes[which]
    cold = model.core.generate(ads, torch.arange(len(ads)))
    warmed, used = cold[which], torch.zeros(len(new), dtype=torch.int64)
    for rows in _warmup_rows(night, new["ad_id"].combine_chunks()):
        warm_up(model, warmed, codes, used, rows)
    counts = used.numpy(), new["impressions"].to_numpy(), new["clicks"].to_numpy()
    if not Coverage.of(night).holds(new["ad_id"].combine_chunks(), *counts).all():
        raise not_covered(night, model)

    vectors, snapshot, not_finite = warmed, None, 0
    if warmed.isfinite().all():
        replayed, state = open_state(
            night, model, split, model.core.ad_vectors[ads.slot].index_copy(0, which, warmed), cold
        )
        vectors, not_finite = state.tensor("embedding", state.places(new["ad_id"])), state.not_finite()
        snapshot = save_night(night, folder, replayed, [state.ads])
    columns = {
        "ad_id": new["ad_id"],
        "embedding": list_column(vectors.numpy()),
        "start": list_column(warmed.numpy()),
        "impressions": new["impressions"],
        "used": used.numpy(),
        "neighbor_count": (ads.neighbors[which] >= 0).sum(1).numpy(),
    }
    expected = len(split) - pc.sum(pc.is_in(model.ad_ids, ids)).as_py()
    return Scored(lambda: [pa.table(columns)], expected, snapshot, not_finite, ids)


def _warmup_rows(night: Night, ids: pa.Array) -> Iterator[pa.Table]:
    """In batches of whole ads, whose `_row` indexes `ids`."""
    with duck.connect() as connection:
        connection.register("ids", numbered(ids))
        connection.register("warmup", night.dataset(WARMUP.with_fields(night.settings.context_features)))
        ordered = connection.sql("FROM warmup JOIN ids USING (ad_id) ORDER BY _row, draw").to_arrow_reader(BATCH_ROWS)
        pending = ordered.schema.empty_table()
        for batch in ordered:
            pending = pa.concat_tables([pending, pa.table(batch)])
            ad = pending["_row"].to_numpy()
            if whole := int(np.searchsorted(ad, ad[-1])):  # the last ad may go on in the next batch
                yield pending[:whole]
                pending = pending[whole:]
        yield from filter(len, [pending])
