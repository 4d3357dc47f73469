"""Vectors as values that ads can share: the closer two point, the more regions they have in common (SimHash)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.content import matrix_of
from gme_pipeline.jobs.frames import named

# Two unrelated vectors share a region 3% of the time, and two at a cosine of 0.7 about 57%.
CUTS, PLANES = 8, 8
SAMPLE_ADS = 10_000


def regions(old: DataFrame, name: str) -> Column:
    """Each of several cuts of the space by random planes, through the old ads' mean, gives one."""
    known = old.where(named(name).isNotNull())
    sample = known.orderBy(F.xxhash64("ad_id")).limit(SAMPLE_ADS).select(named(name)).toArrow()
    if not len(sample):
        return F.array().cast("array<string>")
    width = len(sample[0][0])
    center, planes = (
        matrix_of(sample, name, width).mean(0),
        np.random.default_rng(0).normal(size=(width, CUTS * PLANES)),
    )

    def numbered(vectors: pa.Array) -> pa.Array:
        sides = (matrix_of(pa.table({name: vectors}), name, width) - center) @ planes > 0
        numbers = np.arange(CUTS) * 2**PLANES + sides.reshape(-1, CUTS, PLANES) @ 2 ** np.arange(PLANES)
        labels = pc.binary_join_element_wise("region ", pa.array(numbers.ravel()).cast(pa.string()), "")
        return pa.ListArray.from_arrays(np.arange(len(sides) + 1, dtype=np.int32) * CUTS, labels)

    return F.when(named(name).isNotNull(), F.arrow_udf(numbered, "array<string>", F.ArrowUDFType.SCALAR)(named(name)))
