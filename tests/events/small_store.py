"""The real rule, in DuckDB, over a store of plain lists. With it, thousands of histories need no Spark and no files."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import date
from typing import NamedTuple

import duckdb
import pyarrow as pa

from gme_pipeline.jobs.events.engines import DuckEngine
from gme_pipeline.jobs.events.labels import join_clicks
from gme_pipeline.jobs.events.load import KEPT, NEW_ORIGINS, STANDING_ORIGINS, load_rows
from gme_pipeline.jobs.events.selection import Request, Selection
from gme_pipeline.jobs.events.survey import Summary, Survey
from gme_pipeline.jobs.sources.matching import SourceFile
from gme_pipeline.jobs.warehouse.ledger import Ledger, StoredDay

LATENESS = 30
NUMBERS = "_key", "_value", "_content", "_time", "_day", "_label", "_impressions", "event_id"
KEYED = pa.schema(
    {"ds": pa.string(), "_has_key": pa.bool_(), "_has_id": pa.bool_()} | dict.fromkeys(NUMBERS, pa.int64())
)
PARSED = pa.schema([*KEYED, ("_uri", pa.string()), ("_problem", pa.string())])
STORED = pa.schema([*KEYED, ("draw", pa.int64()), ("_arrived", pa.string())])
ORIGINS = pa.schema({"source_file": "string", "part": "int64", "content": "int64", "draw": "int64", "ds": "string"})


class Event(NamedTuple):
    day: str
    second: int
    label: int
    id: int = 0  # 0 in a log without IDs
    ad: int = 0
    shown: int = 0  # of a row of totals

    @property
    def time(self):
        return ((date.fromisoformat(self.day) - date(1970, 1, 1)).days * 86400 + self.second) * 10**6


class File(NamedTuple):
    ds: str | None
    events: tuple[Event, ...]
    written: int = 0  # in seconds


def digest(*parts):
    return hash(repr(parts))


def connection():
    return duckdb.connect(config={"threads": 1})


class SmallStore:
    def __init__(self, source="impressions", after="", **request):
        """A refresh's store takes only the days `after` its night."""
        self.source, self.after, self.request = source, after, request
        self.ledger, self.pruned_before, self.remap = Ledger(timezone="UTC", mapping_key=""), "", False
        self.rows, self.origins, self.damaged = {}, [], set()  # rows: (event, arrived) by draw

    def events(self):
        return Counter(event for event, _ in self.rows.values())

    def keyed(self, event):
        content, is_click = digest(event), self.source == "clicks"
        key = digest(event.id, event.ad) if event.id else digest(event.ad, event.time) if event.shown else content
        row = {"ds": event.day, "_has_id": bool(event.id), "_has_key": bool(event.id or event.shown)}
        row |= {"_key": content if is_click else key, "_value": event.label * bool(event.id), "_content": content}
        row |= {"_time": event.time, "_day": event.time // (86400 * 10**6), "_label": event.label}
        return row | {"_impressions": event.shown, "event_id": event.id}

    def night(self, files, ds, reload=False, crash=False, **changes):
        """Return whether it ran. `files` are by name."""
        text = self.ledger.model_dump_json()
        listed = [
            SourceFile(name, 0, file.written * 10**9, file.ds, name, content=str(digest(file.events)))
            for name, file in files.items()
        ]
        every = [event for file in files.values() for event in file.events]
        has_ids = self.source == "impressions" and any(event.id for event in every)
        request = Request(
            ds,
            self.source,
            lateness_days=LATENESS,
            reach_days=4 * has_ids,
            has_ids=has_ids,
            are_totals=any(event.shown for event in every),
            reload=reload,
            remap=self.remap,
            is_gap=not any(event.day == arrived == ds for event, arrived in self.rows.values()),
            untracked={day for day in self.damaged if day >= self.pruned_before},
            pruned_before=self.pruned_before,
        )
        selection = Selection(self.ledger, listed, replace(request, **self.request | changes))
        engine, parsed, parts, events = DuckEngine(connection(), "test"), [], defaultdict(list), {}
        for file in selection.to_read:
            for event in (event for event in files[file.name].events if event.day > self.after):
                parsed.append(row := self.keyed(event) | {"_uri": file.path})
                parts[file.path, event.day].append(row)
                events[row["_content"]] = event
        seen = defaultdict(dict)
        for (path, day), rows in parts.items():
            times, checksum = [row["_time"] for row in rows], sum(row["_content"] >> 16 for row in rows)
            seen[path][day] = Summary(len(rows), checksum, min(times), max(times), rows[0]["_has_key"])
        engine.register("parsed", pa.Table.from_pylist(parsed, PARSED))

        def open_days(days):
            stored = [self.keyed(e) | {"draw": d, "_arrived": a} for d, (e, a) in self.rows.items() if e.day in days]
            origins = [dict(zip(ORIGINS.names, row, strict=True)) for row in self.origins]
            origins = [row for row in origins if row["ds"] in days - request.untracked]
            engine.register("stored", pa.Table.from_pylist(stored, STORED))
            engine.register("origins", pa.Table.from_pylist(origins, ORIGINS))
            return bool(stored)

        self.load = load_rows(engine, selection, Survey({path: path for path in seen}, seen, 0, []), open_days)
        assert self.ledger.model_dump_json() == text, "planning changed the ledger that a refused night falls back on"
        if not crash:
            self.commit(engine, events, request.untracked)
        return not crash

    def commit(self, engine, events, untracked):
        if self.load.has_rows:
            rewritten = self.load.rewritten_origins
            standing = [row for row in engine.fetch(STANDING_ORIGINS) if row[-1] in rewritten] if rewritten else []
            others = [row for row in self.origins if row[-1] not in rewritten | untracked]
            self.origins = others + standing + engine.fetch(NEW_ORIGINS)
            for (draw,) in engine.fetch("SELECT draw FROM {removed}") if self.load.removed else ():
                del self.rows[draw]
            for draw, content, arrived in engine.fetch(f"SELECT draw, _content, arrived_ds FROM ({KEPT})"):
                assert draw not in self.rows
                self.rows[draw] = events[content], arrived
        self.ledger, self.damaged, self.remap = self.load.ledger, set(), False
        self.ledger.days = {event.day: StoredDay() for event, _ in self.rows.values()}

    def lose_ledger(self):
        self.damaged = {event.day for event, _ in self.rows.values()} | {row[-1] for row in self.origins}
        self.ledger = Ledger(**self.ledger.model_dump(include={"timezone", "mapping_key", "loads", "loaded_after"}))

    def delete_day(self, day):
        self.rows = {draw: row for draw, row in self.rows.items() if row[0].day != day}
        self.damaged |= {day} & self.ledger.days.keys()

    def add_feature(self):
        self.remap = True

    def prune(self, first_day):
        self.pruned_before = max(self.pruned_before, first_day)
        self.rows = {draw: row for draw, row in self.rows.items() if row[0].day >= first_day}
        self.origins = [row for row in self.origins if row[-1] >= first_day]

    def move(self):
        """The planner knows files by their names below the log's folder, so this is nothing to it."""


def labelled_ids(impressions, clicks, window_days):
    """Run the real join on two collections of events."""
    engine, instant = DuckEngine(connection(), "join"), pa.timestamp("us", "UTC")
    shown = [(event.ad, event.id, event.time, 0, event.day) for event in impressions]
    numbers = {"ad_id": pa.int64(), "event_id": pa.int64()}
    engine.register_rows("shown", shown, **numbers, event_time=instant, label=pa.int64(), arrived_ds=pa.string())
    clicked = [(click.id, click.time, click.day) for click in clicks]
    engine.register_rows("clicks", clicked, event_id=pa.int64(), click_time=instant, arrived_ds=pa.string())
    join_clicks(engine, window_days)
    return sorted(event_id for (event_id,) in engine.fetch("SELECT event_id FROM {labels}"))
