"""The part of `gme explain` that is about refreshes: an ad's day, and the related ads whose clicks moved it."""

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
    """Print the ad's day, and return False if the night's state, as refreshes have left it, lacks the ad."""
    store = FeatureStore(night.warehouse)
    with night.lock(STORE):
        record = store.state([night.ds] if night.ds in store.nights() else [])
        state = load_state(night, record.latest) if record else None
    if not state:
        return False
    ad = int(state.rows_of(pa.array([ad_id]))[0])
    if ad < 0:
        return False
    neighbors = state.ads["neighbors"][ad].as_py()
    if neighbors is not None:
        print(f"Ad {ad_id!r} came after night {night.ds}. Its neighbors are: {', '.join(neighbors) or 'none'}.")
    history = night.warehouse.dataset(HISTORY, night.warehouse.files(HISTORY, night.ds))
    rows = history.to_table(filter=pc.field("ad_id") == ad_id).sort_by("as_of").to_pylist()[-MOST_ROWS:]
    zone = ZoneInfo(night.settings.timezone)
    names = ["source", "impressions", "click_rate", "click_rate_sd"]
    print("Its day in `current`:")
    print_table(["as of", *names], [[f"{row['as_of'].astimezone(zone):%F %R}", *map(row.get, names)] for row in rows])
    print("What moves its logit, with related ads' clicks since the night:")
    print_table(["effect of", "logit", "related ads (clicks / impressions)"], _effect_rows(state, ad))
    return True


def _effect_rows(state: State, ad: int) -> list[list[object]]:
    """Return a table row for each term of the ad's logit. An attribute's row names ads that share its value."""
    online = state.online
    ads = ad_keys_in(state.ads)
    entries = slice(*ads.shared.starts[ad : ad + 2])
    keys = ads.shared.keys[entries]
    strengths = np.abs(ads.shared.scales[entries] * online.weights.means(keys, online.serving_hour))
    effects = effects_of(online, ad_keys_in(state.ads.slice(ad, 1)))
    rows: list[list[object]] = [
        ["its own clicks", effects.own_effect[0], None],
        ["its age", effects.age_effect[0], None],
        ["all ads' clicks", online.published_bias, None],
    ]
    fields = np.array([family.field for family in online.families])[family_of(keys)]
    by_attribute = dict(zip(online.attribute_names, effects.attribute_effects[0], strict=True))
    by_strength = sorted(by_attribute.keys() & {*fields}, key=lambda name: -abs(by_attribute[name]))
    for name in by_strength[:MOST_ATTRIBUTES]:
        strongest_key = keys[np.where(fields == name, strengths, -1).argmax()]
        others_with_key = np.setdiff1d(ads.shared.owners[ads.shared.keys == strongest_key], [ad])
        rows.append([f"the same {name}", by_attribute[name], _name_busiest_ads(state, others_with_key)])
    return rows


def _name_busiest_ads(state: State, ads: np.ndarray) -> list[str]:
    """Name the busiest of these ads, with their clicks and impressions since the night."""
    shown = state.column("shown")
    clicked = state.column("clicked")
    ads = ads[shown[ads] > 0]
    busiest = ads[(-shown[ads]).argsort(stable=True)[:MOST_NAMED_ADS]].tolist()
    named = [f"{state.ads['ad_id'][ad]} ({clicked[ad]:,.0f} / {shown[ad]:,.0f})" for ad in busiest]
    if len(ads) > len(busiest):
        named.append(f"{len(ads) - len(busiest):,} more")
    return named
