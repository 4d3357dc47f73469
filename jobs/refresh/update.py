"""One refresh's work, from the sources' files to a snapshot that is ready to be committed.

A `Snapshot` is one stored version of the state. The night's `Record` names two: `night`, which is its own, and
`latest`, which serves. A snapshot's inbox holds the events and ads that refreshes have read since the night. A replay
is a refresh that starts again from the night's own state, and learns those events anew.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.events.streams import streams_of
from gme_pipeline.jobs.gates.daily import describe_spikes
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.refresh.catalog import read_later_ads
from gme_pipeline.jobs.refresh.checks import check_traffic, recount_hours
from gme_pipeline.jobs.refresh.due import COUNTED, due_ads, due_events, due_labels
from gme_pipeline.jobs.refresh.inbox import Arrivals, open_inbox
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.memory import release_memory
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.admission import AdAdmitter
from gme_pipeline.jobs.state.advancing import Advance, ads_limit, advance_state
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.stored import load_state, save_refresh
from gme_pipeline.jobs.warehouse.accepted import add_accepted
from gme_pipeline.jobs.warehouse.states import Inbox, Record, Snapshot, StateFolder, new_name
from gme_pipeline.schemas.tables import CURRENT, HISTORY, with_effects

# A gate's failure names at most this many of the broken limits on traffic.
MOST_NAMED = 10


@dataclass(frozen=True)
class RefreshResult:
    state: State
    snapshot: Snapshot
    events: int  # how many impressions the state has gained
    changed: int  # how many ads' rows have changed
    refused: list[Limit]  # the broken limits of a day that the snapshot unlearns; the refresh fails once it commits


class Update:
    """One attempt at a refresh. It stages its files, and leaves the commit to its caller."""

    def __init__(self, night: Night, draft: Draft, record: Record, staged: StateFolder, now: datetime) -> None:
        self.night = night
        self.draft = draft
        self.record = record
        self.stored = StateFolder(night.warehouse, night.ds)
        self.staged = staged
        self.now = now
        streams = streams_of(night.settings)
        self.inbox = record.latest.inbox.model_copy(deep=True)
        # The inbox starts empty if it is left over from the night before, or was parsed with other settings.
        mapping_keys = {name: stream.ledger.mapping_key for name, stream in self.inbox.streams.items()}
        if self.inbox.is_inherited or mapping_keys != {stream.name: stream.mapping_key() for stream in streams}:
            self.inbox = Inbox(streams={stream.name: open_inbox(night, stream) for stream in streams})
        self.streams = [
            Arrivals(night, stream, self.inbox.streams[stream.name], self.stored, staged) for stream in streams
        ]

    def prepare(self, last: State, admitter: AdAdmitter) -> RefreshResult:
        """Read what has arrived, check it, and stage the next state. `last`, the one that serves, is not changed."""
        draft = self.draft
        inbox = self.inbox
        settings = self.night.settings
        for arrivals in self.streams:
            arrivals.read_new_files(draft, self.now)
        until, refused = self._check_traffic()
        release_memory()
        catalog, has_edited_ads = read_later_ads(self.night, draft.ds, last, inbox, self.stored, self.staged)
        # The online model cannot unlearn. So after a correction, it learns everything since the night again.
        if refused or has_edited_ads or any(arrivals.has_lost_rows for arrivals in self.streams):
            inbox.learned_until = None
            inbox.labels = None
        since = inbox.learned_until
        is_replay = not since and bool(self.record.latest.parent)  # without a parent, the night's own state serves
        impressions, *clicks = self.streams  # `clicks` has one stream if they come in files of their own
        limit = ads_limit(last, catalog, due_ads(impressions, since, until), self.now, settings.gates)
        if not limit.holds:
            draft.gate.require(CURRENT, limit)

        labels = self._new_labels(since, until) if clicks else None
        watermark = min(clicks[0].inbox.watermark, until) if clicks else None  # the clicks are complete up to then
        start = load_state(self.night, self.record.night) if is_replay else last
        advance = advance_state(
            start, admitter, self.now, catalog, due_events(impressions, since, until), labels, watermark
        )
        release_memory()
        draft.gate.require(CURRENT, *advance.limits)
        if advance.click_spikes:
            draft.findings.warn(
                f"A spike of clicks hit {describe_spikes(advance.click_spikes)}. Those ads' clicks do not count."
            )
        inbox.learned_until = until
        quiet_since = self.now - timedelta(minutes=settings.refresh.quiet_minutes)
        inbox.quiet = [
            name for name, stream in inbox.streams.items() if (stream.heard_at or stream.watermark) < quiet_since
        ]

        state, changed = self._with_reverted_ads(advance, last) if is_replay else (advance.state, advance.changed)
        snapshot = self._save(state, changed, self.record.night if is_replay else self.record.latest)
        # `rows_of` gives -1 for an ad that the state lacks, and `shown` is an ad's impressions since the night.
        snapshot.drops_ads = is_replay and bool((state.rows_of(last.ads["ad_id"]) < 0).any())
        events = round(state.column("shown").sum() - last.column("shown").sum())
        return RefreshResult(state, snapshot, events, len(changed), refused)

    def _check_traffic(self) -> tuple[datetime, list[Limit]]:
        """Check the traffic since the night, and return the time up to which events may be learned.

        That is now, and a broken limit usually fails the gate here. But if a whole day breaks its limits and some of it
        has been learned, return that day's start and the broken limits, so that the refresh unlearns the day first.
        """
        draft = self.draft
        learned_until = self.inbox.learned_until
        # These limits are broken by corrections that removed too many of a day's events.
        corrections = [limit for arrivals in self.streams for limit in recount_hours(arrivals, learned_until, self.now)]
        verdict = check_traffic(self.night, draft, self.streams, self.inbox.passed_days)
        broken = [*(limit for limits in verdict.days.values() for limit in limits), *verdict.hours]
        if verdict.days and learned_until and not draft.flags.accept_unusual and not corrections:
            start = self.night.settings.start_of_day(min(verdict.days))
            if start < learned_until:
                return start, broken[:MOST_NAMED]
        draft.gate.require(CURRENT, *corrections, *broken[:MOST_NAMED])
        if broken:  # the gate has let them pass, so an operator has accepted them
            add_accepted(self.night.warehouse, {limit.name for limit in broken})
        return self.now, []

    def _new_labels(self, since: datetime | None, until: datetime) -> pa.Table:
        """Return the labels that are yet to be learned, and note them in the inbox as counted."""
        inbox = self.inbox
        counted = next(self.stored.blocks([inbox.labels])) if inbox.labels else COUNTED.arrow_schema.empty_table()
        impressions, clicks = self.streams
        labels = due_labels(self.draft, impressions, clicks, counted, since, until)
        if len(labels):
            inbox.labels = self.staged.write_block(pa.concat_tables([counted, labels]).combine_chunks())
        return labels

    def _with_reverted_ads(self, advance: Advance, last: State) -> tuple[State, np.ndarray]:
        """Return a replay's state and its changed rows.

        An ad whose vector earlier refreshes moved has changed too, even if the replay leaves it as the night had it.
        """
        state = advance.state
        moved = state.rows_of(last.ads.filter(pc.field("as_of") > self.record.night.as_of)["ad_id"])
        reverted = np.setdiff1d(moved[moved >= 0], advance.changed)
        if len(reverted):
            # Moving them to the logit that they already have, `level`, dates their rows now.
            state = state.move_vectors(reverted, state.column("level"), state.column("variance"))
        return state, np.union1d(advance.changed, reverted)

    def _save(self, state: State, changed: np.ndarray, base: Snapshot) -> Snapshot:
        """Stage the state, which differs from `base` in the rows `changed`, and audit those rows for `history`."""
        snapshot = save_refresh(self.staged, state, base, changed)
        snapshot.parent = self.record.latest.id
        snapshot.inbox = self.inbox
        if len(changed):
            table = with_effects(HISTORY, snapshot.attributes)
            snapshot.changes = new_name(".parquet")
            self.night.warehouse.write(table, self.staged.path(snapshot.changes), state.published(changed))
            self.draft.gate.audit(table, [self.staged.path(snapshot.changes)])
        return snapshot
