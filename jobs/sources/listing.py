"""Which files a source's `path` stands for."""

import glob
import re
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.sources import Source

DAY = "[0-9][0-9][0-9][0-9]-[0-1][0-9]-[0-3][0-9]"
WILDCARD = re.compile(r"(?<!\[)[*?]|\{ds\}")
NOT_DATA = (".md", ".tmp", ".part", ".partial", ".crc", ".md5")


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
    pattern = source.path or ""
    found: dict[Path, SourceFile] = {}
    fixed = len([*takewhile(lambda part: not WILDCARD.search(part), Path(pattern).parent.parts)])
    for match in glob.glob(pattern.replace("{ds}", DAY), recursive=True):  # noqa: PTH207
        ds = _day_in(match, pattern) if source.is_dated else None
        if source.is_dated and (not ds or ds < since):
            continue
        top = Path(match)
        for path in top.rglob("*") if top.is_dir() else [top]:
            # Names that start with . or _ are other tools' marks and unfinished work.
            hidden = any(part.startswith((".", "_")) for part in (path.name, *path.relative_to(top).parts))
            if path.is_file() and not hidden and path.suffix not in NOT_DATA and (stat := path.stat()).st_size:
                real, name = path.resolve(), "/".join(path.parts[fixed:])
                found[real] = SourceFile(str(real), stat.st_size, stat.st_mtime_ns, ds, name, stat.st_ctime_ns)
    return [found[path] for path in sorted(found)]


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
    files = list_files(log)
    return any(file.ds == ds if log.is_dated else file.modified_ns >= end_of_day.timestamp() * 1e9 for file in files)


def _day_in(match: str, pattern: str) -> str | None:
    days = reversed(re.findall(DAY, match))
    return next((day for day in days if fnmatchcase(match, pattern.replace("{ds}", day).replace("**/", "*"))), None)
