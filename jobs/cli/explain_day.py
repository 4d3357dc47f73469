"""The part of `gme explain` that is about refreshes: how an ad has changed since the night, and what moved it."""

from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_core.online.keys import family_of
from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.effects import effects_of
from gme_pipeline.jobs.state.online import ad_keys_in
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.stored import load_state
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE
from gme_pipeline.schemas.tables import HISTORY

MOST_ROWS = 48
MOST_ATTRIBUTES = 8
MOST_NAMED_ADS = 3


def explain_day(night: Night, ad_id: str) -> bool:
    """Print the ad's rows in `history` since the night, and the terms of its logit.

    Return False, and print nothing, if the night is not published or its latest state lacks the ad.
    """
    store = FeatureStore(night.warehouse)
    with night.lock(STORE):
        is_published = night.ds in store.nights()
        record = store.state([night.ds]) if is_published else None
        state = load_state(night, record.latest) if record else None
    if not state:
        return False
    ad_row = int(state.rows_of(pa.array([ad_id]))[0])
    if ad_row < 0:
        return False
    neighbors = state.ads["neighbors"][ad_row].as_py()
    if neighbors is not None:  # the state lists them only for an ad that a refresh has added
        print(f"Ad {ad_id!r} came after night {night.ds}. Its neighbors are: {', '.join(neighbors) or 'none'}.")
    history = night.warehouse.dataset(HISTORY, night.warehouse.files(HISTORY, night.ds))
    rows = history.to_table(filter=pc.field("ad_id") == ad_id).sort_by("as_of").to_pylist()[-MOST_ROWS:]
    zone = ZoneInfo(night.settings.timezone)
    columns = ["source", "impressions", "click_rate", "click_rate_sd"]
    table_rows = [[f"{row['as_of'].astimezone(zone):%F %R}", *map(row.get, columns)] for row in rows]
    print("Its day in `current`:")
    print_table(["as of", *columns], table_rows)
    print("What moves its logit, with related ads' clicks since the night:")
    print_table(["effect of", "logit", "related ads (clicks / impressions)"], _effect_rows(state, ad_row))
    return True


def _effect_rows(state: State, ad_row: int) -> list[list[object]]:
    """Return a table row for each term of the ad's logit. An attribute's row names ads that share its value.

    The online model has a weight for each key, which is a hashed attribute value. A text or a list has several keys,
    and the ads that are named share the one that moves the logit most.
    """
    online = state.online
    shared = ad_keys_in(state.ads).shared  # all ads' lists of keys, end to end
    entries = slice(shared.starts[ad_row], shared.starts[ad_row + 1])
    keys = shared.keys[entries]
    key_strengths = np.abs(shared.scales[entries] * online.weights.means(keys, online.serving_hour))
    effects = effects_of(online, ad_keys_in(state.ads.slice(ad_row, 1)))
    rows: list[list[object]] = [
        ["its own clicks", effects.own_effect[0], None],
        ["its age", effects.age_effect[0], None],
        ["all ads' clicks", online.published_bias, None],
    ]
    field_of_key = np.array([family.field for family in online.families])[family_of(keys)]
    effect_of = dict(zip(online.attribute_names, effects.attribute_effects[0], strict=True))
    strongest_attributes = sorted(effect_of.keys() & {*field_of_key}, key=lambda name: -abs(effect_of[name]))
    for name in strongest_attributes[:MOST_ATTRIBUTES]:
        strongest_key = keys[np.where(field_of_key == name, key_strengths, -1).argmax()]
        ads_with_key = shared.owners[shared.keys == strongest_key]
        others_with_key = np.setdiff1d(ads_with_key, [ad_row])
        rows.append([f"the same {name}", effect_of[name], _name_busiest_ads(state, others_with_key)])
    return rows


def _name_busiest_ads(state: State, ad_rows: np.ndarray) -> list[str]:
    """Name the most shown ads among these rows of the state, with their clicks and impressions since the night."""
    impressions = state.column("shown")
    clicks = state.column("clicked")
    shown_rows = ad_rows[impressions[ad_rows] > 0]
    order = (-impressions[shown_rows]).argsort(stable=True)
    busiest = shown_rows[order[:MOST_NAMED_ADS]].tolist()
    named = [f"{state.ads['ad_id'][row]} ({clicks[row]:,.0f} / {impressions[row]:,.0f})" for row in busiest]
    if len(shown_rows) > len(busiest):
        named.append(f"{len(shown_rows) - len(busiest):,} more")
    return named
