"""Cutting a number into quantile buckets."""

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from jobs.spark import named

BUCKETS = 10
SAMPLE_ROWS = 100_000


def bucket_edges(rows: DataFrame, name: str, key: str) -> list[float]:
    """Each bucket's lower end, the first being minus infinity. None at all if the column is empty.

    The quantiles are those of a sample fixed by the column `key`: Spark's approximate ones would depend
    on how the rows are partitioned.
    """
    known = rows.where(named(name).isNotNull())
    sample = known.orderBy(F.xxhash64(key), named(name)).limit(SAMPLE_ROWS).select(named(name)).toArrow()
    values = sample[0].to_numpy()
    if not len(values):
        return []
    edges = np.quantile(values, np.arange(1, BUCKETS) / BUCKETS, method="higher")
    if (edges == values.min()).any() and (larger := values[values > values.min()]).size:
        edges = np.append(edges, larger.min())  # a mostly zero column still tells zero from the rest
    return [-np.inf, *np.unique(edges[edges > values.min()]).tolist()]
