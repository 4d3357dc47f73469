"""`gme predict`: add a click probability to each row of a file."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import functions as F

from gme_pipeline.jobs.cli.output_file import convert_output, scratch_folder_in, text_format
from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.catalog import ads_since, no_ads, with_ended
from gme_pipeline.jobs.features.joins import with_users
from gme_pipeline.jobs.frames import hadoop_path
from gme_pipeline.jobs.models.tensors import BATCH_ROWS
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.conditions import is_used
from gme_pipeline.jobs.sources.dialect import dialect_of, fold_name
from gme_pipeline.jobs.sources.listing import snapshot_files
from gme_pipeline.jobs.sources.mapping import ColumnMapping, log_mapping
from gme_pipeline.jobs.sources.misreads import misread_aggregates, name_damaged_file, refuse_misread
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.jobs.sources.times import LATEST
from gme_pipeline.jobs.state.serving import Served
from gme_pipeline.schemas.sources import source_column_of

GIVEN_PREFIX = "_given "  # starts the column name of an ad attribute that was read from the input file


class AttributeLookup:
    """A look-up of the attributes of ads without a vector: from the input file, or else from the catalog."""

    def __init__(self, night: Night, served: Served) -> None:
        self.night = night
        self.served = served
        self.unknown_rows = 0

    def __call__(self, rows: pa.Table) -> pa.Table:
        """Return each row's `ad_id`, with the attributes of at least the ads that have no vector."""
        settings = self.night.settings
        ads = rows.select(["ad_id"])
        unknown = self.served.without_vector(rows["ad_id"])
        self.unknown_rows += len(unknown)
        if not settings.ads.path or not len(unknown):
            return rows.select(["ad_id", *settings.logged_attributes])
        later_and_ended_ads = with_ended(self.night, unknown, self._later_ads)
        listed = left_join(ads, "ad_id", later_and_ended_ads, "ad_id")
        for name in settings.ads.fields_to_parse:
            column = listed[name]
            if GIVEN_PREFIX + name in rows.column_names:
                column = pc.coalesce(rows[GIVEN_PREFIX + name].cast(column.type), column)
            ads = ads.append_column(name, column)
        return ads

    @cached_property
    def _later_ads(self) -> pa.Table:
        """The ads in the newest catalog that the night did not list. `LATEST` is a day far in the future."""
        try:
            return ads_since(self.night, snapshot_files(self.night.settings.ads, "ads", LATEST), LATEST)
        except PipelineError as error:
            say(f"WARNING: the catalog describes no new ad: {error}")
            return no_ads(self.night.settings)


def predict_file(night: Night, input: Path, output: Path, is_current: bool = False) -> None:
    """Score the input by the night's published vectors, or with `is_current` by the table `current`."""
    night = Night(night.settings.on_this_host(), night.ds)
    text_options = text_format(output)
    served = Served.by_current(night) if is_current else Served.by_night(night)
    attributes_of = AttributeLookup(night, served)
    with scratch_folder_in(output.parent) as scratch:
        parsed_files = _parse(night, input.resolve(), scratch / "parsed")
        input_schema = pa.schema(pq.read_schema(parsed_files[0]).field("_original").type)
        if "probability" in input_schema.names:
            raise PipelineError(f"{input} has a column named probability already.")
        schema = input_schema.append(pa.field("probability", pa.float32()))
        scored_file = scratch / "scored"
        count = 0
        with pq.ParquetWriter(scored_file, schema) as writer:
            for rows in _batches(parsed_files):
                columns = [pc.struct_field(rows["_original"], index) for index in range(len(input_schema))]
                columns.append(served.probabilities(rows, attributes_of(rows)).numpy())
                writer.write_table(pa.table(columns, schema=schema))
                count += len(rows)
        if text_options:
            scored_file = convert_output(scored_file, text_options)
        scored_file.replace(output)
    if attributes_of.unknown_rows:
        say(f"Rows of ads without a published vector got a generated one: {attributes_of.unknown_rows:,} of them.")
    say(f"Wrote {count:,} rows to {output}, by model {served.model.version}.")


def _parse(night: Night, input: Path, folder: Path) -> list[Path]:
    """Parse the input into parquet files in the folder, and return those in the input's order.

    Each row has its features, and the input's own columns in the struct `_original`.
    """
    mapping = _mapping_for(night, input)
    rows = read_source(night.spark, mapping, [str(input)], keep_original=True)
    if rows is None:
        raise PipelineError(f"{input} is empty.")
    rows = rows.withColumnRenamed("_id", "ad_id")
    with name_damaged_file():
        # `_uri` is a row's file, and `_problem` says why the row is faulty, if it is.
        file_summaries = (
            rows.groupBy("_uri")
            .agg(F.count("*"), F.count("_problem"), F.min("_problem"), *misread_aggregates())
            .collect()
        )
    for warning in refuse_misread(mapping, file_summaries):
        say(f"WARNING: {warning}")
    for _, total, faulty, example, *_ in file_summaries:
        if 2 * faulty > total:
            raise PipelineError(f"{input} does not read like the log: in {faulty:,} of {total:,} rows, {example}.")
        if faulty:
            say(f"WARNING: faulty rows are scored with what they have: {faulty:,} of them. Such as: {example}.")
    with_users(night, rows).orderBy("_position").write.parquet(hadoop_path(str(folder)))
    return sorted(folder.glob("*.parquet"))


def _mapping_for(night: Night, input: Path) -> ColumnMapping:
    """Return the log's column mapping, adapted to the input file.

    If the file has a header that names the ad's ID, the log's settings `columns` and `delimiter` are ignored, and any
    ad attributes that the header names are read too.
    """
    settings = night.settings
    features = settings.logged_attributes | settings.row_fields
    mapping = ColumnMapping("impressions", settings.impressions, settings.impressions.ad_id, features)
    mapping = replace(mapping, shared_folder=log_mapping(settings).shared_folder)
    source_with_header = mapping.source.model_copy(update={"columns": None, "delimiter": None})
    dialect = dialect_of(str(input), source_with_header, mapping.columns)
    if dialect and any(is_used(name, mapping.id) for name in dialect.columns):
        mapping = replace(mapping, source=source_with_header)
        columns = {*map(fold_name, dialect.columns)}
        attributes = settings.ads.fields_to_parse if settings.ads.path else {}
        given = {}
        for name, attribute in attributes.items():
            column = source_column_of(name, attribute)
            if column is not None and fold_name(column) in columns and name not in mapping.features:
                given[GIVEN_PREFIX + name] = attribute.model_copy(update={"column": column})
        return replace(mapping, features=mapping.features | given)
    return mapping


def _batches(files: list[Path]) -> Iterator[pa.Table]:
    for file in files:
        yield from map(pa.table, pq.ParquetFile(file).iter_batches(BATCH_ROWS))
