"""The warehouse's paths and file access."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from pyarrow.fs import FileSelector, FileType, LocalFileSystem

from jobs.console import say
from jobs.errors import PipelineError
from schemas.declaration import Table

FORMAT_VERSION = 1
FORMAT_FILE = "format.json"


class Warehouse:
    def __init__(self, root: Path) -> None:
        self.root, self.fs = str(root.resolve()), LocalFileSystem()
        stamp = self.read_text(self.path(FORMAT_FILE))
        if stamp and (found := json.loads(stamp)["format_version"]) > FORMAT_VERSION:
            raise PipelineError(
                f"{self.root} has format version {found}, and this release reads up to {FORMAT_VERSION}. Upgrade it."
            )

    def stamp(self) -> None:
        if not self.exists(self.path(FORMAT_FILE)):
            self.write_text(self.path(FORMAT_FILE), json.dumps({"format_version": FORMAT_VERSION}))

    def path(self, *parts: str) -> str:
        return "/".join((self.root, *parts))

    def partition(self, table: str, ds: str) -> str:
        return self.path(table, f"ds={ds}")

    def days(self, table: str) -> list[str]:
        """Those that the table has a partition for, oldest first."""
        return [name[3:] for name in self.names(self.path(table)) if name.startswith("ds=")]

    def names(self, folder: str) -> list[str]:
        return sorted(each.base_name for each in self.fs.get_file_info(FileSelector(folder, True)))

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file below the folder, by path."""
        found = self.fs.get_file_info(FileSelector(folder, allow_not_found=True, recursive=True))
        return dict(sorted((each.path, each.size) for each in found if each.is_file))

    def parquet_files(self, folder: str) -> list[str]:
        return [path for path in self.sizes(folder) if path.endswith(".parquet")]

    def exists(self, path: str) -> bool:
        return self.fs.get_file_info(path).type != FileType.NotFound

    def is_file(self, path: str) -> bool:
        return self.fs.get_file_info(path).is_file

    def dataset(self, table: Table, files: list[str]) -> pads.Dataset:
        """A column that a file lacks reads as null."""
        return pads.dataset(files, schema=table.arrow_schema, format="parquet", filesystem=self.fs)

    def read(self, table: Table, files: list[str]) -> pa.Table:
        return self.dataset(table, files).to_table()

    def batches(self, table: Table, files: list[str]) -> Iterator[pa.Table]:
        """None is empty."""
        for file in files:
            with pq.ParquetFile(file, filesystem=self.fs) as stored:
                for batch in stored.iter_batches(columns=table.arrow_schema.names):
                    yield pa.Table.from_batches([batch])

    def write(self, table: Table, path: str, batches: Iterable[pa.Table]) -> None:
        self._create_parent(path)
        with pq.ParquetWriter(path, table.arrow_schema, filesystem=self.fs) as writer:
            for batch in batches:
                writer.write_table(batch.select(table.arrow_schema.names).cast(table.arrow_schema))

    def read_text(self, path: str) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError), self.fs.open_input_stream(path) as stream:
            return stream.read().decode()
        return None

    def write_text(self, path: str, text: str) -> None:
        """Readers see the old text or the new."""
        draft = f"{self._create_parent(path)}/.{uuid.uuid4().hex}"
        try:
            with self.fs.open_output_stream(draft) as stream:
                stream.write(text.encode())
            self.fs.move(draft, path)
        finally:
            self.delete(draft)

    def move(self, source: str, target: str) -> None:
        self._create_parent(target)
        self.fs.move(source, target)

    def link(self, source: str, target: str) -> None:
        """A copy that costs nothing where the file system has hard links."""
        try:
            os.link(source, target)
        except OSError:
            self.fs.copy_file(source, target)

    def delete(self, path: str) -> None:
        kind = self.fs.get_file_info(path).type
        if kind != FileType.NotFound:
            (self.fs.delete_dir if kind == FileType.Directory else self.fs.delete_file)(path)

    def lock(self, name: str, wait: bool = True) -> AbstractContextManager:
        """Held until the block ends or the process dies. Raises `filelock.Timeout` rather than not `wait`."""
        lock = FileLock(self.path("_locks", name), is_singleton=True)
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise
        say(f"  waiting for another run, which holds the lock '{name}'")
        return lock.acquire()

    def _create_parent(self, path: str) -> str:
        folder = path.rpartition("/")[0]
        self.fs.create_dir(folder)
        return folder
