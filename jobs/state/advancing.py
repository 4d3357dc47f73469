"""The computation of one refresh, in memory. It never changes the state that it is given.

To admit an ad is to add it to the state. To move its vector is to shift it until the network's logit for the ad is the
online model's. The offset model is a second online model, which corrects the logged scores of the user's ranker.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as pads
from scipy.special import logit

from gme_pipeline.jobs.days import hour_of
from gme_pipeline.jobs.features.catalog import with_ended
from gme_pipeline.jobs.features.shown import hours, weighted_counts
from gme_pipeline.jobs.gates.daily import ClickSpike, click_spikes_in, may_have_spike
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.runtime.threads import map_ahead
from gme_pipeline.jobs.state.admission import AdAdmitter, first_rows, rows_to_admit
from gme_pipeline.jobs.state.learning import OnlineTrainer, keys_of_shown, online_batch
from gme_pipeline.jobs.state.online import AD_KEYS, REFRESH_HOURS, ad_keys_in
from gme_pipeline.jobs.state.pending import Totals
from gme_pipeline.jobs.state.record import State, StateBlock, count_not_finite
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sections import Gates

# An ad without events gets a new vector only once it has drifted by this much, in logits.
WORTH_MOVING = 0.01
# A refresh moves at most as many ads without events as with, but that cap is never lower than this.
LEAST_CAP_ON_MOVED = 10_000


@dataclass(frozen=True)
class Advance:
    """The result of `advance_state`."""

    state: State
    changed: np.ndarray  # the rows of `state.ads` that differ from before
    click_spikes: list[ClickSpike]  # the ads whose clicks became implausibly many with these events
    limits: list[Limit]  # unless all hold, the state must not serve


def advance_state(
    state: State,
    admitter: AdAdmitter,
    now: datetime,
    catalog: pa.Table,
    events: Iterable[pa.Table],
    labels: pa.Table | None = None,
    watermark: datetime | None = None,
) -> Advance:
    """Return the state at `now`: admit new ads, learn from the events, and move the vectors that have changed.

    `catalog` has ads' attributes and when they were `_created`. `events` come in order of time, with their users.
    `labels` has `ad_id`, `event_time` and `has_score` of the impressions that a click has just come for.
    The `watermark` is the time up to which the click files are complete. An impression without a click is weighted
    by the share of clicks that would have come by then.
    """
    before = state
    settings = admitter.settings
    catalog = rows_to_admit(state, catalog)
    state = admitter.admit(replace(state, as_of=now), catalog.filter(_exists_at(now)))

    trainer = OnlineTrainer(state.online)
    pending = state.online.pending  # the impressions that await clicks, if those come in files of their own
    offset = state.online.offset
    shown = []  # the batches' impressions, while their clicks are yet to come
    scored = []  # those among them that have a score
    for rows in events:
        rows = admitter.without_inactive(state, catalog, rows)
        if not len(rows):
            continue
        state = _count_impressions(state, admitter, catalog, rows)
        rows = rows.filter(~pc.field("ad_id").isin(_spiking_ids(state, settings)))
        if not len(rows):
            continue
        # These are the columns that `with_references` and `online_batch` read.
        ads = state.ads.select(["ad_id", "attributes", "generated", "start", "logit", *AD_KEYS.names])
        ads = state.online.with_references(ads.filter(pc.is_in(ads["ad_id"], rows["ad_id"].unique())))
        batch = online_batch(state.online, rows, *weighted_counts(rows), ads)
        if pending:
            shown.append(batch.totals())
            scored.append(batch.scored)
        else:
            trainer.learn(batch)

    clicked_keys = np.zeros(0, np.uint64)
    if pending:
        state, clicked, has_score = _count_clicks(state, labels, admitter.midnight)
        has_spike = pc.field("ad_id").isin(_spiking_ids(state, settings))
        ads_without_spike = state.ads.filter(~has_spike).select(AD_KEYS.names)
        aged_until = hour_of(watermark or now)
        # The evidence is each ad's new clicks, and the weight that its waiting impressions have gained by ageing.
        if offset:
            offset, evidence = offset.advance(aged_until, Totals.concatenate(*scored), clicked.where(has_score))
            evidence = _dated_evidence(now, evidence, ads_without_spike)
            trainer.learn_scored(evidence, keys_of_shown(evidence, ads_without_spike))
        pending, evidence = pending.advance(aged_until, Totals.concatenate(*shown), clicked)
        # Totals have lost their users and other context values, so they get the average effect of those.
        evidence = evidence._replace(context_logit=evidence.context_logit + state.online.intercepts.context)
        trainer.learn_totals(_dated_evidence(now, evidence, ads_without_spike), ads_without_spike)
        clicked_keys = clicked.key

    # An ad is touched if it has just been admitted, clicked or shown. Admitted ads follow the earlier ones' rows.
    is_admitted = state.ads["as_of"].is_null().to_numpy()
    is_touched = is_admitted | np.isin(state.column("key"), clicked_keys)
    earlier_rows = slice(len(before.ads))
    is_touched[earlier_rows] |= state.column("shown")[earlier_rows] != before.column("shown")
    if now == before.as_of and not is_touched.any():
        return Advance(before, changed=np.zeros(0, np.int64), click_spikes=[], limits=[])

    online = replace(trainer.online_model(hour_of(now), REFRESH_HOURS), pending=pending)
    if offset and online.offset:
        online = replace(online, offset=replace(online.offset, pending=offset.pending))
    state, changed = _move_ads(replace(state, online=online), is_touched)
    not_finite = sum(count_not_finite(block.state.ads, has_offset=bool(offset)) for block in state.blocks(changed))
    limits = [Limit.exactly("numbers that are not finite", not_finite, 0)]
    spikes = _click_spikes(state, settings)
    earlier_spike_ids = {spike.ad_id for spike in _click_spikes(before, settings)} if spikes else set()
    new_spikes = [spike for spike in spikes if spike.ad_id not in earlier_spike_ids]
    return Advance(state, changed, new_spikes, limits)


def ads_limit(state: State, catalog: pa.Table, shown: pa.Array, now: datetime, gates: Gates) -> Limit:
    """Return the limit on how many ads the state would have. It is checked first, since admitting ads is costly."""
    catalog_ids = catalog.filter(_exists_at(now))["ad_id"]
    ids = pa.chunked_array([*catalog_ids.chunks, shown], pa.string()).unique()
    known_count = len(state.ads)
    most_ads = known_count * gates.max_catalog_ratio + FEWEST_CASES  # a few more ads are never an anomaly
    added_count = int((state.rows_of(ids) < 0).sum())
    return Limit("ads", known_count + added_count, maximum=most_ads, usual=known_count)


def _dated_evidence(now: datetime, evidence: Totals, ads: pa.Table) -> Totals:
    """Return the evidence on these ads, dated `now`."""
    evidence = evidence.where(np.isin(evidence.key, ads["key"].to_numpy()))
    return evidence._replace(hour=np.full(len(evidence.key), hour_of(now)))


def _exists_at(now: datetime) -> pc.Expression:
    return pc.field("_created").is_null() | (pc.field("_created") <= now)


def _count_impressions(state: State, admitter: AdAdmitter, catalog: pa.Table, rows: pa.Table) -> State:
    """Add the rows to their ads' counts, after admitting any ad that the state lacks."""
    settings = admitter.settings
    ad = state.rows_of(rows["ad_id"])
    if (ad < 0).any():  # an ad that is shown exists, whatever the catalog says
        unknown = first_rows(rows.filter(ad < 0))
        in_catalog = catalog.filter(pc.is_in(catalog["ad_id"], unknown["ad_id"].combine_chunks()))
        in_catalog = with_ended(admitter.night, unknown["ad_id"], in_catalog)
        only_in_log = unknown.filter(~pc.field("ad_id").isin(in_catalog["ad_id"].combine_chunks()))
        only_in_log = only_in_log.select(["ad_id", *settings.logged_attributes])
        state = admitter.admit(state, in_catalog)
        state = admitter.admit(state, only_in_log, awaits_catalog=bool(settings.ads.path))
        ad = state.rows_of(rows["ad_id"])
    shown_ads, group = np.unique(ad, return_inverse=True)
    impressions, clicks = weighted_counts(rows)
    # `shown` and `clicked` count since the night, and may be fractional. `impressions` and `clicks` are whole totals.
    shown_earlier = state.column("shown", shown_ads)
    shown = shown_earlier + np.bincount(group, impressions)
    clicked_earlier = state.column("clicked", shown_ads)
    clicked = clicked_earlier + np.bincount(group, clicks)
    return state.with_values(
        shown_ads,
        impressions=state.column("impressions", shown_ads) + shown.round() - shown_earlier.round(),
        clicks=state.column("clicks", shown_ads) + clicked.round() - clicked_earlier.round(),
        shown=shown,
        clicked=clicked,
        source=pc.replace_substring(state.ads["source"].take(shown_ads), "generated", "warmed").combine_chunks(),
    )


