"""The night's copy of the catalog and of the users. Files that have not changed are not read again."""

import re
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import days_between, shift_day
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.landing import usual_gap
from gme_pipeline.jobs.sources.listing import SourceFile, list_files, snapshot_files
from gme_pipeline.jobs.sources.mapping import Mapping
from gme_pipeline.jobs.sources.snapshots import TALLIES, parse_snapshot
from gme_pipeline.jobs.steps.ingest.refusals import quarantine_rows
from gme_pipeline.jobs.warehouse.manifests import InputFile, Manifest, SourceSnapshot
from gme_pipeline.schemas.declaration import Table

MOST_NIGHTS = 7  # so that a change to Spark or to the parser reaches even a file that never changes
# A dated snapshot is too old after so many of its source's usual gaps, but never within a week.
MOST_GAPS, ALWAYS_FRESH_DAYS = 3, 7
ASSUMED_GAP_DAYS = 31  # of a source that has had only one snapshot
# SQL with any of these may say something else of the same row tomorrow.
FLEETING = re.compile(
    r"(?i)\b(current_(date|time\w*)|curdate|now|today|yesterday|tomorrow|localtimestamp|unix_timestamp"
    r"|rand(n|om|str)?|uniform|uuid|shuffle|(try_)?reflect|java_method|select)\b"
)


def stage_snapshot(
    night: Night, draft: Draft, mapping: Mapping, table: Table, shaped: Callable[[DataFrame], DataFrame] = lambda x: x
) -> tuple[list[str], list[DataFrame]]:
    """The staged files, and any rows for quarantine. A row with a bad value is in both."""
    findings, sources = draft.findings, snapshot_files(mapping.source, mapping.name, night.ds)
    _require_recent(night, draft, mapping, table, sources[0].ds)
    findings.inputs += [InputFile(path=file.path, bytes=file.bytes) for file in sources]
    key, counted = _key(night, mapping, table, sources), [f"{mapping.name}_{name}" for name in TALLIES]
    if found := _holding(night, draft, table, key):
        earlier, files = found
        findings.counts |= {name: earlier.counts[name] for name in counted}
        findings.snapshots[table.name] = earlier.snapshots[table.name]
        return draft.copy_files(table, files), []

    rows, tallies, warnings, next_created = parse_snapshot(night.spark, mapping, sources, night.ds)
    findings.counts |= dict(zip(counted, tallies.values(), strict=True))
    for warning in warnings:
        findings.warn(warning)
    files = draft.write_frame(table, shaped(rows.where("_chosen")))
    if not warnings and not any(map(FLEETING.search, mapping.expressions)):
        expires = min(filter(None, (next_created, shift_day(night.ds, MOST_NIGHTS))))
        findings.snapshots[table.name] = SourceSnapshot(key=key, digest=draft.digests[table.name], expires=expires)
    return files, [quarantine_rows(rows.where(F.col("_problem").isNotNull()))] if tallies["quarantined"] else []


def _require_recent(night: Night, draft: Draft, mapping: Mapping, table: Table, taken: str | None) -> None:
    """Fail a gate if the dated snapshots have stopped coming. `taken` is the day of the night's snapshot."""
    if not taken or (age := days_between(taken, night.ds)) <= ALWAYS_FRESH_DAYS:
        return
    gap = usual_gap(file.ds for file in list_files(mapping.source) if file.ds and file.ds <= taken) or ASSUMED_GAP_DAYS
    most_days = max(MOST_GAPS * gap, ALWAYS_FRESH_DAYS)
    limit = Limit(f"age in days of the newest snapshot of {mapping.name}.path", age, maximum=most_days, usual=gap)
    draft.gate.require(table, limit, advice=f" If no more snapshots will come, write {taken} in place of {{ds}}.")


def _key(night: Night, mapping: Mapping, table: Table, sources: list[SourceFile]) -> str:
    files, forgotten = [(file.path, file.stat) for file in sources], mapping.forgotten and mapping.forgotten.digests
    reading = mapping.source, mapping.id, forgotten, night.settings.timezone, version("gme-pipeline")
    return fingerprint(files, reading, table.arrow_schema.names)


def _holding(night: Night, draft: Draft, table: Table, key: str) -> tuple[Manifest, list[str]] | None:
    """Of this night's last run or else the night before, if its stored copy is whole and still holds."""
    for earlier in filter(None, () if draft.flags.reload else (draft.previous, *draft.gate.earlier[-1:])):
        kept = earlier.snapshots.get(table.name)
        if kept and kept.key == key and night.ds < kept.expires:
            with suppress(Exception):  # however it is damaged, the source is still there
                stored = draft.gate.staged(table, night.warehouse.files(table, earlier.ds))
                if stored.digest_and_keys()[0] == kept.digest:
                    return earlier, stored.files
    return None
