"""The limits on a night's vectors, for faults that neither Delta nor a row-wise expectation would notice."""

import pyarrow.compute as pc

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.tables import VECTORS


def vector_limits(warehouse: Warehouse, files: list[str], count: int, length: int) -> list[Limit]:
    """Return the limits that require the files to hold `count` finite vectors of this `length`."""
    rows = misshapen = not_finite = 0
    for batch in warehouse.batches(VECTORS.only("embedding"), files):
        rows += len(batch)
        embeddings = batch[0]
        lengths = pc.list_value_length(embeddings).fill_null(0)
        misshapen += pc.sum(pc.not_equal(lengths, length)).as_py()
        is_finite = pc.is_finite(pc.list_flatten(embeddings)).fill_null(False)
        not_finite += pc.sum(pc.invert(is_finite), min_count=0).as_py()
    return [
        Limit.exactly("vectors", rows, count),
        Limit.exactly(f"vectors whose length is not {length}", misshapen, 0),
        Limit.exactly("numbers that are not finite", not_finite, 0),
    ]
