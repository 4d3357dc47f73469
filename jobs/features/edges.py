"""The neighbor graph as a Spark frame."""

import math
from functools import partial, reduce

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.codings import bucket_edges
from gme_pipeline.jobs.features.regions import regions
from gme_pipeline.jobs.features.search import search
from gme_pipeline.jobs.features.vocabulary import bucket_labels
from gme_pipeline.jobs.frames import named
from gme_pipeline.schemas.settings import Graph
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import NEIGHBORS


def attribute_values(ads: DataFrame, attributes: Features) -> DataFrame:
    """From ads with `_status` and their attributes: `ad_id`, `is_old`, and `values` like `brand=acme`."""
    is_old = F.col("_status") == "old"
    lists = [F.array().cast("array<string>")]
    for name, attribute in attributes.items():
        if attribute.type == "number":
            edges = bucket_edges(ads.where(is_old), name, key="ad_id")
            values = F.array(_bucket(named(name), edges))
        elif attribute.type == "vector":
            values = regions(ads.where(is_old), name)
        else:
            values = named(name) if attribute.is_multivalued else F.array(named(name))
        lists.append(_prefixed(values, name))
    values = F.array_distinct(F.flatten(F.array_compact(F.array(*lists))))
    return ads.select("ad_id", is_old.alias("is_old"), values.alias("values"))


def neighbor_edges(ads: DataFrame, graph: Graph, seed: int, asking: DataFrame | None = None) -> DataFrame:
    """The `neighbors` table, from the result of `attribute_values`: of all those ads, or of the `asking` ones."""
    context = ads.sparkSession.sparkContext
    old, queries = (
        each.where(F.size("values") > 0).withColumn("hash", F.xxhash64(F.lit(seed), "ad_id")).drop("is_old")
        for each in (ads.where("is_old"), ads if asking is None else asking)
    )
    blocks = max(math.ceil(old.count() / graph.block_size), 1)
    queries = queries.repartition(context.defaultParallelism)
    schema = NEIGHBORS.spark_schema.add("tie", "long")
    found = []
    for block in range(blocks):
        members = context.broadcast(old.where(F.pmod("hash", F.lit(blocks)) == block).toArrow())
        found.append(queries.mapInArrow(partial(search, members, graph.neighbors, graph.max_holders), schema))
    edges = reduce(DataFrame.unionByName, found)
    if blocks > 1:
        rank = F.row_number().over(Window.partitionBy("ad_id").orderBy(F.desc("score"), "tie"))
        edges = edges.withColumn("rank", rank).where(F.col("rank") <= graph.neighbors)
    return edges.drop("tie")


def popular_values(ads: DataFrame, max_holders: int) -> dict[str, int]:
    """With their number of old ads: those past `max_holders`, or failing them the most widely held."""
    holders = ads.where("is_old").select(F.explode("values").alias("value")).groupBy("value").count()
    top = holders.orderBy(F.desc("count"), "value").limit(50).collect()
    return {value: count for at, (value, count) in enumerate(top) if at < 5 or count > max_holders}


def _prefixed(values: Column, name: str) -> Column:
    return F.transform(F.array_compact(values), lambda value: F.concat(F.lit(f"{name}="), value))


def _bucket(number: Column, edges: list[float]) -> Column:
    label = F.lit(None).cast("string")
    for lower, text in zip(edges, bucket_labels(edges), strict=True):
        label = F.when(number >= lower, text).otherwise(label)
    return label
