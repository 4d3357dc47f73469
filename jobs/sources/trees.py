"""Looking for a pattern's files, on a disk or in a bucket."""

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
    change: int  # differs whenever the content may


def upward(path: str) -> Iterator[str]:
    """It and the folders that hold it, up to its bucket or the root."""
    while not path.endswith(":/"):
        yield path
        if "/" not in path:
            return
        path = path.rpartition("/")[0]


class DiskTree:
    def __init__(self, pattern: str) -> None:
        """A disk is asked as the need arises."""

    def matches(self, pattern: str) -> Iterable[str]:
        return glob.glob(pattern, recursive=True)  # noqa: PTH207

    def below(self, match: str) -> Iterable[str]:
        return map(str, top.rglob("*") if (top := Path(match)).is_dir() else [top])

    def file(self, path: str) -> File | None:
        if not Path(path).is_file():
            return None
        stat = Path(path).stat()
        return File(str(Path(path).resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)

    def folder(self, match: str) -> str | None:
        return str(Path(match).resolve()) if Path(match).is_dir() else None

    def contents(self, folder: str) -> Iterable[str]:
        return map(str, Path(folder).glob("*"))


class BucketTree:
    def __init__(self, pattern: str) -> None:
        """One listing, of the folder before the first wildcard."""
        from gme_pipeline.jobs.warehouse import objects  # which an Airflow without buckets need not have

        self._list = objects.list_objects
        self.top = "/".join(takewhile(lambda part: not re.search(r"[*?\[]|\{ds\}", part), pattern.split("/")))
        single = objects.object_info(self.top) if self.top == pattern else None
        self.files: dict[str, File] = {}
        self.held = defaultdict[str, list[str]](list)
        for each in [single] if single and single["size"] else objects.list_objects(self.top):
            modified, change = round(each["last_modified"].timestamp()) * 10**9, zlib.crc32(str(each["e_tag"]).encode())
            self.files[each["path"]] = File(each["path"], each["size"], modified, change)
            for path in upward(each["path"]):
                self.held[path].append(each["path"])

    def matches(self, pattern: str) -> Iterable[str]:
        return [path for path in self.held if _fits(path.split("/"), pattern.split("/"))]

    def below(self, match: str) -> Iterable[str]:
        return self.held[match]

    def file(self, path: str) -> File | None:
        return self.files.get(path)

    def folder(self, match: str) -> str | None:
        return None if match in self.files else match

    def contents(self, folder: str) -> Iterable[str]:
        if folder.startswith(f"{self.top}/"):
            yield from self.held.get(folder, ())
            return
        with suppress(PipelineError):  # our rights may end at the log's own folder
            yield from (found["path"] for found in self._list(folder))


Tree = DiskTree | BucketTree


def tree_of(pattern: str) -> Tree:
    return BucketTree(pattern) if is_address(pattern) else DiskTree(pattern)


def _fits(names: list[str], parts: list[str]) -> bool:
    if parts[:1] == ["**"]:
        return any(_fits(names[skipped:], parts[1:]) for skipped in range(len(names) + 1))
    return fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:]) if names and parts else names == parts
