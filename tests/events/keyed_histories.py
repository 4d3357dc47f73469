"""Random days of a log with keys: nights and refreshes, restated rows, and clicks that come late or never.

The model is two dictionaries. It knows nothing of batches, parts or SQL.
"""

from itertools import count

from histories import DAYS, flags, picks
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from small_store import Event, File, SmallStore, labelled_ids

WINDOW_DAYS = 1
has_files = precondition(lambda self: self.files)


class Reader:
    """What a night, or the refreshes since one, must have: the newest version of each key in the files it found."""

    def __init__(self, after=""):
        self.after, self.newest, self.click_files, self.checked = after, {}, {}, None

    def read(self, files, click_files, ds):
        for file in sorted(files.values(), key=lambda file: file.written):
            for event in file.events:
                key = event.id or (event.ad, event.day)
                if self.after < event.day <= ds and file.written >= self.newest.get(key, (0,))[0]:
                    self.newest[key] = file.written, event
        self.click_files |= click_files

    def values(self):
        return sorted((event.id, event.ad, event.label, event.shown) for _, event in self.newest.values())

    def labels(self, ds):
        clicks = [click for file in self.click_files.values() for click in file.events if click.day <= ds]
        times = {event.id: event.time for _, event in self.newest.values()}
        return sorted({x.id for x in clicks if x.id in times and x.time - times[x.id] <= WINDOW_DAYS * 86400e6})


class Keyed(RuleBasedStateMachine):
    @initialize(dated=flags, totals=flags)
    def start(self, dated, totals):
        self.dated, self.totals, self.serial, self.today = dated, totals, count(1), 0
        self.truth, self.files, self.click_files, self.withheld = {}, {}, {}, []
        self.stores, self.model = (SmallStore(), SmallStore("clicks")), Reader()
        self.ran = ""
        self.start_refreshes()

    def start_refreshes(self):
        self.inboxes = SmallStore(after=self.ran), SmallStore("clicks", after=self.ran)
        self.refreshes_model, self.refreshed = Reader(self.ran), ""

    def write(self, events, files=None):
        day, written = DAYS[self.today], next(self.serial)
        (self.files if files is None else files)[f"{written}.csv"] = File(
            day if self.dated else None, (*events,), written
        )

    def some(self, number):
        return [event for place, event in enumerate(self.truth.values()) if place % 7 == number % 7]

    @rule(size=st.sampled_from([3, 20]), clicks_come=flags)
    def show_ads(self, size, clicks_come):
        day, numbers = DAYS[self.today], [next(self.serial) for _ in range(size)]
        events = [Event(day, 0, 0, 0, n, 10) if self.totals else Event(day, 10 * n, 0, n, n % 3) for n in numbers]
        self.truth |= {(event.id, event.ad): event for event in events}
        self.write(events)
        if not self.totals:
            self.withheld += [Event(day, event.second + 5, 1, event.id) for event in events[::3]]
        if clicks_come:
            self.send_the_clicks()

    @precondition(lambda self: self.withheld)
    @rule()
    def send_the_clicks(self):
        self.write(self.withheld, self.click_files)
        self.withheld = []

    @precondition(lambda self: self.truth and not self.totals)
    @rule(number=picks)
    def click_much_later(self, number):
        self.write(
            [Event(DAYS[self.today], 80_000 + number, 1, event.id) for event in self.some(number)], self.click_files
        )

    @precondition(lambda self: self.click_files)
    @rule(number=picks)
    def correct_a_click_file(self, number):
        name = sorted(self.click_files)[number % len(self.click_files)]
        self.click_files[name] = self.click_files[name]._replace(events=self.click_files[name].events[1:])

    @has_files
    @rule(number=picks)
    def restate(self, number):
        changed = [
            e._replace(shown=e.shown + 5) if self.totals else e._replace(label=1 - e.label) for e in self.some(number)
        ]
        self.truth |= {(event.id, event.ad): event for event in changed}
        self.write(changed)

    @precondition(lambda self: self.files and not self.totals)
    @rule(number=picks)
    def retry(self, number):
        self.write(event._replace(second=event.second + 2) for event in self.some(number))

    @has_files
    @rule(overwrite=flags)
    def export_everything_again(self, overwrite):
        if overwrite:
            self.files.clear()
        self.write(self.truth.values())

    @has_files
    @rule(number=picks)
    def archive(self, number):
        del self.files[sorted(self.files)[number % len(self.files)]]

    @rule()
    def refresh(self):
        self.refreshed = DAYS[self.today]
        for store, files in zip(self.inboxes, (self.files, self.click_files), strict=True):
            store.night(files, self.refreshed)
        self.refreshes_model.read(self.files, self.click_files, self.refreshed)

    @rule()
    def night(self):
        self.ran = DAYS[self.today]
        for store, files in zip(self.stores, (self.files, self.click_files), strict=True):
            store.night(files, self.ran)
        self.model.read(self.files, self.click_files, self.ran)
        self.today = min(self.today + 1, len(DAYS) - 1)
        self.start_refreshes()

    @invariant()
    def both_have_what_the_model_has(self):
        for (log, clicks), model, ds in (
            (self.stores, self.model, self.ran),
            (self.inboxes, self.refreshes_model, self.refreshed),
        ):
            events = [*log.events().elements()]
            assert sorted((event.id, event.ad, event.label, event.shown) for event in events) == model.values()
            if model.checked != (state := (log.ledger.loads, clicks.ledger.loads)) and clicks.rows:
                assert labelled_ids(events, clicks.events(), WINDOW_DAYS) == model.labels(ds)
                model.checked = state
