"""Each day's traffic and click spikes, from the daily counts."""

from collections import defaultdict
from dataclasses import dataclass

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.dataset as pads

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.gates.traffic import Count, Traffic
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS, FEWEST_CASES
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.compaction import DAY, compacted_day_files
from gme_pipeline.jobs.warehouse.day_files import DayFile, paths_of
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import DAILY_COUNTS

LOWEST_SPIKE_RATE = 0.1  # a click rate under this may be an honest ad's, however low the others'
MOST_NAMED = 10  # a message names at most this many spikes

# In these queries, `n` is impressions and `c` is clicks. An ad's day is a spike if the lower bound of its click odds is
# over `$ratio` times the upper bound of all other ads' odds. `wilson` is the lower (-1) or upper (1) end of the Wilson
# interval at three standard deviations. For speed, only the `suspects` are grouped by day. An ad's day has a row for
# each night on which some of it arrived, so a row with a quarter of the fewest clicks makes a suspect. So does a row of
# no impressions, which holds clicks that came in files of their own.
# If non-clicks were sampled, each logged one stands for some `unlogged` ones, and an ad may have few by chance. So its
# impressions are raised by as many as it may have lost: three standard deviations of a Poisson count, plus nine times
# `unlogged` for an ad that has none. The day's smallest count of non-clicks bounds that weight.
SPIKES = """
CREATE MACRO wilson(c, n, side) AS (c + 4.5 + side * 3 * sqrt(c * (n - c) / n + 2.25)) / (n + 9);
CREATE MACRO odds(p) AS p / greatest(1 - p, 1e-12);
WITH suspects AS (SELECT ad_id FROM counts
    WHERE _impressions = 0 OR _clicks >= greatest($fewest / 4, $least_rate * _impressions)),
ads AS (SELECT day, ad_id, sum(_impressions) n, sum(_clicks) c
    FROM counts SEMI JOIN suspects USING (ad_id) GROUP BY ALL),
days AS (SELECT day, sum(_impressions) all_n, sum(_clicks) all_c,
    if($is_sampled, coalesce(min(_impressions - _clicks) FILTER (_impressions > _clicks), 1), 1) - 1 AS unlogged
    FROM counts GROUP BY day)
SELECT day, ad_id, n, c FROM ads JOIN days USING (day),
    LATERAL (SELECT wilson(c, n + 3 * sqrt(greatest(n - c, 0) * unlogged) + 9 * unlogged, -1) AS lowest_rate)
WHERE c >= $fewest AND all_n > n AND lowest_rate >= $least_rate
  AND odds(lowest_rate) > $ratio * odds(wilson(all_c - c, all_n - n, 1))
ORDER BY c DESC, day, ad_id
"""
# Each ad's day, once for every group of `Traffic` that it is in, which the column `part` names. `side` says whether the
# ad's clicks before that day were over or under what the average `rate` before that day predicts.
# The days up to `since` count as one, so that a long history costs a scan and no sort.
TRAFFIC = """
WITH ads AS (
    SELECT greatest(day, $since) AS day, ad_id, sum(_impressions) n, sum(_clicks) c
    FROM counts ANTI JOIN spikes USING (day, ad_id) GROUP BY ALL
), average AS (
    SELECT day, sum(sum(c)) OVER before / sum(sum(n)) OVER before AS rate FROM ads GROUP BY day
    WINDOW before AS (ORDER BY day ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
), placed AS (
    SELECT *, sum(n) OVER so_far <= $threshold AS is_new,
        sign(sum(c) OVER so_far - c - rate * (sum(n) OVER so_far - n)) AS side
    FROM ads JOIN average USING (day) WINDOW so_far AS (PARTITION BY ad_id ORDER BY day)
)
SELECT day, unnest(['all', if(is_new, 'new', NULL), CASE side WHEN 1 THEN 'better' WHEN -1 THEN 'worse' END]) part, n, c
FROM placed WHERE day > $since
"""


@dataclass(frozen=True)
class ClickSpike:
    """One ad's day, on which it was clicked far more than any honest ad is."""

    day: str
    ad_id: str
    impressions: int
    clicks: int


