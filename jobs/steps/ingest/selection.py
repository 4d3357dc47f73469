"""Which files a night reads."""

from dataclasses import dataclass, field

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.warehouse.ledger import Ledger, Sighting

NO_DAY = ""  # of rows whose time cannot be read


@dataclass(frozen=True)
class Request:
    ds: str
    lateness_days: int
    reload: bool = False
    remap: bool = False  # the column mapping has changed, so whatever can be read again is
    is_gap: bool = False  # no row of the night's day came on time
    untracked: dict[str, int] = field(default_factory=dict)  # the rows of stored days that the ledger does not describe
    pruned_before: str = ""


class Selection:
    def __init__(self, ledger: Ledger, files: list[SourceFile], request: Request) -> None:
        """`files` have their `content`, and no `ds` after the newest night's or this one's."""
        self.ledger, self.request, ds = ledger, request, request.ds
        self.through, self.dated = max(ds, ledger.newest_night), any(file.ds for file in files)
        self.after = ledger.loaded_after.get(ds, min(ledger.newest_night, shifted(ds, -1)))
        is_rerun = ds < ledger.newest_night
        self._fills_gap = is_rerun and not self.dated and request.is_gap and ds not in ledger.loaded_after
        reads_all = request.remap or bool(request.untracked)
        is_replay = is_rerun and not (self.dated or reads_all or request.reload or self._fills_gap)
        self.files = [] if is_replay else [file for file in files if reads_all or (file.ds or "") <= ds]
        waiting = {file.name for file in files} - {file.name for file in self.files}
        self.present = {file.content for file in files} | {ledger.names[n].content for n in waiting & {*ledger.names}}
        # By the content that it had: each file that was edited, unless that content lives on under another name.
        self.edited = {
            last.content: file
            for file in self.files
            if (last := ledger.names.get(file.name))
            and last.content not in self.present
            and last.content in ledger.contents
        }
        first = {file.content: file for file in sorted(self.files, key=lambda f: (f.ds or "", f.name), reverse=True)}
        self.to_read = [file for file in reversed(first.values()) if self._must_read(file)]

    def reloads(self, unit: str) -> bool:
        """A unit is a `{ds}`, or without those a day."""
        request = self.request
        return (request.reload and self.after < unit <= request.ds) or (self._fills_gap and unit == request.ds)

    def reads_again(self, file: SourceFile, day: str) -> bool:
        known, request = self.ledger.contents.get(file.content), self.request
        came_earlier = bool(known and file.ds and known.ds and file.ds < known.ds)
        wanted = request.remap or came_earlier or day in request.untracked or self.reloads(file.ds or day)
        return wanted and (day == NO_DAY or day >= request.pruned_before)

    def names(self) -> dict[str, Sighting]:
        """A name that is gone is remembered, in case a corrected file comes back under it; a renamed one is not."""
        seen = {f.name: Sighting(stat=f.stat, content=f.content) for f in self.files}
        contents = {file.content for file in self.files}
        return {name: each for name, each in self.ledger.names.items() if each.content not in contents} | seen

    def known_anew(self) -> int:
        """How many files are copies, or new names, of others."""
        anew = [f for f in self.files if (last := self.ledger.names.get(f.name)) is None or last.content != f.content]
        return len(anew) - len({file.content for file in anew} - self.ledger.contents.keys())

    def _must_read(self, file: SourceFile) -> bool:
        known = self.ledger.contents.get(file.content)
        due = [day for day in known.rows if day <= self.through] if known else []
        return not known or any(day not in known.parts or self.reads_again(file, day) for day in due)
