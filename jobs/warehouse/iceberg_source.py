"""A user's Iceberg table, as the files of the current snapshot in its newest metadata file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import ValidationError
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, PyArrowFile, PyArrowFileIO, pyarrow_to_schema
from pyiceberg.schema import index_name_by_id
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import FileScanTask, StaticTable

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.warehouse.bucket import storage_of
from gme_pipeline.jobs.warehouse.table_files import TableFile, path_named

# A Hadoop catalog writes v3.metadata.json, and the others 00003-<uuid>.metadata.json.
METADATA_NAME = re.compile(r"v?(\d+)\b.*\.metadata\.json")


def iceberg_files(root: str) -> list[TableFile]:
    io = _FileIO(root)
    newest = _newest_metadata(root)
    with _as_pipeline_error(root):
        metadata = FromInputFile.table_metadata(io.new_input(newest))
        io.original_location = metadata.location.rstrip("/")
        # PyIceberg needs a name for the table and a catalog, though nothing here uses them.
        table = StaticTable(("source",), metadata, newest, io, NoopCatalog("source"))
        return [_IcebergFile(table, io, task) for task in table.scan().plan_files()]


def _newest_metadata(root: str) -> str:
    names = storage_of(root).names(f"{root}/metadata")
    versions = {}
    for name in names:
        if match := METADATA_NAME.fullmatch(name):
            versions[name] = int(match[1])
    highest = max(versions.values(), default=None)
    newest = [name for name, version in versions.items() if version == highest]
    if len(newest) != 1:
        raise PipelineError(
            f"Only its catalog knows the current metadata of the Iceberg table {root}: "
            f"{' and '.join(newest) or 'no file'} could be the newest. Remove the table's orphan files."
        )
    return f"{root}/metadata/{newest[0]}"


@contextmanager
def _as_pipeline_error(root: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, ValidationError, EOFError, FileNotFoundError) as error:
        advice = " Compact the table, which applies them." if "equality deletes" in str(error) else ""
        raise PipelineError(f"The Iceberg table {root} cannot be read: {one_line(error)}.{advice}") from None


class _FileIO(PyArrowFileIO):
    """File access with our own credentials, which finds the files of a table that has been copied or moved."""

    def __init__(self, root: str) -> None:
        super().__init__()
        self.root = root
        self.original_location = root  # where the table was when its metadata, which has absolute paths, was written

    def path_of(self, location: str) -> str:
        if location.startswith(f"{self.original_location}/"):
            location = self.root + location.removeprefix(self.original_location)
        return path_named(self.root, location)

    def new_input(self, location: str) -> PyArrowFile:
        path = self.path_of(location)
        return PyArrowFile(location, storage_of(path).arrow_path(path), storage_of(path).fs)


class _IcebergFile(TableFile):
    def __init__(self, table: StaticTable, io: _FileIO, task: FileScanTask) -> None:
        self.table = table
        self.root = io.root
        self.task = task
        self.path = io.path_of(task.file.file_path)
        self.columns = [field.name for field in table.schema().fields]
        delete_files = sorted(file.file_path for file in task.delete_files)
        self.deletes = fingerprint(delete_files) if delete_files else ""

    def has_old_names(self, schema: pa.Schema) -> bool:
        """Return whether any column in the file's own `schema` has another name, or is gone, in the table.

        Iceberg knows a column by its ID, so a column may be renamed, or dropped and its name given to another.
        """
        if len(self.table.schemas()) == 1:
            return False
        with _as_pipeline_error(self.root):
            written = pyarrow_to_schema(schema, self.table.name_mapping(), downcast_ns_timestamp_to_us=True)
        return not index_name_by_id(written).items() <= index_name_by_id(self.table.schema()).items()

    def read(self) -> pa.RecordBatchReader:
        scan = ArrowScan(self.table.metadata, self.table.io, self.table.schema(), AlwaysTrue())
        with _as_pipeline_error(self.root):
            return scan.to_table([self.task]).to_reader()
