"""What ingest starts from: the ledger, rebuilt if need be, and the log's files with their digests."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import mapping_key
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import SourceFile, list_files
from gme_pipeline.jobs.sources.packing import unpacked
from gme_pipeline.jobs.steps.ingest.selection import Request, Selection
from gme_pipeline.jobs.steps.ingest.stored import Stored
from gme_pipeline.jobs.warehouse.ledger import LEDGER, Ledger, read_ledger
from gme_pipeline.jobs.warehouse.retention import pruned_before
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import FEATURE_TYPES


def select_files(night: Night, draft: Draft, stored: Stored) -> Selection:
    settings, warehouse, log = night.settings, night.warehouse, night.settings.impressions
    ledger = read_ledger(warehouse) or _rebuilt_ledger(night, draft, stored)
    if ledger.timezone != settings.timezone:
        raise PipelineError(
            f"The days of {settings.warehouse} are cut in {ledger.timezone}, not {settings.timezone}. "
            "Set `timezone` back, or use a new warehouse."
        )
    if not (files := list_files(log)) and not stored.impressions:
        raise PipelineError(f"impressions.path matches no file with content: {log.path}")
    first_day = pruned_before(warehouse) or ""
    untracked = stored.untracked(warehouse, ledger, first_day)
    if damaged := sorted(untracked.keys() & ledger.days.keys()):
        draft.findings.warn(f"Stored files of {', '.join(damaged[:10])} were changed, so the log is read again.")
    is_gap = not any(each.day == each.arrived == night.ds for each in stored.impressions)
    remap = ledger.mapping_key != mapping_key(settings)
    request = Request(night.ds, log.lateness_days, draft.flags.reload, remap, is_gap, untracked, first_day)
    due = [file for file in files if (file.ds or "") <= max(night.ds, ledger.newest_night)]
    with ThreadPoolExecutor() as pool:
        return Selection(ledger, [*pool.map(lambda file: with_content(file, ledger), due)], request)


def _rebuilt_ledger(night: Night, draft: Draft, stored: Stored) -> Ledger:
    """It lists no file and no day, so every file is read again and claims the stored rows that it has."""
    runs = [each for ds in night.manifests.nights() if (each := night.manifests.get(ds, "ingest"))]
    runs.sort(key=lambda each: each.started_at)
    last = Settings.model_validate(runs[-1].settings) if runs else night.settings
    slices = stored.impressions + stored.counts + stored.origins
    if slices:
        draft.findings.warn(f"{LEDGER} was missing or damaged, so it is rebuilt from the stored days and the log.")
    loads = max((each.load for each in slices), default=0)
    nights = sorted({each.ds for each in runs} | {each.arrived for each in stored.counts})
    return Ledger(
        timezone=last.timezone if slices else night.settings.timezone,
        mapping_key=mapping_key(last if slices else night.settings),
        field_types={name: str(FEATURE_TYPES[field.type]) for name, field in last.log_fields.items() if slices},
        loads=loads,
        since=loads,
        loaded_after=dict(zip(nights, ["", *nights], strict=False)) if slices else {},
    )


def with_content(file: SourceFile, ledger: Ledger) -> SourceFile:
    """The digest is of the uncompressed bytes, so compressing a file does not make it another."""
    if (last := ledger.names.get(file.name)) and last.stat == file.stat:
        return replace(file, content=last.content)
    digest = hashlib.sha256()
    with unpacked(file.path) as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return replace(file, content=digest.hexdigest()[:32])
