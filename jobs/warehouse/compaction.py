"""Copies of the older slices of `daily_counts` and `labels` in one file, so that a night opens few of them.

A pack is named after the slices that it holds, and stands in only for just those. Any pack may be deleted.
"""

from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.history import Slice, as_of
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.declaration import Column
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import DAILY_COUNTS, LABELS, TEXT

PACKS, DAY = "_packs", "_day"
GROUP_ROWS = 500_000  # since each row group costs its reader a request
LOOSE_DAYS = 16  # stay unpacked, since some readers leave out the last two weeks; as many more call for a new pack


def compacted_slices(warehouse: Warehouse, slices: list[Slice], attributes: Features | None = None) -> list[Slice]:
    """The same rows in fewer files. A pack has no `day`, but the column `DAY`."""
    if len(slices) < LOOSE_DAYS:
        return slices
    names, found = warehouse.storage.names(warehouse.path(PACKS))[::-1], []
    for kind, own in _by_kind(slices).items():
        for name in (name for name in names if name.startswith(f"{kind}.")):
            _, through, digest, fields, _ = name.split(".")
            held = as_of(own, through)
            if _digest(held) == digest and (not attributes or fields == fingerprint(attributes)):
                own = [Slice("", name, warehouse.path(PACKS, name)), *sorted({*own} - {*held}, key=lambda x: x.path)]
                break
        found += own
    return found


def stage_compacted_files(staging: Staging, slices: list[Slice], ds: str, attributes: Features) -> None:
    warehouse, through = staging.warehouse, shift_day(ds, -LOOSE_DAYS)
    table = DAILY_COUNTS.with_fields(attributes)

    def rows_of(parts: list[Slice]) -> Iterator[pa.Table]:
        pending, rows = list[pa.Table](), 0
        for each in parts:
            for batch in warehouse.dataset(with_day if not each.day else table, [each.path]).to_batches():
                dated = batch.append_column(DAY, pa.repeat(each.day, len(batch))) if each.day else batch
                pending.append(pa.table(dated))
                if (rows := rows + len(batch)) >= GROUP_ROWS:
                    yield pa.concat_tables(pending)
                    pending, rows = [], 0
        if pending:
            yield pa.concat_tables(pending)

    with_day = table.with_columns(Column(DAY, TEXT, ""))
    for kind, own in _by_kind(as_of(slices, through)).items():
        parts = compacted_slices(warehouse, own, attributes)
        if len({each.day for each in parts} - {""}) < LOOSE_DAYS:
            continue
        earlier = [name for name in warehouse.storage.names(warehouse.path(PACKS)) if name.startswith(f"{kind}.")]
        name = f"{kind}.{through}.{_digest(own)}.{fingerprint(attributes)}.parquet"
        warehouse.write(with_day, staging.stage(warehouse.path(PACKS, name)), rows_of(parts))
        for name in earlier[:-1]:  # a night beside this one may be reading the last
            warehouse.storage.delete(warehouse.path(PACKS, name))


def _by_kind(slices: list[Slice]) -> dict[str, list[Slice]]:
    """Each reader takes all of a kind, or none."""
    kinds = defaultdict(list)
    for each in slices:
        table = each.path.split("/")[-3]
        kinds[f"late-{table}" if table == LABELS.name and each.arrived > each.day else table].append(each)
    return kinds


def _digest(slices: list[Slice]) -> str:
    return fingerprint(sorted((each.day, each.name, each.bytes) for each in slices))
