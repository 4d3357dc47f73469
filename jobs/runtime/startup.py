"""What a command tells of its work before Spark starts, so that the start suits it."""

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

GATES, MODELS = "gme_pipeline.jobs.gates.audit", "gme_core"
TEXT_SUFFIXES, PACKING = (".csv", ".tsv", ".txt", ".json", ".jsonl"), 5  # other files hold so many times their size

_sources: list[Source] = []
_modules: list[str] = []


def expect(sources: list[Source], *modules: str) -> None:
    """The process will read no more than these `sources`, and will need these `modules`."""
    _sources[:], _modules[:] = sources, modules


def sources_of(settings: Settings) -> list[Source]:
    """With the stored days, whose files may be gone. None for totals, whose size says nothing of their impressions."""
    if settings.impressions.count:
        return []
    stored = Source.model_construct(path=f"{glob.escape(str(settings.warehouse))}/impressions")
    return [x for x in (settings.impressions, settings.clicks, settings.ads, settings.users, stored) if x and x.path]


def expected_bytes() -> float:
    """Infinite where nothing is expected, or where it would take requests to find out."""
    from gme_pipeline.jobs.sources.listing import list_files

    if not _sources or any(is_address(source.path) for source in _sources):
        return math.inf
    try:
        files = [file for source in _sources for file in list_files(source)]
    except (PipelineError, OSError):  # for whoever reads the source to report; or another night is committing
        return math.inf
    return sum(file.bytes * (1 if Path(file.path).suffix in TEXT_SUFFIXES else PACKING) for file in files)


@contextmanager
def importing_meanwhile() -> Iterator[None]:
    """Around a wait for the JVM. A module that fails here will fail again where it is needed."""
    forked = Event()
    os.register_at_fork(after_in_parent=forked.set)
    with ThreadPoolExecutor(1) as pool:
        if _modules and "PYSPARK_GATEWAY_PORT" not in os.environ:  # or else `spark-submit` has launched the JVM
            pool.submit(forked.wait)  # since a fork in the middle of loading a library may hang
        for name in _modules:
            pool.submit(importlib.import_module, name)
        try:
            yield
        finally:
            forked.set()
