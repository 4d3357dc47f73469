"""Every ad's vector before the online model moves it, from Spark's executors. An unchanged ad keeps its row.

The rows are in two layers. `BASE` is from the last full pass, and its files are handed on from night to night
as they are. `RECENT` has the ads that differ from it.
"""

import math
from contextlib import ExitStack, suppress
from functools import partial, reduce
from importlib.metadata import version

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema
from torch import Tensor

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import hadoop_path, literal_paths
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import attributes_of, old_ids, positions
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.score.blocks import STARTS, Given, started
from gme_pipeline.jobs.steps.score.inputs import Inputs
from gme_pipeline.jobs.steps.score.warming import Coverage
from gme_pipeline.jobs.warehouse.states import SCORED, StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, WARMUP

BLOCK_ADS, BLOCK_ROWS = 20_000, 200_000
BASE, RECENT = "base", "recent"
MOST_RECENT = 0.2  # of the ads; past it, all rows are written as a new base


def write_starts(night: Night, draft: Draft, model: LoadedModel, contexts: Tensor, folder: StateFolder) -> DataFrame:
    """`STARTS`, with the struct `ad` of each one's counts and attributes. The `folder` keeps them for later."""
    settings, spark, old = night.settings, night.spark, old_ids(night)
    codes, slots = attributes_of(night, model.vocabulary, old), positions(old, model.ad_ids)
    coverage = Coverage.of(night)
    options = settings.graph.neighbors, coverage.rows_per_ad, coverage.are_counts_exact
    inputs = Inputs(night, old)
    schema = from_arrow_schema(STARTS).add("ad", inputs.ad).toNullable()
    name = "starts-" + fingerprint(model.version, contexts.tolist(), options, schema.json(), version("gme-pipeline"))
    warehouse, total = night.warehouse, finished(night, "split").rows[AD_SPLIT.name]

    def read(files: list[str]) -> DataFrame:
        return spark.read.schema(schema).parquet(*literal_paths(files)) if files else spark.createDataFrame([], schema)

    def written(layer: str, starts: DataFrame) -> DataFrame:
        starts.write.parquet(hadoop_path(path := folder.path(f"{name}/{layer}")))
        return read(warehouse.parquet_files(path))

    with ExitStack() as stack:
        base, recent = _earlier_layers(night, name, stack)
        differing = _differing(inputs.parts, read(base), read(recent)).persist()
        [(apart, count)] = differing.agg(F.count("*"), F.count_if("is_due")).collect()  # so that few are broadcast
        draft.findings.counts["ads_computed"] = count
        say(f"  computing {count:,} ads on the executors")
        changed = differing.where("is_due").select("ad_id", "key")
        parts = inputs.described(changed, count == total), inputs.rows.join(changed, "ad_id", "left_semi")
        rows = min(10 * count / total, 1) * finished(night, "samples").rows[WARMUP.name]  # changed ads have more
        sizes = count / BLOCK_ADS, rows / BLOCK_ROWS
        block = F.pmod(F.xxhash64("ad_id"), F.lit(max(math.ceil(max(sizes)), 1))).alias("block")
        tasks = min(math.ceil(max(*sizes, 1)), 64 * spark.sparkContext.defaultParallelism)
        blocks, their_rows = (each.select("*", block).repartition(tasks, "block").groupBy("block") for each in parts)
        shared = spark.sparkContext.broadcast(Given(model, contexts, codes, slots, settings.graph.neighbors, coverage))
        fresh = blocks.cogroup(their_rows).applyInArrow(lambda ads, rows: started(shared, ads, rows), schema)
        fresh = fresh.unionByName(read(recent).join(differing.where("is_recent"), "ad_id", "left_semi"))
        if not base or apart > MOST_RECENT * total:
            starts = written(BASE, fresh.unionByName(read(base).join(differing, "ad_id", "left_anti")))
        else:
            copies = [folder.path(f"{name}/{BASE}/{file.rpartition('/')[2]}") for file in base]
            for file, copy in zip(base, copies, strict=True):
                warehouse.storage.copy(file, copy)
            # Apart from its sources, since the earlier night's files may go.
            differing.select("ad_id").write.parquet(hadoop_path(scratch := draft.staging.scratch("outdated")))
            outdated = night.frame(AD_SPLIT.only("ad_id"), warehouse.parquet_files(scratch))
            starts = written(RECENT, fresh).unionByName(read(copies).join(outdated, "ad_id", "left_anti"))
    shared.destroy()
    spark.catalog.clearCache()
    return starts


def _differing(parts: list[DataFrame], base: DataFrame, recent: DataFrame) -> DataFrame:
    """The ads whose `key` is not the base's. Each `is_recent`, `is_due`, or else is no longer live.

    In one shuffle of narrow rows, where joins would take several.
    """
    stored = base.selectExpr("ad_id", "key AS base"), recent.selectExpr("ad_id", "key AS recent")
    ads = (
        reduce(partial(DataFrame.unionByName, allowMissingColumns=True), [*parts, *stored])
        .groupBy("ad_id")
        .agg(F.bit_xor("part").alias("key"), *(F.max(name).alias(name) for name in ("is_live", "base", "recent")))
        .withColumn("key", F.when(F.col("is_live"), F.col("key")))
    )
    is_live, is_recent = F.col("key").isNotNull(), F.col("key").eqNullSafe(F.col("recent"))
    marks = (is_live & is_recent).alias("is_recent"), (is_live & ~is_recent).alias("is_due")
    return ads.where("NOT key <=> base").select("ad_id", "key", *marks)


def _earlier_layers(night: Night, name: str, stack: ExitStack) -> tuple[list[str], list[str]]:
    """The files of the night's own last run, or of the night before it, unless that is running."""
    warehouse = night.warehouse
    for ds in [ds for ds in warehouse.days(SCORED) if ds <= night.ds][:-3:-1]:
        with suppress(OSError, pa.ArrowInvalid), ExitStack() as lock:  # or damaged
            lock.enter_context(warehouse.night_lock(ds, wait=False))
            folder = f"{warehouse.partition(SCORED, ds)}/{name}"
            base, recent = (warehouse.parquet_files(f"{folder}/{layer}") for layer in (BASE, RECENT))
            if night.manifests.get(ds, "score") and warehouse.row_count(base + recent):
                stack.push(lock.pop_all())
                return base, recent
    return [], []
