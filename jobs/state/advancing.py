"""One refresh, in memory. It leaves the state that it was given as it was."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads
from scipy.special import expit, logit
from scipy.stats import binom

from gme_core.state.cells import Cells
from gme_pipeline.jobs.features.catalog import with_ended
from gme_pipeline.jobs.features.shown import hours, weights_of
from gme_pipeline.jobs.gates.daily import Storm, storms_in
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.state.newcomers import Newcomers, first_rows, lacking
from gme_pipeline.jobs.state.record import State, hour_of

HOURS_AHEAD = 1  # the age that a vector is made for, however often refreshes come
WORTH_MOVING = 0.01  # in logits
FEWEST_MOVED = 10_000  # a refresh moves as many ads without events as with, or else this many
CHANCE = 1e-6  # there may be a thousand refreshes a day


@dataclass(frozen=True)
class Advance:
    state: State
    changed: np.ndarray  # its rows that differ
    events: int
    storms: list[Storm]  # that began with these events
    limits: list[Limit]  # unless all hold, the state must not serve


def advanced(
    state: State,
    newcomers: Newcomers,
    now: datetime,
    catalog: pa.Table,
    events: Iterable[pa.Table],
    labels: pa.Table | None = None,
) -> Advance:
    """`catalog` has ads' attributes and when they were `_created`. `events` come in order of time, with their users.

    `labels` has the `ad_id` and `event_time` of the impressions that a click has just come for.
    """
    before, settings, catalog = state, newcomers.settings, lacking(state, catalog)
    is_due = pc.field("_created").is_null() | (pc.field("_created") <= now)
    state, parts = newcomers.admitted(replace(state, as_of=now), catalog.filter(is_due)), []
    for rows in filter(len, events):
        if len(rows := newcomers.without_inactive(state, catalog, rows)):
            state, cells = _counted(state, newcomers, catalog, rows)
            parts.append(cells)
    new = Cells.joined(*parts)
    touched = new.ad
    if ripening := state.outlook.ripening:
        state, clicked = _labelled(state, labels, ripening.night)
        ripening, new = ripening.advanced(hour_of(before.as_of), hour_of(now), new, clicked)
        state, touched = (
            replace(state, outlook=replace(state.outlook, ripening=ripening)),
            np.append(touched, clicked.ad),
        )
    touched = np.union1d(touched, pc.indices_nonzero(state.ads["as_of"].is_null()).to_numpy().astype(np.int64))
    if now == before.as_of and not len(touched):
        return Advance(before, touched, 0, [], [])

    storms = _storms(state, settings.gates.max_ad_odds_ratio)
    hit = state.places(pa.array([storm.ad_id for storm in storms], pa.string()))
    new = new.where(~np.isin(new.ad, hit))
    # Files of clicks keep their own hours, so their share in one refresh says nothing.
    limits = [] if ripening else _click_limits(state, new, settings.gates.max_refresh_odds_ratio)
    state, level, variance = state.with_cells(Cells.joined(state.outlook.levels.cells, new)).fitted(HOURS_AHEAD)

    drift = np.abs(level - state.column("level")) + np.abs(np.sqrt(variance) - np.sqrt(state.column("variance")))
    drift[touched] = 0
    drifted = (drift > WORTH_MOVING).nonzero()[0]
    changed = np.union1d(touched, drifted[(-drift[drifted]).argsort(stable=True)[: max(len(touched), FEWEST_MOVED)]])
    state = state.moved(changed, level, variance)
    most_ads = len(before.ads) * settings.gates.max_catalog_ratio + FEWEST_CASES
    limits.append(Limit("ads", len(state.ads), maximum=most_ads, usual=len(before.ads)))
    limits.append(Limit.exactly("numbers that are not finite", state.not_finite(changed), 0))
    earlier = {each.ad_id for each in _storms(before, settings.gates.max_ad_odds_ratio)} if storms else set()
    count = int(state.column("shown").sum() - before.column("shown").sum())
    return Advance(state, changed, count, [each for each in storms if each.ad_id not in earlier], limits)


def _counted(state: State, newcomers: Newcomers, catalog: pa.Table, rows: pa.Table) -> tuple[State, Cells]:
    settings, ad = newcomers.settings, state.places(rows["ad_id"])
    if (ad < 0).any():  # an ad that is shown exists, whatever the catalog says
        strangers = first_rows(rows.filter(ad < 0))
        listed = catalog.filter(pc.is_in(catalog["ad_id"], strangers["ad_id"].combine_chunks()))
        listed = with_ended(newcomers.night, strangers["ad_id"], listed)
        others = strangers.filter(~pc.field("ad_id").isin(listed["ad_id"].combine_chunks()))
        others = others.select(["ad_id", *settings.logged_attributes])
        state = newcomers.admitted(newcomers.admitted(state, listed), others, bool(settings.ads.path))
        ad = state.places(rows["ad_id"])
    hour, (count, clicks), context = hours(rows), weights_of(rows), state.outlook.model.context(rows)
    order = np.lexsort((*context.numpy().T, count, clicks, hour, ad))  # so that rounding does not depend on the files
    ad, hour, count, clicks = ad[order], hour[order], count[order], clicks[order]
    cells = Cells.of(ad, hour, clicks, state.logits(ad, context[order]), count)
    which, first = np.unique(ad, return_index=True)
    shown = np.add.reduceat(count, first)
    return state.with_values(
        which,
        impressions=state.column("impressions", which) + shown,
        shown=state.column("shown", which) + shown,
        clicked=state.column("clicked", which) + np.add.reduceat(clicks, first),
        born=np.minimum(state.column("born", which), cells.hour[np.searchsorted(cells.ad, which)]),
        source=pc.replace_substring(state.ads["source"].take(which), "generated", "warmed").combine_chunks(),
    ), cells


def _labelled(state: State, labels: pa.Table | None, night: float) -> tuple[State, Cells]:
    if labels is None or not len(labels := labels.filter(state.places(labels["ad_id"]) >= 0)):
        return state, Cells.joined()
    ad, hour = state.places(labels["ad_id"]), hours(labels)
    logits = state.column("logit", ad) - state.column("unlearned", ad) + state.outlook.offset
    which, clicks = np.unique(ad[hour >= night], return_counts=True)
    clicked = np.minimum(state.column("clicked", which) + clicks, state.column("shown", which))
    return state.with_values(which, clicked=clicked), Cells.of(ad, hour, np.ones(len(ad)), logits)


def _storms(state: State, odds_ratio: float) -> list[Storm]:
    if state.column("clicked").max() < FEWEST_CASES:
        return []
    counts = state.ads.select(["ad_id", "shown", "clicked"]).filter(pc.field("shown") > 0)
    counts = counts.rename_columns(["ad_id", "_impressions", "_clicks"])
    return storms_in(pads.dataset(counts.append_column("day", pa.repeat(f"{state.as_of:%F}", len(counts)))), odds_ratio)


def _click_limits(state: State, new: Cells, odds_ratio: float) -> list[Limit]:
    """The most surprising ad is left out, so that one hit does not hold up all the others."""
    expected = new.rows * expit(new.logit + state.column("level", new.ad))
    is_judged = new.ad != np.abs(np.bincount(new.ad, new.clicks - expected, 1)).argmax()
    new, expected = new.where(is_judged), expected[is_judged]
    if not (rows := round(new.rows.sum())):
        return []
    predicted = expected.sum() / new.rows.sum()
    bounds = expit(logit(predicted) + np.log(odds_ratio) * np.array([-1, 1]))
    # Chance alone may put a few rows far off.
    low, high = np.sort([bounds, binom.ppf([CHANCE, 1 - CHANCE], rows, predicted) / rows], 0).diagonal().tolist()
    return [Limit("click rate of the new events", new.clicks.sum() / new.rows.sum(), low, high, predicted)]
