"""Gradient-boosted trees. Their settings were chosen on the public logs, on the days before the judged ones."""

import numpy as np
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier

NON_CLICKS_PER_CLICK = 10
# A leaf needs many clicks, or the trees follow noise.
CLICKS_PER_LEAF = 100


class Trees:
    def __init__(self, seed: int) -> None:
        self.seed = seed

    def fit(self, features: np.ndarray, label: np.ndarray) -> None:
        """Learn from every click and a sample of the non-clicks, which is as good as all of them and far quicker."""
        self.kept_share = min(NON_CLICKS_PER_CLICK * label.mean() / (1 - label.mean()), 1)
        is_kept = (label == 1) | (np.random.default_rng(self.seed).random(len(label)) < self.kept_share)
        label = label[is_kept]
        leaf = min(CLICKS_PER_LEAF / min(label.mean(), 1 - label.mean()), len(label) / 20)
        self.model = HistGradientBoostingClassifier(
            learning_rate=0.05,
            max_iter=300,
            max_features=0.3,
            min_samples_leaf=max(int(leaf), 20),
            early_stopping=bool(np.bincount(label).min() >= CLICKS_PER_LEAF),
            random_state=self.seed,
        )
        self.model.fit(features[is_kept], label)

    def predict(self, features: np.ndarray) -> np.ndarray:
        return expit(self.model.decision_function(features) + np.log(self.kept_share))
