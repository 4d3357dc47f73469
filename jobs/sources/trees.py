"""One interface for listing the files that a pattern matches, on a disk or in a bucket."""

import glob
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.addresses import is_address


class File(NamedTuple):
    path: str
    bytes: int
    modified_ns: int
    change: int  # the ctime, or in a bucket a checksum of the ETag: it changes whenever the content may have


def upward(path: str) -> Iterator[str]:
    """Yield the path and then each folder above it, up to its bucket or the root."""
    while not path.endswith(":/"):  # what remains of `s3://bucket` without the bucket
        yield path
        if "/" not in path:
            return
        path = path.rpartition("/")[0]


class DiskTree:
    """A local file system, which is queried on demand."""

    def matches(self, pattern: str) -> Iterable[str]:
        return glob.glob(pattern, recursive=True)  # noqa: PTH207

    def below(self, match: str) -> Iterable[str]:
        """Return everything below a folder, at any depth, or the path itself if it is not a folder."""
        top = Path(match)
        return map(str, top.rglob("*") if top.is_dir() else [top])

    def file(self, path: str) -> File | None:
        if not Path(path).is_file():
            return None
        stat = Path(path).stat()
        return File(str(Path(path).resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def folder(self, match: str) -> str | None:
        """Return the resolved path if it is a folder, and otherwise None."""
        return str(Path(match).resolve()) if Path(match).is_dir() else None

    def contents(self, folder: str) -> Iterable[str]:
        return map(str, Path(folder).glob("*"))


class BucketTree:
    """The objects in a bucket, listed in advance and presented as files and folders, with the methods of `DiskTree`."""

    def __init__(self, pattern: str) -> None:
        """List the folder before the pattern's first wildcard, once."""
        from gme_pipeline.jobs.warehouse import objects  # an Airflow without buckets may lack its dependencies

        self._list_objects = objects.list_objects
        self.top = "/".join(takewhile(lambda part: not re.search(r"[*?\[]|\{ds\}", part), pattern.split("/")))
        # A pattern without wildcards may name one object rather than a folder.
        named_object = objects.object_info(self.top) if self.top == pattern else None
        self.files: dict[str, File] = {}
        self.paths_below = defaultdict[str, list[str]](list)
        entries = [named_object] if named_object and named_object["size"] else objects.list_objects(self.top)
        for entry in entries:
            modified_ns = round(entry["last_modified"].timestamp()) * 10**9
            change = zlib.crc32(str(entry["e_tag"]).encode())
            self.files[entry["path"]] = File(entry["path"], entry["size"], modified_ns, change)
            for path in upward(entry["path"]):
                self.paths_below[path].append(entry["path"])

    def matches(self, pattern: str) -> Iterable[str]:
        return [path for path in self.paths_below if _matches_glob(path.split("/"), pattern.split("/"))]

    def below(self, match: str) -> Iterable[str]:
        return self.paths_below[match]

    def file(self, path: str) -> File | None:
        return self.files.get(path)

    def folder(self, match: str) -> str | None:
        return None if match in self.files else match

    def contents(self, folder: str) -> Iterable[str]:
        """Yield the paths below a folder. One that the first listing did not cover takes a request of its own."""
        if folder.startswith(f"{self.top}/"):
            yield from self.paths_below.get(folder, ())
            return
        with suppress(PipelineError):  # our permissions may end at the log's own folder
            yield from (found["path"] for found in self._list_objects(folder))


Tree = DiskTree | BucketTree


def tree_of(pattern: str) -> Tree:
    return BucketTree(pattern) if is_address(pattern) else DiskTree()


def _matches_glob(names: list[str], globs: list[str]) -> bool:
    """Return whether a path's components match a pattern's, in which `**` stands for any number of folders."""
    if globs[:1] == ["**"]:
        return any(_matches_glob(names[skipped:], globs[1:]) for skipped in range(len(names) + 1))
    if not names or not globs:
        return names == globs
    return fnmatchcase(names[0], globs[0]) and _matches_glob(names[1:], globs[1:])
