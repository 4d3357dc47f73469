"""Measurement of the rows that two files share, from which `repeats.py` decides whether one repeats the other.

A part is fresh if this load reads it for the first time. In the queries, `_file` is a file's number, and two rows count
as equal if they have the same `_key`, which is the hash of the event's key or, if it has none, of its content.
"""

from collections import defaultdict
from typing import NamedTuple

from gme_pipeline.jobs.events.engines import FLAG, NUMBER, Engine
from gme_pipeline.schemas.tables import TEXT

FEWEST_COPIED = 5  # two files may have fewer rows than this in common by chance
FEWEST_RESTATED = 20  # it takes this many rows in common to call a file a corrected version of another
# In a file with fewer distinct rows than this share, as with times rounded to the hour, equal rows prove little.
LEAST_DISTINCT = 0.9
# A row is compared with at most this many earlier files that have it. With all of them, the work would be quadratic.
NEAREST_FILES = 8

# How often each file has each key, as `n`. Fresh parts are read from the parsed rows, and others from the warehouse.
TALLIES = """
SELECT _file, _key, min(_time) AS _time, count(*) AS n
FROM (
    SELECT /*+ REPARTITION(_key) */ * FROM (
        SELECT f._file, r._key, r._time
        FROM {parsed} r JOIN {fresh_parts} f ON r._uri = f._uri AND r.ds = f.ds WHERE r._key IS NOT NULL
        UNION ALL
        SELECT f._file, s._key, s._time
        FROM {origins} o JOIN {earlier_parts} f ON o.part = f.part JOIN {stored} s ON s.draw = o.draw
    )
) GROUP BY _key, _file
"""
# The tallies of the keys that several files have. `place` numbers a key's files, from the oldest.
SHARED = """
SELECT * FROM (
    SELECT *, row_number() OVER (PARTITION BY _key ORDER BY _file) AS place, count(*) OVER (PARTITION BY _key) AS files
    FROM {tallies}
) WHERE files > 1
"""
# A row for each key that a fresh file shares with one of the files before it. `steps` holds how many places back to
# look, from 1 on. `is_gone` says that the older file no longer exists. The parameter is the fewest rows in common.
MATCHES = """
SELECT * FROM (
    SELECT *, sum(n) OVER (PARTITION BY older, newer) AS pair_rows FROM (
        SELECT a._file AS older, b._file AS newer, a._time AS older_time, b._time AS newer_time,
            least(a.n, b.n) AS n, f.is_gone
        FROM (SELECT s.*, s.place - step AS older_place FROM {shared} s CROSS JOIN {steps}) b
        SEMI JOIN {fresh_parts} fresh ON b._file = fresh._file
        JOIN {shared} a ON a._key = b._key AND a.place = b.older_place
        JOIN {files} f ON f._file = a._file
    )
) WHERE is_gone OR pair_rows >= %d
"""
# A row for each of a pair's two files, with the fields of `Side`. `sides` counts the shared rows of each time, of which
# `kinds` are distinct. `times` counts all the file's rows of each time, and `through` is their running total.
SIDES = """
WITH sides AS (
    SELECT older, newer, is_gone, _file, _time, sum(n) AS n, count(*) AS kinds FROM (
        SELECT older, newer, is_gone, older AS _file, older_time AS _time, n FROM {matches}
        UNION ALL
        SELECT older, newer, is_gone, newer, newer_time, n FROM {matches}
    ) GROUP BY older, newer, is_gone, _file, _time
), times AS (
    SELECT _file, _time, sum(n) AS n, sum(sum(n)) OVER (PARTITION BY _file ORDER BY _time) AS through,
        sum(sum(n)) OVER (PARTITION BY _file) AS total, sum(count(*)) OVER (PARTITION BY _file) AS distinct_rows
    FROM {tallies} t SEMI JOIN sides s ON t._file = s._file GROUP BY _file, _time
), measured AS (
    SELECT older, newer, is_gone, s._file, max(total) AS total, max(distinct_rows) AS distinct_rows,
        sum(s.n) AS shared, sum(kinds) AS distinct_shared, count(*) AS moments,
        max(through) - min(through - t.n) AS span,
        min_by(t.n - s.n, s._time) + max_by(t.n - s.n, s._time) AS missing_at_ends
    FROM sides s JOIN times t ON s._file = t._file AND s._time = t._time GROUP BY older, newer, is_gone, s._file
)
SELECT older, newer, _file, total, distinct_rows, shared, distinct_shared, moments, span, missing_at_ends
FROM (SELECT *, bool_or(is_gone OR 2 * shared > span) OVER (PARTITION BY older, newer) AS matters FROM measured)
WHERE matters
"""


