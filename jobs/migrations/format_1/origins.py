"""Finds the source file of each stored row, by reading the log once more.

A file that has changed since format 1 read it is recorded as its earlier version, which holds only stored rows.
The next `ingest` then sees an ordinary edit, and takes in its new rows and corrections by the usual rules.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import count

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.events.selection import with_digests
from gme_pipeline.jobs.events.streams import Stream
from gme_pipeline.jobs.events.survey import Seen, parse_files
from gme_pipeline.jobs.fingerprint import fingerprint, mapping_key
from gme_pipeline.jobs.migrations.format_1.ledger import OldFile, OldLedger
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.sources.listing import SourceFile, list_files
from gme_pipeline.jobs.steps.ingest.stored import DayChange, StreamFiles, events_in, stage_day_files
from gme_pipeline.jobs.warehouse.ledger import Content, Ledger, Part, Sighting
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import ORIGINS

# Rows are equal if these columns are. `_content` is a hash of the row. `_delivery` is the date in its file's path,
# or blank if the log's path has no `{ds}`.
EQUAL_ROWS = ["ds", "_delivery", "_content"]


class FileStatus(IntEnum):
    """What became of a file since format 1 read it. Files claim stored rows, as their source, in this order."""

    UNCHANGED = 0
    EDITED = 1
    UNKNOWN = 2  # renamed, or never read
    GONE = 3


@dataclass(frozen=True)
class LogFile:
    file: SourceFile
    status: FileStatus
    old: OldFile | None  # its entry in the ledger of format 1


def stage_origins(night: Night, staging: Staging, old: OldLedger) -> Ledger:
    """Stage the table `origins`, and return the ledger that describes it."""
    night = replace(night, settings=_settings_of_stored_rows(night, old))
    ledger = Ledger(**old.model_dump(exclude={"files", "loads"}), loads=old.loads + 1)
    stored = StreamFiles.find(night.warehouse, Stream(night.settings))
    files = _log_files(night, old, ledger)
    events = _stored_events(night, stored)
    claims, day_summaries = _claim_stored_rows(night, files, events)
    rows_with_source = _with_unclaimed_rows(night, files, events, claims).persist()
    parts = _record_files(ledger, files, day_summaries, rows_with_source)
    part_keys = _broadcast_frame(night, parts, source_file="string", ds="string", part="int64")
    origins = rows_with_source.join(part_keys, ["source_file", "ds"])
    origins = origins.withColumns({"content": F.col("_content"), "arrived_ds": F.col("ds")})
    draft = new_draft(night, "ingest", staging, Flags())
    day_files = stage_day_files(draft, ORIGINS, DayChange(origins, rewritten=()), stored=[], load=ledger.loads)
    stored = replace(stored, origins=day_files)
    ledger.days = stored.ledger_days(night.warehouse, stored.day_digests())
    night.spark.catalog.clearCache()
    return ledger


def _settings_of_stored_rows(night: Night, old_ledger: OldLedger) -> Settings:
    """Return today's settings, but with the column mapping by which the stored rows were read."""
    settings = night.settings
    if mapping_key(settings) == old_ledger.mapping_key:
        return settings
    for ds in reversed(night.manifests.nights()):
        manifest = night.manifests.get(ds, "ingest")
        if not manifest:
            continue
        earlier = Settings.model_validate(manifest.settings)
        if mapping_key(earlier) == old_ledger.mapping_key:
            impressions = earlier.impressions.model_copy(update={"path": settings.impressions.path})
            return settings.model_copy(update={"impressions": impressions, "ads": earlier.ads, "users": earlier.users})
    return settings


def _log_files(night: Night, old_ledger: OldLedger, ledger: Ledger) -> list[LogFile]:
    """List the files that format 1 read or may have read. Of several exact copies, one stands for all."""
    found = []
    gone = dict(old_ledger.files)  # each file that is found is taken out
    for file in list_files(night.settings.impressions):
        if (file.ds or "") > ledger.newest_night:
            continue
        record = gone.pop(old_ledger.path_of(file) or "", None)
        if record is None:
            status = FileStatus.UNKNOWN
        elif (record.bytes, record.modified_ns) == (file.bytes, file.modified_ns):
            status = FileStatus.UNCHANGED
        else:
            status = FileStatus.EDITED
        found.append(LogFile(with_digests([file], ledger)[0], status, record))
    for path, record in gone.items():
        missing_file = SourceFile(path, record.bytes, record.modified_ns, record.ds, content=path)
        found.append(LogFile(missing_file, FileStatus.GONE, record))
    distinct: dict[str, LogFile] = {}
    for log_file in sorted(found, key=lambda log_file: (log_file.status, log_file.file.ds or "")):
        distinct.setdefault(log_file.file.content, log_file)
    return list(distinct.values())


def _stored_events(night: Night, stored: StreamFiles) -> DataFrame:
    """Return the stored rows, each with its `_place` among the `_equals` rows that are the same as it."""
    delivery = F.col("arrived_ds") if night.settings.impressions.is_dated else F.lit("")
    events = events_in(night, stored.stream, stored.events).withColumn("_delivery", delivery)
    equal = Window.partitionBy(*EQUAL_ROWS)
    place = F.row_number().over(equal.orderBy("draw")) - 1
    return events.select(*EQUAL_ROWS, "draw", place.alias("_place"), F.count("*").over(equal).alias("_equals"))


