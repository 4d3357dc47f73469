"""Scoring a night of any number of ads. The driver holds only those of the recent rows, whose levels hang together."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema
from torch import Tensor

from gme_core.state.cells import Cells
from gme_core.state.steering import lines_through
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.features.shown import completed_rows, drawn, joined, rows_table
from gme_pipeline.jobs.features.storms import storms_of
from gme_pipeline.jobs.frames import hadoop_path
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import tensor_of
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.opening import (
    MOST_RECENT_ROWS,
    Starts,
    leveled,
    recent_slices,
    typical_contexts,
    without_storms,
)
from gme_pipeline.jobs.state.record import COLUMNS, KEYS, State
from gme_pipeline.jobs.state.stored import BLOCK_ADS, saved_with_rest
from gme_pipeline.jobs.steps.score.blocks import PACKED, TALLIES, lines_in, rested
from gme_pipeline.jobs.steps.score.scored import Scored
from gme_pipeline.jobs.steps.score.starts import write_starts
from gme_pipeline.jobs.steps.score.warming import calmed, not_covered, storms_among
from gme_pipeline.jobs.warehouse.history import Slice, paths_of
from gme_pipeline.jobs.warehouse.states import StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, VECTORS

NEW_ADS = ["ad_id", "embedding", "start", "impressions", "source", *TALLIES.names]
BLOCK_BY_BLOCK = {  # so that the driver reads one at a time
    "compression": "none",
    "parquet.enable.dictionary": "false",
    "parquet.block.row.count.limit": "1",
    "parquet.column.statistics.enabled": "false",
}


def score(night: Night, draft: Draft, model: LoadedModel, folder: StateFolder) -> Scored:
    slices, earlier = recent_slices(night)
    recent = _recent_rows(night, slices)
    contexts = typical_contexts(model, recent)
    starts = write_starts(night, draft, model, contexts, folder)
    tallies = "NOT is_trained", "NOT is_covered", "NOT moved < double('inf')"
    [(count, expected, uncovered, wild)] = starts.agg(F.count("*"), *(F.count_if(F.expr(x)) for x in tallies)).collect()
    if uncovered:
        raise not_covered(night, model)
    everyone = Limit.exactly("ads scored", count, finished(night, "split").rows[AD_SPLIT.name])
    limits = everyone, Limit.exactly("vectors with numbers that are not finite", wild, 0)
    if not all(limit.holds for limit in limits):  # else later, so that the gates' libraries and the fit never add up
        draft.gate.require(VECTORS, *limits)

    older = night.counts(earlier).select("ad_id", F.lit(True).alias("is_older")).distinct()
    starts = starts.join(older, "ad_id", "left").fillna({"is_older": False})
    first = [] if len(recent) else starts.agg(F.min("ad_id")).collect()[0]  # a state needs an ad
    others = pa.array([*first, *(storm.ad_id for storm in storms_of(night))], pa.string())
    ids = pa.concat_arrays([recent["ad_id"].unique(), others]).unique()
    held = F.broadcast(night.spark.createDataFrame(pa.table({"ad_id": ids})))
    own = starts.join(held, "ad_id", "left_semi").toArrow().sort_by("ad_id")
    say(f"  fitting the levels of {len(own):,} ads")
    state = leveled(night, model, _starts_in(night, draft, model, own, starts, contexts), recent)
    shown = joined(state.ads, "ad_id", own.select(["ad_id", *TALLIES.names]), "ad_id")
    del own, recent
    pa.default_memory_pool().release_unused()
    draft.gate.require(VECTORS, *limits)

    say("  setting the other ads' levels")
    files = _write_resting(night, state, starts.join(held, "ad_id", "left_anti"), draft.staging.scratch("resting"))

    def resting(names: list[str]) -> Iterator[pa.Table]:
        for file in files:
            with night.warehouse.parquet(file) as stored:
                for packed in stored.iter_batches(1, columns=["resting"], use_threads=False):
                    yield pa.ipc.open_stream(packed[0][0].as_buffer()).read_all().select(names)

    def new_ads() -> Iterator[pa.Table]:
        for ads in chain(map(pa.table, shown.select(NEW_ADS).to_batches(BLOCK_ADS)), resting(NEW_ADS)):
            yield ads.filter(pc.not_equal(ads["source"], "trained"))

    faults = night.warehouse.files_as(PACKED, files).to_table(["not_finite"])[0]
    not_finite = state.not_finite() + sum(faults.to_pylist())
    snapshot = saved_with_rest(folder, state, resting([*COLUMNS.names, KEYS.name]))
    return Scored(new_ads, expected, snapshot, not_finite, shown["ad_id"].combine_chunks())


def _recent_rows(night: Night, slices: list[Slice]) -> pa.Table:
    table = rows_table(night)
    rows = night.frame(table, paths_of(slices)).join(night.frame(AD_SPLIT), "ad_id", "left_semi")
    count = rows.count()
    sample = rows.where(drawn(count, MOST_RECENT_ROWS)).toArrow().cast(table.arrow_schema)
    return without_storms(night, completed_rows(night, slices, sample, MOST_RECENT_ROWS / max(count, 1)))


def _starts_in(
    night: Night, draft: Draft, model: LoadedModel, own: pa.Table, everyone: DataFrame, contexts: Tensor
) -> Starts:
    codes, lines = tensor_of(own["attributes"]), lines_in(own)
    new = (~tensor_of(own["is_trained"])).nonzero()[:, 0]
    if len(hit := new[storms_among(night, draft, own["ad_id"].take(new.numpy()).combine_chunks())]):
        others = everyone.where("moved > 0 AND NOT is_trained")
        others = others.where(~F.col("ad_id").isin(own["ad_id"].take(hit.numpy()).to_pylist()))
        [(longest,)] = others.selectExpr("percentile_disc(0.5) WITHIN GROUP (ORDER BY moved)").collect()
        vectors = calmed(tensor_of(own["cold"])[hit], lines.start[hit], longest or 0)
        for whole, part in zip(lines, lines_through(model.core, vectors, codes[hit], contexts), strict=True):
            whole[hit] = part
    ads = pa.Table.from_struct_array(own["ad"])
    return Starts(ads, codes, lines, own["cold_logit"].to_numpy().astype(float), own["is_older"].to_numpy())


def _write_resting(night: Night, state: State, starts: DataFrame, folder: str) -> list[str]:
    """The ads that are yet to be shown come last, so that a refresh leaves most blocks of the others alone."""
    levels = replace(state.outlook.levels, cells=Cells.joined())
    shared = night.spark.sparkContext.broadcast(replace(state.outlook, levels=levels, ripening=None))
    rows = starts.drop("cold").mapInArrow(partial(rested, shared, state.as_of, BLOCK_ADS), from_arrow_schema(PACKED))
    rows.write.partitionBy("is_unborn").options(**BLOCK_BY_BLOCK).parquet(hadoop_path(folder))
    shared.destroy()
    return night.warehouse.parquet_files(folder)
