"""Finding the values, and the buckets of numbers, that get an embedding."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.vocabulary import Coding, Role
from gme_pipeline.jobs.frames import named
from gme_pipeline.schemas.sources import Features

BUCKETS = 10
SAMPLE_ROWS = 100_000


def fit_codings(rows: DataFrame, role: Role, features: Features, fewest_rows: int, most_values: int) -> list[Coding]:
    """A value needs `fewest_rows` of `rows`, which are old ads or impressions."""
    key = "ad_id" if role == "attribute" else "draw"
    codings = [
        Coding(role, name, "number", 1, pa.array(bucket_edges(rows, name, key), pa.float64()))
        for name, feature in features.items()
        if feature.type == "number"
    ]
    worded = [name for name, feature in features.items() if feature.type != "number"]
    if not worded:
        return codings
    lists = [named(name) if features[name].is_multivalued else F.array(named(name)) for name in worded]
    counted = (
        rows.select(F.posexplode(F.array(*lists)).alias("field", "values"))
        .select("field", F.size("values").alias("width"), F.explode("values").alias("value"))
        .where(F.col("value").isNotNull())
        .groupBy("field", "value")
        .agg(F.count("*").alias("rows"), F.max("width").alias("width"))
        .where(F.col("rows") >= fewest_rows)
    )
    place = F.row_number().over(Window.partitionBy("field").orderBy(F.desc("rows"), "value"))
    kept = counted.withColumn("place", place).where(F.col("place") <= most_values).toArrow().sort_by("value")
    for at, name in enumerate(worded):
        field = kept.filter(pc.field("field") == at)
        width = pc.max(field["width"]).as_py() or 1
        codings.append(Coding(role, name, features[name].type, width, field["value"].combine_chunks()))
    return codings


def bucket_edges(rows: DataFrame, name: str, key: str) -> list[float]:
    """Each bucket's lower end, the first being minus infinity. None at all if the column is empty.

    The quantiles are those of a sample fixed by the column `key`: Spark's approximate ones would depend
    on how the rows are partitioned.
    """
    known = rows.where(named(name).isNotNull())
    sample = known.orderBy(F.xxhash64(key), named(name)).limit(SAMPLE_ROWS).select(named(name)).toArrow()
    values = sample[0].to_numpy()
    if not len(values):
        return []
    edges = np.quantile(values, np.arange(1, BUCKETS) / BUCKETS, method="higher")
    if (edges == values.min()).any() and (larger := values[values > values.min()]).size:
        edges = np.append(edges, larger.min())  # a mostly zero column still tells zero from the rest
    return [-np.inf, *np.unique(edges[edges > values.min()]).tolist()]
