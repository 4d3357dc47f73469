"""Which files a night reads, and what becomes of each file's rows of each day.

The rules are in docs/ingest.md. Stored rows are added to, unless their origin (the path's `{ds}`,
else their day) is rebuilt: then they are replaced by what the files hold now.
"""

from dataclasses import dataclass

from gme_pipeline.jobs.days import days_between, shifted
from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.steps.ingest.ledger import FileRecord, Ledger
from gme_pipeline.jobs.warehouse.history import Slice

NO_DAY = ""  # of rows whose time cannot be read
RowsByDay = dict[str, dict[str, int]]  # by path, then by day


@dataclass(frozen=True)
class Delivery:
    path: str
    day: str
    arrived: str
    too_late: bool
    read_before: bool  # a row of it that is stored already is no redelivery, just the same file again
    rows: int


@dataclass(frozen=True)
class Load:
    deliveries: list[Delivery]
    replaced: list[Slice]
    future_rows: int
    skipped_rows: int  # dealt with by an earlier night
    ledger: Ledger


class Plan:
    def __init__(
        self, ledger: Ledger, files: list[SourceFile], stored: list[Slice], ds: str, reload: bool, remap: bool
    ) -> None:
        """`remap`: the column mapping has changed, so whatever can be read again is."""
        self.ledger, self.stored, self.ds, self.remap = ledger, stored, ds, remap
        self.newest = ledger.newest_night
        self.dated = any(file.ds for file in files)
        self.through = max(ds, self.newest) if self.dated or remap else ds
        present = {file.path for file in files}
        self.gone = {path: record for path, record in ledger.files.items() if path not in present}
        self.files = [file for file in files if (file.ds or "") <= (self.through if remap else ds)]
        self.changed = [file for file in self.files if file.path in ledger.files and not self.unchanged(file)]
        self.first_arrival = min([f.ds or "" for f in files] + [r.ds or "" for r in ledger.files.values()], default="")
        self.rebuilt = self._origins_to_rebuild(reload)
        self.on_demand = reload or remap or self._fills_gap()
        is_replay = not self.dated and ds < self.newest and not self.on_demand
        self.to_read = [] if is_replay else [file for file in self.files if self._must_read(file)]

    def unchanged(self, file: SourceFile) -> FileRecord | None:
        record = self.ledger.files.get(file.path)
        return record if record and record.describes(file) else None

    def load(self, rows_by_day: RowsByDay, lateness_days: int) -> Load:
        """Takes the count of each day's rows in each file of `to_read`."""
        rebuilt = self._confirmed(rows_by_day)
        deliveries, future, skipped = [], 0, 0
        files = {path: record for path, record in self.ledger.files.items() if not self._superseded(path, rebuilt)}
        for file in self.to_read:
            days, known = rows_by_day.get(file.path, {}), self.unchanged(file)
            for day, rows in sorted(days.items()):
                again = (file.ds or day) in rebuilt or (self.remap and day == NO_DAY)
                if day > self.through:
                    future += rows
                elif known and day <= known.read_through and not again:
                    skipped += rows
                else:
                    arrived = file.ds or (day if day > self.newest or day in rebuilt else self.through)
                    # The first `{ds}` may bring any amount of history.
                    too_late = bool(day) and arrived != self.first_arrival
                    too_late = too_late and days_between(day, arrived) > lateness_days
                    read_before = file.path in self.ledger.files and not again
                    deliveries.append(Delivery(file.path, day, arrived, too_late, read_before, rows))
            files[file.path] = FileRecord(
                bytes=file.bytes,
                modified_ns=file.modified_ns,
                ds=file.ds,
                days=sorted(days.keys() - {NO_DAY}),
                read_through=max(self.through, known.read_through if known else ""),
            )
        replaced = [each for each in self.stored if (each.arrived if self.dated else each.day) in rebuilt]
        loaded_after = {self.ds: min(self.newest, shifted(self.ds, -1))} | self.ledger.loaded_after
        update = {"files": files, "loaded_after": loaded_after, "loads": self.ledger.loads + bool(deliveries)}
        return Load(deliveries, replaced, future, skipped, self.ledger.model_copy(update=update))

    def _origins_to_rebuild(self, reload: bool) -> set[str]:
        known = {each.arrived if self.dated else each.day for each in self.stored}
        known |= {origin for record in self.ledger.files.values() for origin in record.origins}
        lost = {origin for record in self.gone.values() for origin in record.origins}
        after = self.ledger.loaded_after.get(self.ds, shifted(self.ds, -1))
        tonights = {origin for origin in known | {self.ds} if after < origin <= self.ds}
        edited = {origin for file in self.changed for origin in self.ledger.files[file.path].origins}
        rebuilt = (known - lost if self.remap else set()) | (tonights if reload else set())
        if self.dated:
            renamed = {file.ds for file in self.files if file.ds and file.path not in self.ledger.files}
            return rebuilt | edited | (lost & (renamed | {self.ds}))
        if self._fills_gap():
            return rebuilt | ({self.ds} - lost)
        return rebuilt | ((tonights & edited) - lost if self.ds == self.newest else set())

    def _fills_gap(self) -> bool:
        """The night runs for the first time, after later ones that found no log for its day."""
        is_first_run = self.ds < self.newest and self.ds not in self.ledger.loaded_after
        return is_first_run and not any(each.day == each.arrived == self.ds for each in self.stored)

    def _must_read(self, file: SourceFile) -> bool:
        known = self.unchanged(file)
        if not known or known.origins & self.rebuilt or (self.remap and not known.days):
            return True
        return any(known.read_through < day <= self.through for day in known.days)

    def _confirmed(self, rows_by_day: RowsByDay) -> set[str]:
        """Nothing is replaced by nothing, nor by a file that has moved on to later days."""
        if not self.dated and not self.on_demand:
            for file in self.changed:
                before = max(self.ledger.files[file.path].days, default="")
                if max(rows_by_day.get(file.path, {}), default="") > before:
                    return set()
        return self.rebuilt & {file.ds or day for file in self.to_read for day in rows_by_day.get(file.path, {})}

    def _superseded(self, path: str, rebuilt: set[str]) -> bool:
        return path in self.gone and self.gone[path].origins <= rebuilt
