"""The labels that neither the night nor a refresh has counted yet."""

from datetime import datetime, timedelta

import pyarrow as pa
from pyspark.sql import functions as F

from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.sources.mapping import clicks_mapping
from gme_pipeline.jobs.sources.misreads import damage_named, findings, path_of, refuse_misread
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.jobs.steps.refresh.events import events_table
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.history import as_of, paths_of, stored_slices
from gme_pipeline.jobs.warehouse.states import Inbox, StateFolder
from gme_pipeline.schemas.tables import COUNT, IMPRESSIONS, INSTANT, LABELS, TEXT

PARSED = pa.schema({"event_id": TEXT, "_event": COUNT, "click_time": INSTANT})
# A click keeps the stored impression that it was first matched to, so that the days are searched for it once.
CLICKS = pa.schema([*PARSED, ("ad_id", TEXT), ("event_time", INSTANT), ("is_counted", pa.bool_())])
PLACED = """
WITH new AS (FROM (SELECT DISTINCT * FROM parsed) ANTI JOIN earlier USING (event_id, click_time)),
stored AS (FROM shown SEMI JOIN new USING (event_id) WHERE label = 0)
SELECT DISTINCT ON (event_id, click_time) new.*, ad_id, event_time,
    EXISTS (FROM labels l WHERE l.event_id = new.event_id AND l.event_time = stored.event_time) AS is_counted
FROM new LEFT JOIN stored USING (event_id) ORDER BY event_id, click_time, event_time DESC
"""
DUE = """
WITH found AS (
    SELECT c.* REPLACE (coalesce(e.ad_id, c.ad_id) AS ad_id, coalesce(e.event_time, c.event_time) AS event_time)
    FROM clicks c LEFT JOIN (FROM events WHERE epoch_us(event_time) < $now) e USING (_event)
), judged AS (
    SELECT *, bool_or(is_counted) OVER (PARTITION BY event_id, event_time) AS was_counted,
        coalesce(epoch_us(click_time) < $now
            AND epoch(click_time) - epoch(event_time) BETWEEN -86400 AND $window, false) AS is_due
    FROM found
)
SELECT * EXCLUDE (was_counted, is_due) REPLACE (was_counted OR is_due AS is_counted),
    is_due AND NOT was_counted AND row_number() OVER (PARTITION BY event_id, is_due) = 1 AS is_new
FROM judged ORDER BY event_id, click_time
"""


def due_labels(
    night: Night, draft: Draft, inbox: Inbox, folders: tuple[StateFolder, StateFolder], events: list[str], now: datetime
) -> pa.Table | None:
    """Their impressions' `ad_id` and `event_time`. `folders` are the stored and the staged; `events` are paths."""
    if not (source := night.settings.clicks):
        return None
    stored, staged = folders
    clicks = next(stored.blocks([inbox.clicks])) if inbox.clicks else CLICKS.empty_table()
    parsed, days = _parsed(night, draft, inbox), source.window_days + 1
    with duck.connect() as connection:
        if len(parsed):
            for name, table in (("shown", IMPRESSIONS), ("labels", LABELS)):
                files = paths_of(as_of(stored_slices(night.warehouse, table), night.ds, days))
                connection.register(name, night.warehouse.dataset(table, files))
            connection.register("parsed", parsed)
            connection.register("earlier", clicks)
            clicks = pa.concat_tables([clicks, connection.sql(PLACED).to_arrow_table().cast(CLICKS)])
        connection.register("clicks", clicks)
        connection.register("events", night.warehouse.dataset(events_table(night), events))
        given = {"now": round(now.timestamp() * 1e6), "window": source.window_days * 86400}
        judged = connection.sql(DUE, params=given).to_arrow_table()
    labels = judged.filter(judged["is_new"]).drop_columns("is_new").cast(CLICKS)
    if len(parsed) or len(labels):
        inbox.clicks = staged.write_block(judged.drop_columns("is_new").cast(CLICKS))
    return labels


def _parsed(night: Night, draft: Draft, inbox: Inbox) -> pa.Table:
    """The clicks of new and changed files, from the night's own day on."""
    mapping = clicks_mapping(night.settings)
    listed = [file for file in list_files(mapping.source, night.ds) if (file.ds or "") <= draft.ds]
    unread = [file.path for file in listed if inbox.click_logs.get(file.path) != file.stat]
    inbox.click_logs = {file.path: file.stat for file in listed}
    if not unread or (rows := read_source(night.spark, mapping, unread)) is None:
        return PARSED.empty_table()
    rows, first = rows.where("_passes").persist(), night.settings.end_of_day(night.ds) - timedelta(days=1)
    try:
        with damage_named():
            faults = F.count("_problem").alias("faulty"), F.min("_problem").alias("problem")
            files = rows.groupBy("_uri").agg(*faults, *findings()).collect()
        for warning in refuse_misread(mapping, files):
            draft.findings.warn(warning)
        for file in (file for file in files if file["faulty"]):
            draft.findings.warn(
                f"{file['faulty']:,} faulty clicks were passed over in {path_of(file['_uri'])}: {file['problem']}."
            )
        usable = rows.where(F.col("_problem").isNull() & (F.col("event_time") >= F.lit(first)))
        return usable.select("_id", F.xxhash64("_id"), "event_time").toDF(*PARSED.names).toArrow().cast(PARSED)
    finally:
        rows.unpersist()
