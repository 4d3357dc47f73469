"""A stream's stored days: their files as found, and as a load leaves them."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import ClickStream, Stream
from gme_pipeline.jobs.features.counts import daily_counts
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import cast_to_table
from gme_pipeline.jobs.gates.hourly import count_hours
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.file_layout import FileLayout, write_day_files
from gme_pipeline.jobs.warehouse.day_files import DayFile, day_file_name, paths_of, stored_day_files
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.ledger import Hours, Ledger, StoredDay
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import DAILY_COUNTS, ORIGINS

BYTES_AT_ONCE = 50e6  # of stored events whose hours are counted in one query, which would otherwise spill


@dataclass(frozen=True)
class StreamFiles:
    """The stored files of one stream: its events, their daily counts and their origins."""

    stream: Stream
    events: list[DayFile]
    counts: list[DayFile]  # empty for the stream of clicks, which has no daily counts
    origins: list[DayFile]

    @classmethod
    def find(cls, warehouse: Warehouse, stream: Stream) -> "StreamFiles":
        counts = [] if isinstance(stream, ClickStream) else stored_day_files(warehouse, DAILY_COUNTS)
        return cls(
            stream, stored_day_files(warehouse, stream.table), counts, stored_day_files(warehouse, stream.origins)
        )

    def day_digests(self) -> dict[str, str]:
        """Return, for each day, a fingerprint of its files' names and sizes."""
        files = defaultdict(list)
        for table_number, day_files in enumerate((self.events, self.counts, self.origins)):
            for day_file in day_files:
                files[day_file.day].append((table_number, day_file.name, day_file.bytes))
        return {day: fingerprint(sorted(entries)) for day, entries in files.items()}

    def untracked_days(self, warehouse: Warehouse, ledger: Ledger, pruned_before: str) -> set[str]:
        """Return the days from `pruned_before` on whose files are not those that the ledger lists."""
        actual = self.day_digests()
        listed = {day: stored.files for day, stored in ledger.days.items()}
        days = {day for day in actual | listed if day >= pruned_before and actual.get(day) != listed.get(day)}
        for day_file in files_of_days(self.events, days):
            try:
                warehouse.row_count([day_file.path])  # only to see whether the file can be read
            except pa.ArrowInvalid:
                raise PipelineError(
                    f"{day_file.path} is damaged. Delete it and run `gme ingest` again, to read that day from the log."
                ) from None
        return days

    def ledger_days(self, warehouse: Warehouse, days: Collection[str]) -> dict[str, StoredDay]:
        """Return the ledger's entry for each of these days that has any file."""
        hours: dict[str, Hours] = {}
        for day_files in _whole_days(files_of_days(self.events, days)):
            hours |= count_hours(warehouse.dataset(self.stream.table, paths_of(day_files)), self.stream.settings)
        digests = self.day_digests()
        return {day: StoredDay.from_hours(hours.get(day, {}), digests[day]) for day in days if day in digests}

    def record(self, warehouse: Warehouse, ledger: Ledger, days: Collection[str]) -> None:
        """Replace the ledger's entries for these days with what their files now hold."""
        others = {day: stored for day, stored in ledger.days.items() if day not in days}
        ledger.days = others | self.ledger_days(warehouse, days)


def files_of_days(day_files: list[DayFile], days: Collection[str]) -> list[DayFile]:
    return [day_file for day_file in day_files if day_file.day in days]


def _whole_days(day_files: list[DayFile]) -> Iterator[list[DayFile]]:
    """Yield the day files in groups of whole days, each of which ends once it has `BYTES_AT_ONCE`."""
    group: list[DayFile] = []
    for _, files_of_day in groupby(sorted(day_files, key=attrgetter("day")), attrgetter("day")):
        group += files_of_day
        if sum(day_file.bytes for day_file in group) >= BYTES_AT_ONCE:
            yield group
            group = []
    if group:
        yield group


def events_in(night: Night, stream: Stream, day_files: list[DayFile], retyped: Collection[str] = ()) -> DataFrame:
    """Return stored rows, with the key columns by which they are deduplicated.

    The `retyped` fields have another type in the files than in the settings, and read as missing.
    """
    table = stream.table
    rows = night.frame(table.without(*retyped), paths_of(day_files))
    nulls = {name: F.lit(None).cast(table.spark_schema[name].dataType) for name in retyped}
    rows = stream.with_keys(rows.withColumns(nulls))
    # Clicks are stored without a draw. Theirs is `_content`, the hash of the row.
    return rows if "draw" in rows.columns else rows.withColumn("draw", F.col("_content"))


