"""The helpers that look values up in Arrow's columns, and that spread work over threads."""

import random
import time

import pyarrow as pa
import pytest

from gme_pipeline.jobs.columns import indices_in, left_join
from gme_pipeline.jobs.runtime.threads import MOST_THREADS, map_ahead


@pytest.mark.parametrize(("wanted", "known"), [(0, 0), (0, 50), (50, 0), (5, 300), (300, 5), (60, 60)])
def test_a_look_up_gives_the_first_place_as_a_list_does(wanted, known):
    draw = random.Random(0)
    values = draw.choices([*"abcdefghijklmnopqrstuvwxyz", None], k=wanted)
    among = draw.choices("abcdefghijklmnop", k=known)
    expected = [among.index(value) if value in among else -1 for value in values]
    chunks = pa.chunked_array([among[:3], among[3:]], pa.string())
    assert indices_in(pa.array(values, pa.string()), chunks).tolist() == expected

    table = pa.table({"id": chunks, "place": pa.array(range(known), pa.int64())})
    joined = left_join(pa.table({"value": pa.array(values, pa.string())}), "value", table, "id")
    assert joined["place"].to_pylist() == [None if place < 0 else place for place in expected]


def test_work_ahead_keeps_its_order_and_reads_only_a_few_items_early():
    read = []

    def items():
        for item in range(20):
            read.append(item)
            yield item

    def square_slowly(item):
        time.sleep(0.01 * (item % 3 == 0))
        return item**2

    for done, result in enumerate(map_ahead(square_slowly, items())):
        assert result == done**2 and len(read) <= done + 1 + MOST_THREADS
    assert done == 19
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda item: 1 / item, [1, 0, 2]))