def _count_clicks(state: State, labels: pa.Table | None, midnight: float) -> tuple[State, Totals, np.ndarray]:
    """Add clicks that came apart from their impressions to their ads' counts.

    Return the state, the clicks, each as an impression in an average context, and which of them had a score.
    """
    if labels is not None:
        labels = labels.filter(state.rows_of(labels["ad_id"]) >= 0)
    if labels is None or not len(labels):
        return state, Totals.concatenate(), np.zeros(0, bool)
    ad = state.rows_of(labels["ad_id"])
    hour = hours(labels)
    clicked_ads, clicks = np.unique(ad, return_counts=True)
    state = state.with_values(clicked_ads, clicks=state.column("clicks", clicked_ads) + clicks)
    # The column `clicked` counts only the clicks on impressions since the night.
    clicked_ads, clicks = np.unique(ad[hour >= midnight], return_counts=True)
    clicked = np.minimum(state.column("clicked", clicked_ads) + clicks, state.column("shown", clicked_ads))
    intercepts = state.online.intercepts
    ones = np.ones(len(ad))
    mean_context_logit = intercepts.rate - intercepts.context  # the network's part of an average context's effect
    totals = Totals(
        state.column("key", ad), hour, impressions=ones, clicks=ones, context_logit=ones * mean_context_logit
    )
    return state.with_values(clicked_ads, clicked=clicked), totals, labels["has_score"].to_numpy()


