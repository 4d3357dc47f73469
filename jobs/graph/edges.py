"""The Spark jobs that build the neighbor graph.

The earlier ads are those that can be neighbors. One counts by its evidence, which grows with its impressions, times its
recency, which decays with the time since it was last shown.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce

import pyarrow as pa
import pyarrow.dataset as pads
from pyspark import Broadcast
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.graph.rule import GraphRule
from gme_pipeline.jobs.graph.search import CANDIDATE_EDGES
from gme_pipeline.jobs.graph.similarity import Similarity
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import EARLIER_ADS

# One weight for each attribute is learned from the ads with the most evidence. Every earlier ad can be a neighbor.
LEARNING_ADS = 20_000
# An ad with this many clicks, or non-clicks if those are rarer, counts half as much as one whose rate is known.
HALF_EVIDENCE = 5
ADS_AT_ONCE = 10_000  # each has about a hundred candidate edges in memory


def with_evidence(shown: DataFrame) -> DataFrame:
    """Add the column `_evidence`, from 0 to 1, to ads that have `_impressions` and `_clicks`.

    It counts the clicks that an average ad would have had, so that an ad's luck does not make it a neighbor.
    """
    totals = shown.agg(((F.sum("_clicks") + 0.5) / (F.sum("_impressions") + 1)).alias("_rate"))
    information = F.col("_impressions") * F.col("_rate") * (1 - F.col("_rate"))
    evidence = information / (information + HALF_EVIDENCE)
    return shown.crossJoin(F.broadcast(totals)).withColumn("_evidence", evidence).drop("_rate")


def learn_similarity(earlier: DataFrame, attributes: Features) -> Similarity:
    """Learn the attributes' weights from the earlier ads with the highest evidence times recency.

    `earlier` has the ads' attributes, `_impressions`, `_clicks`, `_evidence` and `_recency`.
    """
    strongest = earlier.orderBy(F.desc(F.col("_evidence") * F.col("_recency")), "ad_id").limit(LEARNING_ADS)
    columns = "ad_id", "_impressions", "_clicks", "_recency", *attributes
    return Similarity.learn(attributes, strongest.select(*map(quoted_column, columns)).toArrow())


def earlier_ads(earlier: DataFrame, similarity: Similarity) -> DataFrame:
    """Return the table `earlier_ads`, which describes every ad that can be a neighbor."""
    describe = partial(describe_earlier, similarity)
    return _map_tables(earlier, partial(map, describe), EARLIER_ADS.arrow_schema)


def neighbor_edges(ads: DataFrame, earlier: pads.Dataset, rule: GraphRule) -> DataFrame:
    """Return the table `neighbors` for these rows of a catalog, given the table `earlier_ads`.

    Each block of earlier ads is searched separately, and the results are merged. The column `tie` breaks ties.
    """
    spark = ads.sparkSession
    ads = ads.repartition(spark.sparkContext.defaultParallelism)
    edges_by_block = [
        _map_tables(ads, partial(_search_partition, rule, spark.sparkContext.broadcast(block)), CANDIDATE_EDGES)
        for block in rule.blocks(earlier)
    ]
    if not edges_by_block:
        return spark.createDataFrame(CANDIDATE_EDGES.empty_table()).drop("tie")
    edges = reduce(DataFrame.unionByName, edges_by_block)
    if len(edges_by_block) > 1:
        rank = F.row_number().over(Window.partitionBy("ad_id").orderBy(F.desc("weight"), "tie"))
        edges = edges.withColumn("rank", rank).where(F.col("rank") <= rule.graph.neighbors)
    return edges.drop("tie")


def describe_earlier(similarity: Similarity, ads: pa.Table) -> pa.Table:
    """Return the rows of the table `earlier_ads` for these ads, which have their `_evidence` and `_recency`."""
    described = similarity.describe(ads)
    return described.append_column("evidence", ads["_evidence"]).append_column("recency", ads["_recency"])


def _search_partition(rule: GraphRule, block: "Broadcast[pa.Table]", batches: Iterable[pa.Table]) -> Iterator[pa.Table]:
    search = rule.search(block.value)
    for ads in batches:
        for start in range(0, len(ads), ADS_AT_ONCE):
            yield search.edges(rule.similarity.describe(ads.slice(start, ADS_AT_ONCE)))


def _map_tables(
    ads: DataFrame, function: Callable[[Iterable[pa.Table]], Iterator[pa.Table]], schema: pa.Schema
) -> DataFrame:
    """Apply `function` to each partition. The columns go as one struct, as Spark misreads names with dots here."""

    def on_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        tables = (pa.Table.from_struct_array(batch[0]) for batch in batches if len(batch))
        for table in function(tables):
            yield from table.select(schema.names).cast(schema).to_batches()

    structs = ads.select(F.struct(*map(quoted_column, ads.columns)).alias("ad"))
    return structs.mapInArrow(on_batches, from_arrow_schema(schema))
