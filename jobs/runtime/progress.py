"""Periodic progress messages from a long step."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.runtime.night import Night

# The wait between two messages is a quarter of the time that the step has run, within these bounds.
FIRST_SECONDS = 20.0
LONGEST_SECONDS = 300.0


@contextmanager
def reporting(night: Night) -> Iterator[None]:
    """Print the elapsed time and Spark's progress from a background thread, until the block ends."""
    started = time.monotonic()
    done = Event()

    def next_wait() -> float:
        elapsed = time.monotonic() - started
        return min(max(FIRST_SECONDS, elapsed / 4), LONGEST_SECONDS)

    def report() -> None:
        while not done.wait(next_wait()):
            tasks = _describe_tasks(night)
            if not done.is_set() and not (tasks and sys.stderr.isatty()):  # on a terminal, Spark draws its own bar
                say(f"  running for {time.monotonic() - started:.0f} s{tasks}")

    Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _describe_tasks(night: Night) -> str:
    session = night.started_spark
    if not session:
        return ""
    with suppress(Exception):  # Spark may be stopping
        tracker = session.sparkContext.statusTracker()
        stages = [stage for stage in map(tracker.getStageInfo, tracker.getActiveStageIds()) if stage]
        if stages:
            completed = sum(stage.numCompletedTasks for stage in stages)
            total = sum(stage.numTasks for stage in stages)
            return f": {completed:,} of {total:,} tasks of Spark's current stages are done"
    return ""
