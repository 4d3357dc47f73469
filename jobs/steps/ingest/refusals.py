"""The night's quarantine. A row is in it once, however often its file is read."""

from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.misreads import source_file
from gme_pipeline.jobs.steps.ingest.selection import Selection
from gme_pipeline.schemas.tables import QUARANTINE


def quarantine_rows(rows: DataFrame) -> DataFrame:
    return rows.select(source_file(), F.col("_problem").alias("reason"), F.col("_raw").alias("raw"))


def refused_earlier_tonight(night: Night, selection: Selection) -> list[DataFrame]:
    """A rerun keeps what the night refused in files that it does not judge anew."""
    files, ledger = night.warehouse.files(QUARANTINE, night.ds), selection.ledger
    anew = {f.path for f in selection.to_read if selection.request.remap or f.content not in ledger.contents}
    standing = {each.path for each in ledger.contents.values()}
    return [night.frame(QUARANTINE, files).where(F.col("source_file").isin(sorted(standing - anew)))] if files else []


def without_old_refusals(night: Night, events: DataFrame, standing: list[DataFrame]) -> DataFrame:
    warehouse = night.warehouse
    tonight = warehouse.partition(QUARANTINE.name, night.ds)
    others = [file for file in warehouse.parquet_files(warehouse.path(QUARANTINE.name)) if not file.startswith(tonight)]
    known = reduce(DataFrame.unionByName, standing, night.frame(QUARANTINE, others))
    known = known.select(F.xxhash64("source_file", "raw").alias("_refusal"), F.lit(True).alias("_known")).distinct()
    refusal = F.when(F.col("_raw").isNotNull(), F.xxhash64(source_file(), "_raw")).otherwise(F.col("draw"))
    joined = events.withColumn("_refusal", refusal).join(known, "_refusal", "left")
    return joined.withColumn("_fate", F.when(F.col("_known"), "read_before").otherwise(F.col("_fate")))
