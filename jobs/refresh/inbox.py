"""The inbox, which holds the events since the night and is stored with the state.

They are deduplicated by the same rule as a night's, that of `jobs/events/`, which here runs in DuckDB. So each stream's
inbox has its own ledger and origins. Its watermark is the time up to which the source is taken to be complete.
"""

from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.events.engines import DuckEngine
from gme_pipeline.jobs.events.load import KEPT, NEW_ORIGINS, STANDING_ORIGINS, Load, faulty_share_limit, load_rows
from gme_pipeline.jobs.events.selection import Selection, request_for
from gme_pipeline.jobs.events.streams import KEY_COLUMNS, NO_DAY, ClickStream, Stream
from gme_pipeline.jobs.events.survey import NOTHING_SEEN, Survey, parse_files
from gme_pipeline.jobs.features.shown import BATCH_ROWS
from gme_pipeline.jobs.frames import cast_to_table, hadoop_path
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.sources.misreads import path_of
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import as_of, paths_of, stored_day_files
from gme_pipeline.jobs.warehouse.ledger import Content, Ledger, read_ledger
from gme_pipeline.jobs.warehouse.states import EventFile, StateFolder, StreamInbox, new_name
from gme_pipeline.schemas.declaration import Column, Table
from gme_pipeline.schemas.tables import COUNT, CURRENT, ORIGINS, TEXT

# In the inbox's ledger, this stands for the digest of every file that the night has read to its end.
PAST = "past"
# An event of the night's last hour may be logged again, with the same ID, in the first hour after midnight.
RETRY_SPAN = timedelta(hours=1)
FAR_FUTURE = 2**62  # in microseconds since 1970
# A column's third argument is its description, which these internal ones do without.
DAY = Column("ds", TEXT, "")
# The inbox stores each event's draw and `KEY_COLUMNS`, since only Spark can compute the hashes among the latter.
KEYS = (
    *(Column(name, COUNT, "") for name in ("draw", "_key", "_value", "_content", "_time", "_day", "_label")),
    *(Column(name, pa.bool_(), "") for name in ("_has_key", "_has_id")),
)
INBOX_ORIGINS = ORIGINS.with_columns(DAY)
# The numbers of rows and of faulty ones, with an example of a fault: once for the rows without a time, once for others.
FAULTS = """
SELECT ds = '', count(*), count(_problem), min_by(_uri, _problem), min(_problem) FROM {judged} GROUP BY ds = ''
"""
WITHOUT_RETRIES = """
SELECT p.* FROM {read} p ANTI JOIN {evening} e ON p.event_id = e.event_id AND p.ad_id = e.ad_id AND p._problem IS NULL
"""


def open_inbox(night: Night, stream: Stream) -> StreamInbox:
    """Return an empty inbox for a stream.

    From the night's ledger it takes the files that need no reading, and the days that the gates compare with.
    """
    ledger = Ledger(timezone=night.settings.timezone, mapping_key=stream.mapping_key())
    night_ledger = read_ledger(night.warehouse, stream.ledger_file)
    if night_ledger:
        past = {
            digest
            for digest, content in night_ledger.contents.items()
            if max(content.rows, default="") <= night.ds and not _has_unread_days(content)
        }
        names = {name: sighting for name, sighting in night_ledger.names.items() if sighting.content in past}
        ledger.names = {name: sighting.model_copy(update={"content": PAST}) for name, sighting in names.items()}
        ledger.contents = {PAST: Content(path="", ds=None, rows={}, parts={})}
        since = shift_day(night.ds, -BASELINE_DAYS)
        ledger.days = {day: stored_day for day, stored_day in night_ledger.days.items() if since < day <= night.ds}
    return StreamInbox(ledger=ledger, watermark=night.end_of_day)


def _has_unread_days(content: Content) -> bool:
    """Return whether a file has unread days, as when clicks of the night's day lie in the next day's folder."""
    return bool(content.rows.keys() - content.parts.keys() - {NO_DAY})