def _move_ads(state: State, is_touched: np.ndarray) -> tuple[State, np.ndarray]:
    """Move the touched ads' vectors, and those of the others that have drifted furthest. Return their rows too."""
    blocks = state.blocks(np.flatnonzero(is_touched))
    mean, variance, drift = np.hstack([*map_ahead(_logits_and_drift, blocks)])
    drifted = np.flatnonzero((drift > WORTH_MOVING) & ~is_touched)
    most_moved = max(is_touched.sum(), LEAST_CAP_ON_MOVED)
    furthest = drifted[(-drift[drifted]).argsort(stable=True)[:most_moved]]
    changed = np.union1d(np.flatnonzero(is_touched), furthest)
    return state.move_vectors(changed, mean, variance), changed


def _logits_and_drift(block: StateBlock) -> np.ndarray:
    """Return three rows: the ads' logits, their variances, and how far what serves has drifted from those."""
    state = block.state
    online = state.online
    ads = ad_keys_in(state.ads)
    mean, variance = online.ad_logits(ads)
    # `level` and `variance` are the logit and its variance as of the vector's last move.
    drift = np.abs(mean - state.column("level")) + np.abs(np.sqrt(variance) - np.sqrt(state.column("variance")))
    drift = np.maximum(drift, np.abs(logit(state.click_rates(mean)) - logit(state.column("click_rate"))))
    if online.offset:
        drift = np.maximum(drift, np.abs(online.logit_offsets(ads) - state.column("logit_offset")))
    return np.stack([mean, variance, drift])


def _click_spikes(state: State, settings: Settings) -> list[ClickSpike]:
    """Return the ads whose clicks since the night are a spike."""
    shown = state.column("shown")
    clicked = state.column("clicked")
    if not may_have_spike(shown, clicked, settings.gates.max_ad_odds_ratio):
        return []
    counts = state.ads.select(["ad_id", "shown", "clicked"]).filter(pc.field("shown") > 0)
    today, _ = settings.day_and_hour(state.as_of)
    columns = {
        "ad_id": counts["ad_id"],
        "_impressions": counts["shown"].to_numpy().round().astype(np.int64),
        "_clicks": counts["clicked"].to_numpy().round().astype(np.int64),
        "day": pa.repeat(today, len(counts)),
    }
    daily_counts = pads.dataset(pa.table(columns))
    return click_spikes_in(daily_counts, settings)


def _spiking_ids(state: State, settings: Settings) -> pa.Array:
    return pa.array([spike.ad_id for spike in _click_spikes(state, settings)], pa.string())
