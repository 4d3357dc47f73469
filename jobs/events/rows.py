"""The row-level half of deduplication: which delivered rows are new events, copies, or versions of a stored one.

Only the rows that share their key with another go through the sorts here, and most rows do not.

A row is delivered if the plan of `plan.py` takes its part in. A part is withdrawn if a newer file has replaced it, or
if it is read again. Besides the `KEY_COLUMNS` of `streams.py`, a delivered row has these columns:

- `_version` ranks its file among all files, from the oldest.
- `_arrived` is the first night that may use it, and `_too_late` says that it came too late to be stored.
- `_read_before` says that an earlier load has read its file's rows of that day.
- `_batch` is a group of parts. Equal rows without a key are separate events within a batch, and copies of one event
  across batches. It is -1 for a row with a key.

Its `_fate` is one of the `FATES` of `load.py`. `classify_rows` shows which query defines each `{view}`.
"""

from gme_pipeline.jobs.events.engines import Engine
from gme_pipeline.jobs.events.plan import Plan

MOST_BROADCAST_KEYS = 500_000
KEYS_PER_TASK = 500_000  # Spark's own partitions hold so many keys that their hash table spills
DELIVERED = """
SELECT r.*, d._arrived, d._part, d._version, d._cohort, d._too_late, d._read_before,
    CASE WHEN r._has_key THEN -1 ELSE d._batch END AS _batch
FROM {parsed} r JOIN {deliveries} d ON r._uri = d._uri AND r.ds = d.ds
"""
# The view `met`: the stored events that have the key of a delivered row.
STORED_WITH_SAME_KEY = "SELECT s.* FROM {stored} s SEMI JOIN {delivered} d ON s._key = d._key"
# The keys that occur more than once. An event ID that recurs over more days than a copy may take to arrive has been
# reused, and then identifies an event only within each day. A key is known if a stored event has it.
REPEATED = """
SELECT _key, max(_day) - min(_day) > %(reach)d AS _is_reused, bool_or(is_stored) AS _is_known FROM (
    SELECT /*+ REPARTITION(%(tasks)d, _key) */ * FROM (
        SELECT _key, _day, false AS is_stored FROM {delivered} WHERE _key IS NOT NULL
        UNION ALL
        SELECT _key, _day, true FROM {met}
    )
) GROUP BY _key HAVING count(*) > 1
"""
# The delivered rows whose key recurs. `_event_key` is the key, combined with the day if the key has been reused.
CONTESTED = """
SELECT d.*, r._is_known, CASE WHEN r._is_reused THEN xxhash64(d._key, d._day) ELSE d._key END AS _event_key
FROM {delivered} d JOIN {repeated} r ON d._key = r._key
"""
# The view `holders`: for each stored event, the parts of source files that hold it.
SOURCE_PARTS = "SELECT o.draw, p.* FROM {origins} o JOIN {parts} p ON o.part = p.part"
# The stored events that this load affects. One is withdrawn if a withdrawn part had it, and no existing file has it.
# Its `_version` is that of the newest file that still holds it, or -1 if none does.
TOUCHED = """
WITH touched AS (
    SELECT * FROM {met}
    UNION
    SELECT s.* FROM {stored} s SEMI JOIN {holders} h ON s.draw = h.draw AND h.is_withdrawn
), held AS (
    SELECT draw, max(CASE WHEN NOT is_withdrawn THEN version END) AS version,
        bool_or(is_withdrawn) AND NOT bool_or(is_present) AS goes
    FROM {holders} h SEMI JOIN touched t USING (draw) GROUP BY draw
)
SELECT t.*, coalesce(h.version, -1) AS _version, coalesce(h.goes, false) AS _is_withdrawn,
    CASE WHEN r._is_reused THEN xxhash64(t._key, t._day) ELSE t._key END AS _event_key
FROM touched t LEFT JOIN held h ON t.draw = h.draw LEFT JOIN {repeated} r ON t._key = r._key
"""
# The winning version of each key, among delivered and stored rows, with the earliest arrival of any version.
# The newest file wins. Within one file, a row with a click wins, and then the latest.
NEWEST = """
SELECT * FROM (
    SELECT _event_key, _value, _version,
        min(_arrived) OVER (PARTITION BY _event_key) AS _arrived,
        bool_and(_too_late) OVER (PARTITION BY _event_key) AS _too_late,
        row_number() OVER (
            PARTITION BY _event_key ORDER BY _is_withdrawn, _version DESC, _label DESC, _time DESC, _value
        ) AS place
    FROM (
        SELECT _event_key, _value, _version, _label, _time, _arrived, _too_late, false AS _is_withdrawn
        FROM {contested} WHERE _has_key
        UNION ALL
        SELECT _event_key, _value, _version, _label, _time, _arrived, false, _is_withdrawn FROM {touched} WHERE _has_key
    )
) WHERE place = 1
"""
# Whether the row `r` has lost to the winner `n`. Rows of totals are compared by their files, since one file may have
# several for a key, broken down by columns that are not mapped.
IS_OUTDATED = "coalesce(CASE WHEN r._has_id THEN r._value <> n._value ELSE r._version < n._version END, false)"
# A hash that a row shares with its copies.
SAME_EVENT = "CASE WHEN r._has_id THEN xxhash64(r._event_key, r._value) ELSE r._content END"
# The delivered rows whose key recurs, compared with the winners.
VERSIONED = f"""
SELECT r.*, {IS_OUTDATED} AS _is_outdated, {SAME_EVENT} AS _event,
    coalesce(n._arrived, r._arrived) AS arrived_ds, coalesce(n._too_late, r._too_late) AS _is_late
FROM {{contested}} r LEFT JOIN {{newest}} n ON r._event_key = n._event_key
"""
# The affected stored events, compared with the winners. `_goes` marks those to remove, unless a row claims them below.
STANDING = f"""
SELECT r.*, r._is_withdrawn OR {IS_OUTDATED} AS _goes, {SAME_EVENT} AS _event
FROM {{touched}} r LEFT JOIN {{newest}} n ON r._event_key = n._event_key
"""
# Pairs each delivered row with the stored event that it is a copy of, if any, and decides its fate.
# - `claimable` has the stored events that stay, and those that would go but are delivered again unchanged.
# - `free` numbers, for each batch, the equal stored events that none of the batch's parts holds yet.
# - `placed` numbers the equal delivered rows of each batch. Those with an event ID are all number 1.
# - `numbered` pairs the n-th such row with the n-th free event, and numbers the rows that are left over from 1.
# Left-over rows with the same `_number` are copies of one new event, whatever their batch, and the first is kept.
MATCHED = """
WITH live AS (
    SELECT * FROM {versioned} WHERE NOT _is_outdated
), claimable AS (
    SELECT * FROM {standing} WHERE NOT _goes
    UNION ALL
    SELECT s.* FROM {standing} s SEMI JOIN live l ON s._content = l._content WHERE s._goes
), free AS (
    SELECT c.draw, c._event, b._batch,
        row_number() OVER (PARTITION BY c._event, b._batch ORDER BY c._goes DESC, c._arrived, c.draw) AS _place
    FROM claimable c JOIN (SELECT DISTINCT _event, _batch FROM live) b ON c._event = b._event
    ANTI JOIN {holders} h ON h.draw = c.draw AND h.batch = b._batch AND NOT h.is_withdrawn
), placed AS (
    SELECT *, CASE WHEN _has_id THEN 1 ELSE row_number() OVER (
        PARTITION BY _event, _is_outdated, _batch ORDER BY _arrived, _part
    ) END AS _place FROM {versioned}
), numbered AS (
    SELECT p.*, f.draw AS _stored_draw,
        p._place - count(f.draw) OVER (PARTITION BY p._event, p._is_outdated, p._batch) AS _number
    FROM placed p
    LEFT JOIN free f ON p._event = f._event AND p._batch = f._batch AND p._place = f._place AND NOT p._is_outdated
), drawn AS (
    SELECT *, %(draw)s AS _own_draw FROM numbered
)
SELECT %(columns)s, arrived_ds, coalesce(_stored_draw, first_value(_own_draw) OVER copies) AS draw,
    CASE
        WHEN _is_outdated THEN 'outdated'
        WHEN _stored_draw IS NOT NULL AND _read_before THEN 'read_before'
        WHEN _stored_draw IS NOT NULL THEN 'duplicate'
        WHEN first_value(_is_late) OVER copies THEN 'late'
        WHEN row_number() OVER copies > 1 THEN 'duplicate'
        ELSE 'kept'
    END AS _fate
FROM drawn
WINDOW copies AS (PARTITION BY _event, _is_outdated, _number ORDER BY _is_late, _arrived, _time, _part)
"""
# The fates of rows that have no copy and no other version.
UNCONTESTED = """
SELECT d.*, _arrived AS arrived_ds, %(draw)s AS draw,
    CASE WHEN _problem IS NOT NULL THEN 'quarantined' WHEN _too_late THEN 'late' ELSE 'kept' END AS _fate
FROM {delivered} d
"""
# The stored events that are withdrawn or outdated, and that no delivered row has claimed.
REMOVED = """
SELECT s.draw, s.ds, s._is_withdrawn FROM {standing} s
ANTI JOIN {matched} m ON s.draw = m.draw AND m._fate IN ('duplicate', 'read_before') WHERE s._goes
"""


