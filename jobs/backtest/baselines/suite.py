"""All the baselines, trained on the same rows."""

from collections import deque

import numpy as np
import pyarrow as pa
from scipy.special import logit

from gme_core.metrics import row_losses, smoothed_rate
from gme_pipeline.jobs.backtest.baselines.counters import (
    AD_CLICKS,
    AD_IMPRESSIONS,
    OVERALL_RATE,
    Counters,
    shrunk_rate,
)
from gme_pipeline.jobs.backtest.baselines.keys import hash_column
from gme_pipeline.jobs.backtest.baselines.logistic import Logistic
from gme_pipeline.jobs.backtest.baselines.trees import Trees
from gme_pipeline.schemas import Settings

# Two methods' names: boosted trees on the click counters, and the same with the pipeline's features too.
TREES = "trees"
WITH_FEATURES = "trees+gme"
MOST_ROWS = 1_000_000  # the nightly fits learn from this many of the latest rows; the counters count all
PRIOR_CLICKS = (1, 2, 4, 8, 16, 32, 64)  # the candidates for how strongly an ad's click rate is smoothed


class Baselines:
    """The baselines, and the latest rows to refit them on.

    A matrix of `features` has the columns of `Counters.features`, and after them the numbers that the pipeline
    publishes for each ad, which `our_feature_names` lists. Those are NaN in the rows that no pipeline served.
    """

    def __init__(self, settings: Settings, period_hours: float, our_feature_names: list[str]) -> None:
        self.counters = Counters(settings, period_hours)
        self.logistic = Logistic(settings)
        self.seed = settings.model.seed
        self.click_rate_column = our_feature_names.index("click_rate") - len(our_feature_names)  # counted from the end
        self.counter_columns = slice(-len(our_feature_names))  # our features follow these
        self.past: deque[tuple[pa.Table, np.ndarray]] = deque()  # rows, and their features as they were then
        self.past_rows = 0
        self.is_fitted = False

    def observe(self, rows: pa.Table, features: np.ndarray) -> None:
        self.counters.observe(rows)
        if self.is_fitted:
            self.logistic.observe(rows)
        self.past.append((rows.select([*self.logistic.names, "label"])[-MOST_ROWS:], features[-MOST_ROWS:]))
        self.past_rows += len(self.past[-1][0])
        while self.past_rows - len(self.past[0][0]) >= MOST_ROWS:
            oldest_rows, _ = self.past.popleft()
            self.past_rows -= len(oldest_rows)

    def fit(self) -> None:
        rows = pa.concat_tables(batch for batch, _ in self.past)
        features = np.concatenate([batch_features for _, batch_features in self.past])
        label = rows["label"].to_numpy()
        self.prior = min(PRIOR_CLICKS, key=lambda prior: row_losses(label, _ad_click_rates(features, prior)).mean())
        self.mean_logit = logit(smoothed_rate(label.sum(), len(label)))
        ad = hash_column(rows["ad_id"])
        mean_logits = np.full(len(label), self.mean_logit)
        self.trees = Trees(features[:, self.counter_columns], label, ad, mean_logits, self.seed)
        is_served = ~np.isnan(features[:, self.click_rate_column])
        served_features = features[is_served]
        our_logits = self._our_logit(served_features)
        self.trees_with_ours = Trees(served_features, label[is_served], ad[is_served], our_logits, self.seed)
        self.logistic.fit(rows)
        self.is_fitted = True

    def predict(self, rows: pa.Table, features: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "constant": features[:, OVERALL_RATE],
            "counters": _ad_click_rates(features, self.prior),
            "logistic": self.logistic.predict(rows),
            TREES: self.trees.predict(features[:, self.counter_columns], self.mean_logit),
            WITH_FEATURES: self.trees_with_ours.predict(features, self._our_logit(features)),
        }

    def _our_logit(self, features: np.ndarray) -> np.ndarray:
        """Return the logit of the pipeline's `click_rate`, from which the trees with our features start."""
        return logit(features[:, self.click_rate_column].astype(float).clip(1e-6, 1 - 1e-6))


def _ad_click_rates(features: np.ndarray, prior_clicks: float) -> np.ndarray:
    """Return each ad's click rate, shrunk toward the overall rate."""
    return shrunk_rate(features[:, AD_IMPRESSIONS], features[:, AD_CLICKS], features[:, OVERALL_RATE], prior_clicks)
