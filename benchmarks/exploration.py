"""Clicks earned by ways of sharing each Upworthy test's impressions among its ads. The clicks are simulated.

Each test of 2014-10-18 to 10-31 has its real number of impressions, in six hourly rounds. A click is drawn at the ad's
rate in the full totals. Our state starts from night 10-17, and refreshes hourly. `GME_DATA` names the logs' folder.
"""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from quality import Backtest
from scipy.special import logit

from gme_core.online.weights import FADING_VARIANCE, LOADING, VARIANCE
from gme_pipeline.jobs.backtest.log import Log
from gme_pipeline.jobs.backtest.ours import Pipeline
from gme_pipeline.jobs.state.online import ad_keys_in
from gme_pipeline.jobs.state.record import State

NIGHT, LAST = "2014-10-17", "2014-10-31"
ROUNDS, DRAWS, SEEDS = 6, 1000, 3
# A policy scores a test's ads in each of several draws. Each draw's best ad gets a share of the impressions.
Policy = Callable[[pd.DataFrame], np.ndarray]


def simulate(ads: pd.DataFrame, policy: Policy, random: np.random.Generator, ours: Pipeline | None = None) -> int:
    """Return the expected clicks of the impressions that the policy chose, which are less noisy than the drawn ones."""
    ads = ads.assign(shown=0, clicked=0)
    for now in pd.date_range(ads.start.min(), ads.start.max() + timedelta(hours=ROUNDS), freq="h"):
        live = ads[(ads.start <= now) & (now < ads.start + timedelta(hours=ROUNDS))]
        if ours and len(live):
            ours.refresh(now.to_pydatetime())
        for _, test in live.groupby("test_id"):
            values = policy(test) + 1e-12 * random.random((DRAWS, len(test)))
            shares = np.bincount(values.argmax(1), minlength=len(test)) / DRAWS
            shown = random.multinomial(test.impressions.sum() // ROUNDS, shares)
            clicked = random.binomial(shown, test.clicks / test.impressions)
            ads.loc[test.index, ["shown", "clicked"]] += np.c_[shown, clicked]
            if ours:
                label = np.concatenate([np.arange(n) < c for n, c in zip(shown, clicked, strict=True)]).astype(np.int32)
                times = pa.repeat(now.to_pydatetime(), len(label))
                ids = test.ad_id.to_numpy().repeat(shown)
                ours.observe(pa.table({"ad_id": ids, "event_time": times, "label": label}))
    return round((ads.shown * ads.clicks / ads.impressions).sum())


def joint_draws(state: State, places: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Draw the ads' logits with each shared weight drawn once for all of them."""
    online = state.online
    ads = ad_keys_in(state.ads.take(places))
    mean, variance = online.ad_logits(ads)
    keys, column = np.unique(ads.shared.keys, return_inverse=True)
    shared = online.weights.at(keys, online.serving_hour)
    scales = np.zeros((len(places), len(keys)))
    scales[ads.shared.owners, column] = ads.shared.scales
    loading = online.weights.at(ads.own, online.serving_hour)[:, [LOADING]]
    factors = np.hstack([loading * scales * np.sqrt(shared[:, VARIANCE]), scales * np.sqrt(shared[:, FADING_VARIANCE])])
    own_variance = np.maximum(variance - np.square(factors).sum(1), 0)
    return random.multivariate_normal(mean, factors @ factors.T + np.diag(own_variance), DRAWS)


def compare(ads: pd.DataFrame, earlier: pd.DataFrame, ours: Pipeline, seed: int) -> dict[str, int]:
    random = np.random.default_rng(seed)
    rates = earlier.clicks / earlier.impressions
    weight = rates.mean() * (1 - rates.mean()) / rates.var() - 1
    prior = weight * rates.mean(), weight * (1 - rates.mean())

    def beta(clicks: float, others: float) -> Policy:
        return lambda test: random.beta(clicks + test.clicked, others + test.shown - test.clicked, (DRAWS, len(test)))

    def places(test: pd.DataFrame) -> np.ndarray:
        rows = ours.state.rows_of(pa.array(test.ad_id))
        assert rows.min() >= 0, "the refreshes have not admitted all of the test's ads"
        return rows

    def independent_draws(test: pd.DataFrame) -> np.ndarray:
        rate, deviation = (ours.state.column(name, places(test)) for name in ("click_rate", "click_rate_sd"))
        return random.normal(logit(rate), deviation / (rate * (1 - rate)), (DRAWS, len(test)))

    from_counters: dict[str, Policy] = {
        "even split": lambda test: np.zeros(len(test)),
        "greedy counters": lambda test: ((test.clicked + prior[0]) / (test.shown + weight)).to_numpy(),
        "Thompson, flat prior": beta(1, 1),
        "Thompson, earlier ads' prior": beta(*prior),
    }
    from_state: dict[str, Policy] = {
        "greedy click_rate": lambda test: ours.state.column("click_rate", places(test)),
        "Thompson, each ad alone": independent_draws,
        "Thompson, shared weights drawn once": lambda test: joint_draws(ours.state, places(test), random),
    }
    clicks = {name: simulate(ads, policy, random) for name, policy in from_counters.items()}
    for name, policy in from_state.items():
        ours.serve(NIGHT)
        clicks[name] = simulate(ads, policy, random, ours)
    print("==", seed, clicks, flush=True)
    return clicks


def main(folder: Path) -> None:
    data = Path(os.environ["GME_DATA"], "upworthy")
    totals = pd.read_parquet(data / "totals.parquet", columns=["ad_id", "impressions", "clicks"])
    ads = pd.read_parquet(data / "ads.parquet").merge(totals).astype({"ad_id": str})
    ads["start"] = pd.to_datetime(ads.groupby("test_id").created.transform("max"), utc=True).dt.ceil("h")
    settings = Backtest("upworthy", NIGHT, NIGHT, encoder=True).settings(folder, {})
    # The log ends with the night, but the catalog is read through the last day.
    ours = Pipeline(Log(settings, folder / "warehouse", LAST), NIGHT, refreshes=True)
    ours.start_day(LAST)
    is_later = ads.start > settings.end_of_day(NIGHT)
    clicks = pd.DataFrame([compare(ads[is_later], ads[~is_later], ours, seed) for seed in range(SEEDS)])
    print(f"{ads.test_id[is_later].nunique()} tests; refused refreshes: {ours.refused_refreshes}")
    print(clicks.agg(["mean", "min", "max"]).T.assign(over_even=clicks.mean() / clicks["even split"].mean()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
