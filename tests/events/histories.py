"""Random things that happen to a log, and what must then be stored. It knows nothing of the planner's rule."""

from collections import Counter
from itertools import count, product
from random import Random

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from small_store import Event, File, SmallStore

from gme_pipeline.jobs.errors import PipelineError

DAYS = [f"2024-03-0{day}" for day in range(1, 6)]
FEW = 5
days, picks, flags = st.sampled_from(DAYS), st.integers(0, 99), st.booleans()
has_files = precondition(lambda self: self.files)


class History(RuleBasedStateMachine):
    """Every event is different, so a stored row says which it is. `Coarse` has the logs where it does not."""

    new_store, has_forgotten = SmallStore, False

    @initialize(dated=flags, with_ids=flags)
    def start(self, dated, with_ids):
        self.dated, self.with_ids, self.store, self.serial = dated, with_ids, self.new_store(), count(1)
        self.files, self.written, self.newest, self.pruned_before = {}, set(), "", ""
        self.owed = set()  # stored once, and taken back by no file since
        self.as_read = {}  # the files as the last complete night found them
        self.struck = set()  # taken back, so that they may go
        self.versions = set()  # the events of each file that a night has found
        self.doubtful = set()  # without IDs, a few equal rows in two files may be copies or twins
        self.ever_read = set()
        self.add(DAYS[0], 0)

    def events(self, day, size):
        made = tuple(Event(day, n, n % 2, n * self.with_ids) for n in (next(self.serial) for _ in range(size)))
        self.written.update(made)
        return made

    def name(self, ds, suffix=""):
        return f"{ds or 'all'}/{next(self.serial)}.csv{suffix}"

    def pick(self, number):
        return sorted(self.files)[number % len(self.files)]

    def rewrite(self, name, events):
        self.struck |= {*self.files[name].events} - {*events}
        self.written.update(events)
        self.files[name] = self.files[name]._replace(events=events)

    @rule(day=days, stragglers=st.integers(0, 3), size=st.sampled_from([5, 30, 50]))
    def add(self, day, stragglers, size=30):
        late = self.events(DAYS[max(DAYS.index(day) - 1, 0)], stragglers)
        ds = day if self.dated else None
        self.files[self.name(ds)] = File(ds, late + self.events(day, size))

    @has_files
    @rule(number=picks, next_day=flags)
    def append(self, number, next_day):
        file = self.files[name := self.pick(number)]
        day = file.ds or DAYS[min(DAYS.index(max(file.events).day if file.events else DAYS[0]) + next_day, 4)]
        self.rewrite(name, file.events + self.events(day, 25))

    @has_files
    @rule(number=picks, row=picks)
    def correct_a_label(self, number, row):
        if events := self.files[name := self.pick(number)].events:
            wrong = events[row % len(events)]
            self.rewrite(name, tuple({e._replace(label=1 - e.label) if e == wrong else e: 0 for e in events}))

    @has_files
    @rule(number=picks, rows=st.sampled_from([0, 3, 25]))
    def cut(self, number, rows):
        self.rewrite(name := self.pick(number), self.files[name].events[:rows])

    @precondition(lambda self: self.files and not self.dated and self.newest < DAYS[-1])
    @rule(number=picks)
    def overwrite_with_the_next_day(self, number):
        name, day = self.pick(number), next(day for day in DAYS if day > self.newest)
        if self.files[name] == self.as_read.get(name) and all(e.day < day for e in self.files[name].events):
            self.files[name] = File(None, self.events(self.newest, 1) + self.events(day, 30))
            self.night(day, False, False)

    @has_files
    @rule(number=picks, keep=flags, suffix=st.sampled_from(["", ".gz"]))
    def copy_rename_or_compress(self, number, keep, suffix):
        file = self.files[self.pick(number)] if keep else self.files.pop(self.pick(number))
        self.files[self.name(file.ds, suffix)] = file

    @has_files
    @rule(first=picks, second=picks, keep=flags)
    def merge(self, first, second, keep):
        names = {self.pick(first), self.pick(second)}
        parts = [self.files[name] if keep else self.files.pop(name) for name in sorted(names)]
        events = tuple(sorted({event for part in parts for event in part.events}, reverse=True))
        ds = max(part.ds or "" for part in parts) or None
        self.files[self.name(ds)] = File(ds, events)

    @has_files
    @rule(number=picks)
    def split(self, number):
        file = self.files.pop(self.pick(number))
        self.files |= {self.name(file.ds): File(file.ds, file.events[start::2]) for start in (0, 1)}

    @has_files
    @rule(number=picks)
    def archive(self, number):
        file = self.files.pop(name := self.pick(number))
        if self.dated and self.as_read.get(name) != file:  # its day came again without these rows
            self.struck.update(file.events)

    @precondition(lambda self: self.newest)
    @rule(accident=st.sampled_from(["move", "add_feature", "lose_ledger"]))
    def operate(self, accident):
        getattr(self.store, accident)()
        if accident == "lose_ledger":
            self.as_read, self.has_forgotten = {}, True

    @precondition(lambda self: self.newest)
    @rule(day=days)
    def delete_a_partition(self, day):
        self.store.delete_day(day)
        self.owed = {event for event in self.owed if event.day != day}

    @precondition(lambda self: self.newest > DAYS[1])
    @rule()
    def prune(self):
        self.store.prune(DAYS[1])
        self.pruned_before, self.owed = DAYS[1], {event for event in self.owed if event.day >= DAYS[1]}

    @rule(ds=days, reload=flags, crash=st.sampled_from([False, False, False, True]))
    def night(self, ds, reload, crash):
        before, as_read = self.store.events(), self.as_read
        try:
            has_run = self.store.night(self.files, ds, reload, crash)
        except PipelineError as refusal:  # and the operator tells the truth: here equal rows are always copies
            assert not self.with_ids and self.has_rival_versions(), refusal
            assert self.store.events() == before
            has_run = self.store.night(self.files, ds, reload, crash, overlap="merge")
        if not has_run:
            assert self.store.events() == before
            return
        self.note_versions()
        if reload and self.dated:  # which asks for what the files hold now, once a day's files are all new
            new = {file.ds for file in self.files.values() if file not in self.ever_read and file.ds <= ds}
            kept = {file.ds for name, file in self.files.items() if as_read.get(name) == file}
            self.struck |= {e for file in self.ever_read if file.ds in new - kept for e in file.events}
        self.ever_read.update(self.files.values())
        stored, is_complete, self.as_read = self.store.events(), ds >= self.newest, {}
        self.newest, self.owed = max(ds, self.newest), self.owed | {*stored}
        if not is_complete:
            return
        self.as_read = {name: file for name, file in self.files.items() if (file.ds or "") <= ds}
        due = {e for file in self.as_read.values() for e in file.events if self.pruned_before <= e.day <= ds}
        assert not self.less_conflicts(due - {*stored}), "lost"
        held = {event for file in self.files.values() for event in file.events}
        holders = Counter(event for file in as_read.values() for event in file.events)
        for name, file in as_read.items():
            now = self.files.get(name)
            if now and (
                self.dated
                or {e.day for e in now.events}
                == {e.day for e in file.events}
                <= {*DAYS[: DAYS.index(self.read_through) + 1]}
            ):
                assert not ({e for e in file.events if holders[e] == 1} - held) & {*stored}, (
                    "a correction was not followed"
                )
        self.read_through = ds

    def has_rival_versions(self):
        versions = self.versions | {frozenset(file.events) for file in self.files.values()}
        return any(one & other and one - other and other - one for one, other in product(versions, versions))

    def note_versions(self):
        if self.has_forgotten:  # with no ledger an edit only adds, so the old rows may meet their like again
            self.doubtful |= self.struck
        self.has_forgotten = False
        new = {frozenset(file.events) for file in self.files.values()} - self.versions
        self.versions |= new
        for one, other in product(new, self.versions):
            if not self.with_ids and len(both := one & other) < FEW:
                self.doubtful |= both

    def less_conflicts(self, missing):
        """Two versions of an event under one ID cannot both be stored: one is in quarantine."""
        versions = Counter(event.id for event in self.written)
        return {event for event in missing if not event.id or versions[event.id] == 1}

    @rule()
    def run_the_newest_night(self):
        self.night(self.newest or DAYS[0], False, False)

    @invariant()
    def nothing_is_doubled_invented_or_lost(self):
        stored = self.store.events()
        assert {event for event, copies in stored.items() if copies > 1} <= self.doubtful, "doubled"
        assert {*stored} <= self.written
        # A file that comes again under a new name, with one label changed, is a correction.
        assert {e.second for e in self.owed} - {e.second for e in self.struck} <= {e.second for e in stored}, "lost"


