"""Locks in a bucket. The holder keeps rewriting an object; whoever sees it stand still for its term may take it.

No two clocks are compared. A holder that was paused finds out before its next change to the bucket.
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

TERM_VARIABLE, TERM = "GME_LEASE_SECONDS", 60


class LeaseLost(OSError):
    """A passing fault: the step can be run again."""


class Lease:
    def __init__(self, path: str) -> None:
        self.path, self.term = path, float(os.environ.get(TERM_VARIABLE, TERM))
        self.version: objects.Version | None = None
        self.depth, self.renewed = 1, (0.0, 0.0)
        self.writing, self.ended = threading.RLock(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if not self.depth:
            del _held[self.path, threading.get_ident()]
            with self.writing, suppress(Exception):  # then it expires
                self.ended.set()
                if self.version:
                    self.write(0)

    def write(self, term: float) -> bool:
        with self.writing:
            began = time.monotonic(), time.time()
            record = {"host": socket.gethostname(), "process": os.getpid(), "seconds": term, "id": uuid.uuid4().hex}
            self.version = objects.swap(self.path, json.dumps(record).encode(), self.version)
            self.renewed = began
            return bool(self.version)

    def require(self, fresher_than: float) -> None:
        with self.writing:
            age = max(time.monotonic() - self.renewed[0], time.time() - self.renewed[1])  # the first stops in a suspend
            if not self.version or (age > fresher_than and not self.write(self.term)):
                raise LeaseLost(f"This run stood still for so long that another has taken over {self.path}.")

    def keep(self) -> None:
        while self.version and not self.ended.wait(self.term / 6):
            with self.writing, suppress(Exception):  # the holder's next change meets the same fault
                if not self.ended.is_set():
                    self.require(0)


_held: dict[tuple[str, int], Lease] = {}


def take(path: str, wait: bool) -> Lease:
    if lease := _held.get((path, threading.get_ident())):
        lease.depth += 1
        return lease
    lease, seen, since, has_said = Lease(path), None, 0.0, False
    while True:
        found = objects.read(path)
        if found != seen:
            seen, since = found, time.monotonic()
        if not found or time.monotonic() - since >= _term_in(found[0]):
            lease.version = found[1] if found else None
            if lease.write(lease.term):
                break
        elif not wait:
            raise TimeoutError(path)
        else:
            if not has_said:
                say(f"  waiting for another run, which holds the lock '{path.rpartition('/')[2]}'")
            has_said = True
            time.sleep(min(lease.term / 10, 1))
    _held[path, threading.get_ident()] = lease
    threading.Thread(target=lease.keep, daemon=True).start()
    return lease


def require_held() -> None:
    """Each lease of this process, for at least half a term more."""
    for lease in [*_held.values()]:
        lease.require(lease.term / 2)


def _term_in(content: bytes) -> float:
    try:
        return float(json.loads(content)["seconds"])
    except (ValueError, KeyError, TypeError):
        return TERM if content else 0  # a warehouse copied from a disk has empty locks
