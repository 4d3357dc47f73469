"""Hints that a command gives about its work before Spark starts, so that the start can be tuned for it."""

import glob
import importlib
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.addresses import is_address
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Source

# Modules that are slow to import, for passing to `expect`.
GATES = "gme_pipeline.jobs.gates.audit"
MODELS = "gme_core"
TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl")
COMPRESSION_RATIO = 5  # any other file is taken to hold this many times its size as text

_sources: list[Source] = []
_modules: list[str] = []


def expect(sources: list[Source], *modules: str) -> None:
    """Declare that the process will read no more than these `sources`, and will need these `modules`."""
    _sources[:] = sources
    _modules[:] = modules


def sources_of(settings: Settings) -> list[Source]:
    """Return the sources that a night may read, including the stored days, whose source files may be gone.

    For a log of totals the list is empty, since its size says nothing about its number of impressions.
    """
    if settings.impressions.count:
        return []
    stored_days = Source.model_construct(path=f"{glob.escape(str(settings.warehouse))}/impressions")
    sources = (settings.impressions, settings.clicks, settings.ads, settings.users, stored_days)
    return [source for source in sources if source and source.path]


def expected_bytes() -> float:
    """Estimate the expected sources' size as text. It is infinite if none were declared, or if any is in a bucket."""
    from gme_pipeline.jobs.sources.listing import list_files

    if not _sources or any(is_address(source.path) for source in _sources):
        return math.inf  # sizing a bucket's files would take requests
    try:
        files = [file for source in _sources for file in list_files(source)]
    except (PipelineError, OSError):  # the source's reader will report it, or another night is committing
        return math.inf
    return sum(file.bytes * (1 if Path(file.path).suffix in TEXT_SUFFIXES else COMPRESSION_RATIO) for file in files)


@contextmanager
def importing_meanwhile() -> Iterator[None]:
    """Import the expected modules in a thread, while the block waits for the JVM.

    A module that fails here will fail again where it is needed.
    """
    forked = Event()
    os.register_at_fork(after_in_parent=forked.set)
    with ThreadPoolExecutor(1) as pool:
        if _modules and "PYSPARK_GATEWAY_PORT" not in os.environ:  # if it is set, `spark-submit` launched the JVM
            # The imports queue behind this wait for the JVM's launch, since a fork while a library loads may hang.
            pool.submit(forked.wait)
        for name in _modules:
            pool.submit(importlib.import_module, name)
        try:
            yield
        finally:
            forked.set()
