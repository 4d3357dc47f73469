"""Which files a source's `path` matches. The Airflow sensor uses this too, so it opens none of them."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple

from gme_pipeline.jobs.sources.trees import Tree, tree_of, upward
from gme_pipeline.schemas.sources import Source

DAY = "[0-9][0-9][0-9][0-9]-[0-1][0-9]-[0-3][0-9]"
COMPACT_DAY = "[12][09][0-9][0-9][0-1][0-9][0-3][0-9]"
ANY_DAY = rf"{DAY}|(?<!\d)(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
WILDCARD = re.compile(r"(?<!\[)[*?]|\{ds\}")
DELTA, ICEBERG, HUDI = "_delta_log", "metadata", ".hoodie"
TABLE_MARKS = DELTA, ICEBERG, HUDI
HIDDEN = re.compile(r"\.|_[^=]*$")  # other tools' marks and unfinished work, but not a partition such as _day=1
NOT_DATA = re.compile(
    r"\.(md|tmp|part|partial|crdownload|inprogress|_COPYING_|crc|md5|sha\d+|metadata|done|ok)$|~$|^~\$"
    r"|manifest(\.json|\.csv)?$|^(readme(\.txt)?|thumbs\.db|desktop\.ini)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SourceFile:
    path: str
    bytes: int
    modified_ns: int
    ds: str | None = None  # what `{ds}` matched
    name: str = ""  # its path from the pattern's first wildcard on, which stays when the whole log moves
    changed_ns: int = 0  # unlike the time of modification, no copying tool can keep it
    content: str = ""  # a digest, once `ingest` has taken one
    is_in_table: bool = False  # of a Delta or Iceberg snapshot, so its rows are deleted when it is no longer listed
    deletes: str = ""  # a digest of the deletion vector or delete files that apply to it

    @property
    def stat(self) -> tuple[int, int, int]:
        return self.bytes, self.modified_ns, self.changed_ns ^ int(self.deletes[:15] or "0", 16)


class Matches(NamedTuple):
    files: list[SourceFile]
    folders: dict[str, str | None]  # that the pattern matches whole, with what `{ds}` matched
    marks: set[str]  # the folders of metadata of the tables that hold any of those


def days_in(path: str) -> list[str]:
    return [re.sub(r"(\d{4})-?(\d\d)-?", r"\1-\2-", day) for day in re.findall(ANY_DAY, path)]


def matching_files(source: Source, since: str = "") -> Matches:
    """Return what the pattern matches, going by listings alone."""
    pattern = source.path or ""
    parts = pattern.split("/")
    fixed = len([*takewhile(lambda part: not WILDCARD.search(part), parts[:-1])])
    tree = tree_of(pattern)
    found: dict[str, SourceFile] = {}
    folders: dict[str, str | None] = {}
    for each in {pattern.replace("{ds}", form) for form in (DAY, COMPACT_DAY)}:
        for match in tree.matches(each):
            ds = _day_in(match, pattern) if source.is_dated else None
            if source.is_dated and (not ds or ds < since):
                continue
            if folder := tree.folder(match):
                folders[folder] = ds
            for path in tree.below(match):
                own = path.split("/")[fixed:]
                hidden = any(HIDDEN.match(part) and part not in parts for part in own)
                is_data = not hidden and (own[-1] in parts or not NOT_DATA.search(own[-1]))
                if is_data and (file := tree.file(path)) and file.bytes:
                    found[file.path] = SourceFile(
                        file.path, file.bytes, file.modified_ns, ds, "/".join(own), file.change
                    )
    parents = {path.rpartition("/")[0] for path in found} | folders.keys()
    candidates = {f"{folder}/{name}" for parent in parents for folder in upward(parent) for name in TABLE_MARKS}
    return Matches(in_order(found), folders, {path for path in candidates if _marks_table(tree, path)})


def _marks_table(tree: Tree, path: str) -> bool:
    """Iceberg's folder has so common a name that only its files tell."""
    suffix = ".metadata.json" if path.endswith(f"/{ICEBERG}") else ""
    return any(inner.endswith(suffix) for inner in tree.contents(path))


def in_order(files: dict[str, SourceFile]) -> list[SourceFile]:
    return [files[path] for path in sorted(files, key=lambda path: path.split("/"))]


def _day_in(match: str, pattern: str) -> str | None:
    for day in reversed(days_in(match)):
        for spelled in (day, day.replace("-", "")):
            if fnmatchcase(match, pattern.replace("{ds}", spelled).replace("**/", "*")):
                return day
    return None
