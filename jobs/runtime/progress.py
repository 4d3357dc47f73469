"""Signs of life from a long step."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.runtime.night import Night

FIRST_SECONDS = 20.0
LONGEST_SECONDS = 300.0  # between two lines; the wait grows to that with the step's age


@contextmanager
def reporting(night: Night) -> Iterator[None]:
    started, done = time.monotonic(), Event()

    def report() -> None:
        while not done.wait(min(max(FIRST_SECONDS, (time.monotonic() - started) / 4), LONGEST_SECONDS)):
            tasks = _tasks(night)
            if not done.is_set() and not (tasks and sys.stderr.isatty()):  # where Spark draws its own bar
                say(f"  running for {time.monotonic() - started:.0f} s{tasks}")

    Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _tasks(night: Night) -> str:
    with suppress(Exception):  # Spark may not have started, or be stopping
        tracker = vars(night)["spark"].sparkContext.statusTracker()
        if stages := [*filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds()))]:
            ended, tasks = sum(x.numCompletedTasks for x in stages), sum(x.numTasks for x in stages)
            return f": {ended:,} of {tasks:,} tasks of Spark's current stages are done"
    return ""
