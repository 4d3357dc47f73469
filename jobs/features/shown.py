"""Stored impressions with their users' features, read without Spark.

A label is 1 for a click. A row of totals stands for several impressions, and has its `_impressions` and `_clicks`.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads
from duckdb import DuckDBPyConnection, DuckDBPyRelation

from gme_pipeline.jobs.days import hour_of
from gme_pipeline.jobs.features.delay_curve import Delay
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import DayFile, paths_of
from gme_pipeline.jobs.warehouse.files import stream_batches
from gme_pipeline.schemas.tables import DAILY_COUNTS, IMPRESSIONS, LABELS, USERS

BATCH_ROWS = 250_000


def sample_stored_rows(
    night: Night, day_files: list[DayFile], ads: pa.Table, most: int, users_of: Night | None = None
) -> Iterator[pa.Table]:
    """Yield the stored rows of these `ads`, joined with the ads' columns and the users' features.

    If there are more than `most`, yield a uniform sample. Rows that are totals stay totals.
    The users' features are those of the night `users_of`, if that is given.
    """
    with duck.connect() as connection:
        rows = stored_rows(connection, night, day_files).join(connection.from_arrow(ads), "ad_id")
        [(count,)] = rows.count("*").fetchall()
        if count > most:  # the low 32 bits of a row's draw are a uniform random number
            rows = rows.filter(f"(draw & {2**32 - 1}) < {2**32 * most // count}")
        rows = join_users_in_duckdb(connection, rows, users_of or night)
        yield from map(pa.table, rows.order("draw").to_arrow_reader(BATCH_ROWS))


def rows_in_time(night: Night, day_files: list[DayFile]) -> Iterator[pa.Table]:
    """Yield all the stored rows of these day files, in order of time."""
    with duck.connect() as connection:
        rows = join_users_in_duckdb(connection, stored_rows(connection, night, day_files), night)
        yield from map(pa.table, rows.order("event_time, draw").to_arrow_reader(BATCH_ROWS))


def stored_rows(connection: DuckDBPyConnection, night: Night, day_files: list[DayFile]) -> DuckDBPyRelation:
    """Return the impressions of these day files, with their labels as of the night."""
    table = IMPRESSIONS.with_fields(night.settings.row_fields | night.settings.impressions.measures)
    rows = connection.from_arrow(night.warehouse.dataset(table, paths_of(day_files)))
    if night.settings.clicks:
        labels = night.warehouse.dataset(LABELS, paths_of(labels_of(night, day_files)))
        clicked = connection.from_arrow(labels).select("event_id, event_time, _clicks AS _label")
        rows = rows.join(clicked, "event_id, event_time", how="left")
        rows = rows.select("* EXCLUDE (_label, label), coalesce(_label::INTEGER, label) AS label")
    return rows


def join_users_in_duckdb(connection: DuckDBPyConnection, rows: DuckDBPyRelation, night: Night) -> DuckDBPyRelation:
    """Return the rows with their users' features as of the night, as `joins.with_users` does in Spark."""
    users = night.settings.users
    if not users:
        return rows
    stored = connection.from_arrow(night.dataset(USERS.with_fields(users.features)))
    return rows.join(stored, f"{duck.quoted(users.id)} = _id", how="left")


def row_hashes(rows: pa.Table) -> np.ndarray:
    """Return a number for each row, which is equal for equal rows."""
    with duck.shared_cursor() as connection:
        return connection.from_arrow(rows).select("hash(*COLUMNS(*))").to_arrow_table()[0].to_numpy()


def sample_ad_ids(rows: pads.Dataset, one_in: int) -> pa.Array:
    """Return about one in `one_in` of the ad IDs, sorted. The same IDs are chosen of any night and table."""
    with duck.connect() as connection:
        chosen = [
            connection.from_arrow(ids).filter(f"hash(ad_id) % {one_in} = 0").to_arrow_table()[0].cast(pa.string())
            for ids in stream_batches(rows, ["ad_id"])
        ]
    chunks = [chunk for ids in chosen for chunk in ids.chunks]
    return pa.chunked_array(chunks, pa.string()).combine_chunks().sort()


