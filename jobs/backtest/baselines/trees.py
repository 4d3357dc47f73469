"""Gradient-boosted trees. Their settings were chosen on the public logs, on the days before the evaluated ones."""

import numpy as np
import pyarrow as pa
from scipy.special import expit

NON_CLICKS_PER_CLICK = 10  # at most so many are trained on
# A leaf needs many clicks, or the trees follow noise.
CLICKS_PER_LEAF = 100
MOST_TREES = 300
PATIENCE = 10  # training stops after this many trees that do not improve the validation loss
VALIDATION_SHARE = 0.1
SETTINGS = {"objective": "binary", "learning_rate": 0.05, "feature_fraction_bynode": 0.3, "verbose": -1}
REPEATABLE = {"deterministic": True, "force_row_wise": True}
# LightGBM is many times slower once its threads must share cores, as they would with Spark's.
THREADS = max(pa.cpu_count() // 2, 1)


class Trees:
    """Boosted trees that correct a starting logit, which is given for each row."""

    def __init__(self, features: np.ndarray, label: np.ndarray, start: np.ndarray, seed: int) -> None:
        """Learn from every click and a sample of the non-clicks, which is as good as all of them and far quicker."""
        import lightgbm  # after PyTorch, whose OpenMP library it then shares

        self.model = None
        clicks = int(label.sum())
        if not 0 < clicks < len(label):
            return
        random = np.random.default_rng(seed)
        kept_share = min(NON_CLICKS_PER_CLICK * clicks / (len(label) - clicks), 1)
        kept = np.flatnonzero((label == 1) | (random.random(len(label)) < kept_share))
        rate = clicks / len(kept)
        minority_rate = max(min(rate, 1 - rate), 1 / len(kept))
        rows_per_leaf = min(CLICKS_PER_LEAF / minority_rate, len(kept) / 20)  # a small log still has room for 20 leaves
        is_validating = np.arange(len(kept)) % round(1 / VALIDATION_SHARE) == 1
        # Dropping non-clicks raises the odds by 1 / kept_share. The start is raised alike, so that the trees learn a
        # correction that holds for all rows.
        training, validation = (
            lightgbm.Dataset(features[rows], label[rows], init_score=start[rows] - np.log(kept_share))
            for rows in (kept[~is_validating], kept[is_validating])
        )
        options = {"min_data_in_leaf": max(int(rows_per_leaf), 20), "seed": seed, "num_threads": THREADS}
        self.model = lightgbm.train(
            SETTINGS | REPEATABLE | options,
            training,
            MOST_TREES,
            valid_sets=[validation],
            callbacks=[lightgbm.early_stopping(PATIENCE, verbose=False)],
        )

    def predict(self, features: np.ndarray, start: np.ndarray | float) -> np.ndarray:
        correction = self.model.predict(features, raw_score=True, num_threads=THREADS) if self.model else 0
        return expit(start + np.asarray(correction))
