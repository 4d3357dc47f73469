"""Stored impressions with their users' features, read without Spark."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.history import Slice, paths_of
from gme_pipeline.schemas.tables import IMPRESSIONS, USERS


def shown_rows(night: Night, slices: list[Slice], ads: pa.Table, most: int) -> Iterator[pa.Table]:
    """The rows of these `ads` with their columns, and with `night`'s users. Past `most`, a uniform sample."""
    table = IMPRESSIONS.with_fields(night.settings.row_fields)
    with duck.connect() as connection:
        connection.register("ads", ads)
        connection.register("shown", night.warehouse.dataset(table, paths_of(slices)))
        rows = connection.sql("FROM shown JOIN ads USING (ad_id)")
        [(count,)] = rows.count("*").fetchall()
        if count > most:
            rows = rows.filter(f"draw & {2**32 - 1} < {2**32 * most // count}")
        if users := night.settings.users:  # as `joins` does in Spark
            stored = connection.from_arrow(night.dataset(USERS.with_fields(users.features)))
            rows = rows.join(stored, f"{duck.quoted(users.id)} = _id", how="left")
        yield from map(pa.table, rows.order("draw").to_arrow_reader(100_000))


def own_day(night: Night) -> list[Slice]:
    return [each for each in night.history(IMPRESSIONS) if each.day == night.ds]


def joined(rows: pa.Table, key: str, table: pa.Table, its_key: str) -> pa.Table:
    """A left join that keeps the order, and takes columns of lists, which Arrow's own does not."""
    found = table.drop_columns(its_key).take(pc.index_in(rows[key], table[its_key].combine_chunks()))
    return pa.table({name: each[name] for each in (rows, found) for name in each.column_names})