def classify_rows(engine: Engine, plan: Plan, has_stored_rows: bool) -> int:
    """Define the view `judged`: the delivered rows, with their `arrived_ds`, `draw` and `_fate`.

    It reads the views `parsed`, `deliveries`, `stored`, `origins` and `parts`, and returns how many keys recur. The
    views `contested` and `removed` are defined only if a key recurs or a part is withdrawn.
    """
    request = plan.selection.request
    is_clicks = request.source == "clicks"
    if is_clicks:
        # Equal clicks are always one event, so a click's content serves as its draw.
        uncontested_draw = "_content"
        contested_draw = "_content"
    else:
        # Equal impressions may be separate events, and each needs a draw of its own. The row's number tells them
        # apart within this load, where a row without equals is number 1. The load's number tells them from stored ones.
        uncontested_draw = "xxhash64(_content, 1::BIGINT, _arrived)"
        contested_draw = f"xxhash64(_content, _number, arrived_ds, CASE WHEN _is_known THEN {plan.number} END)"
    uncontested = UNCONTESTED % {"draw": uncontested_draw}
    engine.define("delivered", DELIVERED)
    # An engine skips the joins with a view that it can see to be empty, but `cache` hides that from it. So the views of
    # stored events are kept only if there are any.
    engine.define("met", STORED_WITH_SAME_KEY, cache=has_stored_rows)
    tasks = 1 + sum(delivery.part.rows for delivery in plan.deliveries) // KEYS_PER_TASK
    engine.define("repeated", REPEATED % {"reach": request.reach_days, "tasks": tasks}, cache=True)
    [(repeated_keys,)] = engine.fetch("SELECT count(*) FROM {repeated}")
    if not repeated_keys and not plan.withdrawn:
        engine.define("judged", uncontested)
        return 0
    if repeated_keys <= MOST_BROADCAST_KEYS:
        engine.broadcast("repeated")
    engine.define("contested", CONTESTED, cache=True)
    engine.define("holders", SOURCE_PARTS)
    engine.define("touched", TOUCHED, cache=has_stored_rows)
    engine.define("newest", NEWEST, cache=has_stored_rows)
    engine.define("versioned", VERSIONED)
    engine.define("standing", STANDING)
    engine.define("matched", MATCHED % {"draw": contested_draw, "columns": engine.columns("delivered")}, cache=True)
    engine.define("removed", REMOVED, cache=has_stored_rows)
    engine.define("judged", uncontested + "ANTI JOIN {repeated} r ON d._key = r._key UNION ALL SELECT * FROM {matched}")
    return repeated_keys
