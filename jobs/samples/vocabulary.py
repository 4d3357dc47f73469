"""Finding the values that get an embedding."""

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from jobs.errors import PipelineError
from jobs.models.own_ranker import OwnRanker
from jobs.models.vocabulary import Coding, Role, Vocabulary
from jobs.quantiles import bucket_edges
from jobs.spark import named
from schemas.settings import Settings
from schemas.sources import Features


def fit_codings(rows: DataFrame, role: Role, features: Features, fewest_rows: int, most_values: int) -> list[Coding]:
    """A value needs `fewest_rows` of `rows`, which are old ads or their impressions."""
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


def rankers_vocabulary(ranker: OwnRanker, settings: Settings) -> Vocabulary:
    roles: dict[Role, Features] = {"attribute": settings.ads.attributes, "context": settings.context_features}
    declared = {name for features in roles.values() for name in features}
    if differing := sorted(declared ^ ranker.vocabulary.keys()):
        raise PipelineError(
            "The ranker's vocabulary and the settings must name the same features; "
            f"only one has {', '.join(differing)}."
        )
    return Vocabulary(
        [
            Coding(
                role,
                name,
                feature.type,
                feature.max_values if feature.is_multivalued else 1,
                pa.array(ranker.vocabulary[name]).cast(pa.float64() if feature.type == "number" else pa.string()),
            )
            for role, features in roles.items()
            for name, feature in features.items()
        ]
    )
