"""`gme show`: list, describe or query the warehouse's tables in DuckDB."""

import difflib

import duckdb
import pyarrow as pa
import pyarrow.dataset as pads

from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.current import Current
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.weights import WeightsTable
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, CURRENT, TABLES, WEIGHTS

# A view is named after the last part of its table's path, such as `warmup` for `samples/warmup`.
VIEWS = {table.name.rpartition("/")[2]: table for table in TABLES}
# The most that is printed of each.
SAMPLE_ROWS = 5
PARTITIONS = 7
QUERY_ROWS = 1000
LIST_ITEMS = 10


def show_tables(settings: Settings, name: str | None, ds: str | None, sql: str | None) -> None:
    """Run the query `sql`, or else describe the table `name`, or else list all tables. `ds` picks one partition."""
    view = name and name.rstrip("/").rpartition("/")[2]
    if view and view not in VIEWS:
        nearest = difflib.get_close_matches(view, VIEWS, n=1, cutoff=0)[0]
        raise PipelineError(f"There is no table '{name}'; did you mean '{nearest}'?")
    warehouse = Warehouse(settings.warehouse)
    with duck.connect() as connection:
        connection.execute("SET TimeZone = ?", [settings.timezone])
        wanted = VIEWS if sql or not view else [view]
        present = [candidate for candidate in wanted if _register_view(connection, warehouse, candidate, ds)]
        if sql:
            _print_query(connection, sql)
        elif not view:
            _print_overview(connection, present)
        elif present:
            _print_description(connection, view)
        else:
            raise PipelineError(f"{warehouse.root} has no {view} table{f' for {ds}' if ds else ''}.")


def _register_view(connection: duckdb.DuckDBPyConnection, warehouse: Warehouse, view: str, ds: str | None) -> bool:
    """Make the table, or its partition `ds`, a view of the connection, and return whether it exists."""
    table = VIEWS[view]
    if table is AD_EMBEDDINGS:
        store = FeatureStore(warehouse)
        connection.register(view, store.read(ds) if ds else store.dataset())
        return True
    if table in (CURRENT, WEIGHTS):
        delta_table = Current(warehouse) if table is CURRENT else WeightsTable(warehouse)
        connection.register(view, delta_table.dataset())
        return True
    folder = warehouse.partition(table.name, ds) if ds else warehouse.path(table.name)
    files = warehouse.parquet_files(folder)
    if files:
        schemas = (warehouse.parquet(file).schema_arrow.remove_metadata() for file in files)
        schema = pa.unify_schemas([*schemas], promote_options="permissive").append(pa.field("ds", pa.string()))
        # The column `ds` is not in the files, but in their paths: `.../ds=2024-03-05/...`.
        days = [file.rpartition("/ds=")[2][:10] for file in files]
        partition_conditions = [pads.field("ds") == day for day in days]
        connection.register(view, warehouse.files_as(schema, files, partition_conditions))
    return bool(files)


def _print_overview(connection: duckdb.DuckDBPyConnection, present: list[str]) -> None:
    counts = {view: connection.table(view).count("*").fetchall()[0][0] for view in present}
    rows = [(view, counts.get(view, 0), table.row) for view, table in VIEWS.items()]
    print_table(["table", "rows", "one row per"], rows)


def _print_query(connection: duckdb.DuckDBPyConnection, sql: str) -> None:
    try:
        result = connection.sql(sql)
        if result is not None:
            rows = result.limit(QUERY_ROWS + 1).fetchall()
            print_table(result.columns, rows[:QUERY_ROWS])
            if len(rows) > QUERY_ROWS:
                print(f"Only the first {QUERY_ROWS:,} rows are shown. For all, use COPY (...) TO 'file.csv'.")
    except duckdb.Error as error:
        raise PipelineError(f"The query failed. {error}") from None


def _print_description(connection: duckdb.DuckDBPyConnection, view: str) -> None:
    table = VIEWS[view]
    rows = connection.table(view)
    meanings = {column.name: column.meaning for column in table.columns} | {"ds": "The partition."}
    partition = "ds" if "ds" in rows.columns else "'all'"  # in SQL, so that a table without `ds` is one partition
    counts = rows.aggregate(f"{partition} AS ds, count(*)").order("ds DESC").fetchall()
    where = f" in {len(counts)} partitions" if partition == "ds" else ""
    print(f"{table.name}: one row per {table.row}. {sum(count for _, count in counts):,} rows{where}.")
    columns = zip(rows.columns, rows.types, strict=True)
    print_table(["column", "type", "meaning"], [(name, kind, meanings.get(name)) for name, kind in columns])
    print_table(["ds", "rows"], counts[:PARTITIONS])
    if counts:
        newest_partition, _ = counts[0]
        sample = connection.execute(f"FROM {view} WHERE {partition} = ? LIMIT {SAMPLE_ROWS}", [newest_partition])
        print_table(rows.columns, [[*map(_shorten_list, row)] for row in sample.fetchall()])


def _shorten_list(cell: object) -> object:
    return [*cell[:LIST_ITEMS], "..."] if isinstance(cell, list) and len(cell) > LIST_ITEMS else cell
