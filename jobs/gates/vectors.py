"""What a night's vectors must be. Neither Delta nor a row-wise expectation would notice."""

import pyarrow.compute as pc

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas.tables import VECTORS


def vector_limits(warehouse: Warehouse, files: list[str], count: int, length: int) -> list[Limit]:
    rows = misshapen = not_finite = 0
    for batch in warehouse.batches(VECTORS.only("embedding"), files):
        rows += len(batch)
        misshapen += pc.sum(pc.not_equal(pc.list_value_length(batch[0]).fill_null(0), length)).as_py()
        not_finite += pc.sum(pc.invert(pc.is_finite(pc.list_flatten(batch[0])).fill_null(False)), min_count=0).as_py()
    return [
        Limit.exactly("vectors", rows, count),
        Limit.exactly(f"vectors whose length is not {length}", misshapen, 0),
        Limit.exactly("numbers that are not finite", not_finite, 0),
    ]
