"""Embedding a night's ads in this process, without Spark."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.models.tensors import BATCH_ROWS, with_row_numbers
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.vectors import BLOCK_ADS, BLOCK_ROWS, VectorMaker, with_edges
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, NEIGHBORS, WARMUP


def embed_locally(night: Night, maker: VectorMaker) -> Iterator[pa.Table]:
    """Yield the embedded ads in blocks. Only one block's warm-up rows are in memory at a time."""
    settings = night.settings
    counts = night.read(AD_SPLIT.only("ad_id", "impressions", "clicks")).sort_by("ad_id")
    counts = counts.rename_columns({"impressions": "_impressions", "clicks": "_clicks"})
    catalog = night.read(ADS.with_fields(settings.ads.model_inputs))
    edges = night.read(NEIGHBORS.without("score", "shared"))
    ads = with_edges(left_join(counts, "ad_id", catalog, "ad_id"), edges)

    # A new block begins whenever the running count of ads, or of their warm-up rows, passes a multiple of its limit.
    most_warm_up_rows = np.minimum(ads["_impressions"].to_numpy(), settings.model.rows_per_ad)
    block_of_ad = np.arange(len(ads)) // BLOCK_ADS + most_warm_up_rows.cumsum() // BLOCK_ROWS
    block_starts = np.flatnonzero(np.diff(block_of_ad, prepend=-1)).tolist()
    bounds = [*block_starts, len(ads)]
    with duck.connect() as connection:
        connection.register("ids", with_row_numbers(ads["ad_id"].combine_chunks()))
        connection.register("warmup", night.dataset(WARMUP.with_fields(settings.context_features)))
        batches = connection.sql("FROM warmup JOIN ids USING (ad_id) ORDER BY _row").to_arrow_reader(BATCH_ROWS)
        buffered = batches.schema.empty_table()
        for start, end in pairwise(bounds):
            # `_row` is the row of the impression's ad in `ads`. Read on until an ad of a later block appears.
            while not buffered or buffered["_row"][-1].as_py() < end:
                batch = next(batches, None)
                if not batch:
                    break
                buffered = pa.concat_tables([buffered, pa.table(batch)])
            rows_in_block = int(np.searchsorted(buffered["_row"].to_numpy(), end))
            yield maker.embed(ads[start:end], buffered[:rows_in_block])
            buffered = buffered[rows_in_block:]
