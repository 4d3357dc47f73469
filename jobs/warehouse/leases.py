"""Leases, which are the locks in a bucket.

The owner keeps rewriting an object. Whoever sees it unchanged for a whole term, a minute by default, may take it over.
No two machines' clocks are compared. An owner that was paused finds out before its next change to the bucket.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from typing import Self

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.warehouse import objects

TERM_VARIABLE = "GME_LEASE_SECONDS"
TERM = 60  # seconds


class LeaseLost(OSError):
    """Another process has taken over a lease. The fault is transient: the step can be run again."""


class Lease:
    """A reentrant lock on one object of a bucket, which expires unless it is renewed."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.term = float(os.environ.get(TERM_VARIABLE, TERM))
        self.version: objects.Version | None = None  # of the object as we last wrote it; None if the lease is not ours
        self.depth = 1  # how many times its thread has taken it
        self.renewed = (0.0, 0.0)  # when the last write began, by the monotonic clock and by the wall clock
        self.writing = threading.RLock()
        self.ended = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            del _held[self.path, threading.get_ident()]
            with self.writing, suppress(Exception):  # a lease that cannot be released expires
                self.ended.set()
                if self.version:
                    self.write(term=0)

    def write(self, term: float) -> bool:
        """Claim the lease for `term` seconds, and return whether that succeeded. A term of 0 releases it."""
        with self.writing:
            began = time.monotonic(), time.time()
            record = {"host": socket.gethostname(), "process": os.getpid(), "seconds": term, "id": uuid.uuid4().hex}
            self.version = objects.compare_and_swap(self.path, json.dumps(record).encode(), self.version)
            self.renewed = began
            return bool(self.version)

    def require(self, fresher_than: float) -> None:
        """Raise `LeaseLost` unless the lease is ours, renewing it if it is older than `fresher_than` seconds."""
        with self.writing:
            renewed_monotonic, renewed_wall = self.renewed
            # The monotonic clock stops while the machine is suspended.
            age = max(time.monotonic() - renewed_monotonic, time.time() - renewed_wall)
            if not self.version or (age > fresher_than and not self.write(self.term)):
                raise LeaseLost(f"This run stood still for so long that another has taken over {self.path}.")

    def keep(self) -> None:
        """Keep renewing the lease until it is released or lost."""
        while self.version and not self.ended.wait(self.term / 6):
            with self.writing, suppress(Exception):  # the owner's next change will raise the error instead
                if not self.ended.is_set():
                    self.require(fresher_than=0)


_held: dict[tuple[str, int], Lease] = {}  # by path and thread ID


def take(path: str, wait: bool) -> Lease:
    """Acquire the lease at `path`. If another process has it, wait, or without `wait` raise `TimeoutError`."""
    if lease := _held.get((path, threading.get_ident())):
        lease.depth += 1
        return lease
    lease = Lease(path)
    last_seen = None
    unchanged_since = 0.0
    has_announced_wait = False
    while True:
        found = objects.read(path)
        if found != last_seen:
            last_seen = found
            unchanged_since = time.monotonic()
        content, version = found or (b"", None)
        if not found or time.monotonic() - unchanged_since >= _term_in(content):
            lease.version = version
            if lease.write(lease.term):
                break
        elif not wait:
            raise TimeoutError(path)
        else:
            if not has_announced_wait:
                say(f"  waiting for another run, which holds the lock '{path.rpartition('/')[2]}'")
            has_announced_wait = True
            time.sleep(min(lease.term / 10, 1))
    _held[path, threading.get_ident()] = lease
    threading.Thread(target=lease.keep, daemon=True).start()
    return lease


def require_held() -> None:
    """Raise `LeaseLost` unless every lease of this process will last for at least half a term more."""
    for lease in [*_held.values()]:
        lease.require(lease.term / 2)


def _term_in(content: bytes) -> float:
    """Return the seconds for which a lease's object claims it. A damaged one gets the default term."""
    try:
        return float(json.loads(content)["seconds"])
    except (ValueError, KeyError, TypeError):
        return TERM if content else 0  # a warehouse copied from a disk has empty locks
