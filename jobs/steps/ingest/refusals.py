"""The night's quarantine. A row is in it once, however often its file is read."""

from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.events.selection import Selection
from gme_pipeline.jobs.events.streams import Stream
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.misreads import source_file
from gme_pipeline.schemas.tables import QUARANTINE


def quarantine_rows(rows: DataFrame) -> DataFrame:
    """Return refused rows in the columns of the `quarantine` table."""
    return rows.select(source_file(), F.col("_problem").alias("reason"), F.col("_raw").alias("raw"))


def refused_earlier_tonight(night: Night, selection: Selection) -> list[DataFrame]:
    """Return the rows that an earlier run of this night refused, in files that this run does not check again."""
    files = night.warehouse.files(QUARANTINE, night.ds)
    if not files:
        return []
    ledger = selection.ledger
    # Every row is checked again in a file with new content, and in all files if the parsing settings have changed.
    checked_again = {
        file.path for file in selection.to_read if selection.request.remap or file.content not in ledger.contents
    }
    known_paths = {content.path for content in ledger.contents.values()}
    return [night.frame(QUARANTINE, files).where(F.col("source_file").isin(sorted(known_paths - checked_again)))]


def new_refusals(night: Night, stream: Stream, judged: DataFrame, standing: list[DataFrame] | None) -> DataFrame:
    """Return the late and the quarantined rows, with their reasons.

    `judged` has the load's rows, each with its outcome as `_fate`. `standing` is None unless files were read again.
    Then it has tonight's earlier refusals, and rows that any night has already quarantined are left out.
    """
    lateness_format = f"late: an event of %s arrived on %s, past impressions.lateness_days ({stream.lateness_days})"
    columns = [quoted_column(name) for name in stream.table.without("arrived_ds", "draw").arrow_schema.names]
    # Only a faulty row has a `_problem` and its `_raw` text. For a late row, both are made here.
    reasons = {
        "_problem": F.coalesce("_problem", F.format_string(lateness_format, "ds", "arrived_ds")),
        "_raw": F.coalesce("_raw", F.to_json(F.struct(*columns))),
    }
    refused = judged.where(F.col("_fate").isin("late", "quarantined")).withColumns(reasons)
    if standing is None:
        return refused
    warehouse = night.warehouse
    tonight = warehouse.partition(QUARANTINE.name, night.ds)
    other_nights_files = [
        file for file in warehouse.parquet_files(warehouse.path(QUARANTINE.name)) if not file.startswith(tonight)
    ]
    already_refused = reduce(DataFrame.unionByName, standing, night.frame(QUARANTINE, other_nights_files))
    already_refused = already_refused.select(F.xxhash64("source_file", "raw").alias("_refusal"))
    return refused.withColumn("_refusal", F.xxhash64(source_file(), "_raw")).join(already_refused, "_refusal", "anti")
