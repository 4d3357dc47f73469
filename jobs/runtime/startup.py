"""What a command tells of its work before Spark starts, so that the start suits it."""

import glob
import importlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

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
    """With the stored days, whose files may be gone."""
    stored = Source.model_construct(path=f"{glob.escape(str(settings.warehouse))}/impressions")
    return [x for x in (settings.impressions, settings.clicks, settings.ads, settings.users, stored) if x and x.path]


def expected_bytes() -> float:
    """Infinite where nothing is expected, or where it would take requests to find out."""
    from gme_pipeline.jobs.sources.listing import list_files

    if not _sources or any(is_address(source.path) for source in _sources):
        return math.inf
    try:
        files = [file for source in _sources for file in list_files(source)]
    except PipelineError:  # for whoever reads the source to report
        return math.inf
    return sum(file.bytes * (1 if Path(file.path).suffix in TEXT_SUFFIXES else PACKING) for file in files)


@contextmanager
def importing_meanwhile() -> Iterator[None]:
    """Around a wait for the JVM. A module that fails here will fail again where it is needed."""
    with ThreadPoolExecutor(1) as pool:
        for name in _modules:
            pool.submit(importlib.import_module, name)
        yield
