"""`gme show`."""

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

VIEWS = {table.name.rpartition("/")[2]: table for table in TABLES}
SAMPLE_ROWS, PARTITIONS, QUERY_ROWS, LIST_ITEMS = 5, 7, 1000, 10


def show_tables(settings: Settings, name: str | None, ds: str | None, sql: str | None) -> None:
    view = name and name.rstrip("/").rpartition("/")[2]
    if view and view not in VIEWS:
        nearest = difflib.get_close_matches(view, VIEWS, n=1, cutoff=0)[0]
        raise PipelineError(f"There is no table '{name}'; did you mean '{nearest}'?")
    warehouse = Warehouse(settings.warehouse)
    with duck.connect() as connection:
        connection.execute("SET TimeZone = ?", [settings.timezone])
        present = [each for each in (VIEWS if sql or not view else [view]) if _open(connection, warehouse, each, ds)]
        if sql:
            _query(connection, sql)
        elif not view:
            counts = {each: connection.table(each).count("*").fetchall()[0][0] for each in present}
            print_table(["table", "rows", "one row per"], [(n, counts.get(n, 0), t.row) for n, t in VIEWS.items()])
        elif present:
            _describe(connection, view)
        else:
            raise PipelineError(f"{warehouse.root} has no {view} table{f' for {ds}' if ds else ''}.")


def _open(connection: duckdb.DuckDBPyConnection, warehouse: Warehouse, view: str, ds: str | None) -> bool:
    table = VIEWS[view]
    if table is AD_EMBEDDINGS:
        store = FeatureStore(warehouse)
        connection.register(view, store.read(ds) if ds else store.dataset())
        return True
    if table in (CURRENT, WEIGHTS):
        connection.register(view, (Current if table is CURRENT else WeightsTable)(warehouse).dataset())
        return True
    if files := warehouse.parquet_files(warehouse.partition(table.name, ds) if ds else warehouse.path(table.name)):
        schemas = (warehouse.parquet(file).schema_arrow.remove_metadata() for file in files)
        schema = pa.unify_schemas([*schemas], promote_options="permissive").append(pa.field("ds", pa.string()))
        days = [pads.field("ds") == file.rpartition("/ds=")[2][:10] for file in files]
        connection.register(view, warehouse.files_as(schema, files, days))
    return bool(files)


def _query(connection: duckdb.DuckDBPyConnection, sql: str) -> None:
    try:
        if (result := connection.sql(sql)) is not None:
            rows = result.limit(QUERY_ROWS + 1).fetchall()
            print_table(result.columns, rows[:QUERY_ROWS])
            if len(rows) > QUERY_ROWS:
                print(f"Only the first {QUERY_ROWS:,} rows are shown. For all, use COPY (...) TO 'file.csv'.")
    except duckdb.Error as error:
        raise PipelineError(f"The query failed. {error}") from None


def _describe(connection: duckdb.DuckDBPyConnection, view: str) -> None:
    table, rows = VIEWS[view], connection.table(view)
    meanings = {column.name: column.meaning for column in table.columns} | {"ds": "The partition."}
    partition = "ds" if "ds" in rows.columns else "'all'"
    counts = rows.aggregate(f"{partition} AS ds, count(*)").order("ds DESC").fetchall()
    where = f" in {len(counts)} partitions" * (partition == "ds")
    print(f"{table.name}: one row per {table.row}. {sum(n for _, n in counts):,} rows{where}.")
    columns = zip(rows.columns, rows.types, strict=True)
    print_table(["column", "type", "meaning"], [(name, kind, meanings.get(name)) for name, kind in columns])
    print_table(["ds", "rows"], counts[:PARTITIONS])
    if counts:
        sample = connection.execute(f"FROM {view} WHERE {partition} = ? LIMIT {SAMPLE_ROWS}", [counts[0][0]])
        print_table(rows.columns, [[*map(_shortened, row)] for row in sample.fetchall()])


def _shortened(cell: object) -> object:
    return [*cell[:LIST_ITEMS], "..."] if isinstance(cell, list) and len(cell) > LIST_ITEMS else cell
