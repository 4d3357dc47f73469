"""The choice of the files that a load reads.

A file's `content` is the digest of its bytes, by which the ledger knows it under any name. A file's `ds`, also called
its folder, is the day that `{ds}` matched in its path. Its rows may be of other days.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.events.streams import NO_DAY, Stream
from gme_pipeline.jobs.sources.compression import decompress
from gme_pipeline.jobs.sources.matching import SourceFile, files_up_to
from gme_pipeline.jobs.warehouse.ledger import Ledger, Sighting
from gme_pipeline.schemas.sources import Overlap


@dataclass(frozen=True)
class Request:
    """What the settings, the command's flags and the state of the warehouse ask of one load."""

    ds: str  # the day of the night or the refresh
    source: str = "impressions"  # the stream's section of the settings
    overlap: Overlap | None = None  # the setting that says what it means if two files have rows in common
    lateness_days: int | None = None  # rows that arrive more days than this after their own day are refused
    reach_days: int = 0  # how many days apart two rows with one key may be, and still be versions of one event
    has_ids: bool = False  # the impressions have event IDs
    are_totals: bool = False  # each row holds counts of impressions and clicks
    is_west: bool = False  # the time zone is west of UTC, so a folder of the next UTC day holds this day's evening
    reload: bool = False  # `--reload`: the night's files are read again even if they have not changed
    remap: bool = False  # the column mapping has changed, so every file that still exists is read again
    is_gap: bool = False  # no row of the night's day is stored as having arrived on that day
    untracked: set[str] = field(default_factory=set)  # the stored days that the ledger does not describe
    pruned_before: str = ""  # `gme prune` has deleted the days before this one, if it is set

    def last_folder(self, ds: str) -> str:
        """Return the last `{ds}` that may hold rows which are on time for that day."""
        return shift_day(ds, 1) if self.is_west else ds


class Selection:
    """A source's files compared with the ledger: which exist, which were edited, and which must be read."""

    def __init__(self, ledger: Ledger, files: list[SourceFile], request: Request) -> None:
        ds = request.ds
        self.ledger = ledger
        self.request = request
        self.through = max(ds, ledger.newest_night)  # the last day whose rows are taken in
        # This night's own days are those after this one, up to `ds`. They are several if nights were skipped.
        self.after = ledger.loaded_after.get(ds, min(ledger.newest_night, shift_day(ds, -1)))
        self.dated = any(file.ds for file in files)  # the source's path has `{ds}`
        self.is_table = bool(files) and all(file.is_in_table for file in files)  # a Delta or Iceberg table
        is_rerun = ds < ledger.newest_night
        # An earlier night that has never run, and whose day has no rows that came on time, may still read that day.
        self._fills_gap = is_rerun and not self.dated and request.is_gap and ds not in ledger.loaded_after
        reads_all = request.remap or bool(request.untracked)
        # A replay is a rerun that reads no file, since without `{ds}` nothing says which files were there on its night.
        self.reads_nothing = is_rerun and not (self.dated or reads_all or request.reload or self._fills_gap)
        self.last_folder = request.last_folder(self.through if reads_all else ds)

        due = [] if self.reads_nothing else files_up_to(files, self.last_folder)
        self.files = with_digests(due, ledger)
        # The digests of the files that exist. One that is not due is taken to be as the ledger last saw it.
        self.present = {file.content for file in self.files}
        names_not_due = {file.name for file in files} - {file.name for file in due}
        self.present |= {ledger.names[name].content for name in names_not_due & ledger.names.keys()}
        # The edited files, by their previous digest, unless that content still exists under another name.
        self.edited: dict[str, SourceFile] = {}
        for file in self.files:
            last_seen = ledger.names.get(file.name)
            if last_seen and last_seen.content not in self.present and last_seen.content in ledger.contents:
                self.edited[last_seen.content] = file
        distinct: dict[str, SourceFile] = {}
        for file in sorted(self.files, key=lambda file: (file.ds or "", file.name)):
            distinct.setdefault(file.content, file)
        self.to_read = [file for file in distinct.values() if self._must_read(file)]

    def reloads(self, unit: str) -> bool:
        """Return whether `unit` is read again although it has not changed.

        `unit` is a value of `{ds}`, or a day of events if the path has no `{ds}`.
        """
        request = self.request
        return (request.reload and self.after < unit <= request.ds) or (self._fills_gap and unit == request.ds)

    def reads_again(self, file: SourceFile, day: str) -> bool:
        """Return whether the file's rows of this day must be read even if an earlier load has read them."""
        request = self.request
        known = self.ledger.contents.get(file.content)
        is_in_earlier_folder = bool(known and file.ds and known.ds and file.ds < known.ds)  # than when it was read
        is_wanted = request.remap or is_in_earlier_folder or day in request.untracked or self.reloads(file.ds or day)
        return is_wanted and (day == NO_DAY or day >= request.pruned_before)

    def names(self) -> dict[str, Sighting]:
        """Return the ledger's entries by file name, as they will be after this load.

        A deleted file's name is remembered, in case a corrected file comes back under it. A renamed file's old name is
        forgotten.
        """
        seen = {file.name: Sighting(stat=file.stat, content=file.content) for file in self.files}
        contents = {file.content for file in self.files}
        others = {name: sighting for name, sighting in self.ledger.names.items() if sighting.content not in contents}
        return others | seen

    def count_copies(self) -> int:
        """Return how many files are copies, or new names, of others."""
        names = self.ledger.names
        changed = [file for file in self.files if file.name not in names or names[file.name].content != file.content]
        new_contents = {file.content for file in changed} - self.ledger.contents.keys()
        return len(changed) - len(new_contents)

    def _must_read(self, file: SourceFile) -> bool:
        known = self.ledger.contents.get(file.content)
        if not known:
            return True
        due_days = (day for day in known.rows if day <= self.through)
        return any(day not in known.parts or self.reads_again(file, day) for day in due_days)


def request_for(stream: Stream, ds: str) -> Request:
    """Return what the settings alone say of a load."""
    log = stream.settings.impressions
    is_impressions = stream.source is log
    end_in_utc = stream.settings.end_of_day(ds)
    return Request(
        ds,
        stream.name,
        overlap=log.overlap if is_impressions else None,
        lateness_days=stream.lateness_days,
        reach_days=stream.reach_days,
        has_ids=is_impressions and bool(log.event_id),
        are_totals=is_impressions and bool(log.count),
        is_west=end_in_utc.date().isoformat() > ds and end_in_utc.hour > 0,
    )


def with_digests(files: list[SourceFile], ledger: Ledger) -> list[SourceFile]:
    """Return the files with their content digests, reusing the ledger's for files that have not changed.

    The digest is of the uncompressed bytes, so compressing a file does not make it a different one.
    """

    def with_digest(file: SourceFile) -> SourceFile:
        if file.content:
            return file
        last_seen = ledger.names.get(file.name)
        if last_seen and last_seen.stat == file.stat:
            return replace(file, content=last_seen.content)
        # Two files of a table are never copies, even if they have the same bytes, so their names are hashed too.
        # So are their deletes, which change a file's rows but not its bytes.
        prefix = (file.name + file.deletes).encode() if file.is_in_table else b""
        with decompress(file.path) as stream:
            digest = hashlib.file_digest(stream, lambda: hashlib.sha256(prefix))
        return replace(file, content=digest.hexdigest()[:32])

    with ThreadPoolExecutor() as pool:
        return list(pool.map(with_digest, files))
