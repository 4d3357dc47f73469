"""Checks that refuse a load whose keys do not tell its rows apart, since keeping only the newest would lose rows.

They read the view `contested` of `rows.py`, which holds the load's rows whose key recurs, and explains their columns.
"""

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.engines import Engine
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.sources.misreads import path_of

MOST_VERSIONS = 50  # under one event ID
MOST_VERSIONED_SHARE = 0.25  # of a load's rows
MOST_SHRINKAGE = 0.1  # of totals, from one file to another that arrives with it

# `versions` counts an event ID's rows that another row of the same file, with the same ad and label, would replace.
# The result is the ID with the most, and the `total` over all IDs.
OVERUSED_IDS = """
SELECT event_id, _uri, versions, sum(versions) OVER () AS total FROM (
    SELECT event_id, _uri, count(DISTINCT _content) - count(DISTINCT xxhash64(_event_key, _label)) AS versions
    FROM {contested} WHERE _has_id GROUP BY event_id, _uri
) WHERE versions > 0 ORDER BY versions DESC, event_id LIMIT 1
"""
# A `_cohort` is the files that came in one load and have the same `{ds}`, or without that the same day of writing.
# They may be shards of a report that is broken down by an unmapped column. Two of them look like shards if they differ
# on a key for which one has several rows, or if the newer has fewer impressions by over the given share.
CONFLICTING_TOTALS = """
WITH sums AS (
    SELECT _cohort, _key, _version, _uri, count(*) AS n, sum(_impressions) AS shown, bit_xor(_content) AS content
    FROM {contested} WHERE _has_key AND NOT _has_id GROUP BY _cohort, _key, _version, _uri
), steps AS (
    SELECT *, lag(_uri) OVER versions AS older, lag(shown) OVER versions AS shown_before,
        lag(content) OVER versions <> content AND greatest(n, lag(n) OVER versions) > 1 AS is_broken_down
    FROM sums WINDOW versions AS (PARTITION BY _cohort, _key ORDER BY _version)
)
SELECT older, _uri FROM steps WHERE older IS NOT NULL GROUP BY older, _uri
HAVING bool_or(is_broken_down) OR sum(greatest(shown_before - shown, 0)) > %f * sum(shown_before)
ORDER BY older, _uri LIMIT 1
"""


def require_distinct_ids(engine: Engine, rows: int) -> None:
    """Raise an error if too many of the load's `rows` differ although they have the same event ID and ad."""
    for event_id, uri, versions, total in engine.fetch(OVERUSED_IDS):
        if versions > MOST_VERSIONS or total > max(MOST_VERSIONED_SHARE * rows, FEWEST_CASES):
            raise PipelineError(
                f"{path_of(uri)}: impressions.event_id does not identify an event, since {total:,} different rows "
                f"repeat another's ID and ad, {versions:,} of them the ID '{event_id}'. If that stands for a missing "
                "ID, add it to impressions.nulls. Or else build the ID from more columns with `sql`, or unset it."
            )


def require_ordered_totals(engine: Engine) -> None:
    """Raise an error if two files of totals that arrived together look like shards of a report, not versions of it."""
    for older, newer in engine.fetch(CONFLICTING_TOTALS % MOST_SHRINKAGE):
        raise PipelineError(
            f"{path_of(older)} and {path_of(newer)} came together, and have different totals for the same ads, times "
            "and features. Map the column that tells their rows apart as a feature. Or set impressions.overlap: "
            "`add` if their rows add up, or `replace` if the later file restates the earlier."
        )
