"""Erasing users' impressions, clicks and labels from the stored days. The caller holds the lock `INGEST`."""

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.cli.forget.traces import Traces
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import ClickStream, Stream
from gme_pipeline.jobs.frames import literal_column
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.ingest.labels import stage_labels
from gme_pipeline.jobs.steps.ingest.stored import (
    DayChange,
    StreamFiles,
    events_in,
    origins_in,
    slices_of_days,
    stage_days,
)
from gme_pipeline.jobs.warehouse.files import INGEST
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.ledger import read_ledger
from gme_pipeline.jobs.warehouse.slices import REPLACED
from gme_pipeline.jobs.warehouse.staging import Staging


def days_of(night: Night, traces: Traces) -> dict[str, int]:
    """Return how many stored impressions the users have on each day that has any."""
    stream = Stream(night.settings)
    events = events_in(night, stream, StreamFiles.find(night.warehouse, stream).events)
    kept = _without_users(night, events, traces)
    before = _rows_by_day(events)
    after = _rows_by_day(kept)
    return {day: rows - after.get(day, 0) for day, rows in before.items() if rows != after.get(day)}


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
    events = events_in(night, log.stream, slices_of_days(log.events, days))
    gone = events.join(_without_users(night, events, traces), "draw", "anti").persist()
    log = _stage_without(night, draft, log, gone, days)
    if night.settings.clicks:
        clicks = _erase_clicks(night, draft, gone.select("event_id"), shift_day(min(days), -1))
        stage_labels(night, draft, log.events, clicks.events, min(days))
    staging.commit(mark=warehouse.path(log.stream.ledger_file))
    gone.unpersist()


def _erase_clicks(night: Night, draft: Draft, event_ids: DataFrame, first: str) -> StreamFiles:
    """Stage the clicks from the day `first` on without those of these events, and record them as forgotten."""
    warehouse = night.warehouse
    stored = StreamFiles.find(warehouse, ClickStream(night.settings))
    clicks = events_in(night, stored.stream, [part for part in stored.events if part.day >= first])
    gone = clicks.join(event_ids, "event_id", "semi")
    # In the copies that `gme restore` would bring back, a click is known only by its event ID.
    erased_ids = {event_id for (event_id,) in event_ids.dropna().collect()}
    Traces(warehouse, erased_ids, set(), {"event_id"}, set()).erase_below(warehouse.path(REPLACED))
    found = gone.select("event_id", "ds").distinct().collect()
    forgotten = Forgotten.read(warehouse)
    forgotten.clicks = sorted({*forgotten.clicks, *(forgotten.digest(event_id) for event_id, _ in found)})
    forgotten.write(warehouse)
    return _stage_without(night, draft, stored, gone, sorted({day for _, day in found})) if found else stored


def _stage_without(night: Night, draft: Draft, stored: StreamFiles, gone: DataFrame, days: list[str]) -> StreamFiles:
    """Stage those days of a stream without the rows that are `gone`, and its ledger."""
    warehouse = night.warehouse
    stream = stored.stream
    ledger = read_ledger(warehouse, stream.ledger_file)
    if not ledger:
        raise PipelineError(
            f"{stream.ledger_file} is missing or damaged. Run `gme ingest` to rebuild it, and then this again."
        )
    tracked = {*days} - stored.untracked_days(warehouse, ledger, "")
    events = events_in(night, stream, slices_of_days(stored.events, days))
    kept = DayChange(events.join(gone.select("draw"), "draw", "anti"), days)
    origins = origins_in(night, slices_of_days(stored.origins, days)).join(gone.select("draw"), "draw", "anti")
    ledger.loads += 1
    after = stage_days(draft, stored, ledger.loads, kept, kept, DayChange(origins, days))
    after.record(warehouse, ledger, tracked)
    warehouse.storage.write_text(draft.staging.stage(warehouse.path(stream.ledger_file)), ledger.model_dump_json())
    return after


def _without_users(night: Night, events: DataFrame, traces: Traces) -> DataFrame:
    users = F.broadcast(night.spark.createDataFrame(pa.table({"_user": sorted(traces.users)})))
    for field in traces.fields:
        events = events.join(users, literal_column(field) == F.col("_user"), "left_anti")
    return events
