"""What the readers of a user's Delta or Iceberg table say about each data file of its snapshot."""

import re
from abc import ABC, abstractmethod
from pathlib import Path

import pyarrow as pa

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.addresses import address_in, is_address

# How Hadoop's URIs begin for a local file, and for one in Azure: abfss://container@account.
LOCAL_URI = "^file:/+"
AZURE_URI = "^abfss?://([^@]+)@[^/]+"


class TableFile(ABC):
    path: str
    deletes: str  # a digest of the deletion vector or delete files that apply to it, if any do
    columns: list[str]  # the table's columns, some of which the file may lack

    @abstractmethod
    def read(self) -> pa.RecordBatchReader:
        """Return the rows that are not deleted, with the table's columns."""

    def has_old_names(self, schema: pa.Schema) -> bool:
        """Return whether the names in the file's own `schema` now mean other columns."""
        return False


def from_hadoop_uri(uri: str) -> str:
    """Return our path or address for a file that Hadoop names by this URI."""
    return re.sub(AZURE_URI, r"az://\1", re.sub(LOCAL_URI, "/", uri))


def path_named(table: str, location: str) -> str:
    """Return our path or address for an absolute location in the metadata of the table at `table`."""
    path = from_hadoop_uri(location)
    try:
        address = None if path.startswith("/") else address_in(path)
    except ValueError as error:
        raise PipelineError(f"The table {table} has the file {location}: {error}.") from None
    if not address and is_address(table):
        raise PipelineError(f"The table {table} is in a bucket, but has the local file {location}.")
    return address or str(Path(path).resolve())
