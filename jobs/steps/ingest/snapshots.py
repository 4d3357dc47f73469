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
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.sources.snapshots import TALLIES, parse_snapshot
from gme_pipeline.jobs.steps.ingest.refusals import quarantine_rows
from gme_pipeline.jobs.warehouse.manifests import InputFile, Manifest, SourceSnapshot
from gme_pipeline.schemas.declaration import Table

# A copy is reused for this many nights at most, so that a change to Spark or the parser reaches every file.
MOST_NIGHTS = 7
# A source with `{ds}` in its path has dated snapshots. The newest is too old after this many times the usual gap
# between two of them, but never within a week.
MOST_GAPS = 3
ALWAYS_FRESH_DAYS = 7
ASSUMED_GAP_DAYS = 31  # of a source that has had only one snapshot
# SQL with any of these may give another result for the same row tomorrow.
NONDETERMINISTIC_SQL = re.compile(
    r"(?i)\b(current_(date|time\w*)|curdate|now|today|yesterday|tomorrow|localtimestamp|unix_timestamp"
    r"|rand(n|om|str)?|uniform|uuid|shuffle|(try_)?reflect|java_method|select)\b"
)


def stage_snapshot(
    night: Night,
    draft: Draft,
    mapping: ColumnMapping,
    table: Table,
    shaped: Callable[[DataFrame], DataFrame] = lambda rows: rows,
) -> tuple[list[str], list[DataFrame]]:
    """Stage the night's copy of a source, and return the staged files and any rows for quarantine.

    A row with a bad value is in both. `shaped` turns the parsed rows into the table's.
    """
    findings = draft.findings
    sources = snapshot_files(mapping.source, mapping.name, night.ds)
    _require_recent(night, draft, mapping, table, sources[0].ds)
    findings.inputs += [InputFile(path=file.path, bytes=file.bytes) for file in sources]
    key = _snapshot_key(night, mapping, table, sources)
    # The tallies count the source's repeated, quarantined and truncated rows.
    count_names = [f"{mapping.name}_{name}" for name in TALLIES]
    if reusable := _reusable_copy(night, draft, table, key):
        earlier, files = reusable
        findings.counts |= {name: earlier.counts[name] for name in count_names}
        findings.snapshots[table.name] = earlier.snapshots[table.name]
        return draft.copy_files(table, files), []

    rows, tallies, warnings, next_created = parse_snapshot(night.spark, mapping, sources, night.ds)
    findings.counts |= dict(zip(count_names, tallies.values(), strict=True))
    for warning in warnings:
        findings.warn(warning)
    files = draft.write_frame(table, shaped(rows.where("_chosen")))  # one row of each ID is chosen
    if not warnings and not any(map(NONDETERMINISTIC_SQL.search, mapping.expressions)):
        # The copy lacks rows that are created after tonight, so it expires on the day of the first of those.
        expires = min(filter(None, (next_created, shift_day(night.ds, MOST_NIGHTS))))
        findings.snapshots[table.name] = SourceSnapshot(key=key, digest=draft.digests[table.name], expires=expires)
    if not tallies["quarantined"]:
        return files, []
    return files, [quarantine_rows(rows.where(F.col("_problem").isNotNull()))]


def _require_recent(night: Night, draft: Draft, mapping: ColumnMapping, table: Table, taken: str | None) -> None:
    """Fail a gate if the dated snapshots have stopped coming. `taken` is the day of the night's snapshot."""
    if not taken:
        return
    age = days_between(taken, night.ds)
    if age <= ALWAYS_FRESH_DAYS:
        return
    gap = usual_gap(file.ds for file in list_files(mapping.source) if file.ds and file.ds <= taken) or ASSUMED_GAP_DAYS
    most_days = max(MOST_GAPS * gap, ALWAYS_FRESH_DAYS)
    limit = Limit(f"age in days of the newest snapshot of {mapping.name}.path", age, maximum=most_days, usual=gap)
    draft.gate.require(table, limit, advice=f" If no more snapshots will come, write {taken} in place of {{ds}}.")


def _snapshot_key(night: Night, mapping: ColumnMapping, table: Table, sources: list[SourceFile]) -> str:
    """Return a fingerprint of the source files and of everything that decides how they are read."""
    files = [(file.path, file.stat) for file in sources]
    erased_users = mapping.forgotten and mapping.forgotten.digests
    reading = mapping.source, mapping.id, erased_users, night.settings.timezone, version("gme-pipeline")
    return fingerprint(files, reading, table.arrow_schema.names)


def _reusable_copy(night: Night, draft: Draft, table: Table, key: str) -> tuple[Manifest, list[str]] | None:
    """Return the manifest and the files of a stored copy that is intact and still valid, if there is one.

    This night's last run is tried first, and then the night before.
    """
    if draft.flags.reload:
        return None
    for earlier in filter(None, (draft.previous, *draft.gate.earlier[-1:])):  # both are manifests of `ingest`
        snapshot = earlier.snapshots.get(table.name)
        if snapshot and snapshot.key == key and night.ds < snapshot.expires:
            with suppress(Exception):  # however it is damaged, the source is still there
                stored = draft.gate.staged(table, night.warehouse.files(table, earlier.ds))
                digest, _ = stored.digest_and_keys()
                if digest == snapshot.digest:
                    return earlier, stored.files
    return None
