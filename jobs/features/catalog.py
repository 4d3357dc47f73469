"""The catalog's ads that a night made no vector for: the later ones, which came after it, and the ended ones."""

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.sources.mapping import catalog_mapping
from gme_pipeline.jobs.sources.snapshots import creation_time, parse_snapshot
from gme_pipeline.jobs.warehouse.states import StateFolder
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import ADS, INSTANT, LIVENESS_COLUMNS


def no_ads(settings: Settings) -> pa.Table:
    """Return an empty table with the columns that `ads_since` gives."""
    return (
        ADS.with_fields(settings.ads.fields_to_parse).arrow_schema.append(pa.field("_created", INSTANT)).empty_table()
    )


def ads_since(night: Night, files: list[SourceFile], day: str) -> pa.Table:
    """Return the active ads in the catalog's `files` that the night did not list, created by the end of `day`.

    They have their attributes and the time when they were `_created`.
    """
    settings = night.settings
    mapping = catalog_mapping(settings)
    rows, _, warnings, _ = parse_snapshot(night.spark, mapping, files, day)
    for warning in warnings:
        say(f"  WARNING: {warning}")
    created = creation_time(mapping.time)
    # `_chosen` marks the one row that describes each ID, and `_passes` the ads that meet `ads.active`.
    ads = rows.where("_chosen AND _passes").select(
        F.col("_id").alias("ad_id"), *map(quoted_column, settings.ads.fields_to_parse), created.alias("_created")
    )
    unlisted = ads.join(_listed_ids(night), "ad_id", "left_anti").toArrow()
    rows.unpersist()
    return unlisted.cast(no_ads(settings).schema)


def _listed_ids(night: Night) -> DataFrame:
    """Return the active ads of the catalog that the night's state was made from, or else of the night's table."""
    folder = StateFolder(night.warehouse, night.ds)
    record = folder.record()
    if record and record.night.listed:
        return night.frame(ADS, [folder.path(record.night.listed)])
    return night.frame(ADS.with_columns(*LIVENESS_COLUMNS)).where(F.coalesce("_is_active", F.lit(True)))


def catalog_rows(night: Night, ids: pa.ChunkedArray, later: pa.Table) -> pa.Table:
    """Return the rows of the night's catalog for the ads `ids`, except for those among the `later` ads."""
    table = ADS.with_fields(night.settings.ads.stored).with_columns(*LIVENESS_COLUMNS)
    ad_id = pc.field("ad_id")
    wanted = ad_id.isin(ids.unique()) & ~ad_id.isin(later["ad_id"].combine_chunks())
    return night.dataset(table).to_table(filter=wanted) if len(ids) else table.arrow_schema.empty_table()


def with_ended(night: Night, ids: pa.ChunkedArray, later: pa.Table) -> pa.Table:
    """Return the `later` ads, followed by the night's catalog rows for the other `ids`, with the same columns.

    The `ids` are ads without a vector, so any that the night's catalog has must have ended.
    """
    if not (night.settings.ads.path and night.settings.ads_end):
        return later
    ended = catalog_rows(night, ids, later).select(later.column_names).cast(later.schema)
    return pa.concat_tables([later, ended])