@dataclass
class Arrivals:
    """One stream's inbox during one refresh, which changes it."""

    night: Night
    stream: Stream
    inbox: StreamInbox
    stored: StateFolder  # holds the files of earlier refreshes
    staged: StateFolder  # holds the files that this refresh writes
    new_files: set[str] = field(default_factory=set)  # the names of those
    has_lost_rows: bool = False  # whether a correction has removed events that an earlier refresh stored

    @property
    def table(self) -> Table:
        """Return the declaration of the inbox's files of events."""
        return self.stream.table.without("arrived_ds", "draw").with_columns(DAY, *KEYS)

    def rows(
        self, since: datetime | None = None, until: datetime | None = None, new: bool | None = None
    ) -> pads.Dataset:
        """Return the events from `since` up to but excluding `until`.

        If `new` is true, return only those that this refresh has written, and if it is false, only the others.
        """
        start = micros(since) if since else 0
        end = micros(until) if until else FAR_FUTURE
        files = [file for file in self.inbox.events if file.last >= start and file.first < end]
        if new is not None:
            files = [file for file in files if (file.name in self.new_files) == new]
        paths = [self._path(file.name) for file in files]
        return self.night.warehouse.dataset(self.table, paths).filter(
            (pc.field("_time") >= start) & (pc.field("_time") < end)
        )

    def read_new_files(self, draft: Draft, now: datetime) -> None:
        """Read the files that are new or have changed. `draft.ds` is the refresh's day."""
        request = replace(request_for(self.stream, draft.ds), lateness_days=None)
        selection = Selection(self.inbox.ledger, list_files(self.stream.source, since=self.night.ds), request)
        survey, parsed, rows_read = self._parse(draft, [file.path for file in selection.to_read])
        with duck.connect(draft.staging.spill_folder()) as connection:
            engine = DuckEngine(connection, "inbox")
            self._register_parsed(engine, parsed, survey)

            def open_days(days: Set[str]) -> bool:
                """Register the views `stored` and `origins`, and tell whether there are events. They get all days."""
                engine.register("events", self.rows())
                engine.define("stored", f"SELECT draw, ds, ds AS _arrived, {', '.join(KEY_COLUMNS)} FROM {{events}}")
                origin_paths = [*map(self._path, self.inbox.origins)]
                engine.register("origins", self.night.warehouse.dataset(INBOX_ORIGINS, origin_paths))
                return bool(self.inbox.events)

            load = load_rows(engine, selection, survey, open_days)
            if load.has_rows:
                self._check_faults(draft, engine, rows_read)
                self._store(engine, load)
        self.inbox.ledger = load.ledger
        self._move_watermark(now)

    def _parse(self, draft: Draft, paths: list[str]) -> tuple[Survey, pads.Dataset, int]:
        """Parse the files, and return a summary of each, their rows, and how many rows were read.

        The summaries and the rows leave out the days that belong to the night, but the count does not.
        """
        warehouse = self.night.warehouse
        table = self.table.without("draw").with_columns(Column("_uri", TEXT, ""), Column("_problem", TEXT, ""))
        if not paths:
            return NOTHING_SEEN, warehouse.dataset(table, []), 0
        # A late click of the night's own day still labels its impression. A late impression waits for the next night.
        first_day = self.night.ds if isinstance(self.stream, ClickStream) else shift_day(self.night.ds, 1)
        rows, survey = parse_files(self.night.spark, self.stream, paths)
        folder = draft.staging.scratch(self.stream.name)
        try:
            later = rows.where((F.col("ds") >= first_day) | (F.col("ds") == NO_DAY))
            cast_to_table(later, table).write.parquet(hadoop_path(folder))
        finally:
            self.night.spark.catalog.clearCache()
        for warning in survey.warnings:
            draft.findings.warn(warning)
        rows_read = sum(summary.rows for days in survey.seen.values() for summary in days.values())
        seen = {
            path: {day: summary for day, summary in days.items() if day == NO_DAY or day >= first_day}
            for path, days in survey.seen.items()
        }
        return survey._replace(seen=seen), warehouse.dataset(table, warehouse.parquet_files(folder)), rows_read

    def _register_parsed(self, engine: DuckEngine, parsed: pads.Dataset, survey: Survey) -> None:
        """Register the rows as `parsed`. Just after midnight, leave out the retries of events that the night has."""
        midnight = self.night.end_of_day
        starts = (summary.first for days in survey.seen.values() for day, summary in days.items() if day != NO_DAY)
        can_tell_retries = bool(self.stream.reach_days)  # that takes event IDs, which may recur on the next day
        if not can_tell_retries or min(starts, default=FAR_FUTURE) >= micros(midnight + RETRY_SPAN):
            engine.register("parsed", parsed)
            return
        warehouse = self.night.warehouse
        table = self.stream.table
        last_day_paths = paths_of(as_of(stored_day_files(warehouse, table), self.night.ds, window_days=1))
        evening = warehouse.dataset(table, last_day_paths).filter(pc.field("event_time") >= midnight - RETRY_SPAN)
        engine.register("read", parsed)
        engine.register("evening", evening.to_table(["event_id", "ad_id"]))
        engine.define("parsed", WITHOUT_RETRIES)

    def _check_faults(self, draft: Draft, engine: DuckEngine, rows_read: int) -> None:
        """Warn of faulty rows, and fail the gate if their share is too high."""
        for lacks_time, rows, faulty, uri, problem in engine.fetch(FAULTS):
            if faulty:
                draft.findings.warn(f"{faulty:,} faulty rows were passed over, such as in {path_of(uri)}: {problem}.")
                # A row without a time may be of any day, so those are measured against all that the files hold.
                total = rows_read if lacks_time else rows
                draft.gate.require(CURRENT, faulty_share_limit("share of faulty rows", faulty, total))

    def _store(self, engine: DuckEngine, load: Load) -> None:
        """Add the loaded events and their origins to the inbox. After a correction, rewrite the earlier files too."""
        names = ", ".join(map(duck.quoted, self.table.arrow_schema.names))
        events_query = f"SELECT {names} FROM ({KEPT})"
        origins_query = NEW_ORIGINS
        if load.removed:
            self.has_lost_rows = True
            self.inbox.events = []
            events_query += f" UNION ALL SELECT {names} FROM {{events}} e ANTI JOIN {{removed}} r USING (draw)"
        if load.rewritten_origins:
            self.inbox.origins = []
            origins_query += f" UNION ALL {STANDING_ORIGINS}"
        [(first, last)] = engine.fetch(f"SELECT min(_time), max(_time) FROM ({events_query})")
        if first is not None:
            file_name = self._write(self.table, engine, events_query)
            self.inbox.events.append(EventFile(name=file_name, first=first, last=last))
        self.inbox.origins.append(self._write(INBOX_ORIGINS, engine, origins_query))

    def _write(self, table: Table, engine: DuckEngine, query: str) -> str:
        """Stage the query's rows as a new file, and return its name."""
        name = new_name(".parquet")
        batches: Iterator[pa.Table] = map(pa.table, engine.relation(query).to_arrow_reader(BATCH_ROWS))
        self.night.warehouse.write(table, self.staged.path(name), batches)
        self.new_files.add(name)
        return name

    def _move_watermark(self, now: datetime) -> None:
        """Move the watermark to the time of the newest row that is not in the future.

        Also update `heard_at`, the source's last sign of life, by which a refresh tells that it has gone quiet.
        """
        if self.has_lost_rows:
            self.inbox.watermark = self.night.end_of_day
        times = self.rows(self.inbox.watermark, now).to_table(["_time"])["_time"]
        if len(times):
            self.inbox.watermark = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=pc.max(times).as_py())
        # A row of totals has the time at which its period began, so there a source's sign of life is a new row.
        has_new_totals = self.night.settings.impressions.count and self.rows(until=now, new=True).count_rows()
        if has_new_totals:
            self.inbox.heard_at = now
        else:
            self.inbox.heard_at = max(self.inbox.watermark, self.inbox.heard_at or self.inbox.watermark)

    def _path(self, name: str) -> str:
        return (self.staged if name in self.new_files else self.stored).path(name)


def micros(time: datetime) -> int:
    """Return a time as microseconds since the Unix epoch."""
    return (time - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)
