"""Upgrades the ledgers, which record the source files that `ingest` has read, from warehouse format 3 to 4.

Format 4 also stores each file's first and last event time of each day, and each day's counts by hour.
"""

import json

import pyarrow.compute as pc

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.events.streams import ClickStream, Stream
from gme_pipeline.jobs.gates.daily import counts_of
from gme_pipeline.jobs.gates.hourly import count_hours
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.stored import StreamFiles, files_of_days
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import paths_of
from gme_pipeline.jobs.warehouse.ledger import CLICK_LEDGER, LEDGER, Ledger, read_ledger
from gme_pipeline.schemas.tables import IMPRESSIONS, ORIGINS

# `origins` names the part, which is one file's rows of one day, that each event came from. `draw` is the event's key.
PART_TIME_RANGES = """
SELECT part, epoch_us(min(event_time)), epoch_us(max(event_time)) FROM origins JOIN events USING (draw) GROUP BY part
"""


def upgrade_ledgers(night: Night) -> None:
    """Rewrite the ledgers of the night's warehouse. The night's date is not used."""
    warehouse = night.warehouse
    storage = night.warehouse.storage
    ledger = read_ledger(warehouse)
    if not ledger:
        return  # `ingest` rebuilds a lost ledger
    stored = StreamFiles.find(warehouse, Stream(night.settings))
    _add_times(night, ledger, stored)
    if night.settings.impressions.whole_numbers and _has_decimal_ids(night, stored):
        # `101.0` is now the ID `101`. A blank key matches no settings, so the next `ingest` reads the log again.
        ledger.mapping_key = ""
    if night.settings.clicks and not storage.exists(warehouse.path(CLICK_LEDGER)):
        storage.write_text(warehouse.path(CLICK_LEDGER), _click_ledger(night, ledger).model_dump_json())
    storage.write_text(warehouse.path(LEDGER), ledger.model_dump_json())


def _add_times(night: Night, ledger: Ledger, stored: StreamFiles) -> None:
    """Record in the ledger each part's first and last event time, and the hourly counts of recent days."""
    warehouse = night.warehouse
    parts = {part.key: part for content in ledger.contents.values() for part in content.parts.values()}
    tracked_days = stored.day_digests().keys() & (
        ledger.days.keys() - stored.untracked_days(warehouse, ledger, pruned_before="")
    )
    for day in tracked_days:
        files = paths_of(files_of_days(stored.events, [day]))
        with duck.connect() as connection:
            connection.register("events", warehouse.dataset(IMPRESSIONS, files))
            connection.register("origins", warehouse.dataset(ORIGINS, paths_of(files_of_days(stored.origins, [day]))))
            spans = connection.sql(PART_TIME_RANGES).fetchall()
        for key, first, last in spans:
            if key in parts:
                parts[key].first = first
                parts[key].last = last
        if day > shift_day(max(ledger.days), -BASELINE_DAYS):
            hours = count_hours(warehouse.dataset(stored.stream.table, files), night.settings)
            ledger.days[day].hours = hours.get(day, {})


def _has_decimal_ids(night: Night, stored: StreamFiles) -> bool:
    is_decimal = pc.match_substring_regex(pc.field("ad_id"), r"^-?\d+\.0$")
    return bool(counts_of(night.warehouse, stored.counts).head(1, filter=is_decimal))


def _click_ledger(night: Night, impression_ledger: Ledger) -> Ledger:
    """Return a ledger for the click log.

    It lists no file, so the next `ingest` reads every click file again, and matches its rows to the stored clicks.
    """
    stored = StreamFiles.find(night.warehouse, ClickStream(night.settings))
    format_3_ledger = json.loads(night.warehouse.storage.read_text(night.warehouse.path(LEDGER)) or "{}")
    last_load = max((day_file.load for day_file in stored.events), default=0)
    days = stored.ledger_days(night.warehouse, stored.day_digests())
    return Ledger(
        timezone=impression_ledger.timezone,
        mapping_key=format_3_ledger.get("clicks_key", ""),
        loads=last_load,
        since=last_load,
        loaded_after=impression_ledger.loaded_after,
        days=days,
    )
