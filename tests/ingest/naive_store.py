"""The real planner over a store of plain lists, so that thousands of histories need no Spark."""

from collections import Counter, defaultdict
from functools import partial
from itertools import count

from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.steps.ingest.overlap import Overlap, Tally
from gme_pipeline.jobs.steps.ingest.plan import plan_load
from gme_pipeline.jobs.steps.ingest.selection import Request, Selection
from gme_pipeline.jobs.warehouse.ledger import Ledger, StoredDay

LATENESS = 30


class NaiveStore:
    def __init__(self):
        self.ledger, self.pruned_before, self.remap = Ledger(timezone="UTC", mapping_key=""), "", False
        self.rows, self.origins, self.damaged, self.draws = {}, [], set(), count()  # rows: (event, arrived) by draw

    def events(self):
        return Counter(event for event, _ in self.rows.values())

    def night(self, files, ds, reload=False, crash=False):
        """Whether it ran. `files` are by name, with `ds` and `events`."""
        ledger, through = self.ledger, max(ds, self.ledger.newest_night)
        text, due = ledger.model_dump_json(), {name: f for name, f in files.items() if (f.ds or "") <= through}
        listed = [SourceFile(name, 0, 0, f.ds, name, 0, str(hash(f.events))) for name, f in due.items()]
        sizes = Counter(event.day for event, _ in self.rows.values())
        untracked = {day: sizes[day] for day in self.damaged if day >= self.pruned_before}
        is_gap = not any(event.day == arrived == ds for event, arrived in self.rows.values())
        request = Request(ds, LATENESS, reload, self.remap, is_gap, untracked, self.pruned_before)
        selection, parts, seen = Selection(ledger, listed, request), defaultdict(list), defaultdict(dict)
        for file in selection.to_read:
            for event in files[file.name].events:
                parts[file.path, event.day].append(event)
        for (path, day), events in parts.items():
            seen[path][day] = len(events), hash(tuple(sorted(events)))
        load = plan_load(selection, seen, partial(self.survey, parts))
        assert ledger.model_dump_json() == text, "planning changed the ledger that a refused night falls back on"
        if not crash:
            self.commit(load, parts, untracked)
        return not crash

    def survey(self, parts, question):
        def tally(rows, shared):
            return Tally(rows.total(), sum(n * (n - 1) // 2 for n in rows.values()), shared)

        new = {part: Counter(parts[part]) for part in question.ranks if part[1] in question.days}
        old = defaultdict(Counter)
        for key, event, _ in self.origins:
            if key in question.stored and event.day in question.days:
                old[key][event] += 1
        room, earlier, fresh, stored = Counter(), set(), {}, {}
        for key, rows in old.items():
            room.subtract(rows) if key in question.edited else earlier.update(rows)
        for part, rows in new.items():
            fresh[part] = tally(rows, sum(n for event, n in rows.items() if event in earlier))
            earlier.update(rows)
            room.update(rows)
        for key, rows in old.items():
            again = (min(n, room[event] + n * (key in question.edited)) for event, n in rows.items())
            stored[key] = tally(rows, sum(max(n, 0) for n in again))
        return Overlap(question, fresh, stored)

    def commit(self, load, parts, untracked):
        self.origins, holders = [each for each in self.origins if each[1].day not in untracked], defaultdict(set)
        for key, _, draw in self.origins:
            holders[draw].add(key)
        keeps = {key for key, (_, is_here) in load.standing.items() if is_here} | {*load.extended}
        self.rows = {d: r for d, r in self.rows.items() if holders[d] & keeps or not holders[d] & {*load.replaced}}
        self.origins = [each for each in self.origins if each[0] not in load.replaced | load.extended]
        equal, pools, used = defaultdict(list), {}, Counter()
        for draw, (event, _) in self.rows.items():
            batches = {load.standing[key][0] for key in holders[draw] if key in load.standing}
            equal[event].append((draw, batches if holders[draw] or event.day in untracked else {0}))
        added = defaultdict(list)
        for each in sorted(load.deliveries, key=lambda each: each.part.arrived):
            batch = each.part.batch
            for event in parts[each.file.path, each.day]:
                pool = event, None if event.id else batch
                if pool not in pools:
                    free = [d for d, has in equal[event] if batch not in has]
                    pools[pool] = [d for d, *_ in equal[event]] if event.id else free * (each.day in load.compared)
                free, new, place = pools[pool], added[event], used[pool]
                used[pool] += not event.id
                if place >= len(free) + len(new):
                    new.append(next(self.draws))
                    if not each.too_late:
                        self.rows[new[-1]] = event, each.part.arrived
                self.origins.append((each.part.key, event, (free + new)[place]))
        self.ledger, self.damaged, self.remap = load.ledger, set(), False
        self.ledger.days = {event.day: StoredDay(files="", impressions=0, clicks=0) for event, _ in self.rows.values()}

    def lose_ledger(self):
        self.damaged = {event.day for event, _ in self.rows.values()} | {event.day for _, event, _ in self.origins}
        kept = self.ledger.model_dump(include={"timezone", "mapping_key", "loads", "loaded_after"})
        self.ledger = Ledger(**kept)

    def delete_day(self, day):
        self.rows = {draw: row for draw, row in self.rows.items() if row[0].day != day}
        self.damaged |= {day} & self.ledger.days.keys()

    def add_feature(self):
        self.remap = True

    def prune(self, first_day):
        self.pruned_before = max(self.pruned_before, first_day)
        self.rows = {draw: row for draw, row in self.rows.items() if row[0].day >= first_day}
        self.origins = [each for each in self.origins if each[1].day >= first_day]

    def move(self):
        """The planner knows files by their names below the log's folder, so this is nothing to it."""

    def roll_back(self):
        """Nor does a rollback touch a stored day."""