def sample_impressions(
    night: Night, day_files: list[DayFile], ads: pa.Table, most: int, users_of: Night | None = None
) -> Iterator[pa.Table]:
    """Yield the rows of `sample_stored_rows` as single impressions.

    To correct for delayed feedback, recent impressions without a label are thinned by their `Delay.weight`.
    """
    batches = sample_stored_rows(night, day_files, ads, most, users_of)
    if not (night.settings.clicks or night.settings.impressions.totals):
        yield from batches
        return
    tables = list(batches)
    if not tables:
        return
    rows = pa.concat_tables(tables)
    midnight_hour = hour_of(night.end_of_day)
    impressions, clicks = weighted_counts(rows, delay_of(night), midnight_hour)
    kept_share = min(most / impressions.sum(), 1)
    yield from map(pa.table, expand_totals(rows, kept_share * impressions, kept_share * clicks).to_batches(BATCH_ROWS))


def sample_as_table(night: Night, day_files: list[DayFile], ads: pa.Table, most: int) -> pa.Table | None:
    """Return the rows of `sample_impressions` as one table, or None if there are none."""
    batches = list(sample_impressions(night, day_files, ads, most))
    return pa.concat_tables(batches) if batches else None


def weighted_counts(rows: pa.Table, delay: Delay | None = None, now: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return how many impressions and clicks each row counts for.

    With a `delay`, a row without a click counts for less the younger it is at `now`, in hours since 1970.
    """
    label = rows["label"].to_numpy().astype(float)
    if "_impressions" in rows.column_names:  # which is null in rows that were stored before `impressions.count` was set
        return rows["_impressions"].fill_null(1).to_numpy(), pc.coalesce(rows["_clicks"], pa.array(label)).to_numpy()
    non_click_weight = delay.weight(now - hours(rows)) if delay else 1
    return label + (1 - label) * non_click_weight, label


def expand_totals(rows: pa.Table, impressions: np.ndarray, clicks: np.ndarray) -> pa.Table:
    """Return a row for each impression. Fractional counts are rounded up or down by the rows' draws."""
    # This is uniform in [0, 1). It avoids the draw's low 32 bits, by which the rows may have been sampled.
    uniform = (rows["draw"].to_numpy() >> 32) % 2**24 / 2**24
    # Row i's clicks are counted at place 2i, and its non-clicks at place 2i + 1.
    counts = np.floor(np.stack([clicks, impressions - clicks], 1) + uniform[:, None]).astype(np.int64).ravel()
    place = np.arange(len(counts)).repeat(counts)
    features = rows.drop_columns([name for name in ("label", "_impressions", "_clicks") if name in rows.column_names])
    label = pa.array(1 - place % 2, pa.int32())
    return features.take(place // 2).append_column("label", label)


def labels_of(night: Night, day_files: list[DayFile]) -> list[DayFile]:
    """Return the day files of `labels` for the days of these day files of impressions."""
    days = {day_file.day for day_file in day_files}
    return [day_file for day_file in night.day_files(LABELS) if day_file.day in days]


def hours(rows: pa.Table, column: str = "event_time") -> np.ndarray:
    """Return a column of times as hours since 1970."""
    return rows[column].cast(pa.int64()).to_numpy() / 3.6e9  # the microseconds in an hour


def files_of_own_day(night: Night) -> list[DayFile]:
    """Return the day files of impressions of the night's own day."""
    return [day_file for day_file in night.day_files(IMPRESSIONS) if day_file.day == night.ds]


def ads_of_own_day(night: Night) -> pa.Array:
    """Return the sorted IDs of the ads that were shown on the night's own day."""
    counts = [day_file for day_file in night.day_files(DAILY_COUNTS) if day_file.day == night.ds]
    return night.warehouse.read(DAILY_COUNTS.only("ad_id"), paths_of(counts))["ad_id"].unique().sort()
