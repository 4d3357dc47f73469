"""Which parsed rows are new events, and which repeat rows that are counted already or come in another file too."""

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads

BATCH_ROWS = 500_000
COARSE = 0.2  # where this share of a file's rows equal another by chance, a few equal rows in two files prove nothing
MOST_UNSHARED = 0.1  # of the shared rows, in the time that two files both cover

# `_source` is the file of a row without an ID. `earlier` and `later` count that file's rows around a row's time.
NEW_EVENTS = f"""
WITH usable AS (FROM parsed WHERE _problem IS NULL),
tallied AS (
    SELECT _source, is_new, _event, event_time, count(*) AS n
    FROM (SELECT true AS is_new, _source, _event, event_time FROM usable UNION ALL SELECT false, * FROM near)
    WHERE _source IS NOT NULL GROUP BY ALL
), placed AS (
    SELECT *, sum(n) OVER file AS total, count(*) OVER file < {1 - COARSE} * total AS is_coarse,
        total - sum(n) OVER (file ORDER BY event_time DESC) AS earlier,
        total - sum(n) OVER (file ORDER BY event_time) AS later,
        (NOT is_new, bool_or(NOT is_new) OVER (PARTITION BY _source), total, _source) AS precedence
    FROM tallied WINDOW file AS (PARTITION BY _source, is_new)
), met AS (
    SELECT a._source, a._event, b.n,
        sum(least(a.n, b.n)) OVER pair AS shared,
        least(a.total - min(a.earlier) OVER pair - min(a.later) OVER pair,
              b.total - min(b.earlier) OVER pair - min(b.later) OVER pair) - shared
            + min(least(a.earlier, b.earlier)) OVER pair + min(least(a.later, b.later)) OVER pair AS unshared,
        a._source = b._source OR shared = greatest(a.total, b.total)
            OR NOT (a.is_coarse OR b.is_coarse) AND unshared <= {MOST_UNSHARED} * shared AS is_repeat
    FROM placed a JOIN placed b ON a._event = b._event AND a.is_new AND b.precedence > a.precedence
    WINDOW pair AS (PARTITION BY a._source, b._source, b.is_new)
), repeated AS (SELECT _source, _event, sum(n) AS _repeats FROM met WHERE is_repeat GROUP BY ALL)
SELECT * EXCLUDE _repeats FROM usable LEFT JOIN repeated USING (_source, _event) WHERE _source IS NOT NULL
QUALIFY row_number() OVER (PARTITION BY _source, _event) > coalesce(_repeats, 0)
UNION ALL BY NAME (
    SELECT DISTINCT ON (_event) * FROM usable ANTI JOIN counted USING (_event) WHERE _source IS NULL
    ORDER BY _event, event_time, label DESC
)
"""


def new_events(
    connection: duckdb.DuckDBPyConnection, counted: pads.Dataset, near: pads.Dataset
) -> pa.RecordBatchReader:
    """Of the view `parsed`. `near` has those of the `counted` events that may share a time with them.

    With an ID, all copies are one event. Without, a file repeats its own earlier version, its exact copy, and any
    file with which it shares nearly all rows of the time that both cover.
    """
    ids = connection.sql("SELECT _event FROM parsed WHERE _source IS NULL").to_arrow_table()[0].combine_chunks()
    known = counted.to_table(["_event"], pc.field("_event").isin(ids)) if len(ids) else counted.schema.empty_table()
    connection.register("counted", known)
    connection.register("near", near.to_table(["_source", "_event", "event_time"], pc.field("_source").is_valid()))
    return connection.sql(NEW_EVENTS).to_arrow_reader(BATCH_ROWS)
