"""The rows on which the online model's priors are tuned.

A prior says how much the weights of a field's values differ, which shows only in values that have several rows each. So
a large log is sampled by whole ads for the ads' priors, and by whole users for the users'.
"""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.features.shown import join_users_in_duckdb, stored_rows
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import DayFile

# A few dozen priors are chosen on about this many rows. The weights themselves learn from every row.
TUNING_ROWS = 200_000
# Non-clicks are downsampled to this ratio, but not to fewer than `FEWEST_NON_CLICKS`.
NON_CLICKS_PER_CLICK = 4
FEWEST_NON_CLICKS = 20_000
# The user is the category of the log with the most values, if it has this many.
FEWEST_USERS = 100
FEWEST_SAMPLED_UNITS = 100  # a unit is what a sample keeps or drops whole: an ad, or a user


class TuningSamples(NamedTuple):
    """Rows in order of time, each with the number of rows that it `_stands_for`."""

    user_field: str | None  # the field that names the user
    by_ad: pa.Table
    by_user: pa.Table | None  # None if the log has no user, or if `by_ad` has all the ads


def tuning_samples(
    night: Night, vocabulary: Vocabulary, day_files: list[DayFile], click_spikes: pa.Table
) -> TuningSamples:
    """Thin the rows without a click. If too many rows are left, drop whole ads, and for a second sample whole users."""
    logged = {name for name, feature in night.settings.impressions.features.items() if feature.type == "category"}
    categories = [field.name for field in vocabulary.fields("context") if field.name in logged]
    with duck.connect() as connection:
        rows = stored_rows(connection, night, day_files)
        units = ["ad_id", *categories]
        distinct_counts = [f"approx_count_distinct({duck.quoted(name)})" for name in units]
        aggregates = ", ".join(["count(*), coalesce(count_if(label = 1), 0)", *distinct_counts])
        [(row_count, click_count, *value_counts)] = rows.aggregate(aggregates).fetchall()
        unit_counts = dict(zip(units, value_counts, strict=True))
        user = _user_field(night, {name: unit_counts[name] for name in categories})

        non_click_count = row_count - click_count
        wanted_non_clicks = max(NON_CLICKS_PER_CLICK * click_count, FEWEST_NON_CLICKS)
        non_click_share = min(wanted_non_clicks / max(non_click_count, 1), 1)
        thinned_count = click_count + non_click_share * non_click_count
        unit_share = min(TUNING_ROWS / max(thinned_count, 1), 1)
        # The low 32 bits of a row's draw are a uniform random number.
        thinned = rows.filter(f"label = 1 OR (draw & {2**32 - 1}) < {non_click_share * 2**32}")
        thinned = thinned.select(f"*, if(label = 1, 1, {1 / non_click_share})::DOUBLE AS _stands_for")

        def sample_by(unit: str) -> pa.Table:
            if unit_counts[unit] * unit_share < FEWEST_SAMPLED_UNITS:  # too few would be left, so sample rows
                unit = "draw"
            chosen = thinned.filter(f"hash({duck.quoted(unit)}, 'tuning') % {2**32} < {unit_share * 2**32}")
            sample = join_users_in_duckdb(connection, chosen, night).order("event_time, draw").to_arrow_table()
            return sample.filter(~pc.field("ad_id").isin(click_spikes["ad_id"].combine_chunks()))

        by_ad = sample_by("ad_id")
        by_user = sample_by(user) if user and unit_share < 1 else None
        return TuningSamples(user, by_ad, by_user)


def _user_field(night: Night, value_counts: dict[str, int]) -> str | None:
    """Return the category that names the user, given each category's number of values."""
    users = night.settings.users
    if users and users.id in value_counts:
        return users.id
    most_values, name = max(((count, name) for name, count in value_counts.items()), default=(0, None))
    return name if most_values >= FEWEST_USERS else None