class Coarse(RuleBasedStateMachine):
    """Under `{ds}`, with few distinct rows and no IDs: only the counts tell."""

    @initialize()
    def start(self):
        self.store, self.files, self.serial, self.truth = SmallStore(), {}, count(), Counter()

    def events(self, day, size, random):
        made = tuple(Event(day, random.randrange(3), random.randrange(2), 0) for _ in range(size))
        self.truth.update(made)
        return made

    @rule(day=st.integers(1, 4), size=st.integers(30, 60), stragglers=st.integers(0, 3))
    def add(self, day, size, stragglers):
        random = Random(name := next(self.serial))
        late = self.events(DAYS[day - 1], stragglers, random)
        self.files[str(name)] = File(DAYS[day], late + self.events(DAYS[day], size, random))

    @has_files
    @rule(number=picks, what=st.sampled_from(["append", "cut", "copy", "compact", "remap", "reload"]))
    def change(self, number, what):
        self.night()
        file = self.files[name := sorted(self.files)[number % len(self.files)]]
        is_single = list(self.files.values()).count(file) == 1
        if what == "append" and is_single:
            self.files[name] = File(file.ds, file.events + self.events(file.ds, 9, Random(next(self.serial))))
        elif what == "cut" and is_single:
            self.truth -= Counter(file.events[-7:])
            self.files[name] = File(file.ds, file.events[:-7])
        elif what == "copy":
            self.files[str(next(self.serial))] = file
        elif what == "compact":
            day = {self.files.pop(name) for name, each in [*self.files.items()] if each.ds == file.ds}
            self.files[str(next(self.serial))] = File(file.ds, tuple(sorted(e for each in day for e in each.events)))
        elif what == "remap":
            self.store.add_feature()
        self.store.night(self.files, file.ds, reload=what == "reload")

    @rule()
    def night(self):
        self.store.night(self.files, DAYS[-1])
        assert self.store.events() == self.truth
