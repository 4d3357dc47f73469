"""Which files a source's `path` stands for."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import takewhile

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.sources.trees import BucketTree, DiskTree, upward
from gme_pipeline.jobs.warehouse.delta_source import live_files
from gme_pipeline.schemas.addresses import is_address
from gme_pipeline.schemas.sources import Source

DAY = "[0-9][0-9][0-9][0-9]-[0-1][0-9]-[0-3][0-9]"
COMPACT_DAY = "[12][09][0-9][0-9][0-1][0-9][0-3][0-9]"
ANY_DAY = rf"{DAY}|(?<!\d)(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
WILDCARD = re.compile(r"(?<!\[)[*?]|\{ds\}")
TABLE_MARKS = (".hoodie", "_delta_log")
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

    @property
    def stat(self) -> tuple[int, int, int]:
        return self.bytes, self.modified_ns, self.changed_ns


def list_files(source: Source, since: str = "") -> list[SourceFile]:
    """`since` is the first `{ds}` to list."""
    (files, marks), superseded = matching_files(source, since), set[str]()
    for folder, _, mark in (each.rpartition("/") for each in sorted(marks)):
        if mark == ".hoodie":
            raise PipelineError(f"{folder} is a Hudi table, which is not read. Export it as parquet.")
        superseded |= {file.path for file in files if file.path.startswith(f"{folder}/")} - live_files(folder)
    return [file for file in files if file.path not in superseded]


def snapshot_files(source: Source, name: str, ds: str) -> list[SourceFile]:
    """A catalog's files for night `ds`: with `{ds}`, the newest snapshot that is not after it."""
    files = [file for file in list_files(source) if (file.ds or "") <= ds]
    if not files:
        dated = f" for {ds} or an earlier day" if source.is_dated else ""
        raise PipelineError(f"{name}.path matches no file with content{dated}: {source.path}")
    newest = max(file.ds or "" for file in files)
    return [file for file in files if (file.ds or "") == newest]


def days_in(path: str) -> list[str]:
    return [re.sub(r"(\d{4})-?(\d\d)-?", r"\1-\2-", day) for day in re.findall(ANY_DAY, path)]


def matching_files(source: Source, since: str = "") -> tuple[list[SourceFile], set[str]]:
    """Also the folders that mark tables of other formats, among those that hold the files."""
    pattern, found = source.path or "", dict[str, SourceFile]()
    parts = pattern.split("/")
    fixed = len([*takewhile(lambda part: not WILDCARD.search(part), parts[:-1])])
    tree = (BucketTree if is_address(pattern) else DiskTree)(pattern)
    for each in {pattern.replace("{ds}", form) for form in (DAY, COMPACT_DAY)}:
        for match in tree.matches(each):
            ds = _day_in(match, pattern) if source.is_dated else None
            if source.is_dated and (not ds or ds < since):
                continue
            for path in tree.below(match):
                own = path.split("/")[fixed:]
                # Names that start with . or _ are other tools' marks and unfinished work.
                hidden = any(part.startswith((".", "_")) and part not in parts for part in own)
                is_data = not hidden and (own[-1] in parts or not NOT_DATA.search(own[-1]))
                if is_data and (file := tree.file(path)) and file.bytes:
                    found[file.path] = SourceFile(
                        file.path, file.bytes, file.modified_ns, ds, "/".join(own), file.change
                    )
    folders = {folder for path in {path.rpartition("/")[0] for path in found} for folder in upward(path)}
    marks = {mark for folder in folders for name in TABLE_MARKS if tree.is_folder(mark := f"{folder}/{name}")}
    return [found[path] for path in sorted(found, key=lambda path: path.split("/"))], marks


def _day_in(match: str, pattern: str) -> str | None:
    for day in reversed(days_in(match)):
        for spelled in (day, day.replace("-", "")):
            if fnmatchcase(match, pattern.replace("{ds}", spelled).replace("**/", "*")):
                return day
    return None
