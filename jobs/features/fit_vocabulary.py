"""Finding the values, and the buckets of numbers, that get an embedding."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.vocabulary import FieldVocabulary, Role, quantile_edges
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.schemas.sources import Features

SAMPLE_ROWS = 100_000


def fit_vocabularies(
    rows: DataFrame, role: Role, features: Features, fewest_rows: int, most_values: int
) -> list[FieldVocabulary]:
    """Return each feature's vocabulary: a number's buckets, or else its `most_values` commonest values.

    `rows` are old ads for the attributes, and impressions for the context. A value must occur in `fewest_rows` of them.
    If they have a column `_rows`, each counts that many times.
    """
    sampling_key = "ad_id" if role == "attribute" else "draw"
    fitted = [
        FieldVocabulary(
            role, name, "number", width=1, values=pa.array(bucket_edges(rows, name, sampling_key), pa.float64())
        )
        for name, feature in features.items()
        if feature.type == "number"
    ]
    categorical = [name for name, feature in features.items() if feature.type != "number"]
    if not categorical:
        return fitted
    weight = (F.col("_rows") if "_rows" in rows.columns else F.lit(1)).alias("rows")
    stacked = []
    # Each field is named by its index. All are stacked into rows of (field, value), so that one pass counts them.
    # `width` is the length of the list that a value came from.
    single_valued = {
        index: quoted_column(name) for index, name in enumerate(categorical) if not features[name].is_multivalued
    }
    if single_valued:
        fields = rows.select(weight, *(column.alias(str(index)) for index, column in single_valued.items()))
        stacked.append(fields.unpivot("rows", None, "field", "value").withColumn("width", F.lit(1)))
    multivalued = {index: quoted_column(name) for index, name in enumerate(categorical) if index not in single_valued}
    if multivalued:
        columns = (column.cast("array<string>").alias(str(index)) for index, column in multivalued.items())
        fields = rows.select(weight, *columns).unpivot("rows", None, "field", "values")
        stacked.append(
            fields.select("rows", "field", F.explode("values").alias("value"), F.size("values").alias("width"))
        )
    value_counts = (
        reduce(DataFrame.unionByName, stacked)
        .where(F.col("value").isNotNull())
        .groupBy("field", "value")
        .agg(F.sum("rows").alias("rows"), F.max("width").alias("width"))
        .where(F.col("rows") >= fewest_rows)
    )
    frequency_rank = F.row_number().over(Window.partitionBy("field").orderBy(F.desc("rows"), "value"))
    kept = (
        value_counts.withColumn("place", frequency_rank).where(F.col("place") <= most_values).toArrow().sort_by("value")
    )
    for index, name in enumerate(categorical):
        field_values = kept.filter(pc.field("field") == str(index))
        width = pc.max(field_values["width"]).as_py() or 1
        fitted.append(FieldVocabulary(role, name, features[name].type, width, field_values["value"].combine_chunks()))
    return fitted


def bucket_edges(rows: DataFrame, name: str, key: str) -> list[float]:
    """Return the lower ends of a number's buckets.

    The quantiles are those of a sample fixed by the column `key`: Spark's approximate ones would depend
    on how the rows are partitioned.
    """
    known = rows.where(quoted_column(name).isNotNull())
    shuffled = known.orderBy(F.xxhash64(key), quoted_column(name))
    sample = shuffled.limit(SAMPLE_ROWS).select(quoted_column(name)).toArrow()
    return quantile_edges(sample[0].to_numpy())
