"""`gme status`: what serves, how fresh it is, and how the recent nights went."""

import math
from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel

from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.manifests import Manifests
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.jobs.warehouse.states import REFRESH_FAILURE, Inbox
from gme_pipeline.jobs.warehouse.withdrawals import FILE, Withdrawals, is_damaged
from gme_pipeline.schemas import Settings

MISSED_REFRESHES = 3  # by default, the table `current` is stale after this many intervals without a refresh
NightState = Literal["published", "failed", "withdrawn", "unfinished"]


class NightStatus(BaseModel):
    ds: str
    state: NightState
    vectors: int | None
    model_version: str | None
    seconds: float
    notes: list[str]


class Status(BaseModel):
    stale: bool  # whether the serving night or the table `current` is stale
    night_stale: bool
    serving_night: str | None
    age_hours: float | None  # since the end of that night's day
    current_as_of: datetime | None  # of the last refresh, or else of the night
    current_age_minutes: float | None
    current_stale: bool
    watermarks: dict[str, datetime]  # by source: the time up to which the last refresh found it complete
    quiet_sources: list[str]
    model_version: str | None
    generator: str | None
    model_verdict: str | None
    withdrawn_models: list[str]
    nights: list[NightStatus]
    notes: list[str]


def status_of(settings: Settings, nights: int, max_age_hours: float, max_age_minutes: float | None = None) -> Status:
    """Return the status with the last so many `nights`.

    The serving night is stale `max_age_hours` after its day ended, and `current` is `max_age_minutes` after its update.
    """
    warehouse = Warehouse(settings.warehouse)
    store = FeatureStore(warehouse)
    withdrawn = Withdrawals.read(warehouse)
    published = store.nights()
    serving = published[-1] if published else None
    age_hours = (datetime.now(UTC) - settings.end_of_day(serving)).total_seconds() / 3600 if serving else None
    version = store.model_version(serving) if serving else None
    model_record = Models(warehouse).record(version) if version else None
    recent_nights = Manifests(warehouse).nights()[-nights:]
    state = store.state(published)
    as_of = state.latest.as_of if state else None
    age_minutes = (datetime.now(UTC) - as_of).total_seconds() / 60 if as_of else None
    most_minutes = max_age_minutes or MISSED_REFRESHES * (settings.refresh.every_minutes or math.inf)
    inbox = state.latest.inbox if state else Inbox()  # what refreshes have read since the night
    watermarks = {name: stream.watermark for name, stream in inbox.streams.items()}
    is_overdue = (math.inf if age_minutes is None else age_minutes) > most_minutes
    # A quiet source has stopped delivering. Refreshes then keep the table's timestamp fresh, but not its content.
    has_quiet_source = bool(inbox.quiet and most_minutes < math.inf)
    is_current_stale = is_overdue or has_quiet_source
    failure = warehouse.storage.read_text(warehouse.path(REFRESH_FAILURE))
    notes = []
    if is_damaged(warehouse):
        notes.append(f"{warehouse.path(FILE)} is damaged. The next `gme run` rebuilds it.")
    if failure:
        notes.append(f"The last refresh failed. {failure}")
    is_night_stale = age_hours is None or age_hours > max_age_hours
    return Status(
        stale=is_night_stale or is_current_stale,
        night_stale=is_night_stale,
        current_as_of=as_of,
        current_age_minutes=age_minutes and round(age_minutes, 1),
        current_stale=is_current_stale,
        watermarks=watermarks,
        quiet_sources=inbox.quiet,
        serving_night=serving,
        age_hours=age_hours and round(age_hours, 1),
        model_version=version,
        generator=model_record.generator if model_record else None,
        model_verdict=model_record.verdict if model_record else None,
        withdrawn_models=withdrawn.models,
        nights=[_night_status(Night(settings, ds), ds in published, withdrawn) for ds in reversed(recent_nights)],
        notes=notes,
    )


def print_status(status: Status) -> None:
    if status.serving_night:
        freshness = "STALE" if status.night_stale else "Fresh"
        print(f"{freshness}: night {status.serving_night} serves; its day ended {status.age_hours:,} hours ago.")
        print(f"Model {status.model_version}, generator {status.generator}, evaluation: {status.model_verdict}.")
        age = (
            f"is as of {status.current_as_of:%F %T} UTC, {status.current_age_minutes:,} minutes ago"
            if status.current_as_of
            else "is empty"
        )
        print(f"{'STALE: the' if status.current_stale else 'The'} table `current` {age}.")
        for name, watermark in status.watermarks.items():
            verdict = "have gone QUIET" if name in status.quiet_sources else "are coming in"
            print(f"The {name} {verdict}: the newest is of {watermark:%F %T} UTC.")
    else:
        print("STALE: no night is published.")
    if status.withdrawn_models:
        print(f"Withdrawn models: {', '.join(status.withdrawn_models)}.")
    rows = [
        (night.ds, night.state, night.vectors, night.model_version, round(night.seconds)) for night in status.nights
    ]
    print_table(["night", "state", "vectors", "model", "seconds"], rows)
    for note in status.notes:
        print(note)
    for night in status.nights:
        for note in night.notes:
            print(f"{night.ds}: {note}")


def _night_status(night: Night, is_published: bool, withdrawn: Withdrawals) -> NightStatus:
    manifests = {step.name: night.manifests.get(night.ds, step.name) for step in STEPS}
    finished_steps = {name: manifest for name, manifest in manifests.items() if manifest}
    failure = night.manifests.failure(night.ds)
    publish = finished_steps.get("publish")
    notes = [warning for manifest in finished_steps.values() for warning in manifest.warnings]
    notes += [
        f"{night.manifests.path(night.ds, name)} is damaged. Run `gme run --date {night.ds}`."
        for name in (*(step.name for step in STEPS), "failure")  # a failure's record lies beside the manifests
        if name not in finished_steps and night.manifests.is_damaged(night.ds, name)
    ]
    state: NightState = "published" if is_published else "unfinished"
    if failure:
        still = " The night's published vectors still stand." if is_published else ""
        state = "failed"
        notes = [f"{failure.step} failed. {failure.message}{still}", *notes]
    if night.ds in withdrawn.nights or (publish and publish.model_version in withdrawn.models):
        if is_published:
            notes.append("It is marked as withdrawn, but serves. Repeat the rollback or the run that was cut short.")
        else:
            state = "withdrawn"
    return NightStatus(
        ds=night.ds,
        state=state,
        vectors=publish.counts["vectors_published"] if publish and is_published else None,
        model_version=publish.model_version if publish else None,
        seconds=sum(manifest.seconds for manifest in finished_steps.values()),
        notes=notes,
    )