def counts_of(warehouse: Warehouse, day_files: list[DayFile]) -> pads.Dataset:
    """Return these day files of `daily_counts` or `labels` as one dataset, with each row's day in the column `DAY`."""
    schema = DAILY_COUNTS.only("ad_id", "_impressions", "_clicks").arrow_schema.append(pa.field(DAY, pa.string()))
    day_files = compacted_day_files(warehouse, day_files)
    # A day file's day is in its path, so Arrow is told it. A compacted file has several days, and a column for them.
    partitions = [pads.field(DAY) == file.day if file.day else pads.scalar(True) for file in day_files]
    return warehouse.files_as(schema, paths_of(day_files), partitions)


def register_counts(connection: duckdb.DuckDBPyConnection, counts: pads.Dataset) -> None:
    """Register the counts as the view `counts`, with a column `day`."""
    columns = f"* RENAME {DAY} AS day" if DAY in counts.schema.names else "*"
    connection.from_arrow(counts).select(columns).create_view("counts")


def may_have_spike(shown: np.ndarray, clicked: np.ndarray, odds_ratio: float) -> bool:
    """Tell quickly whether any ad may have a click spike, given each ad's impressions and clicks of one day.

    It compares the plain odds, without the confidence bounds of `click_spikes_in`.
    """
    unclicked = shown - clicked
    has_high_odds = clicked * (unclicked.sum() - unclicked) >= odds_ratio * unclicked * (clicked.sum() - clicked)
    return bool((has_high_odds & (clicked.round() >= FEWEST_CASES)).any())


def click_spikes_in(counts: pads.Dataset, settings: Settings) -> list[ClickSpike]:
    """Return the click spikes in these daily counts, the largest first."""
    with duck.connect() as connection:
        register_counts(connection, counts)
        parameters = {
            "fewest": FEWEST_CASES,
            "least_rate": LOWEST_SPIKE_RATE,
            "ratio": settings.gates.max_ad_odds_ratio,
            "is_sampled": bool(settings.impressions.weight),
        }
        return [ClickSpike(*row) for row in connection.execute(SPIKES, parameters).fetchall()]


def traffic_by_day(
    counts: pads.Dataset, spikes: list[ClickSpike], threshold: int, since: str = ""
) -> dict[str, Traffic]:
    """Return the traffic of each day after `since`, without the rows of the `spikes`.

    An ad is new while it has at most `threshold` impressions.
    """
    by_day_and_group: dict[str, dict[str, Count]] = defaultdict(lambda: defaultdict(Count))
    with duck.connect() as connection:
        register_counts(connection, counts)
        connection.register("spikes", spike_table(spikes))
        query = f"SELECT day, part, sum(n), sum(c) FROM ({TRAFFIC}) WHERE part IS NOT NULL GROUP BY ALL"
        for day, group, *count in connection.execute(query, {"since": since, "threshold": threshold}).fetchall():
            by_day_and_group[day][group] = Count(*count)
    return {
        day: Traffic(totals["all"].impressions, totals["all"].clicks, totals["new"], totals["better"], totals["worse"])
        for day, totals in sorted(by_day_and_group.items())
    }


def traffic_since(counts: pads.Dataset, settings: Settings, first: str) -> tuple[dict[str, Traffic], list[ClickSpike]]:
    """Return the traffic of the days from `first` on and of those that they are compared with, and all spikes."""
    spikes = click_spikes_in(counts, settings)
    return traffic_by_day(counts, spikes, settings.split.threshold, shift_day(first, -BASELINE_DAYS - 1)), spikes


def spike_table(spikes: list[ClickSpike]) -> pa.Table:
    """Return the `day` and the `ad_id` of each spike as a table."""
    return pa.Table.from_pylist([*map(vars, spikes)], pa.schema({"day": pa.string(), "ad_id": pa.string()}))


def describe_spikes(spikes: list[ClickSpike]) -> str:
    descriptions = [
        f"{spike.ad_id} ({spike.clicks:,} clicks in {spike.impressions:,} impressions on {spike.day})"
        for spike in spikes[:MOST_NAMED]
    ]
    return ", ".join(descriptions) + (f" and {len(spikes) - MOST_NAMED:,} more" if len(spikes) > MOST_NAMED else "")
