"""All the rivals, fed together."""

from collections import deque

import numpy as np
import pyarrow as pa
from scipy.special import logit

from gme_core.metrics import row_losses
from gme_pipeline.jobs.backtest.baselines.counters import Counters
from gme_pipeline.jobs.backtest.baselines.logistic import Logistic
from gme_pipeline.jobs.backtest.baselines.trees import Trees
from gme_pipeline.schemas import Settings

TREES, WITH_FEATURES = "trees", "trees+gme"
MOST_ROWS = 1_000_000  # the latest, which the nightly fits learn from; the counters know all
PRIOR_CLICKS = (1, 2, 4, 8, 16, 32, 64)


class Baselines:
    def __init__(self, settings: Settings, period_hours: float, our_features: list[str]) -> None:
        self.counters = Counters(settings, period_hours)
        self.logistic = Logistic(settings)
        self.seed = settings.model.seed
        self.click_rate = our_features.index("click_rate") - len(our_features)  # its column
        self.counted = slice(-len(our_features))  # the columns of the counters' features, which ours follow
        self.past: deque[tuple[pa.Table, np.ndarray]] = deque()  # rows, and their features as they were then
        self.kept, self.is_fitted = 0, False

    def observe(self, rows: pa.Table, features: np.ndarray) -> None:
        self.counters.observe(rows)
        if self.is_fitted:
            self.logistic.observe(rows)
        self.past.append((rows.select([*self.logistic.names, "label"])[-MOST_ROWS:], features[-MOST_ROWS:]))
        self.kept += len(self.past[-1][0])
        while self.kept - len(self.past[0][0]) >= MOST_ROWS:
            self.kept -= len(self.past.popleft()[0])

    def fit(self) -> None:
        rows, features = pa.concat_tables(each for each, _ in self.past), np.concatenate([x for _, x in self.past])
        label = rows["label"].to_numpy()
        self.prior = min(PRIOR_CLICKS, key=lambda prior: row_losses(label, _smoothed(features, prior)).mean())
        self.mean_logit = logit((label.sum() + 0.5) / (len(label) + 1))
        self.trees = Trees(features[:, self.counted], label, np.full(len(label), self.mean_logit), self.seed)
        served = ~np.isnan(features[:, self.click_rate])
        self.trees_with_ours = Trees(features[served], label[served], self._our_logit(features[served]), self.seed)
        self.logistic.fit(rows)
        self.is_fitted = True

    def predict(self, rows: pa.Table, features: np.ndarray) -> dict[str, np.ndarray]:
        return {
            "constant": features[:, 0],
            "counters": _smoothed(features, self.prior),
            "logistic": self.logistic.predict(rows),
            TREES: self.trees.predict(features[:, self.counted], self.mean_logit),
            WITH_FEATURES: self.trees_with_ours.predict(features, self._our_logit(features)),
        }

    def _our_logit(self, features: np.ndarray) -> np.ndarray:
        return logit(features[:, self.click_rate].astype(float).clip(1e-6, 1 - 1e-6))


def _smoothed(features: np.ndarray, prior_clicks: float) -> np.ndarray:
    rate, impressions, clicks = features[:, :3].T
    weight = prior_clicks / np.minimum(rate, 1 - rate)
    return (clicks + weight * rate) / (impressions + weight)
