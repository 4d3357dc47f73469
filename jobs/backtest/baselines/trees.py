"""Gradient-boosted trees. Their settings were chosen on the public logs, on the days before the evaluated ones."""

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy.special import expit

NON_CLICKS_PER_CLICK = 10  # at most so many are trained on
# A leaf needs many clicks, or the trees follow noise.
CLICKS_PER_LEAF = 100
MOST_TREES = 300
PATIENCE = 10  # training stops after this many trees that do not improve the validation loss
FOLDS = 5  # the ads of one of these folds are held out to choose the number of trees
SETTINGS = {"objective": "binary", "learning_rate": 0.05, "feature_fraction_bynode": 0.3, "verbose": -1}
REPEATABLE = {"deterministic": True, "force_row_wise": True}
# LightGBM is many times slower once its threads must share cores, as they would with Spark's.
THREADS = max(pa.cpu_count() // 2, 1)


class Trees:
    """Boosted trees that correct a starting logit, which is given for each row."""

    def __init__(self, features: np.ndarray, label: np.ndarray, ad: np.ndarray, start: np.ndarray, seed: int) -> None:
        """Learn from every click and a sample of the non-clicks, which is as good as all of them and far quicker.

        `ad` identifies each row's ad.
        """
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
        # Validation holds out whole ads. An ad's features give away which ad it is, so trees that memorize its click
        # rate would look good on other rows of the same ad, and then fail on new ads.
        ad_number, _ = pd.factorize(ad[kept])
        is_validating = ad_number % FOLDS == 1
        if not is_validating.any():
            return
        # Dropping non-clicks raises the odds by 1 / kept_share. The start is raised alike, so that the trees learn a
        # correction that holds for all rows.
        training, validation, all_rows = (
            lightgbm.Dataset(features[rows], label[rows], init_score=start[rows] - np.log(kept_share))
            for rows in (kept[~is_validating], kept[is_validating], kept)
        )
        options = {"min_data_in_leaf": max(int(rows_per_leaf), 20), "seed": seed, "num_threads": THREADS}
        options = SETTINGS | REPEATABLE | options
        stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
        trial = lightgbm.train(options, training, MOST_TREES, valid_sets=[validation], callbacks=[stopping])
        self.model = lightgbm.train(options, all_rows, trial.best_iteration)

    def predict(self, features: np.ndarray, start: np.ndarray | float) -> np.ndarray:
        correction = self.model.predict(features, raw_score=True, num_threads=THREADS) if self.model else 0
        return expit(start + np.asarray(correction))
