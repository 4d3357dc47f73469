"""Finding the values, and the buckets of numbers, that get an embedding."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.vocabulary import Coding, Role, quantile_edges
from gme_pipeline.jobs.frames import literal_column
from gme_pipeline.schemas.sources import Features

SAMPLE_ROWS = 100_000


def fit_codings(rows: DataFrame, role: Role, features: Features, fewest_rows: int, most_values: int) -> list[Coding]:
    """A value needs `fewest_rows` of `rows`, which are old ads or impressions, or stand for `_rows` of those."""
    key = "ad_id" if role == "attribute" else "draw"
    codings = [
        Coding(role, name, "number", 1, pa.array(bucket_edges(rows, name, key), pa.float64()))
        for name, feature in features.items()
        if feature.type == "number"
    ]
    worded = [name for name, feature in features.items() if feature.type != "number"]
    if not worded:
        return codings
    weight = (F.col("_rows") if "_rows" in rows.columns else F.lit(1)).alias("rows")
    parts = []
    if singles := {at: literal_column(name) for at, name in enumerate(worded) if not features[name].is_multivalued}:
        cells = rows.select(weight, *(cell.alias(str(at)) for at, cell in singles.items()))
        parts.append(cells.unpivot("rows", None, "field", "value").withColumn("width", F.lit(1)))
    if lists := {at: literal_column(name) for at, name in enumerate(worded) if at not in singles}:
        cells = rows.select(weight, *(cell.cast("array<string>").alias(str(at)) for at, cell in lists.items()))
        cells = cells.unpivot("rows", None, "field", "values")
        parts.append(cells.select("rows", "field", F.explode("values").alias("value"), F.size("values").alias("width")))
    counted = (
        reduce(DataFrame.unionByName, parts)
        .where(F.col("value").isNotNull())
        .groupBy("field", "value")
        .agg(F.sum("rows").alias("rows"), F.max("width").alias("width"))
        .where(F.col("rows") >= fewest_rows)
    )
    place = F.row_number().over(Window.partitionBy("field").orderBy(F.desc("rows"), "value"))
    kept = counted.withColumn("place", place).where(F.col("place") <= most_values).toArrow().sort_by("value")
    for at, name in enumerate(worded):
        field = kept.filter(pc.field("field") == str(at))
        width = pc.max(field["width"]).as_py() or 1
        codings.append(Coding(role, name, features[name].type, width, field["value"].combine_chunks()))
    return codings


def bucket_edges(rows: DataFrame, name: str, key: str) -> list[float]:
    """Return the lower ends of a number's buckets.

    The quantiles are those of a sample fixed by the column `key`: Spark's approximate ones would depend
    on how the rows are partitioned.
    """
    known = rows.where(literal_column(name).isNotNull())
    sample = (
        known.orderBy(F.xxhash64(key), literal_column(name)).limit(SAMPLE_ROWS).select(literal_column(name)).toArrow()
    )
    return quantile_edges(sample[0].to_numpy())
