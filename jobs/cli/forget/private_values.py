"""Finding the values that nobody but the users to be erased has, such as an e-mail address or a device ID."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.cli.forget.features import Identity
from gme_pipeline.jobs.cli.forget.traces import USER_ID, Traces
from gme_pipeline.jobs.warehouse.day_files import REPLACED
from gme_pipeline.jobs.warehouse.models import EXPORTS
from gme_pipeline.jobs.warehouse.states import PUBLISHED
from gme_pipeline.schemas.tables import IMPRESSIONS, USERS, WARMUP

# The warehouse's folders whose files may have a user's ID beside other values of that user.
FOLDERS = IMPRESSIONS.name, REPLACED, USERS.name, WARMUP.name, PUBLISHED, EXPORTS


def private_values(traces: Traces, features: dict[str, Identity]) -> dict[str, set[str]]:
    """Return, by feature name, the values that are in the erased users' stored rows and in no other row.

    One pass collects the users' values, and a second strikes out those of other rows. Each pass holds one batch at a
    time.
    """
    warehouse = traces.warehouse
    files = [path for folder in FOLDERS for path in warehouse.parquet_files(warehouse.path(folder))]
    text_features = [name for name, identity in features.items() if identity.type != "number"]
    values = defaultdict[Identity, set[str]](set)  # by identity, so that a renamed feature has one set of values
    for path in files:
        # The IDs alone are far quicker to read, and most files hold none of these users.
        if any(pc.any(traces.is_theirs(ids)).as_py() for ids in _batches(traces, path, names=[])):
            for rows in _batches(traces, path, text_features):
                for name, column in _distinct_texts(rows.filter(traces.is_theirs(rows)), text_features):
                    values[features[name]].update(column.to_pylist())
    for path in files:
        undecided = [name for name in text_features if values[features[name]] and name not in traces.id_fields]
        if not undecided:
            continue
        for rows in _batches(traces, path, undecided):
            for name, column in _distinct_texts(rows.filter(pc.invert(traces.is_theirs(rows))), undecided):
                candidates = pa.array(values[features[name]], column.type)
                values[features[name]].difference_update(column.filter(pc.is_in(column, candidates)).to_pylist())
    return {name: values[identity] for name, identity in features.items() if values[identity]}


def _batches(traces: Traces, path: str, names: Collection[str]) -> Iterator[pa.Table]:
    """Yield the file's columns of user IDs and those of the `names` that it has. Without IDs, yield nothing."""
    with suppress(FileNotFoundError), traces.warehouse.parquet(path) as file:  # a refresh may have replaced it
        stored_columns = {*file.schema_arrow.names}
        if id_columns := stored_columns & {*traces.id_fields, USER_ID}:
            columns = sorted(id_columns | stored_columns.intersection(names))
            yield from map(pa.table, file.iter_batches(columns=columns))


def _distinct_texts(rows: pa.Table, names: Collection[str]) -> Iterator[tuple[str, pa.Array]]:
    """Yield the distinct values of each of these columns that holds texts or lists of texts."""
    for name in {*rows.column_names}.intersection(names):
        column = pc.list_flatten(rows[name]) if pa.types.is_list(rows[name].type) else rows[name]
        if pa.types.is_string(column.type):
            yield name, column.unique().drop_null()
