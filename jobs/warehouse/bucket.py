"""An object store as `Storage`. Every change first makes sure of this process's leases."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from gme_pipeline.jobs.warehouse import leases, objects
from gme_pipeline.jobs.warehouse.storage import Disk, Storage
from gme_pipeline.schemas.addresses import is_address, parts_of

COPIES_AT_ONCE = 16
BLOCK_BYTES = 8 * 2**20


def storage_of(path: str) -> Storage:
    return _bucket(*parts_of(path)[:2]) if is_address(path) else Disk()


class Bucket(Storage):
    def __init__(self, scheme: str, name: str) -> None:
        self.prefix, self.holder = f"{scheme}://", f"~{uuid.uuid4().hex[:12]}"
        given, env = objects.options(self.prefix + name), os.environ
        if scheme == "s3":
            retries = fs.AwsStandardS3RetryStrategy(objects.RETRIES)
            place = {"region": given["region"], "endpoint_override": given.get("endpoint")}
            self.fs = fs.S3FileSystem(**place, retry_strategy=retries, request_timeout=60, connect_timeout=10)
        elif scheme == "gs":
            self.fs = fs.GcsFileSystem(retry_time_limit=objects.BACKOFF["max_backoff"])
        else:
            self.fs = fs.AzureFileSystem(given["account_name"], account_key=env.get("AZURE_STORAGE_ACCOUNT_KEY"))

    def require_turn(self) -> None:
        leases.require_held()

    def lease(self, path: str, wait: bool) -> AbstractContextManager:
        return leases.take(path, wait)

    def exists(self, path: str) -> bool:
        """Some stores list a folder for a while after its last object has gone."""
        return bool(objects.object_info(path) or any(objects.list_objects(path)))

    def read_text(self, path: str) -> str | None:
        return found[0].decode() if (found := objects.read(path)) else None

    def write_text(self, path: str, text: str) -> None:
        """The look comes before the check, so the write of a holder that stalls after it fails if another's came."""
        for _ in range(objects.RETRIES):  # a file that no lock guards may be written by two at once
            found = objects.object_info(path)
            self.require_turn()
            if objects.swap(path, text.encode(), objects.version_in(found) if found else None):
                return
        raise ConnectionError(f"{path} keeps changing, or its store does not take conditional writes.")

    def write_first(self, path: str, text: str) -> None:
        self.require_turn()
        if not objects.swap(path, text.encode(), None):
            raise leases.LeaseLost(f"This run stood still for so long that another has taken over {path}.")

    def fence(self, path: str, text: str) -> None:
        self.require_turn()
        objects.swap(path, text.encode(), None)

    def create(self, path: str) -> pa.NativeFile:
        self.require_turn()
        return self.fs.open_output_stream(self.inner(path), compression=None)

    def copy(self, source: str, target: str) -> None:
        self.require_turn()
        self.fs.copy_file(self.inner(source), self.inner(target))

    install_copy = copy

    def install(self, source: str, target: str) -> None:
        """A folder's JSON files come last, since they tell that it is whole."""
        if objects.object_info(source):
            return self.copy(source, target)
        if not (names := {path.removeprefix(source) for path in self.sizes(source)}):
            raise FileNotFoundError(source)
        stale = self.sizes(target).keys() - {target + name for name in names}
        records = {name for name in names if name.endswith(".json")}
        with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
            list(pool.map(self.delete, stale))
            for group in (names - records, records):
                list(pool.map(lambda name: self.copy(source + name, target + name), group))
        return None

    def delete(self, path: str) -> None:
        kind = self.fs.get_file_info(self.inner(path)).type
        self.require_turn()
        if kind == fs.FileType.File:
            objects.delete(path)
        elif kind == fs.FileType.Directory:  # Arrow also deletes the marks that Hadoop leaves for folders
            with suppress(FileNotFoundError):
                self.fs.delete_dir(self.inner(path))

    @contextmanager
    def on_disk(self, folder: str, *only: str, changing: bool = False) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="gme-") as name:
            paths = filter(self.exists, (f"{folder}/{each}" for each in only)) if only else self.sizes(folder)
            for path in paths:
                transfer(path, name + path.removeprefix(folder))
            yield Path(name)
            for path in Disk().sizes(name) if changing else ():
                transfer(path, folder + path.removeprefix(name))


def transfer(source: str, target: str) -> None:
    """Copies a file from any store to any other."""
    with storage_of(source).open(source) as stream, storage_of(target).create(target) as out:
        shutil.copyfileobj(stream, out, BLOCK_BYTES)


_bucket = cache(Bucket)
