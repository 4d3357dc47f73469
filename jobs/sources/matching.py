"""Matching of a source's `path` pattern to files. The Airflow sensor uses this too, so no file is opened."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple

from gme_pipeline.jobs.sources.trees import Tree, tree_of, upward
from gme_pipeline.schemas.sources import Source

# These two are the globs that replace `{ds}`. `ANY_DAY` is a regular expression for a date in either form.
DAY = "[0-9][0-9][0-9][0-9]-[0-1][0-9]-[0-3][0-9]"
COMPACT_DAY = "[12][09][0-9][0-9][0-1][0-9][0-3][0-9]"
ANY_DAY = rf"{DAY}|(?<!\d)(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
WILDCARD = re.compile(r"(?<!\[)[*?]|\{ds\}")
DELTA, ICEBERG, HUDI = "_delta_log", "metadata", ".hoodie"  # the metadata folder of each table format
TABLE_METADATA = DELTA, ICEBERG, HUDI
HIDDEN = re.compile(r"\.|_[^=]*$")  # other tools' markers and unfinished work, but not a partition such as _day=1
NOT_DATA = re.compile(
    r"\.(md|tmp|part|partial|crdownload|inprogress|_COPYING_|crc|md5|sha\d+|metadata|done|ok)$|~$|^~\$"
    r"|manifest(\.json|\.csv)?$|^(readme(\.txt)?|thumbs\.db|desktop\.ini)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SourceFile:
    """One of the user's data files, as a listing describes it."""

    path: str
    bytes: int
    modified_ns: int
    ds: str | None = None  # what `{ds}` matched
    name: str = ""  # its path from the pattern's first wildcard on, which stays when the whole log moves
    # The ctime, or in a bucket a checksum of the ETag. It shows an edit even if a tool has kept `modified_ns`.
    change_token: int = 0
    content: str = ""  # a digest of its bytes, once a load has taken one
    is_in_table: bool = False  # in a Delta or Iceberg snapshot, so its rows are deleted once it is unlisted
    deletes: str = ""  # a digest of the deletion vector or delete files that apply to it

    @property
    def stat(self) -> tuple[int, int, int]:
        """Return a signature that changes whenever the file's rows may have."""
        deletes_hash = int(self.deletes[:15] or "0", 16)  # 15 hex digits fit in a signed 64-bit integer
        return self.bytes, self.modified_ns, self.change_token ^ deletes_hash


def files_up_to(files: list[SourceFile], ds: str) -> list[SourceFile]:
    """Return the files whose `{ds}` is no later than `ds`, and those that have none."""
    return [file for file in files if (file.ds or "") <= ds]


def files_of_newest_day(files: list[SourceFile]) -> list[SourceFile]:
    """Return the files with the latest `{ds}`, or all of them if none has one."""
    newest = max((file.ds or "" for file in files), default="")
    return [file for file in files if (file.ds or "") == newest]


class Matches(NamedTuple):
    files: list[SourceFile]
    folders: dict[str, str | None]  # the folders that the pattern itself matches, with what `{ds}` matched
    metadata_folders: set[str]  # of the tables that hold any of those files or folders


def days_in(path: str) -> list[str]:
    """Return the dates in a path as YYYY-MM-DD, whether or not they are written with hyphens."""
    return [re.sub(r"(\d{4})-?(\d\d)-?", r"\1-\2-", day) for day in re.findall(ANY_DAY, path)]


def matching_files(source: Source, since: str = "") -> Matches:
    """Return what the source's path matches. If it has `{ds}`, leave out the days before `since`."""
    pattern = source.path or ""
    pattern_parts = pattern.split("/")
    folders_before_wildcard = takewhile(lambda part: not WILDCARD.search(part), pattern_parts[:-1])
    fixed_depth = len([*folders_before_wildcard])
    tree = tree_of(pattern)
    found: dict[str, SourceFile] = {}
    folders: dict[str, str | None] = {}
    for expanded in {pattern.replace("{ds}", form) for form in (DAY, COMPACT_DAY)}:
        for match in tree.matches(expanded):
            ds = _day_in(match, pattern) if source.is_dated else None
            if source.is_dated and (not ds or ds < since):
                continue
            if folder := tree.folder(match):
                folders[folder] = ds
            for path in tree.below(match):
                name_parts = path.split("/")[fixed_depth:]
                if not _is_data(name_parts, pattern_parts):
                    continue
                file = tree.file(path)
                if file and file.bytes:
                    name = "/".join(name_parts)
                    found[file.path] = SourceFile(file.path, file.bytes, file.modified_ns, ds, name, file.change)
    parents = {path.rpartition("/")[0] for path in found} | folders.keys()
    candidates = {f"{folder}/{name}" for parent in parents for folder in upward(parent) for name in TABLE_METADATA}
    return Matches(in_order(found), folders, {path for path in candidates if _is_table_metadata(tree, path)})


def _is_data(name_parts: list[str], pattern_parts: list[str]) -> bool:
    """Return whether a path names a data file. Hidden and auxiliary names count only if the pattern spells them out."""
    if any(HIDDEN.match(part) and part not in pattern_parts for part in name_parts):
        return False
    file_name = name_parts[-1]
    return file_name in pattern_parts or not NOT_DATA.search(file_name)


def _is_table_metadata(tree: Tree, path: str) -> bool:
    """Return whether the path is a table's metadata folder.

    Iceberg's folder has such a common name that only the files in it can tell.
    """
    suffix = ".metadata.json" if path.endswith(f"/{ICEBERG}") else ""
    return any(inner.endswith(suffix) for inner in tree.contents(path))


def in_order(files: dict[str, SourceFile]) -> list[SourceFile]:
    """Return the files sorted by path, folder by folder."""
    return [files[path] for path in sorted(files, key=lambda path: path.split("/"))]


def _day_in(match: str, pattern: str) -> str | None:
    """Return the day that `{ds}` stands for in a path that the pattern matched."""
    for day in reversed(days_in(match)):
        for spelled in (day, day.replace("-", "")):
            if fnmatchcase(match, pattern.replace("{ds}", spelled).replace("**/", "*")):
                return day
    return None
