"""Logistic regression on the ad and every value, and an offset for each ad from the day's clicks."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from gme_core.metrics import row_losses
from gme_pipeline.jobs.backtest.baselines.counters import Slots, keys_of
from gme_pipeline.schemas import Settings

STRENGTHS = (0.01, 0.03, 0.1, 0.3)  # scikit-learn's C
OFFSET_VARIANCE = 0.15


class Logistic:
    def __init__(self, settings: Settings) -> None:
        self.names = ["ad_id", *settings.ads.coded, *settings.context_features]
        self.strength: float | None = None

    def fit(self, rows: pa.Table) -> None:
        """The first time, the last fifth of the rows chooses the penalty."""
        self.slots, self.today = Slots(), dict[int, np.ndarray]()
        # Equal rows are fitted once, with a weight.
        label, cut = rows["label"].to_numpy(), np.arange(len(rows)) >= 0.8 * len(rows)
        key = sum(keys_of(rows[name]) * np.uint64(2 * at + 1) for at, name in enumerate(self.names))
        _, first, weight = np.unique(key + (2 * label + cut).astype(np.uint64), return_index=True, return_counts=True)
        x, label, late = self._matrix(rows.take(first)), label[first], cut[first]

        def fitted(strength: float, chosen: np.ndarray) -> LogisticRegression:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                return LogisticRegression(C=strength, tol=1e-6, max_iter=200).fit(
                    x[chosen], label[chosen], weight[chosen]
                )

        def loss(strength: float) -> float:
            return weight[late] @ row_losses(label[late], fitted(strength, ~late).predict_proba(x[late])[:, 1])

        if not self.strength:
            self.strength = min(STRENGTHS, key=loss) if late.any() and np.ptp(label[~late]) else STRENGTHS[2]
        self.model = fitted(self.strength, np.ones(len(label), bool))

    def predict(self, rows: pa.Table) -> np.ndarray:
        ads, inverse = np.unique(keys_of(rows["ad_id"]), return_inverse=True)
        surprise, information = np.array([self.today.get(ad, (0, 0)) for ad in ads.tolist()]).T
        return expit(self._logits(rows) + (surprise / (information + 1 / OFFSET_VARIANCE))[inverse])

    def observe(self, rows: pa.Table) -> None:
        (ads, inverse), p = np.unique(keys_of(rows["ad_id"]), return_inverse=True), expit(self._logits(rows))
        sums = np.stack([np.bincount(inverse, each) for each in (rows["label"].to_numpy() - p, p * (1 - p))], 1)
        self.today |= {ad: self.today.get(ad, 0) + more for ad, more in zip(ads.tolist(), sums, strict=True)}

    def _logits(self, rows: pa.Table) -> np.ndarray:
        return self.model.decision_function(self._matrix(rows)[:, : self.model.n_features_in_])

    def _matrix(self, rows: pa.Table) -> sparse.csr_array:
        row, key, value = [], [], []
        for at, name in enumerate(self.names):
            column, owner = rows[name].combine_chunks(), np.arange(len(rows))
            if pa.types.is_list(column.type):
                column, owner = column.flatten(), pc.list_parent_indices(column).to_numpy()
            row.append(owner)
            key.append(keys_of(column) + np.uint64(at))
            value.append(np.bincount(owner)[owner] ** -0.5)
        cells = np.concatenate(row).astype(np.int32), self.slots(np.concatenate(key)).astype(np.int32)
        return sparse.csr_array((np.concatenate(value), cells), shape=(len(rows), len(self.slots.known)))
