"""An object store as `Storage`. Every change first checks that this process still holds its leases.

A lease is a lock that expires, so that another process can take over from one that has died or stalled.
"""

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
    """Return the storage that holds a path: a bucket for an address such as `s3://name/key`, or else the disk."""
    if not is_address(path):
        return Disk()
    scheme, name, _ = parts_of(path)
    return _cached_bucket(scheme, name)


class Bucket(Storage):
    def __init__(self, scheme: str, name: str) -> None:
        self.prefix = f"{scheme}://"
        self.process_suffix = f"~{uuid.uuid4().hex[:12]}"
        options = objects.options(self.prefix + name)
        if scheme == "s3":
            retries = fs.AwsStandardS3RetryStrategy(objects.RETRIES)
            location = {"region": options["region"], "endpoint_override": options.get("endpoint")}
            self.fs = fs.S3FileSystem(**location, retry_strategy=retries, request_timeout=60, connect_timeout=10)
        elif scheme == "gs":
            self.fs = fs.GcsFileSystem(retry_time_limit=objects.BACKOFF["max_backoff"])
        else:
            account_key = os.environ.get("AZURE_STORAGE_ACCOUNT_KEY")
            self.fs = fs.AzureFileSystem(options["account_name"], account_key=account_key)

    def require_leases(self) -> None:
        leases.require_held()

    def lease(self, path: str, wait: bool) -> AbstractContextManager:
        return leases.take(path, wait)

    def exists(self, path: str) -> bool:
        """Return whether an object is at or below the path.

        Asking for the folder would not do: some stores list one for a while after its last object has gone.
        """
        return bool(objects.object_info(path) or any(objects.list_objects(path)))

    def read_text(self, path: str) -> str | None:
        found = objects.read(path)
        if not found:
            return None
        content, _ = found
        return content.decode()

    def write_text(self, path: str, text: str) -> None:
        """Replace the object with a conditional write.

        Its version is read before the leases are checked. So if this process stalls after the check, and another writes
        the object meanwhile, our write fails.
        """
        for _ in range(objects.RETRIES):  # a file that no lock guards may be written by two at once
            current_object = objects.object_info(path)
            self.require_leases()
            expected = objects.version_in(current_object) if current_object else None
            if objects.compare_and_swap(path, text.encode(), expected):
                return
        raise ConnectionError(f"{path} keeps changing, or its store does not take conditional writes.")

    def write_first(self, path: str, text: str) -> None:
        """Create the object, and raise `LeaseLost` if the lease's next owner has already created it with `fence`."""
        self.require_leases()
        if not objects.compare_and_swap(path, text.encode(), expected=None):
            raise leases.LeaseLost(f"This run stood still for so long that another has taken over {path}.")

    def fence(self, path: str, text: str) -> None:
        """Create the object unless it exists, so that a stalled process's `write_first` of it fails."""
        self.require_leases()
        objects.compare_and_swap(path, text.encode(), expected=None)

    def create(self, path: str) -> pa.NativeFile:
        self.require_leases()
        return self.fs.open_output_stream(self.arrow_path(path), compression=None)

    def copy(self, source: str, target: str) -> None:
        self.require_leases()
        self.fs.copy_file(self.arrow_path(source), self.arrow_path(target))

    install_copy = copy  # an object appears whole or not at all, so it needs no temporary name

    def install(self, source: str, target: str) -> None:
        """Copy a file or folder over `target`. A folder's JSON files come last, since they mark it as complete."""
        if objects.object_info(source):
            self.copy(source, target)
            return
        suffixes = {path.removeprefix(source) for path in self.sizes(source)}
        if not suffixes:
            raise FileNotFoundError(source)
        stale = self.sizes(target).keys() - {target + suffix for suffix in suffixes}
        json_suffixes = {suffix for suffix in suffixes if suffix.endswith(".json")}
        with ThreadPoolExecutor(COPIES_AT_ONCE) as pool:
            list(pool.map(self.delete, stale))
            for group in (suffixes - json_suffixes, json_suffixes):
                list(pool.map(lambda suffix: self.copy(source + suffix, target + suffix), group))

    def delete(self, path: str) -> None:
        kind = self.fs.get_file_info(self.arrow_path(path)).type
        self.require_leases()
        if kind == fs.FileType.File:
            objects.delete(path)
        elif kind == fs.FileType.Directory:  # Arrow also deletes the marks that Hadoop leaves for folders
            with suppress(FileNotFoundError):
                self.fs.delete_dir(self.arrow_path(path))

    @contextmanager
    def on_disk(self, folder: str, *only: str, changing: bool = False) -> Iterator[Path]:
        """Download the folder, or `only` these files of it, to a temporary one. With `changing`, upload that after."""
        with tempfile.TemporaryDirectory(prefix="gme-") as local_folder:
            paths = filter(self.exists, (f"{folder}/{name}" for name in only)) if only else self.sizes(folder)
            for path in paths:
                transfer(path, local_folder + path.removeprefix(folder))
            yield Path(local_folder)
            if changing:
                for path in Disk().sizes(local_folder):
                    transfer(path, folder + path.removeprefix(local_folder))


def transfer(source: str, target: str) -> None:
    """Copy a file from any store to any other."""
    with storage_of(source).open(source) as stream, storage_of(target).create(target) as out:
        shutil.copyfileobj(stream, out, BLOCK_BYTES)


_cached_bucket = cache(Bucket)
