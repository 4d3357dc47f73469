"""Scoring a night of any number of ads. The driver runs the online model, and holds only the ads that were shown."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from gme_core.online.keys import family_of
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.frames import hadoop_path
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.online import OnlineModel
from gme_pipeline.jobs.state.opening import typical_contexts
from gme_pipeline.jobs.state.record import COLUMNS
from gme_pipeline.jobs.state.replay import NightReplay
from gme_pipeline.jobs.state.stored import BLOCK_ADS, save_night
from gme_pipeline.jobs.steps.score.blocks import PACKED, TALLIES, packed_states
from gme_pipeline.jobs.steps.score.scored import Scored
from gme_pipeline.jobs.steps.score.starts import write_starts
from gme_pipeline.jobs.steps.score.warming import not_covered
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
    contexts = typical_contexts(night, model)
    starts = write_starts(night, draft, model, contexts, folder)
    tallies = "NOT is_trained", "NOT is_covered", "NOT is_finite"
    [(count, expected, uncovered, wild)] = starts.agg(F.count("*"), *(F.count_if(F.expr(x)) for x in tallies)).collect()
    if uncovered:
        raise not_covered(night, model)
    everyone = Limit.exactly("ads scored", count, finished(night, "split").rows[AD_SPLIT.name])
    draft.gate.require(VECTORS, everyone, Limit.exactly("vectors with numbers that are not finite", wild, 0))

    priors = starts.where("ad._impressions > 0").select("ad_id", "generated", "prior_logit").toArrow()
    replayed = NightReplay(night, model, contexts, priors).run()
    say("  applying the online model to every ad")
    files = _write_states(night, replayed.online, starts, draft.staging.scratch("states"))

    def blocks(names: list[str]) -> Iterator[pa.Table]:
        for file in files:
            with night.warehouse.parquet(file) as stored:
                for packed in stored.iter_batches(1, columns=["block"], use_threads=False):
                    yield pa.ipc.open_stream(packed[0][0].as_buffer()).read_all().select(names)

    def new_ads() -> Iterator[pa.Table]:
        return (ads.filter(pc.not_equal(ads["source"], "trained")) for ads in blocks(NEW_ADS))

    faults = night.warehouse.files_as(PACKED, files).to_table(["not_finite"])[0]
    snapshot = save_night(night, folder, replayed, blocks(COLUMNS.names))
    return Scored(new_ads, expected, snapshot, sum(faults.to_pylist()), priors["ad_id"].combine_chunks())


def _write_states(night: Night, online: OnlineModel, starts: DataFrame, folder: str) -> list[str]:
    """The active ads come last, so that a refresh leaves most blocks of the others alone."""
    # The executors need none of the context's weights, which are most of them.
    is_of_context = np.array([family.is_of_context for family in online.families])
    weights = online.weights.where(~is_of_context[family_of(online.weights.keys)])
    shared = night.spark.sparkContext.broadcast(
        replace(online, weights=weights, names=online.names.schema.empty_table(), pending=None)
    )
    midnight = night.settings.end_of_day(night.ds)
    rows = starts.mapInArrow(partial(packed_states, shared, midnight, BLOCK_ADS), from_arrow_schema(PACKED))
    rows.write.partitionBy("is_active").options(**BLOCK_BY_BLOCK).parquet(hadoop_path(folder))
    shared.destroy()
    return night.warehouse.parquet_files(folder)