def origins_in(night: Night, day_files: list[DayFile]) -> DataFrame:
    """Return the rows of these day files of `origins`, with the `ds` that their paths give."""
    path = F.col("_metadata.file_path") if day_files else F.lit("")  # a frame of no files has no `_metadata`
    day = F.regexp_extract(path, r".*/ds=([\d-]{10})/", 1)
    return night.frame(ORIGINS, paths_of(day_files)).withColumn("ds", day)


@dataclass(frozen=True)
class DayChange:
    """Rows to write to one table, with their `ds`. On the `rewritten` days they replace all stored rows."""

    rows: DataFrame
    rewritten: Collection[str]


def stage_days(
    draft: Draft,
    stored: StreamFiles,
    load: int,
    events: DayChange,
    counted: DayChange,
    origins: DayChange,
    layout: FileLayout = FileLayout.SHUFFLED,
) -> StreamFiles:
    """Stage a stream's events, daily counts and origins, and return its files at paths that last until the commit.

    `load` is the load's number. `counted` holds the events whose daily counts are written.
    """
    stream = stored.stream
    staged_events = stage_day_files(draft, stream.table, events, stored.events, load, layout)
    staged_counts = []
    if not isinstance(stream, ClickStream):
        attributes = stream.settings.logged_attributes
        counts = DayChange(daily_counts(counted.rows, attributes), counted.rewritten)
        # The counts are an aggregate, so they are no longer in the tasks that read the events.
        counts_layout = FileLayout.SHUFFLED if layout is FileLayout.AS_READ else layout
        staged_counts = stage_day_files(
            draft, DAILY_COUNTS.with_fields(attributes), counts, stored.counts, load, counts_layout
        )
    # A day file's name needs a night of arrival. Origins have none, so their own day stands in.
    origins = DayChange(origins.rows.withColumn("arrived_ds", F.col("ds")), origins.rewritten)
    staged_origins = stage_day_files(draft, stream.origins, origins, stored.origins, load, layout)
    return StreamFiles(stream, staged_events, staged_counts, staged_origins)


def rewrite_days(
    draft: Draft, stored: StreamFiles, ledger: Ledger, events: DayChange, origins: DayChange
) -> StreamFiles:
    """Stage days that a command has edited, as a load of their own, and the ledger. Return the stream's new files."""
    warehouse = draft.staging.warehouse
    # A day whose files differ from the ledger's entry keeps that entry, so that `ingest` still notices the difference.
    tracked_days = {*events.rewritten} - stored.untracked_days(warehouse, ledger, pruned_before=min(events.rewritten))
    ledger.loads += 1
    staged = stage_days(draft, stored, ledger.loads, events, counted=events, origins=origins)
    staged.record(warehouse, ledger, tracked_days)
    stage_ledger(draft, stored.stream, ledger)
    return staged


def stage_ledger(draft: Draft, stream: Stream, ledger: Ledger) -> None:
    warehouse = draft.staging.warehouse
    warehouse.storage.write_text(draft.staging.stage(warehouse.path(stream.ledger_file)), ledger.model_dump_json())


def stage_day_files(
    draft: Draft,
    table: Table,
    change: DayChange,
    stored: list[DayFile],
    load: int,
    layout: FileLayout = FileLayout.SHUFFLED,
) -> list[DayFile]:
    """Stage a whole new partition for each day that changes, and return all of the table's day files.

    A commit replaces whole partitions, so a day that only gains rows gets copies of its `stored` day files too.
    """
    warehouse = draft.staging.warehouse
    storage = warehouse.storage
    added: list[DayFile] = []

    def folder_of(day: str) -> str:
        return draft.staging.stage(warehouse.partition(table.name, day))

    def next_path(day: str, arrived: str) -> str:
        name = day_file_name(arrived, load, len(added))
        added.append(DayFile(day, name, f"{folder_of(day)}/{name}"))
        return added[-1].path

    rows = cast_to_table(change.rows.withColumn("_arrived", F.col("arrived_ds")), table, "ds", "_arrived")
    write_day_files(draft.staging, table, rows, layout, next_path)
    sizes = storage.sizes(draft.staging.staged(warehouse.path(table.name)))
    added = [replace(day_file, bytes=sizes[day_file.path]) for day_file in added]
    draft.gate.audit(table, paths_of(added))
    days_with_new_rows = {day_file.day for day_file in added}
    emptied_days = {day_file.day for day_file in files_of_days(stored, change.rewritten)} - days_with_new_rows
    for day in emptied_days:
        storage.write_text(f"{folder_of(day)}/_empty", "")  # a folder needs a file in order to replace the stored one
    unchanged = [day_file for day_file in stored if day_file.day not in change.rewritten]
    for day_file in files_of_days(unchanged, days_with_new_rows):
        storage.copy(day_file.path, f"{folder_of(day_file.day)}/{day_file.name}")
    return unchanged + added