class Side(NamedTuple):
    """What one of two files has in common with the other, on the days that were compared."""

    rows: int
    distinct_rows: int
    shared: int
    distinct_shared: int
    moments: int  # how many distinct times the shared rows have
    span: int  # how many rows it has from the first of those times to the last, shared or not
    missing_at_ends: int  # how many of its rows at the first and the last of those times are not shared

    @property
    def is_coarse(self) -> bool:
        """Return whether so many of the file's rows equal each other that equal rows prove little."""
        return self.distinct_rows < LEAST_DISTINCT * self.rows

    @property
    def is_repeated(self) -> bool:
        """Return whether the other file has all of this file's rows for some stretch of time.

        Rows may be missing at the first and the last moment, since a file may begin or end in mid-second.
        """
        tolerated = self.missing_at_ends if self.moments >= FEWEST_COPIED else 0
        return self.span - self.shared == tolerated

    @property
    def is_mostly_repeated(self) -> bool:
        return 2 * self.shared > self.span


class Pair(NamedTuple):
    """Two files that share rows."""

    older: int  # the files' numbers
    newer: int
    older_side: Side
    newer_side: Side

    @property
    def is_coarse(self) -> bool:
        return self.older_side.is_coarse or self.newer_side.is_coarse

    @property
    def is_copy(self) -> bool:
        """Return whether the shared rows are copies, rather than equal by chance."""
        older = self.older_side
        newer = self.newer_side
        if self.is_coarse:
            return older.is_repeated and newer.is_repeated and older.distinct_shared >= FEWEST_RESTATED
        return older.shared >= FEWEST_COPIED and (older.is_repeated or newer.is_repeated)

    @property
    def is_alike(self) -> bool:
        """Return whether the files share enough rows that one may be a corrected version of the other."""
        older = self.older_side
        newer = self.newer_side
        return older.shared >= FEWEST_RESTATED and (older.is_mostly_repeated or newer.is_mostly_repeated)


class OverlapQuery(NamedTuple):
    """The parts to compare. Their files are numbered so that new ones come last."""

    fresh: list[tuple[int, str, str]]  # the file's number, its path and the day
    earlier: list[tuple[int, int, str]]  # the file's number, the part's ID in `origins`, and the day
    gone: set[int]  # the numbers of the files that no longer exist


def compare_files(engine: Engine, query: OverlapQuery, uris: dict[str, str]) -> list[Pair]:
    """Return the pairs of files that share many rows.

    If the older file is gone, a few are enough, since its rows may have been spread over many new files.
    It reads the views `parsed`, `stored` and `origins`. `uris` maps each file's path to its `_uri` in `parsed`.
    """
    fresh = [(number, uris[path], day) for number, path, day in query.fresh]
    numbers = {number for number, _, _ in (*query.fresh, *query.earlier)}
    engine.register_rows("fresh_parts", fresh, _file=NUMBER, _uri=TEXT, ds=TEXT)
    engine.register_rows("earlier_parts", query.earlier, _file=NUMBER, part=NUMBER, ds=TEXT)
    engine.define("tallies", TALLIES)
    engine.define("shared", SHARED, cache=True)
    [(shared_tallies,)] = engine.fetch("SELECT count(*) FROM {shared}")
    if shared_tallies < FEWEST_COPIED:
        return []
    engine.register_rows("files", [(number, number in query.gone) for number in numbers], _file=NUMBER, is_gone=FLAG)
    most_steps = min(NEAREST_FILES, len(numbers) - 1)
    engine.register_rows("steps", [(step,) for step in range(1, most_steps + 1)], step=NUMBER)
    engine.define("matches", MATCHES % FEWEST_COPIED, cache=True)
    if not engine.fetch("SELECT 1 FROM {matches} LIMIT 1"):
        return []
    sides = defaultdict[tuple[int, int], dict[int, Side]](dict)
    for older, newer, number, *counts in engine.fetch(SIDES):
        sides[older, newer][number] = Side(*counts)
    return [Pair(older, newer, both[older], both[newer]) for (older, newer), both in sorted(sides.items())]
