"""Where files live. `Storage` asks for nothing that a bucket lacks: no rename, link, `flock` or empty folder."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import pyarrow as pa
from filelock import FileLock, Timeout
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from gme_pipeline.jobs.console import say


class Storage(ABC):
    """Listing, reading and deleting are Arrow's. A kind of store adds the ways to change a file safely."""

    fs: FileSystem
    prefix = ""  # of our paths, which Arrow's lack
    holder = ""  # tells this process's staged work from that of one which may only be asleep

    @abstractmethod
    def write_text(self, path: str, text: str) -> None:
        """Readers see the old text or the new."""

    @abstractmethod
    def install(self, source: str, target: str) -> None:
        """Makes `target` the file or folder `source`, which may vanish. If cut short, it can be repeated."""

    @abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Of a file that never changes."""

    @abstractmethod
    def lease(self, path: str, wait: bool) -> AbstractContextManager:
        """Held until the block ends or the holder dies. Raises `TimeoutError` rather than not `wait`."""

    def require_turn(self) -> None:  # noqa: B027
        """Raises if a lease of this process has passed to another, as none on a disk does."""

    def write_first(self, path: str, text: str) -> None:
        """Fails if a later holder of the lease has called `forestall`."""
        self.write_text(path, text)

    def fence(self, path: str, text: str) -> None:  # noqa: B027
        """Unless an earlier holder of the lease has written the file, keeps it from doing so."""

    def sync(self, path: str) -> None:  # noqa: B027
        """Makes the file, or all below the folder, survive a power cut. In a bucket, a finished write does."""

    def move(self, draft: str, target: str) -> None:
        self.sync(draft)
        self.install(draft, target)
        self.delete(draft)

    def install_copy(self, source: str, target: str) -> None:
        self.copy(source, draft := _beside(target))
        self.move(draft, target)

    @contextmanager
    def on_disk(self, folder: str, *only: str, changing: bool = False) -> Iterator[Path]:
        """For a library that needs a local folder: with its files, or `only` those."""
        yield Path(folder)

    def inner(self, path: str) -> str:
        return path.removeprefix(self.prefix)

    def names(self, folder: str) -> list[str]:
        return sorted({each.base_name for each in self.fs.get_file_info(FileSelector(self.inner(folder), True))})

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file below the folder, by path."""
        found = self.fs.get_file_info(FileSelector(self.inner(folder), allow_not_found=True, recursive=True))
        return dict(sorted((self.prefix + each.path, each.size) for each in found if each.is_file))

    def exists(self, path: str) -> bool:
        return self.fs.get_file_info(self.inner(path)).type != FileType.NotFound

    def open(self, path: str) -> pa.NativeFile:
        return self.fs.open_input_file(self.inner(path))

    def read_text(self, path: str) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError), self.fs.open_input_stream(path) as stream:
            return stream.read().decode()
        return None

    def create(self, path: str) -> pa.NativeFile:
        """Only for a file that nobody reads until it is installed."""
        self.fs.create_dir(path.rpartition("/")[0])
        return self.fs.open_output_stream(path, compression=None)

    def delete(self, path: str) -> None:
        kind = self.fs.get_file_info(path).type
        if kind != FileType.NotFound:
            (self.fs.delete_dir if kind == FileType.Directory else self.fs.delete_file)(path)


class Disk(Storage):
    fs = LocalFileSystem()

    def write_text(self, path: str, text: str) -> None:
        draft = _beside(path)
        try:
            with self.create(draft) as stream:
                stream.write(text.encode())
            self.sync(draft)
            self.install(draft, path)
        finally:
            self.delete(draft)

    def install(self, source: str, target: str) -> None:
        if (
            Path(target).is_dir() and Path(source).is_dir()
        ):  # moved aside, since deleting it in place would show readers half of it
            self.fs.move(target, _beside(source))
        lasting = next(folder for folder in Path(target).parents if folder.exists())
        self.fs.create_dir(target.rpartition("/")[0])
        self.fs.move(source, target)
        _fsync(folder for folder in Path(target).parents if folder.is_relative_to(lasting))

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


def _beside(path: str) -> str:
    return f"{path.rpartition('/')[0]}/.{uuid.uuid4().hex}"
