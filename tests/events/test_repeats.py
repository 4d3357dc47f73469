"""Telling new events from repeated rows, on synthetic files whose truth is known."""

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as pads
import pytest

from gme_pipeline.jobs.steps.refresh.repeats import new_events

SCHEMA = pa.schema([(name, pa.int64()) for name in ("_source", "_event", "event_time", "label")])


def log(rows, seconds, ads, resolution=1, seed=0):
    random = np.random.default_rng(seed)
    time, ad = np.sort(random.integers(seconds, size=rows)) // resolution, random.integers(ads, size=rows)
    return pd.DataFrame({"_event": time * ads + ad, "event_time": time, "label": 0})


def counted_after(*refreshes):
    """Each refresh has its files by number; None stands for rows with IDs."""
    counted = SCHEMA.empty_table()
    for files in refreshes:
        parts = [pa.Table.from_pandas(rows.assign(_source=source), SCHEMA) for source, rows in files.items()]
        with duckdb.connect() as connection:
            connection.register("rows", pa.concat_tables(parts))
            connection.execute("CREATE VIEW parsed AS SELECT *, NULL AS _problem FROM rows")
            new = new_events(connection, pads.dataset(counted), pads.dataset(counted)).read_all()
        counted = pa.concat_tables([counted, new.select(SCHEMA.names).cast(SCHEMA)])
    return sorted(counted["_event"].to_pylist())


@pytest.mark.parametrize(("ads", "resolution"), [(300, 3600), (3, 3600), (2, 1)])
def test_rows_of_different_files_that_are_equal_by_chance_all_count(ads, resolution):
    rows = log(3000, 3600, ads, resolution)
    files = dict([*rows.groupby(np.random.default_rng(0).integers(20, size=len(rows)))])
    batches = [{number: files[number] for number in range(start, start + 5)} for start in range(0, 20, 5)]
    assert rows._event.duplicated().mean() > 0.15 and counted_after(*batches) == sorted(rows._event)


@pytest.mark.parametrize(
    "refreshes",
    [
        [{1: (0, 500)}, {1: (0, 900)}],  # grows
        [{1: (0, 900), 2: (0, 900), 3: (0, 900)}],
        [{1: (0, 500)}, {2: (400, 900)}],
        [{1: (0, 500), 2: (400, 900)}],
        [{1: (0, 300), 2: (300, 600)}, {3: (0, 900)}],  # merged
        [{1: (0, 900)}, {2: (100, 103)}],
        [{1: (0, 500)}, {1: (0, 700), 2: (0, 700)}, {2: (0, 900)}],
    ],
)
def test_rows_that_come_again_count_once(refreshes):
    rows = log(900, 600, 20)
    given = [{number: rows[start:end] for number, (start, end) in files.items()} for files in refreshes]
    assert counted_after(*given) == sorted(rows._event)


def test_an_id_counts_once_whatever_its_time():
    rows = log(50, 600, 1).assign(_event=range(50))
    retried = pd.concat([rows, rows]).assign(event_time=10**6)
    assert counted_after({None: rows[:30]}, {None: retried}) == [*range(50)]
