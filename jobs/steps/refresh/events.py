"""The events that no refresh has counted yet."""

import glob
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Observation
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.shown import joined
from gme_pipeline.jobs.frames import hadoop_path, named
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.sources.mapping import log_mapping
from gme_pipeline.jobs.sources.misreads import damage_named, path_of, refuse_misread
from gme_pipeline.jobs.sources.reading import content_hash, read_source
from gme_pipeline.jobs.steps.refresh.repeats import BATCH_ROWS, new_events
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.ledger import read_ledger
from gme_pipeline.jobs.warehouse.states import EventFile, Inbox, StateFolder, new_name
from gme_pipeline.schemas.declaration import Column, Table
from gme_pipeline.schemas.tables import COUNT, CURRENT, IMPRESSIONS, USERS

MOST_REFUSED = 0.5
MARKS = (
    Column("_event", COUNT, "A hash of its ID, or else of its cells."),
    Column("_source", COUNT, "Without an ID, a hash of its file's path.", required=False),
)
FILES = """
SELECT _uri, min(_ambiguity) AS ambiguity, min(_garbled) AS garbled, min(_doubt) AS doubt,
    count(*) AS rows, count(_problem) AS refused, min(_problem) AS problem, count(event_time) AS timed,
    epoch_us(min(event_time)) AS first, epoch_us(max(event_time)) AS last
FROM parsed GROUP BY ALL
"""


def events_table(night: Night) -> Table:
    table = IMPRESSIONS.only("ad_id", "event_time", "label").with_fields(night.settings.log_fields)
    return replace(table, columns=(*table.columns, *MARKS))


def take_in_events(night: Night, draft: Draft, inbox: Inbox, stored: StateFolder, staged: StateFolder) -> None:
    """Adds to the `inbox` a file of the events since the night that it lacks. `draft.ds` is the refresh's day."""
    listed = [file for file in list_files(night.settings.impressions, night.ds) if (file.ds or "") <= draft.ds]
    unread = [file for file in listed if inbox.logs.get(file.path) != file.stat]
    if not inbox.logs and (ledger := read_ledger(night.warehouse)):
        past = {digest for digest, each in ledger.contents.items() if max(each.rows, default="") <= night.ds}
        known = {(name, each.stat) for name, each in ledger.names.items() if each.content in past}
        unread = [file for file in unread if (file.name, file.stat) not in known]
    inbox.logs = {file.path: file.stat for file in listed}
    scratch = draft.staging.scratch("parsed")
    if not unread or not (total := _parse(night, [file.path for file in unread], scratch)):
        return
    with night.warehouse.storage.on_disk(scratch) as local, duck.connect(draft.staging.spill_folder()) as connection:
        parsed = [glob.escape(str(file)) for file in sorted(local.glob("*.parquet"))]
        connection.read_parquet(parsed, hive_partitioning=False).create_view("parsed")
        files = connection.sql(FILES).to_arrow_table().to_pylist()
        _judge(night, draft, files, total)
        if any(file["rows"] > file["refused"] for file in files):
            _keep_new(night, connection, files, inbox, stored, staged)


def due_events(night: Night, paths: list[str], fresh: list[str], since: datetime, now: datetime) -> Iterator[pa.Table]:
    """Before `now`, in order of time: all of the files `fresh`, and of those at `paths` what lay ahead at `since`."""
    table, time, users = events_table(night), pc.field("event_time"), night.settings.users
    with duck.connect() as connection:
        connection.register("earlier", night.warehouse.dataset(table, paths).filter((time >= since) & (time < now)))
        connection.register("fresh", night.warehouse.dataset(table, fresh).filter(time < now))
        for batch in connection.sql("FROM earlier UNION ALL FROM fresh ORDER BY event_time, _event").to_arrow_reader(
            BATCH_ROWS
        ):
            rows = pa.table(batch).cast(table.arrow_schema)
            if users:
                wanted = pc.field("_id").isin(rows[users.id].unique())
                rows = joined(
                    rows, users.id, night.dataset(USERS.with_fields(users.features)).to_table(filter=wanted), "_id"
                )
            yield rows


def _parse(night: Night, paths: list[str], folder: str) -> int:
    """Writes the rows that are not the night's, and returns how many the files have in all."""
    settings, read = night.settings, Observation()
    if (rows := read_source(night.spark, log_mapping(settings), paths)) is None:
        return 0
    rows, names = rows.withColumnRenamed("_id", "ad_id"), ["ad_id", "event_time", "label", *sorted(settings.log_fields)]
    event_id = F.col("event_id") if settings.impressions.event_id else F.lit(None).cast("string")
    key = F.when(event_id.isNotNull(), F.xxhash64(event_id)).otherwise(content_hash(names))
    source = F.when(event_id.isNull(), F.xxhash64("_uri"))
    notes = "_uri", "_problem", "_ambiguity", "_garbled", "_doubt", key.alias("_event"), source.alias("_source")
    rows = rows.where("_passes").select(*map(named, names), *notes).observe(read, F.count("*").alias("rows"))
    is_later = F.coalesce(F.col("event_time") >= F.lit(settings.end_of_day(night.ds)), F.lit(True))
    with damage_named():
        rows.where(is_later).write.parquet(hadoop_path(folder))
    return read.get["rows"]


def _judge(night: Night, draft: Draft, files: list[dict], total: int) -> None:
    for warning in refuse_misread(log_mapping(night.settings), files):
        draft.findings.warn(warning)
    if refused := sum(file["refused"] for file in files):
        worst = max(files, key=lambda file: file["refused"])
        draft.findings.warn(
            f"{refused:,} faulty rows were passed over, such as in {path_of(worst['_uri'])}: {worst['problem']}."
        )
        # A row without a time may be of any day, so those are measured against all that the files hold.
        later, timeless = sum(file["timed"] for file in files), sum(file["rows"] - file["timed"] for file in files)
        share = max((refused - timeless) / max(later, 2 * FEWEST_CASES), timeless / max(total, 2 * FEWEST_CASES))
        draft.gate.require(CURRENT, Limit("share of faulty rows", share, maximum=MOST_REFUSED, usual=0))


def _keep_new(
    night: Night,
    connection: duckdb.DuckDBPyConnection,
    files: list[dict],
    inbox: Inbox,
    stored: StateFolder,
    staged: StateFolder,
) -> None:
    table = events_table(night)
    first, last = (pick(file[end] for file in files if file[end]) for pick, end in ((min, "first"), (max, "last")))
    near = [each for each in inbox.events if each.first <= last and each.last >= first]
    earlier = (night.warehouse.dataset(table, [stored.path(x.name) for x in some]) for some in (inbox.events, near))
    night.warehouse.write(
        table, staged.path(name := new_name(".parquet")), map(pa.table, new_events(connection, *earlier))
    )
    inbox.events.append(EventFile(name=name, first=first, last=last))
