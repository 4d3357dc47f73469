"""`gme refresh`: run one refresh, or keep refreshing at an interval."""

import time
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import NOTIFIED, PipelineError, one_line
from gme_pipeline.jobs.migrations import migrate
from gme_pipeline.jobs.refresh.refresher import Refresher
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.runtime.spark import free_cores
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.warehouse.states import REFRESH_FAILURE
from gme_pipeline.schemas import Settings

# After this many unexpected errors without a success, Spark may be dead. The loop ends, for its supervisor to restart.
MOST_FAULTS = 5


def run_refresh(settings: Settings, as_of: str | None, every: float | None, flags: Flags) -> None:
    """Refresh once, as of the ISO time `as_of` or of now, or else every so many minutes until stopped."""
    if as_of and every:
        raise PipelineError("--every refreshes as of now, so it takes no --as-of.")
    refresher = Refresher(settings, flags)
    if not every:
        return _refresh_and_notify(refresher, _parse_as_of(as_of, settings) if as_of else None)
    faults = 0
    while True:
        started = time.monotonic()
        try:
            _refresh_and_notify(refresher, None)
            faults = 0
        except Exception as error:
            if not isinstance(error, PipelineError):
                faults += 1
            if faults == MOST_FAULTS:
                raise
            say(f"Error: {one_line(error)}")
        refresher.flags = Flags()  # --accept-unusual applies to the first refresh only
        if "spark.cores.max" not in settings.spark.conf:  # Spark may hold all of a cluster's cores, and block a night
            free_cores()
        time.sleep(max(started + every * 60 - time.monotonic(), 0))


def _refresh_and_notify(refresher: Refresher, as_of: datetime | None) -> None:
    """Run one refresh and record any failure. Of several failures in a row, notify only the first."""
    settings = refresher.settings
    warehouse = refresher.store.warehouse
    failure_file = warehouse.path(REFRESH_FAILURE)
    try:
        migrate(settings)
        refresher.refresh(as_of)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # a panic in Rust is no `Exception`
        if not warehouse.storage.exists(failure_file):
            notify(settings, "failed", settings.today().isoformat(), "refresh", one_line(error))
        error.add_note(NOTIFIED)  # so that Airflow does not send an alert of its own
        with suppress(OSError):
            warehouse.storage.write_text(failure_file, one_line(error))
        raise
    warehouse.storage.delete(failure_file)


def _parse_as_of(text: str, settings: Settings) -> datetime:
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        raise PipelineError(f"--as-of '{text}' is not an ISO time such as 2024-03-05T10:00.") from None
    return given if given.tzinfo else given.replace(tzinfo=ZoneInfo(settings.timezone))
