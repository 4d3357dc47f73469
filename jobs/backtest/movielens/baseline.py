"""Logistic regression: what a user would have without any ID vector."""

import numpy as np
from sklearn.linear_model import LogisticRegression
from torch import Tensor, cat

from gme_core import Rows
from gme_core.ridge import indicators
from gme_pipeline.jobs.backtest.movielens.fold import Fold


def logistic_regression(fold: Fold) -> np.ndarray:
    """Return the test rows' probabilities, from one-hot fields without the movie's ID or its title."""
    data = fold.data
    layout = data.layout
    # A field takes `width` columns of the matrix of attribute codes.
    is_kept_column = [field.name != "title" for field in layout.attributes for _ in range(field.width)]
    fields = [field for field in layout.attributes if field.name != "title"] + list(layout.context)

    def codes(rows: Rows, attributes: Tensor) -> Tensor:
        return cat([attributes[:, is_kept_column][rows.ad], rows.context], dim=1)

    shards = [load() for load in data.shards]
    inputs = indicators(cat([codes(rows, data.ads.attributes) for rows in shards]), fields)
    fitted = LogisticRegression(max_iter=1000).fit(inputs, cat([rows.label for rows in shards]).numpy())
    return fitted.predict_proba(indicators(codes(fold.test, data.ads.attributes[fold.new]), fields))[:, 1]
