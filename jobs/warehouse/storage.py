"""The storage interface, and its implementation on a disk.

`Storage` asks for nothing that a bucket lacks: no rename, link, `flock` or empty folder.
"""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem
from pydantic import TypeAdapter

from gme_pipeline.jobs.console import say

Parsed = TypeVar("Parsed")


class Storage(ABC):
    """A file store. Arrow does the listing, reading and deleting, and a subclass adds ways to change a file safely."""

    fs: FileSystem
    prefix = ""  # the scheme that our paths start with, and Arrow's paths lack
    process_suffix = ""  # tells this process's staged work from that of a process that may only be paused

    @abstractmethod
    def write_text(self, path: str, text: str) -> None:
        """Write the file atomically, so that readers see either the old text or the new."""

    @abstractmethod
    def install(self, source: str, target: str) -> None:
        """Replace `target` with the file or folder `source`, which may vanish. If cut short, it can be repeated."""

    @abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Copy a file that never changes, so that a hard link will do."""

    @abstractmethod
    def lease(self, path: str, wait: bool) -> AbstractContextManager:
        """Take a lock that is held until the block ends or its owner dies.

        If another process has it, wait, or without `wait` raise `TimeoutError`.
        """

    def require_leases(self) -> None:  # noqa: B027
        """Raise if a lease of this process has passed to another process, which never happens on a disk."""

    def write_first(self, path: str, text: str) -> None:
        """Write a new file, and fail if a later owner of the lease has called `fence` on it."""
        self.write_text(path, text)

    def fence(self, path: str, text: str) -> None:  # noqa: B027
        """Create the file with `text` unless it exists, so that a stalled earlier owner's `write_first` fails.

        On a disk this does nothing, since a lock never leaves a live process.
        """

    def sync(self, path: str) -> None:  # noqa: B027
        """Make the file, or all below the folder, survive a power cut. In a bucket, every finished write does."""

    def move(self, draft: str, target: str) -> None:
        """Make a finished file or folder durable, and replace `target` with it."""
        self.sync(draft)
        self.install(draft, target)
        self.delete(draft)

    def install_copy(self, source: str, target: str) -> None:
        """Copy a file so that readers never see a part of it at `target`."""
        draft = _hidden_path_beside(target)
        self.copy(source, draft)
        self.move(draft, target)

    @contextmanager
    def on_disk(self, folder: str, *only: str, changing: bool = False) -> Iterator[Path]:
        """Yield a local folder with this folder's files, or `only` those, for a library that needs a disk.

        With `changing`, the files that the block writes there are stored too.
        """
        yield Path(folder)

    def arrow_path(self, path: str) -> str:
        """Return the path as Arrow's file system takes it, without a scheme."""
        return path.removeprefix(self.prefix)

    def names(self, folder: str) -> list[str]:
        """Return the sorted names of the files and folders directly in the folder, which may be absent."""
        entries = self.fs.get_file_info(FileSelector(self.arrow_path(folder), allow_not_found=True))
        return sorted({entry.base_name for entry in entries})

    def size(self, path: str) -> int:
        return self.fs.get_file_info(self.arrow_path(path)).size

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of every file below the folder, by path."""
        entries = self.fs.get_file_info(FileSelector(self.arrow_path(folder), allow_not_found=True, recursive=True))
        return dict(sorted((self.prefix + entry.path, entry.size) for entry in entries if entry.is_file))

    def exists(self, path: str) -> bool:
        return self.fs.get_file_info(self.arrow_path(path)).type != FileType.NotFound

    def open(self, path: str) -> pa.NativeFile:
        return self.fs.open_input_file(self.arrow_path(path))

    def read_text(self, path: str) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError), self.fs.open_input_stream(path) as stream:
            return stream.read().decode()
        return None

    def read_json(self, path: str, shape: type[Parsed]) -> Parsed | None:
        """Return the file's JSON as that type, or None if the file is missing, damaged or of another shape."""
        try:
            return TypeAdapter(shape).validate_json(self.read_text(path) or "")
        except ValueError:
            return None

    def create(self, path: str) -> pa.NativeFile:
        """Open a file for writing. This is not atomic, so nobody may read the file until it is installed."""
        self.fs.create_dir(path.rpartition("/")[0])
        return self.fs.open_output_stream(path, compression=None)

    def delete(self, path: str) -> None:
        kind = self.fs.get_file_info(path).type
        if kind == FileType.Directory:
            self.fs.delete_dir(path)
        elif kind != FileType.NotFound:
            self.fs.delete_file(path)


class Disk(Storage):
    fs = LocalFileSystem()

    def write_text(self, path: str, text: str) -> None:
        draft = _hidden_path_beside(path)
        try:
            with self.create(draft) as stream:
                stream.write(text.encode())
            self.sync(draft)
            self.install(draft, path)
        finally:
            self.delete(draft)

    def install(self, source: str, target: str) -> None:
        if Path(target).is_dir() and Path(source).is_dir():
            # The old folder is moved aside, since deleting it in place would show readers half of it.
            self.fs.move(target, _hidden_path_beside(source))
        existing_ancestor = next(folder for folder in Path(target).parents if folder.exists())
        self.fs.create_dir(target.rpartition("/")[0])
        self.fs.move(source, target)
        # The move survives a power cut only once its folder, and each newly made folder above that, is flushed.
        _fsync(folder for folder in Path(target).parents if folder.is_relative_to(existing_ancestor))

    def sync(self, path: str) -> None:
        _fsync([*Path(path).rglob("*"), Path(path), Path(path).parent])

    def copy(self, source: str, target: str) -> None:
        self.fs.create_dir(target.rpartition("/")[0])
        try:
            os.link(source, target)
        except OSError:
            self.fs.copy_file(source, target)

    def lease(self, path: str, wait: bool) -> AbstractContextManager:
        lock = FileLock(path, is_singleton=True)
        try:
            return lock.acquire(blocking=False)
        except Timeout:
            if not wait:
                raise
        say(f"  waiting for another run, which holds the lock '{Path(path).name}'")
        return lock.acquire()


def _fsync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _hidden_path_beside(path: str) -> str:
    return f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}"
