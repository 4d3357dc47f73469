"""Running a refresh. It works outside the feature store's lock, and starts over if a night or a rollback intervenes.

A `Snapshot` is one stored version of the state. A night's `Record` names two: `night`, which is its own, and `latest`,
which serves. The lock `REFRESH` keeps other refreshes out, and `STORE` guards the record and the published tables.
"""

import time
from datetime import UTC, datetime

import duckdb

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError, nothing_published
from gme_pipeline.jobs.gates.keeper import Gatekeeper
from gme_pipeline.jobs.refresh.update import Update
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.memory import release_memory
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.sources.transcoding import discard_transcoded_copies
from gme_pipeline.jobs.state.admission import AdAdmitter
from gme_pipeline.jobs.state.nightly import rebuild_state
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.stored import load_state
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import REFRESH, STORE
from gme_pipeline.jobs.warehouse.manifests import Findings
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.states import Record, Snapshot, StateFolder
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import CURRENT

ATTEMPTS = 3


class Refresher:
    """The runner of refreshes, which keeps the state in memory from one to the next."""

    state: State

    def __init__(self, settings: Settings, flags: Flags) -> None:
        self.settings = settings
        self.flags = flags
        self.undated_night = Night(settings, "")  # for the warehouse and its locks, which belong to no date
        self.store = FeatureStore(self.undated_night.warehouse)
        self.staging = Staging(self.undated_night.warehouse, REFRESH)
        self.loaded_version: tuple[str, int] | None = None  # the version of the snapshot that `state` is

    def refresh(self, as_of: datetime | None) -> None:
        """Bring the state and the published tables up to `as_of`, or up to now if that is None."""
        if as_of and as_of > datetime.now(UTC):
            raise PipelineError(f"--as-of {as_of.isoformat()} is in the future.")
        with self.undated_night.lock(REFRESH):
            for _ in range(ATTEMPTS):
                self.staging.recover()
                try:
                    now = as_of.astimezone(UTC) if as_of else datetime.now(UTC)
                    if self._attempt(now):
                        return
                finally:
                    self.staging.recover()
                    discard_transcoded_copies()
                    release_memory()
        raise TimeoutError("the published night kept changing during the refresh")

    def _attempt(self, now: datetime) -> bool:
        """Try one refresh. Return False if what serves has changed meanwhile, so that it must start over."""
        started = time.monotonic()
        night, record = self._serving_night()
        record = record or self._rebuild(night)
        if not record:
            return False
        serving = record.latest
        findings = Findings()
        if now < record.night.as_of:
            raise PipelineError(f"Night {night.ds} serves, and has seen events from after {now.isoformat()}.")
        if now < serving.as_of:
            say(f"`current` is as of {serving.as_of.isoformat()} already.")
            return self._commit(night, record, serving)  # in case a crash left the tables behind the state
        gate = Gatekeeper(self.staging, findings, earlier=[], last_run=[], accept_unusual=self.flags.accept_unusual)
        day, _ = self.settings.day_and_hour(now)
        draft = Draft(day, self.flags, self.staging, gate, findings, previous=None)
        try:
            if self.loaded_version != self._version_of(serving):
                self.state = load_state(night, serving)
                self.loaded_version = self._version_of(serving)
                self.admitter = AdAdmitter(night, self.state)
            update = Update(night, draft, record, self._staged_folder(night), now)
            outcome = update.prepare(self.state, self.admitter)
        except (OSError, PipelineError, duckdb.Error):
            _, current_record = self._serving_night()
            if current_record != record:  # the state was replaced meanwhile, and its files were deleted
                return False
            raise
        if not self._commit(night, record, outcome.snapshot):
            return False
        added = max(len(outcome.state.ads) - len(self.state.ads), 0)
        self.state = outcome.state
        self.loaded_version = self._version_of(outcome.snapshot)
        counts = f"{outcome.events:,} events, {added:,} new ads, {outcome.changed:,} ads updated"
        say(f"{now:%F %T} UTC, after night {night.ds}: {counts} ({time.monotonic() - started:.1f} s)")
        inbox = outcome.snapshot.inbox
        for name in inbox.quiet:
            watermark = inbox.streams[name].watermark
            message = f"The source of {name} has gone quiet: its newest row is of {watermark:%F %R} UTC."
            findings.warn(message)
            if name not in serving.inbox.quiet:
                notify(self.settings, "source_quiet", day, "refresh", message)
        # These limits fail the refresh only now, since the commit had to take the refused day's events out of serving.
        gate.require(CURRENT, *outcome.refused)
        return True

    def _serving_night(self) -> tuple[Night, Record | None]:
        """Return the latest published night, and the record of its state if it has one."""
        with self.undated_night.lock(STORE):
            nights = self.store.nights()
            if not nights:
                raise nothing_published(self.settings.warehouse)
            return Night(self.settings, nights[-1]), self.store.state(nights)

    def _rebuild(self, night: Night) -> Record | None:
        """Build and commit the state of a night that has none. Return None if another night serves by then."""
        say(f"  Night {night.ds} has no state, so one is made from its vectors.")
        snapshot = rebuild_state(night, self._staged_folder(night))
        with self.undated_night.lock(STORE):
            nights = self.store.nights()
            if nights[-1:] != [night.ds]:
                return None
            if not self.store.state(nights):
                StateFolder(night.warehouse, night.ds).commit(snapshot, snapshot, self._staged_folder(night).folder)
            return self.store.state(nights)

    def _commit(self, night: Night, record: Record, snapshot: Snapshot) -> bool:
        """Commit the snapshot and update the tables. Return False, and do neither, if the `record` is out of date."""
        with self.undated_night.lock(STORE):
            nights = self.store.nights()
            if self.store.state(nights) != record:
                return False
            self.store.finish_history()
            StateFolder(night.warehouse, night.ds).commit(record.night, snapshot, self._staged_folder(night).folder)
            self.store.sync_tables(self.settings, nights, have_changed=False)
        return True

    def _version_of(self, snapshot: Snapshot) -> tuple[str, int]:
        """Return a snapshot's ID and the size of its file of weights.

        `gme forget` shortens that file in place, after which the state in memory must not serve.
        """
        folder = StateFolder(self.undated_night.warehouse, snapshot.ds)
        return snapshot.id, folder.storage.size(folder.path(snapshot.weights))

    def _staged_folder(self, night: Night) -> StateFolder:
        return StateFolder(night.warehouse, night.ds, self.staging.scratch("state"))
