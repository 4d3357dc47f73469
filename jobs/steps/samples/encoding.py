"""Encoding impressions on Spark's executors."""

from collections.abc import Iterable, Iterator
from functools import partial

import pyarrow as pa
from pyspark import Broadcast
from pyspark.sql import DataFrame

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.schemas.tables import SHARDS


def encode_rows(rows: DataFrame, vocabulary: "Broadcast[Vocabulary]") -> DataFrame:
    """Return the impressions as rows of the `samples/shards` table, with their context features as codes."""
    names = rows.columns  # mapInArrow cannot take a name with a dot in it
    plain = rows.toDF(*(f"c{index}" for index in range(len(names))))
    return plain.mapInArrow(partial(_encode_batches, vocabulary, names), SHARDS.spark_schema)


def _encode_batches(
    vocabulary: "Broadcast[Vocabulary]", names: list[str], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        batch = batch.rename_columns(names)
        codes = vocabulary.value.encode("context", pa.table(batch))
        context = list_column(codes)
        yield batch.select(["ad_id", "label", "draw"]).append_column("context", context)
