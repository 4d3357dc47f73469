"""Taking users' impressions out of the stored days, with all that follows from them. The caller holds the lock."""

from functools import reduce

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.cli.forget.traces import Traces
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import named
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.ingest.labels import relabel
from gme_pipeline.jobs.steps.ingest.stored import Change, Stored, events_in, of_days, origins_in, stage_days
from gme_pipeline.jobs.warehouse.files import INGEST
from gme_pipeline.jobs.warehouse.history import REPLACED
from gme_pipeline.jobs.warehouse.ledger import LEDGER, read_ledger
from gme_pipeline.jobs.warehouse.staging import Staging


def days_of(night: Night, traces: Traces) -> dict[str, int]:
    """How many stored rows they have on each day."""
    events = events_in(night, Stored.find(night.warehouse).impressions)
    kept = _without(night, events, traces)
    before, after = (dict(map(tuple, each.groupBy("ds").count().collect())) for each in (events, kept))
    return {day: rows - after.get(day, 0) for day, rows in before.items() if rows != after.get(day)}


def erase_days(night: Night, traces: Traces, days: list[str]) -> None:
    warehouse, staging = night.warehouse, Staging(night.warehouse, INGEST)
    traces.erase_below(warehouse.path(REPLACED))
    if not days:
        return
    if not (ledger := read_ledger(warehouse)):
        raise PipelineError(f"{LEDGER} is missing or damaged. Run `gme ingest` to rebuild it, and then this again.")
    stored, draft = Stored.find(warehouse), new_draft(night, "ingest", staging, Flags())
    tracked = {*days} - stored.untracked(warehouse, ledger, "").keys()
    events = events_in(night, of_days(stored.impressions, days))
    kept = Change(_without(night, events, traces).persist(), days)
    gone = events.join(kept.rows, "draw", "left_anti")
    origins = origins_in(night, of_days(stored.origins, days)).join(gone.select("draw"), "draw", "left_anti")
    ledger.loads += 1
    after = stage_days(night, draft, stored, ledger.loads, kept, kept, Change(origins, days))
    relabel(night, draft, after.impressions, days)
    ledger.days = {day: each for day, each in ledger.days.items() if day not in tracked}
    ledger.days |= after.described(warehouse, tracked)
    warehouse.storage.write_text(staging.stage(warehouse.path(LEDGER)), ledger.model_dump_json())
    staging.commit(mark=warehouse.path(LEDGER))
    kept.rows.unpersist()


def _without(night: Night, events: DataFrame, traces: Traces) -> DataFrame:
    users = F.broadcast(night.spark.createDataFrame(pa.table({"_user": sorted(traces.users)})))
    return reduce(
        lambda rows, field: rows.join(users, named(field) == F.col("_user"), "left_anti"), traces.fields, events
    )
