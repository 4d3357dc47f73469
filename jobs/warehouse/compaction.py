"""Compacted files: the older day files of `daily_counts` and `labels` copied into one file, so a night opens few files.

A compacted file is read in place of exactly the day files that it holds, and is safe to delete. Its name is
`KIND.LAST_DAY.DIGEST_OF_DAY_FILES.DIGEST_OF_ATTRIBUTES.parquet`, where the kind is as in `_group_by_kind`.
"""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.day_files import DayFile, as_of
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Column
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS, TEXT

COMPACTED = "_packs"  # the folder of these files
DAY = "_day"  # the column in which a compacted file has each row's day
GROUP_ROWS = 500_000  # row groups are this large, since each costs its reader a request
# This many recent days stay uncompacted, since some readers leave out the last two weeks. A new compacted file is
# written once as many older days have piled up.
UNCOMPACTED_DAYS = 16


def compacted_day_files(
    warehouse: Warehouse, day_files: list[DayFile], attributes: Features | None = None
) -> list[DayFile]:
    """Return day files with the same rows in fewer files. A compacted one has an empty `day`, and the column `DAY`.

    A caller that reads the ads' `attributes` from the rows gets only files that were compacted with the same ones.
    """
    if len(day_files) < UNCOMPACTED_DAYS:
        return day_files
    newest_first = warehouse.storage.names(warehouse.path(COMPACTED))[::-1]
    result = []
    for kind, kind_files in _group_by_kind(day_files).items():
        for name in newest_first:
            if not name.startswith(f"{kind}."):
                continue
            _, last_day, digest, attributes_digest, _ = name.split(".")
            covered = as_of(kind_files, last_day)
            if _digest(covered) == digest and (not attributes or attributes_digest == fingerprint(attributes)):
                uncovered = sorted(set(kind_files) - set(covered), key=lambda day_file: day_file.path)
                kind_files = [DayFile(day="", name=name, path=warehouse.path(COMPACTED, name)), *uncovered]
                break
        result += kind_files
    return result


def stage_compacted_files(staging: Staging, day_files: list[DayFile], ds: str, attributes: Features) -> None:
    """Stage a new compacted file for each kind of day file that has enough uncompacted old days."""
    warehouse = staging.warehouse
    last_day = shift_day(ds, -UNCOMPACTED_DAYS)
    table = DAILY_COUNTS.with_fields(attributes)
    table_with_day = table.with_columns(Column(DAY, TEXT, meaning=""))

    def row_groups(sources: list[DayFile]) -> Iterator[pa.Table]:
        pending: list[pa.Table] = []
        pending_rows = 0
        for day_file in sources:
            for batch in warehouse.dataset(table if day_file.day else table_with_day, [day_file.path]).to_batches():
                dated = batch.append_column(DAY, pa.repeat(day_file.day, len(batch))) if day_file.day else batch
                pending.append(pa.table(dated))
                pending_rows += len(batch)
                if pending_rows >= GROUP_ROWS:
                    yield pa.concat_tables(pending)
                    pending = []
                    pending_rows = 0
        if pending:
            yield pa.concat_tables(pending)

    for kind, kind_files in _group_by_kind(as_of(day_files, last_day)).items():
        sources = compacted_day_files(warehouse, kind_files, attributes)
        uncompacted_days = {day_file.day for day_file in sources if day_file.day}
        if len(uncompacted_days) < UNCOMPACTED_DAYS:
            continue
        existing = [name for name in warehouse.storage.names(warehouse.path(COMPACTED)) if name.startswith(f"{kind}.")]
        new_name = f"{kind}.{last_day}.{_digest(kind_files)}.{fingerprint(attributes)}.parquet"
        warehouse.write(table_with_day, staging.stage(warehouse.path(COMPACTED, new_name)), row_groups(sources))
        for name in existing[:-1]:  # a concurrent night may be reading the last one
            warehouse.storage.delete(warehouse.path(COMPACTED, name))


def _group_by_kind(day_files: list[DayFile]) -> dict[str, list[DayFile]]:
    """Group the day files by kind, which is their table, except that labels that came after their day are a kind apart.

    Each reader takes all the day files of a kind, or none.
    """
    kinds = defaultdict(list)
    for day_file in day_files:
        table = day_file.path.split("/")[-3]  # a path ends in TABLE/ds=DAY/FILE
        is_late_label = table == LABELS.name and not day_file.is_on_time
        kinds[f"late-{table}" if is_late_label else table].append(day_file)
    return kinds


def _digest(day_files: list[DayFile]) -> str:
    return fingerprint(sorted((day_file.day, day_file.name, day_file.bytes) for day_file in day_files))
