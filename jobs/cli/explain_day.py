"""The part of `gme explain` that is about refreshes: an ad's day, and the siblings that moved it."""

from collections import defaultdict
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.record import State
from gme_pipeline.jobs.state.stored import load_state
from gme_pipeline.jobs.state.traits import EVERYONE, kinds_of
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import STORE
from gme_pipeline.schemas.tables import HISTORY

MOST_ROWS, MOST_VALUES, MOST_SIBLINGS = 48, 8, 3


def explain_day(night: Night, ad_id: str) -> bool:
    """False if the night's state, as refreshes have left it, lacks the ad."""
    store = FeatureStore(night.warehouse)
    with night.lock(STORE):
        record = store.state([night.ds] if night.ds in store.nights() else [])
        state = load_state(night, record.latest) if record else None
    if not state or (ad := int(state.places(pa.array([ad_id]))[0])) < 0:
        return False
    if (neighbors := state.ads["neighbors"][ad].as_py()) is not None:
        print(f"Ad {ad_id!r} came after night {night.ds}. Its neighbors are: {', '.join(neighbors) or 'none'}.")
    history = night.warehouse.dataset(HISTORY, night.warehouse.files(HISTORY, night.ds))
    rows = history.to_table(filter=pc.field("ad_id") == ad_id).sort_by("as_of").to_pylist()[-MOST_ROWS:]
    zone, names = ZoneInfo(night.settings.timezone), ["source", "impressions", "click_rate", "click_rate_sd"]
    print("Its day in `current`:")
    print_table(["as of", *names], [[f"{row['as_of'].astimezone(zone):%F %R}", *map(row.get, names)] for row in rows])
    print("What moves its logit, with siblings' clicks since the night:")
    print_table(["effect of", "logit", "siblings (clicks / impressions)"], _effects(state, ad))
    return True


def _effects(state: State, ad: int) -> list[list[object]]:
    outlook, traits = state.outlook, state.traits()
    levels, first, kinds = outlook.levels, outlook.traits.first_value, kinds_of(outlook.model.vocabulary)
    held, shown, clicked = traits[[ad]], state.column("shown"), state.column("clicked")
    values: dict[int, list[tuple[float, int]]] = defaultdict(list)  # by kind
    for at, weight in zip(held.indices, held.data, strict=True):
        if at >= first:
            values[outlook.traits.kinds[at - first]].append((weight * levels.effects[at], at))
    effects = {kind: sum(effect for effect, _ in parts) for kind, parts in values.items()}
    rows: list[list[object]] = [
        ["its own clicks", levels.own[ad], None],
        ["all ads' clicks", levels.effects[EVERYONE], None],
    ]
    for kind in sorted(effects, key=lambda kind: -abs(effects[kind]))[:MOST_VALUES]:
        (name, is_whole), (_, at) = kinds[kind], max(values[kind], key=lambda value: abs(value[0]))
        siblings = np.setdiff1d(traits[:, [at]].nonzero()[0], [ad, *(shown == 0).nonzero()[0]])
        busiest = siblings[(-shown[siblings]).argsort(stable=True)[:MOST_SIBLINGS]]
        named = [f"{state.ads['ad_id'][int(each)]} ({clicked[each]:,} / {shown[each]:,})" for each in busiest]
        more = [f"{len(siblings) - len(busiest):,} more"] * (len(siblings) > len(busiest))
        rows.append([f"{'the same' if is_whole else 'the parts of its'} {name}", effects[kind], named + more])
    return rows
