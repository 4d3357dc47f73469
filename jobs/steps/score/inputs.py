"""What the ads' starts follow from, in Spark."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.reading import content_hash
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, NEIGHBORS, WARMUP


class Inputs:
    def __init__(self, night: Night, old: pa.Array) -> None:
        settings, attributes = night.settings, night.settings.ads.coded | night.settings.ads.contents
        self.counts = night.frame(AD_SPLIT).selectExpr("ad_id", "impressions AS _impressions", "clicks AS _clicks")
        self.catalog = night.frame(ADS.with_fields(attributes))
        self.ad = T.StructType([*self.counts.schema, *self.catalog.schema.fields[1:]])
        places = night.spark.createDataFrame(pa.table({"ad_id": old, "_place": np.arange(len(old))}))
        looks = places.join(self.catalog.join(places, "ad_id", "left_semi"), "ad_id", "left").select(
            F.col("ad_id").alias("neighbor_id"), "_place", content_hash(["ad_id", *attributes]).alias("looks")
        )
        edge = F.col("_place") * settings.graph.neighbors + F.col("rank") - 1
        edges = night.frame(NEIGHBORS).join(F.broadcast(looks.persist()), "neighbor_id")
        self.edges = edges.select("ad_id", edge.alias("edge"))  # to the places of the `old` ads
        rows = night.frame(WARMUP.with_fields(settings.context_features))
        self.rows = rows.select("ad_id", F.struct(*map(named, rows.columns)).alias("row"))
        self.parts = [  # hashes that make up an ad's key
            edges.select("ad_id", F.xxhash64("rank", "looks").alias("part")),
            *(each.select("ad_id", content_hash(each.columns).alias("part")) for each in (rows, self.catalog)),
            self.counts.selectExpr("ad_id", "xxhash64(_impressions, _clicks) AS part", "true AS is_live"),
        ]

    def described(self, keys: DataFrame, are_all: bool) -> DataFrame:
        """Those ads, with their `edges` and the struct `ad`."""
        catalog, edges = (x if are_all else x.join(keys, "ad_id", "left_semi") for x in (self.catalog, self.edges))
        lists = edges.groupBy("ad_id").agg(F.collect_list("edge").alias("edges"))
        ads = self.counts.join(keys.withColumnRenamed("key", "_key"), "ad_id").join(catalog, "ad_id", "left")
        ad = F.struct(*map(named, self.ad.names)).alias("ad")
        return ads.select("ad_id", ad, F.col("_key").alias("key")).join(lists, "ad_id", "left")
