"""What the online model has yet to learn in a refresh: impressions, and the labels of clicks that come separately.

An `Arrivals` holds one stream's events since the night, and `log` is that of the impressions. `since` is the time up to
which earlier refreshes have learned, or None if they have learned nothing, and this one learns up to `until`.
"""

from collections.abc import Iterator
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads

from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.events.engines import DuckEngine
from gme_pipeline.jobs.events.labels import ADVICE, ambiguity_limit, count_new_clicks, join_clicks, unmatched_limit
from gme_pipeline.jobs.features.shown import BATCH_ROWS
from gme_pipeline.jobs.refresh.inbox import Arrivals, micros
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import DayFile, as_of, paths_of, stored_day_files
from gme_pipeline.schemas.declaration import Column, Table
from gme_pipeline.schemas.sources import SCORE
from gme_pipeline.schemas.tables import CURRENT, IMPRESSIONS, LABELS, USERS

# The impressions whose clicks refreshes have counted. `has_score` says whether the user's ranker logged a score.
COUNTED = LABELS.only("ad_id", "event_id", "event_time").with_columns(Column("has_score", pa.bool_(), ""))
# The clicks that have labeled no impression yet. The gate counts only those between the two times, as `_is_new`.
OPEN_CLICKS = """
SELECT c.event_id, c.click_time, c.ds AS arrived_ds, c._time BETWEEN %d AND %d AS _is_new
FROM {all_clicks} c ANTI JOIN {counted} USING (event_id) ANTI JOIN {nights_labels} USING (event_id)
"""
# The impressions with the event ID of such a click: `today` has those since the night, and `earlier` the nights' own.
SHOWN = """
SELECT * FROM (
    SELECT ad_id, event_id, event_time, label, ds AS arrived_ds, %(has_score)s AS has_score FROM {today}
    UNION ALL
    SELECT ad_id, event_id, event_time, label, arrived_ds, %(has_score)s FROM {earlier}
) s SEMI JOIN {clicks} c USING (event_id)
"""
NEW_LABELS = """
SELECT ad_id, event_id, event_time, bool_or(has_score) AS has_score
FROM {labels} l JOIN {shown} s USING (ad_id, event_id, event_time) GROUP BY ALL
"""


def due_rows(arrivals: Arrivals, since: datetime | None, until: datetime) -> tuple[pads.Dataset, pads.Dataset]:
    """Return two sets of rows before `until`: those that this refresh read, and those that earlier ones left unlearned.

    The first may be from before `since`, if they came late.
    """
    return arrivals.rows(until=until, new=True), arrivals.rows(since, until, new=False)


def due_ads(log: Arrivals, since: datetime | None, until: datetime) -> pa.Array:
    """Return the distinct IDs of the ads whose impressions are yet to be learned."""
    ids = [batch["ad_id"].unique() for rows in due_rows(log, since, until) for batch in rows.to_batches(["ad_id"])]
    return pa.chunked_array(ids, pa.string()).unique()


def due_events(log: Arrivals, since: datetime | None, until: datetime) -> Iterator[pa.Table]:
    """Yield the impressions that are yet to be learned, in order of time, with their users' features."""
    night = log.night
    users = night.settings.users
    schema = log.table.only("ad_id", "event_time", "label", *night.settings.log_fields).arrow_schema
    with duck.connect() as connection:
        fresh, waiting = due_rows(log, since, until)
        connection.register("fresh", fresh)
        connection.register("waiting", waiting)
        names = ", ".join(map(duck.quoted, schema.names))
        query = f"SELECT {names} FROM (FROM fresh UNION ALL FROM waiting) ORDER BY _time, _content"
        for batch in connection.sql(query).to_arrow_reader(BATCH_ROWS):
            rows = pa.table(batch).cast(schema)
            if users:
                wanted = pc.field("_id").isin(rows[users.id].unique())
                user_rows = night.dataset(USERS.with_fields(users.features)).to_table(filter=wanted)
                rows = left_join(rows, users.id, user_rows, "_id")
            yield rows


def day_files_in_click_window(night: Night, table: Table) -> list[DayFile]:
    """Return the night's day files of the days whose impressions a click after the night may still label."""
    assert night.settings.clicks
    return as_of(stored_day_files(night.warehouse, table), night.ds, night.settings.clicks.window_days + 1)


def due_labels(
    draft: Draft, log: Arrivals, clicks: Arrivals, counted: pa.Table, since: datetime | None, until: datetime
) -> pa.Table:
    """Return the impressions that a click has come for, except those that the night or a refresh has `counted`."""
    night = log.night
    assert night.settings.clicks
    window_days = night.settings.clicks.window_days
    # A click that found none of the night's impressions when it came is not looked for among them again.
    has_new_clicks = any(rows.count_rows() for rows in due_rows(clicks, since, until))

    def stored_rows(table: Table, is_needed: bool = True) -> pads.Dataset:
        day_files = day_files_in_click_window(night, table) if is_needed else []
        return night.warehouse.dataset(table, paths_of(day_files))

    with duck.connect(draft.staging.spill_folder()) as connection:
        engine = DuckEngine(connection, "due")
        engine.register("all_clicks", clicks.rows(until=until))
        engine.register("counted", counted)
        engine.register("nights_labels", stored_rows(LABELS))
        engine.register("today", log.rows(until=until))
        impressions = IMPRESSIONS.with_fields(night.settings.impressions.measures)
        engine.register("earlier", stored_rows(impressions, is_needed=has_new_clicks))
        # A click can be expected to have its impression only if it is from before the newest one, the watermark.
        start = since or night.end_of_day
        engine.define("clicks", OPEN_CLICKS % (micros(start), micros(log.inbox.watermark)), cache=True)
        has_score = f"{SCORE} IS NOT NULL" if night.settings.impressions.score else "false"
        engine.define("shown", SHOWN % {"has_score": has_score})
        join_clicks(engine, window_days)
        counts = count_new_clicks(engine)
        labels = engine.relation(NEW_LABELS).to_arrow_table()
    broken = [limit for limit in (unmatched_limit(counts), ambiguity_limit(counts)) if not limit.holds]
    draft.gate.require(CURRENT, *broken, advice=ADVICE)
    return labels.cast(COUNTED.arrow_schema).sort_by("event_id")
