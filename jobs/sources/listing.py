"""Which files a source's `path` stands for."""

import glob
import re
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.delta_source import live_files
from gme_pipeline.schemas.sources import Source

DAY = "[0-9][0-9][0-9][0-9]-[0-1][0-9]-[0-3][0-9]"
COMPACT_DAY = "[12][09][0-9][0-9][0-1][0-9][0-3][0-9]"
ANY_DAY = rf"{DAY}|(?<!\d)(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
WILDCARD = re.compile(r"(?<!\[)[*?]|\{ds\}")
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
    files, superseded = _matches(source, since), set[str]()
    for folder in {folder for each in {Path(file.path).parent for file in files} for folder in (each, *each.parents)}:
        if (folder / ".hoodie").is_dir():
            raise PipelineError(f"{folder} is a Hudi table, which is not read. Export it as parquet.")
        if (folder / "_delta_log").is_dir():
            inside = {file.path for file in files if file.path.startswith(f"{folder}/")}
            superseded |= inside - live_files(folder)
    return [file for file in files if file.path not in superseded]


def snapshot_files(source: Source, name: str, ds: str) -> list[SourceFile]:
    """A catalog's files for night `ds`: with `{ds}`, the newest snapshot that is not after it."""
    files = [file for file in list_files(source) if (file.ds or "") <= ds]
    if not files:
        dated = f" for {ds} or an earlier day" if source.is_dated else ""
        raise PipelineError(f"{name}.path matches no file with content{dated}: {source.path}")
    newest = max(file.ds or "" for file in files)
    return [file for file in files if (file.ds or "") == newest]


def log_has_landed(log: Source, ds: str, end_of_day: datetime) -> bool:
    """With `{ds}`, the day has a file. Without, some file was written after the day ended."""
    files = _matches(log)
    return any(file.ds == ds if log.is_dated else file.modified_ns >= end_of_day.timestamp() * 1e9 for file in files)


def days_in(path: str) -> list[str]:
    return [re.sub(r"(\d{4})-?(\d\d)-?", r"\1-\2-", day) for day in re.findall(ANY_DAY, path)]


def _matches(source: Source, since: str = "") -> list[SourceFile]:
    pattern = source.path or ""
    found: dict[Path, SourceFile] = {}
    fixed = len([*takewhile(lambda part: not WILDCARD.search(part), Path(pattern).parent.parts)])
    spelled_out = {*Path(pattern).parts}
    for each in {pattern.replace("{ds}", form) for form in (DAY, COMPACT_DAY)}:
        for match in glob.glob(each, recursive=True):  # noqa: PTH207
            ds = _day_in(match, pattern) if source.is_dated else None
            if source.is_dated and (not ds or ds < since):
                continue
            top = Path(match)
            for path in top.rglob("*") if top.is_dir() else [top]:
                # Names that start with . or _ are other tools' marks and unfinished work.
                hidden = any(part.startswith((".", "_")) and part not in spelled_out for part in path.parts[fixed:])
                is_data = not hidden and (path.name in spelled_out or not NOT_DATA.search(path.name))
                if is_data and path.is_file() and (stat := path.stat()).st_size:
                    real, name = path.resolve(), "/".join(path.parts[fixed:])
                    found[real] = SourceFile(str(real), stat.st_size, stat.st_mtime_ns, ds, name, stat.st_ctime_ns)
    return [found[path] for path in sorted(found)]


def _day_in(match: str, pattern: str) -> str | None:
    for day in reversed(days_in(match)):
        for spelled in (day, day.replace("-", "")):
            if fnmatchcase(match, pattern.replace("{ds}", spelled).replace("**/", "*")):
                return day
    return None
