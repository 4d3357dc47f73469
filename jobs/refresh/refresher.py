"""A refresh. It works without the feature store's lock, and starts over if a night or a rollback came between."""

import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import duckdb

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.gates.keeper import Gatekeeper
from gme_pipeline.jobs.refresh.update import Update
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.sources.transcoding import discard_transcoded_copies
from gme_pipeline.jobs.state.admission import AdAdmitter
from gme_pipeline.jobs.state.opening import rebuild_state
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
    """Keeps the state in memory from one refresh to the next."""

    state: State

    def __init__(self, settings: Settings, flags: Flags) -> None:
        self.settings, self.flags, self.anytime = settings, flags, Night(settings, "")
        self.store, self.staging = FeatureStore(self.anytime.warehouse), Staging(self.anytime.warehouse, REFRESH)
        self.loaded: tuple[str, int] | None = None  # the version of the snapshot that `state` is

    def refresh(self, as_of: datetime | None) -> None:
        if as_of and as_of > datetime.now(UTC):
            raise PipelineError(f"--as-of {as_of.isoformat()} is in the future.")
        with self.anytime.lock(REFRESH):
            for _ in range(ATTEMPTS):
                self.staging.recover()
                try:
                    if self._attempt(as_of.astimezone(UTC) if as_of else datetime.now(UTC)):
                        return
                finally:
                    self.staging.recover()
                    discard_transcoded_copies()
        raise TimeoutError("the published night kept changing during the refresh")

    def _attempt(self, now: datetime) -> bool:
        started = time.monotonic()
        night, record = self._serving()
        if not (record := record or self._rebuilt(night)):
            return False
        last, findings = record.latest, Findings()
        if now < record.night.as_of:
            raise PipelineError(f"Night {night.ds} serves, and has seen events from after {now.isoformat()}.")
        if now < last.as_of:
            say(f"`current` is as of {last.as_of.isoformat()} already.")
            return self._commit(night, record, last)
        gate = Gatekeeper(self.staging, findings, [], [], self.flags.accept_unusual)
        day = now.astimezone(ZoneInfo(self.settings.timezone)).date().isoformat()
        draft = Draft(day, self.flags, self.staging, gate, findings, None)
        try:
            if self.loaded != self._version_of(last):
                self.state = load_state(night, last)
                self.loaded = self._version_of(last)
                self.newcomers = AdAdmitter(night, self.state)
            outcome = Update(night, draft, record, self._staged(night), now).prepare(self.state, self.newcomers)
        except (OSError, PipelineError, duckdb.Error):
            if self._serving()[1] != record:  # its files went with it
                return False
            raise
        if not self._commit(night, record, outcome.snapshot):
            return False
        added = max(len(outcome.state.ads) - len(self.state.ads), 0)
        self.state = outcome.state
        self.loaded = self._version_of(outcome.snapshot)
        counts = f"{outcome.events:,} events, {added:,} new ads, {outcome.changed:,} ads updated"
        say(f"{now:%F %T} UTC, after night {night.ds}: {counts} ({time.monotonic() - started:.1f} s)")
        inbox = outcome.snapshot.inbox
        for name in inbox.quiet:
            message = (
                f"The source of {name} has gone quiet: its newest row is of {inbox.streams[name].watermark:%F %R} UTC."
            )
            findings.warn(message)
            if name not in last.inbox.quiet:
                notify(self.settings, "source_quiet", day, "refresh", message)
        gate.require(CURRENT, *outcome.refused)
        return True

    def _serving(self) -> tuple[Night, Record | None]:
        with self.anytime.lock(STORE):
            if not (nights := self.store.nights()):
                raise PipelineError(
                    f"No night has been published in {self.settings.warehouse}. Run `gme run --date D`."
                )
            return Night(self.settings, nights[-1]), self.store.state(nights)

    def _rebuilt(self, night: Night) -> Record | None:
        say(f"  Night {night.ds} has no state, so one is made from its vectors.")
        snapshot = rebuild_state(night, self._staged(night))
        with self.anytime.lock(STORE):
            nights = self.store.nights()
            if nights[-1:] == [night.ds] and not self.store.state(nights):
                StateFolder(night.warehouse, night.ds).commit(snapshot, snapshot, self._staged(night).folder)
            return self.store.state(nights) if nights[-1:] == [night.ds] else None

    def _commit(self, night: Night, record: Record, snapshot: Snapshot) -> bool:
        with self.anytime.lock(STORE):
            if self.store.state(nights := self.store.nights()) != record:
                return False
            self.store.finish_history()
            StateFolder(night.warehouse, night.ds).commit(record.night, snapshot, self._staged(night).folder)
            self.store.sync_with_record(self.settings, nights, have_changed=False)
        return True

    def _version_of(self, snapshot: Snapshot) -> tuple[str, int]:
        """`gme forget` shortens the file of the weights in place, after which the state in memory must not serve."""
        folder = StateFolder(self.anytime.warehouse, snapshot.ds)
        return snapshot.id, folder.storage.fs.get_file_info(folder.storage.inner(folder.path(snapshot.weights))).size

    def _staged(self, night: Night) -> StateFolder:
        return StateFolder(night.warehouse, night.ds, self.staging.scratch("state"))
