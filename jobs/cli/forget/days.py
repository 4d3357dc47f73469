"""Erasing users' impressions, clicks and labels from the stored days. The caller holds the lock `INGEST`."""

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.cli.forget.traces import Traces
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import ClickStream, Stream
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.ingest.labels import stage_labels
from gme_pipeline.jobs.steps.ingest.stored import (
    DayChange,
    StreamFiles,
    events_in,
    files_of_days,
    origins_in,
    rewrite_days,
)
from gme_pipeline.jobs.warehouse.day_files import REPLACED
from gme_pipeline.jobs.warehouse.files import INGEST
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.ledger import read_ledger
from gme_pipeline.jobs.warehouse.staging import Staging


def days_of(night: Night, traces: Traces) -> dict[str, int]:
    """Return how many stored impressions the users have on each day that has any."""
    stream = Stream(night.settings)
    events = events_in(night, stream, StreamFiles.find(night.warehouse, stream).events)
    kept = _without_users(night, events, traces)
    all_counts = _rows_by_day(events)
    kept_counts = _rows_by_day(kept)
    return {day: count - kept_counts.get(day, 0) for day, count in all_counts.items() if count != kept_counts.get(day)}


def _rows_by_day(events: DataFrame) -> dict[str, int]:
    return dict(map(tuple, events.groupBy("ds").count().collect()))


def erase_days(night: Night, traces: Traces, days: list[str]) -> None:
    """Erase the users from these days, and from the copies that `gme restore` would bring back."""
    warehouse = night.warehouse
    staging = Staging(warehouse, INGEST)
    traces.erase_below(warehouse.path(REPLACED))
    if not days:
        return
    draft = new_draft(night, "ingest", staging, Flags())
    log = StreamFiles.find(warehouse, Stream(night.settings))
    events = events_in(night, log.stream, files_of_days(log.events, days))
    erased = events.join(_without_users(night, events, traces), "draw", "anti").persist()
    log = _stage_without(night, draft, log, erased, days)
    if night.settings.clicks:
        first_click_day = shift_day(min(days), -1)  # a click may be stamped up to a day before its impression
        clicks = _erase_clicks(night, draft, erased.select("event_id"), first_click_day)
        stage_labels(night, draft, log.events, clicks.events, min(days))
    staging.commit(mark=warehouse.path(log.stream.ledger_file))
    erased.unpersist()


def _erase_clicks(night: Night, draft: Draft, event_ids: DataFrame, first: str) -> StreamFiles:
    """Stage the clicks from the day `first` on without those of these events, and return the stream's new files.

    The click files name no user, so the erased clicks' event IDs are recorded, to keep them from being read in again.
    """
    warehouse = night.warehouse
    stored = StreamFiles.find(warehouse, ClickStream(night.settings))
    clicks = events_in(night, stored.stream, [file for file in stored.events if file.day >= first])
    erased = clicks.join(event_ids, "event_id", "semi")
    # In the copies that `gme restore` would bring back, a click is known only by its event ID.
    erased_ids = {event_id for (event_id,) in event_ids.dropna().collect()}
    click_traces = Traces(warehouse, users=erased_ids, fields=set(), id_fields={"event_id"}, columns=set())
    click_traces.erase_below(warehouse.path(REPLACED))
    ids_and_days = erased.select("event_id", "ds").distinct().collect()
    forgotten = Forgotten.read(warehouse)
    forgotten.clicks = sorted({*forgotten.clicks, *(forgotten.digest(event_id) for event_id, _ in ids_and_days)})
    forgotten.write(warehouse)
    click_days = sorted({day for _, day in ids_and_days})
    return _stage_without(night, draft, stored, erased, click_days) if click_days else stored


def _stage_without(night: Night, draft: Draft, stored: StreamFiles, erased: DataFrame, days: list[str]) -> StreamFiles:
    """Stage those days of a stream without the `erased` rows, and its ledger. Return the stream's new files."""
    warehouse = night.warehouse
    stream = stored.stream
    ledger = read_ledger(warehouse, stream.ledger_file)
    if not ledger:
        raise PipelineError(
            f"{stream.ledger_file} is missing or damaged. Run `gme ingest` to rebuild it, and then this again."
        )
    events = events_in(night, stream, files_of_days(stored.events, days))
    kept = DayChange(events.join(erased.select("draw"), "draw", "anti"), days)
    origins = origins_in(night, files_of_days(stored.origins, days)).join(erased.select("draw"), "draw", "anti")
    return rewrite_days(draft, stored, ledger, kept, DayChange(origins, days))


def _without_users(night: Night, events: DataFrame, traces: Traces) -> DataFrame:
    users = F.broadcast(night.spark.createDataFrame(pa.table({"_user": sorted(traces.users)})))
    for field in traces.fields:
        events = events.join(users, quoted_column(field) == F.col("_user"), "left_anti")
    return events
