"""Logistic regression on the ad and every value, and an offset for each ad from the day's clicks."""

import warnings

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from gme_core.metrics import row_losses
from gme_pipeline.jobs.backtest.baselines.keys import KeyIndex, cross_keys, flatten_lists, hash_column
from gme_pipeline.schemas import Settings

STRENGTHS = (0.01, 0.03, 0.1, 0.3)  # the candidates for scikit-learn's C, the inverse of the L2 penalty
FALLBACK_STRENGTH = 0.1  # for too few rows to choose one on
OFFSET_VARIANCE = 0.15  # of the Gaussian prior on an ad's offset to its logit


class Logistic:
    def __init__(self, settings: Settings) -> None:
        self.names = ["ad_id", *settings.ads.embedded_attributes, *settings.context_features]
        self.strength: float | None = None

    def fit(self, rows: pa.Table) -> None:
        """Fit the regression and clear the per-ad offsets.

        The first time, the last fifth of the rows picks the penalty.
        """
        self.slots = KeyIndex()  # each value's column in the design matrix
        self.sums_by_ad = dict[int, np.ndarray]()
        label = rows["label"].to_numpy()
        is_validation = np.arange(len(rows)) >= 0.8 * len(rows)
        # Rows with the same features, label and side of the validation split are fitted once, with a weight.
        feature_key = cross_keys([hash_column(rows[name]) for name in self.names], len(rows))
        row_key = feature_key + (2 * label + is_validation).astype(np.uint64)
        _, first_rows, weight = np.unique(row_key, return_index=True, return_counts=True)
        inputs = self._design_matrix(rows.take(first_rows))
        label = label[first_rows]
        is_validation = is_validation[first_rows]

        def fit_on(strength: float, chosen: np.ndarray) -> LogisticRegression:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model = LogisticRegression(C=strength, tol=1e-6, max_iter=200)
                return model.fit(inputs[chosen], label[chosen], weight[chosen])

        def validation_loss(strength: float) -> float:
            probability = fit_on(strength, ~is_validation).predict_proba(inputs[is_validation])[:, 1]
            return weight[is_validation] @ row_losses(label[is_validation], probability)

        if not self.strength:
            # The training rows need both labels, that is, a range above 0.
            can_validate = is_validation.any() and np.ptp(label[~is_validation])
            self.strength = min(STRENGTHS, key=validation_loss) if can_validate else FALLBACK_STRENGTH
        self.model = fit_on(self.strength, np.ones(len(label), bool))

    def predict(self, rows: pa.Table) -> np.ndarray:
        ads, inverse = np.unique(hash_column(rows["ad_id"]), return_inverse=True)
        residual, information = np.array([self.sums_by_ad.get(ad, (0, 0)) for ad in ads.tolist()]).T
        offsets = residual / (information + 1 / OFFSET_VARIANCE)  # one Newton step from 0, under the prior
        return expit(self._logits(rows) + offsets[inverse])

    def observe(self, rows: pa.Table) -> None:
        """Add the rows to each ad's sums of residuals and of Fisher information, which give its offset."""
        ads, inverse = np.unique(hash_column(rows["ad_id"]), return_inverse=True)
        probability = expit(self._logits(rows))
        residual = np.bincount(inverse, rows["label"].to_numpy() - probability)
        information = np.bincount(inverse, probability * (1 - probability))
        new_sums = np.stack([residual, information], axis=1)
        for ad, ad_sums in zip(ads.tolist(), new_sums, strict=True):
            self.sums_by_ad[ad] = self.sums_by_ad.get(ad, 0) + ad_sums

    def _logits(self, rows: pa.Table) -> np.ndarray:
        # Values that were first seen after the fit have the last columns, and no weights.
        return self.model.decision_function(self._design_matrix(rows)[:, : self.model.n_features_in_])

    def _design_matrix(self, rows: pa.Table) -> sparse.csr_array:
        """Return the one-hot design matrix, with each list of values scaled to unit norm."""
        row_numbers = []
        keys = []
        values = []
        for index, name in enumerate(self.names):
            row_of_value, column = flatten_lists(rows[name])
            row_numbers.append(row_of_value)
            keys.append(hash_column(column) + np.uint64(index))  # so that one value in two features has two keys
            values.append(np.bincount(row_of_value)[row_of_value] ** -0.5)
        coordinates = np.concatenate(row_numbers).astype(np.int32), self.slots(np.concatenate(keys)).astype(np.int32)
        return sparse.csr_array((np.concatenate(values), coordinates), shape=(len(rows), len(self.slots.known)))
