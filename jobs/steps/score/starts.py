"""Every ad's vector before its level is set, from Spark's executors. An ad whose inputs are the same keeps its row."""

import math
from contextlib import ExitStack, suppress
from importlib.metadata import version

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema
from torch import Tensor

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import hadoop_path, literal_paths, named
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import attributes_of, old_ids, positions
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.reading import content_hash
from gme_pipeline.jobs.steps.score.blocks import STARTS, Given, started
from gme_pipeline.jobs.warehouse.states import SCORED, StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, NEIGHBORS, WARMUP

BLOCK_ADS, BLOCK_ROWS = 20_000, 200_000


def write_starts(night: Night, draft: Draft, model: LoadedModel, contexts: Tensor, folder: StateFolder) -> DataFrame:
    """`STARTS`, with the struct `ad` of each one's counts and attributes. The `folder` keeps them for later."""
    settings, spark, old = night.settings, night.spark, old_ids(night)
    codes, slots = attributes_of(night, model.vocabulary, old), positions(old, model.ad_ids)
    options = settings.graph.neighbors, settings.model.rows_per_ad, bool(settings.clicks)
    ads, edges, rows = _inputs(night, old)
    schema = from_arrow_schema(STARTS).add(ads.schema["ad"]).toNullable()
    name = "starts-" + fingerprint(model.version, contexts.tolist(), options, schema.json(), version("gme-pipeline"))

    def read(files: list[str]) -> DataFrame:
        return spark.read.schema(schema).parquet(*literal_paths(files))

    with ExitStack() as stack:
        changed, kept = ads.persist(), spark.createDataFrame([], schema)
        if files := _earlier_files(night, name, stack):
            earlier, both = read(files), ["ad_id", "key"]
            differing = ads.withColumn("is_here", F.lit(True)).join(
                earlier.select(*both, F.lit(True).alias("was_here")), both, "full"
            )
            differing = differing.where("is_here IS NULL OR was_here IS NULL").persist()
            differing.count()  # so that Spark knows how few they are, and broadcasts them
            changed = differing.where("is_here").select(*ads.columns)
            kept = earlier.join(differing.where("was_here").select("ad_id"), "ad_id", "left_anti")
        draft.findings.counts["ads_computed"] = count = changed.count()
        say(f"  computing {count:,} ads on the executors")
        share = count / finished(night, "split").rows[AD_SPLIT.name]
        sizes = count / BLOCK_ADS, min(10 * share, 1) * finished(night, "samples").rows[WARMUP.name] / BLOCK_ROWS
        block = F.pmod(F.xxhash64("ad_id"), F.lit(max(math.ceil(max(sizes)), 1))).alias("block")
        lists = edges.join(changed, "ad_id", "left_semi").groupBy("ad_id").agg(F.collect_list("edge").alias("edges"))
        parts = changed.join(lists, "ad_id", "left"), rows.join(changed, "ad_id", "left_semi")
        tasks = min(math.ceil(max(*sizes, 1)), 64 * spark.sparkContext.defaultParallelism)
        blocks, their_rows = (each.select("*", block).repartition(tasks, "block").groupBy("block") for each in parts)
        shared = spark.sparkContext.broadcast(Given(model, contexts, codes, slots, *options))
        fresh = blocks.cogroup(their_rows).applyInArrow(lambda ads, rows: started(shared, ads, rows), schema)
        fresh.unionByName(kept).write.parquet(hadoop_path(folder.path(name)))
    shared.destroy()
    spark.catalog.clearCache()
    return read(night.warehouse.parquet_files(folder.path(name)))


def _inputs(night: Night, old: pa.Array) -> tuple[DataFrame, DataFrame, DataFrame]:
    """The ads with their keys, their edges to the places of the `old` ads, and their warm-up rows."""
    settings, attributes = night.settings, night.settings.ads.coded | night.settings.ads.contents
    counts = night.frame(AD_SPLIT).select("ad_id", *(F.col(x).alias(f"_{x}") for x in ("impressions", "clicks")))
    catalog = night.frame(ADS.with_fields(attributes))
    places = night.spark.createDataFrame(pa.table({"ad_id": old, "_place": np.arange(len(old))}))
    looks = places.join(catalog, "ad_id", "left").select(
        F.col("ad_id").alias("neighbor_id"), "_place", content_hash(["ad_id", *attributes]).alias("looks")
    )
    edge = F.col("_place") * settings.graph.neighbors + F.col("rank") - 1
    edges = night.frame(NEIGHBORS).join(F.broadcast(looks), "neighbor_id")
    edges = edges.select("ad_id", edge.alias("edge"), F.xxhash64("rank", "looks").alias("part"))
    rows = night.frame(WARMUP.with_fields(settings.context_features))
    rows = rows.select(
        "ad_id", F.struct(*map(named, rows.columns)).alias("row"), content_hash(rows.columns).alias("part")
    )
    parts = edges.select("ad_id", "part").unionByName(rows.select("ad_id", "part"))
    digests = parts.groupBy("ad_id").agg(F.bit_xor("part").alias("_digest"))
    ads = counts.join(catalog, "ad_id", "left")
    described = F.struct(*map(named, ads.columns)).alias("ad"), content_hash([*ads.columns, "_digest"]).alias("key")
    return ads.join(digests, "ad_id", "left").select("ad_id", *described), edges.drop("part"), rows.drop("part")


def _earlier_files(night: Night, name: str, stack: ExitStack) -> list[str]:
    """Of the night's own last run, or of the night before it, unless that is running."""
    warehouse = night.warehouse
    for ds in [ds for ds in warehouse.days(SCORED) if ds <= night.ds][:-3:-1]:
        with suppress(TimeoutError, pa.ArrowInvalid):  # or damaged
            stack.enter_context(warehouse.night_lock(ds, wait=False))
            files = warehouse.parquet_files(f"{warehouse.partition(SCORED, ds)}/{name}")
            if night.manifests.get(ds, "score") and warehouse.row_count(files):
                return files
    return []
