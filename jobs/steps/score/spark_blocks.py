"""Embedding a night's ads on Spark's executors.

The ads and their warm-up rows are hashed into blocks, and one call of `VectorMaker.embed` handles each block.
"""

import math
from collections.abc import Iterator

import pyarrow as pa
from pyspark import Broadcast
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.frames import hadoop_path, quoted_column
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.nightly import Blocks
from gme_pipeline.jobs.state.vectors import BLOCK_ADS, BLOCK_ROWS, VectorMaker
from gme_pipeline.jobs.warehouse.models import AD_IDS, Models
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, NEIGHBORS, WARMUP

MOST_TASKS_PER_CORE = 64
# Each row of the output holds one whole block as bytes. These options let the driver read them one at a time.
ONE_BLOCK_PER_ROW_GROUP = {
    "compression": "none",
    "parquet.enable.dictionary": "false",
    "parquet.block.row.count.limit": "1",
    "parquet.column.statistics.enabled": "false",
}


def embed_on_executors(night: Night, maker: VectorMaker, folder: str) -> Blocks:
    """Write the embedded ads into `folder`, and return a function that reads them back one block at a time."""
    spark_context = night.spark.sparkContext
    ad_count = finished_manifest(night, "split").rows[AD_SPLIT.name]
    row_count = finished_manifest(night, "samples").rows[WARMUP.name]
    block_count = math.ceil(max(ad_count / BLOCK_ADS, row_count / BLOCK_ROWS, 1))
    tasks = min(block_count, MOST_TASKS_PER_CORE * spark_context.defaultParallelism)
    block = F.pmod(F.xxhash64("ad_id"), F.lit(block_count)).alias("block")
    # The columns travel in one struct, `row`, so that no feature's name can clash with `block`.
    ads, rows = (
        frame.select(block, F.struct(*map(quoted_column, frame.columns)).alias("row")).repartition(tasks, "block")
        for frame in (_ads_to_embed(night), _warm_up_rows(night, maker))
    )
    shared_maker = spark_context.broadcast(maker)
    ads_and_rows_by_block = ads.groupBy("block").cogroup(rows.groupBy("block"))
    embedded = ads_and_rows_by_block.applyInArrow(
        lambda ads, rows: _embed_block(shared_maker, ads, rows), "embedded binary"
    )
    embedded.write.options(**ONE_BLOCK_PER_ROW_GROUP).parquet(hadoop_path(folder))
    shared_maker.destroy()
    files = night.warehouse.parquet_files(folder)

    def blocks() -> Iterator[pa.Table]:
        for file in files:
            with night.warehouse.parquet(file) as stored:
                for batch in stored.iter_batches(1, use_threads=False):
                    block_bytes = batch[0][0].as_buffer()  # the only value of the only column
                    yield pa.ipc.open_stream(block_bytes).read_all()

    return blocks


def _ads_to_embed(night: Night) -> DataFrame:
    """Return the live ads with their counts, their attributes and their neighbors in order of rank."""
    counts = night.frame(AD_SPLIT).selectExpr("ad_id", "impressions AS _impressions", "clicks AS _clicks")
    catalog = night.frame(ADS.with_fields(night.settings.ads.model_inputs))
    ranked = F.sort_array(F.collect_list(F.struct("rank", "neighbor_id", "weight")))
    edges = night.frame(NEIGHBORS).groupBy("ad_id").agg(ranked.alias("edges"))
    edges = edges.selectExpr("ad_id", "edges.neighbor_id AS _neighbor_ids", "edges.weight AS _edge_weights")
    return counts.join(catalog, "ad_id", "left").join(edges, "ad_id", "left")


def _warm_up_rows(night: Night, maker: VectorMaker) -> DataFrame:
    """Return the warm-up rows, without those of the ads that the model has a trained vector for."""
    rows = night.frame(WARMUP.only("ad_id", "label", "draw").with_fields(night.settings.context_features))
    trained = night.frame(AD_IDS.only("ad_id"), [Models(night.warehouse).ad_ids_file(maker.model.version)])
    return rows.join(trained, "ad_id", "left_anti")


def _embed_block(maker: "Broadcast[VectorMaker]", ads: pa.Table, rows: pa.Table) -> pa.Table:
    """Embed one block, and return it as the bytes of an Arrow stream. Spark would be far slower with list columns."""
    streams = []
    if ads:
        warm_up_rows = pa.Table.from_struct_array(rows["row"]) if rows else None
        block = maker.value.embed(pa.Table.from_struct_array(ads["row"]).sort_by("ad_id"), warm_up_rows)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, block.schema) as stream:
            stream.write_table(block)
        streams.append(sink.getvalue().to_pybytes())
    return pa.table({"embedded": pa.array(streams, pa.binary())})