def _claim_stored_rows(night: Night, files: list[LogFile], events: DataFrame) -> tuple[DataFrame, Seen]:
    """Match the files' rows to the stored rows, and count each file's rows.

    Among equal rows, the n-th of the files is paired with the n-th stored one. A further equal row of an unchanged file
    is a copy that format 1 dropped. In any other file it is a new row.
    """
    present = [log_file for log_file in files if log_file.status != FileStatus.GONE]
    rows, survey = parse_files(night.spark, Stream(night.settings), [log_file.file.path for log_file in present])
    file_rows = [
        (survey.uris[log_file.file.path], log_file.file.path, log_file.file.ds or "", int(log_file.status))
        for log_file in present
        if log_file.file.path in survey.uris
    ]
    sources = _broadcast_frame(
        night, file_rows, _uri="string", source_file="string", _delivery="string", _status="int64"
    )
    rows = rows.where("_problem IS NULL").select("_uri", "ds", "_content").join(sources, "_uri")
    # The files' equal rows are numbered from 0. Those beyond the stored number wrap around, as copies.
    number = F.row_number().over(Window.partitionBy(*EQUAL_ROWS).orderBy("_status", "source_file")) - 1
    equal_counts = events.where("_place = 0").select(*EQUAL_ROWS, "_equals")
    rows = rows.withColumn("_number", number).join(equal_counts, EQUAL_ROWS)
    rows = rows.withColumns({"_is_copy": F.expr("_number >= _equals"), "_place": F.expr("_number % _equals")})
    rows = rows.where(~F.col("_is_copy") | (F.col("_status") == int(FileStatus.UNCHANGED)))
    claims = rows.join(events, [*EQUAL_ROWS, "_place"]).select("ds", "_content", "draw", "source_file", "_is_copy")
    return claims.persist(), survey.seen


def _with_unclaimed_rows(night: Night, files: list[LogFile], events: DataFrame, claims: DataFrame) -> DataFrame:
    """Assign each stored row that no file has today to a file that had it: a deleted one, or else an edited one."""
    unclaimed = events.join(claims, ["ds", "draw"], "left_anti")
    claimed_counts = Counter({row.ds: row["count"] for row in claims.groupBy("ds").count().collect()})
    owners = []
    for day, delivery, unclaimed_count in unclaimed.groupBy("ds", "_delivery").count().collect():
        candidates = [
            log_file
            for log_file in files
            if log_file.old and day in log_file.old.days and (log_file.file.ds or "") == delivery
        ]
        owner = max(candidates, key=lambda log_file: log_file.status, default=None)
        # A file that is overwritten daily holds a few late rows of the day before, but is not the source of the rest.
        if owner and (delivery or owner.status == FileStatus.GONE or claimed_counts[day] > unclaimed_count):
            owners.append((day, delivery, owner.file.path, False))
    owned = _broadcast_frame(night, owners, ds="string", _delivery="string", source_file="string", _is_copy="bool")
    assigned = unclaimed.join(owned, ["ds", "_delivery"]).select(claims.columns)
    return claims.unionByName(assigned)


def _record_files(ledger: Ledger, files: list[LogFile], seen: Seen, owned: DataFrame) -> list[tuple[str, str, int]]:
    """Enter the files in the ledger. Return the path, the day and the key of each part.

    `seen` summarizes each file's days as they are now, and `owned` has the stored rows with their `source_file`.
    """
    tallies = owned.groupBy("source_file", "ds").agg(F.count("*"), F.bool_or("_is_copy")).collect()
    files_with_copies = {path for path, _, _, has_copies in tallies if has_copies}
    stored_rows: dict[str, dict[str, tuple]] = {}  # the row count and a checksum of 0, by path and then by day
    for path, day, rows, _ in tallies:
        stored_rows.setdefault(path, {})[day] = rows, 0
    unused_numbers = count(ledger.loads << 32)  # with the load in their high bits, they differ from any other load's
    for log_file in files:
        file = log_file.file
        if log_file.status == FileStatus.UNCHANGED and log_file.old:
            digest = file.content
            days: Mapping[str, tuple] = seen.get(file.path, {})
            read_through = log_file.old.read_through
            ledger.names[file.name] = Sighting(stat=file.stat, content=digest)
        elif file.path in stored_rows:
            digest = fingerprint("as format 1 read it", file.path)
            days = stored_rows[file.path]
            read_through = max(days)
            if log_file.status != FileStatus.GONE:
                # No file has this size and time, so the next `ingest` takes its digest and finds it edited.
                ledger.names[file.name] = Sighting(stat=(0, 0, 0), content=digest)
        else:
            continue
        # A batch is a group of files. Equal rows are separate events within a batch, and one event across batches.
        # So a file with copies of other files' rows needs a batch of its own.
        batch = 0
        if file.path in files_with_copies:
            batch = next(unused_numbers)
        parts = {
            day: Part(key=next(unused_numbers), batch=batch, arrived=file.ds or day, rows=rows, checksum=checksum)
            for day, (rows, checksum, *_) in days.items()
            if day <= read_through
        }
        rows_by_day = {day: rows for day, (rows, *_) in days.items()}
        ledger.contents[digest] = Content(path=file.path, ds=file.ds, rows=rows_by_day, parts=parts)
    return [
        (content.path, day, part.key) for content in ledger.contents.values() for day, part in content.parts.items()
    ]


def _broadcast_frame(night: Night, rows: list, **types: str) -> DataFrame:
    """Return the rows as a broadcast DataFrame with the given column types."""
    table = pa.Table.from_pylist([dict(zip(types, row, strict=True)) for row in rows], pa.schema(types))
    return F.broadcast(night.spark.createDataFrame(table))
