"""What becomes of each file's rows of each day. The rule is the table in docs/ingest.md."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from gme_pipeline.jobs.days import days_between
from gme_pipeline.jobs.sources.listing import SourceFile
from gme_pipeline.jobs.steps.ingest.overlap import Overlap, Question
from gme_pipeline.jobs.steps.ingest.selection import NO_DAY, Selection
from gme_pipeline.jobs.warehouse.ledger import Content, Ledger, Part

Seen = dict[str, dict[str, tuple[int, int]]]  # by path, then by day: the rows, and their checksum
DATED_BATCH = 0  # under `{ds}`, equal rows are separate events unless a file is found to repeat others


@dataclass
class Delivery:
    file: SourceFile
    day: str
    rows: int
    part: Part
    too_late: bool = False
    read_before: bool = False  # a row of it that is stored already is no redelivery, just the same file again


@dataclass
class Load:
    ledger: Ledger
    deliveries: list[Delivery] = field(default_factory=list)
    # These map parts' keys to their days. Replaced rows go, unless another file that is there holds them too.
    replaced: dict[int, str] = field(default_factory=dict)
    extended: dict[int, str] = field(default_factory=dict)
    standing: dict[int, tuple[int, bool]] = field(default_factory=dict)  # the other parts' batches, and if present
    compared: set[str] = field(default_factory=set)  # days on which a row without an ID may be a copy of a stored one
    corrected: set[str] = field(default_factory=set)  # days from which a file has taken rows back
    successors: set[int] = field(default_factory=set)  # parts that take the place of others, so are never late
    future_rows: int = 0
    skipped_rows: int = 0  # dealt with by an earlier night
    left_behind: list[str] = field(default_factory=list)  # edited files that dropped whole days, which stay stored


def plan_load(selection: Selection, seen: Seen, survey: Callable[[Question], Overlap]) -> Load:
    return _Planner(selection, seen).plan(survey)


class _Planner:
    def __init__(self, selection: Selection, seen: Seen) -> None:
        self.selection, self.request, self.seen = selection, selection.request, seen
        before = selection.ledger
        contents = {
            digest: each.model_copy(update={"parts": {d: p for d, p in each.parts.items() if self._is_tracked(d)}})
            for digest, each in before.contents.items()
        }
        update = {"contents": contents, "names": selection.names(), "loads": before.loads + 1}
        self.load, self.contents = Load(before.model_copy(update=update)), contents
        self.load.ledger.loaded_after = {self.request.ds: selection.after} | before.loaded_after
        self.numbers = count(self.load.ledger.loads << 32)  # never one of an earlier load
        self.batch = DATED_BATCH if selection.dated else next(self.numbers)
        self.fresh: dict[tuple[str, str], Delivery] = {}  # by content and day: parts that were never read

    def plan(self, survey: Callable[[Question], Overlap]) -> Load:
        selection, load = self.selection, self.load
        earlier = {file.content: self.contents[digest] for digest, file in selection.edited.items()}
        for file in selection.to_read:
            self._sort_out(file, earlier.get(file.content))
        question = self._question()
        overlap = survey(question) if question.days else Overlap(question)
        for digest, file in selection.edited.items():
            self._follow_edit(digest, file, overlap)
        self._follow_gone_files(overlap)
        first_arrival = min((each.ds for each in self.contents.values() if each.ds), default="")
        for each in load.deliveries:
            self._set_arrival(each, first_arrival)
        repeating = {path: next(self.numbers) for path in sorted(overlap.repeating())}
        for each in self.fresh.values():
            each.part.batch = repeating.get(each.file.path, each.part.batch)
        # Were such a part read again, its rows would count from when the files that it repeats arrived.
        lasting = {
            each.part.key: min([each.part.arrived, *overlap.arrivals_repeated(each.day)])
            for each in self.fresh.values()
            if overlap.takes_over(each.file.path, each.day)
        }
        self._list_standing()
        for each in load.deliveries:
            self.contents[each.file.content].parts[each.day] = each.part.model_copy(
                update={"arrived": lasting.get(each.part.key, each.part.arrived)}
            )
        return load

    def _is_tracked(self, day: str) -> bool:
        return day not in self.request.untracked

    def _sort_out(self, file: SourceFile, earlier: Content | None) -> None:
        selection, load, days = self.selection, self.load, self.seen.get(file.path, {})
        known = self.contents.get(file.content)
        parts = known.parts if known else {}
        for day, (rows, checksum) in sorted(days.items()):
            again, old = selection.reads_again(file, day), earlier and earlier.parts.get(day)
            part = Part(key=next(self.numbers), batch=self.batch, arrived=file.ds or day, rows=rows, checksum=checksum)
            if earlier and old and day not in parts and old.checksum == checksum:
                parts[day] = earlier.parts.pop(day)  # the edit left this day alone
            if NO_DAY < day < self.request.pruned_before and not selection.ledger.contents:
                parts[day] = part  # with no memory of what was read, a pruned day was
            if day > selection.through:
                load.future_rows += rows
            elif day in parts and not again:
                load.skipped_rows += rows
            elif day in parts:
                own = parts[day]
                part = own.model_copy(update={"checksum": checksum, "arrived": min(own.arrived, part.arrived)})
                load.deliveries.append(Delivery(file, day, rows, part))
                self._replace(own.key, day, part)
            else:
                is_known = bool(old) or not self._is_tracked(day)
                load.deliveries.append(Delivery(file, day, rows, part, read_before=is_known))
                self.fresh[file.content, day] = load.deliveries[-1]
        counts = {day: rows for day, (rows, _) in days.items()}
        self.contents[file.content] = Content(path=file.path, ds=file.ds, rows=counts, parts=parts)

    def _question(self) -> Question:
        fresh = {(each.file.path, each.day): each.rows for each in self.fresh.values() if each.day != NO_DAY}
        days, stored = {day for _, day in fresh}, dict[int, tuple[str, str, Part]]()
        for digest, content in self.contents.items():
            stored |= {content.parts[day].key: (digest, day, content.parts[day]) for day in days & {*content.parts}}
        sizes = {d: sum(p.rows for day, p in self.contents[d].parts.items() if day) for d, _, _ in stored.values()}
        edited = {key for key, (digest, _, _) in stored.items() if digest in self.selection.edited}
        return Question(fresh, stored, sizes, edited)

    def _follow_edit(self, digest: str, file: SourceFile, overlap: Overlap) -> None:
        selection, load, old = self.selection, self.load, self.contents[digest]
        now, taken = self.contents[file.content].rows, selection.ledger.contents[digest].parts.keys() - {NO_DAY}
        last = max(taken, default="")
        moved_on = not selection.dated and any(rows > old.rows.get(day, 0) for day, rows in now.items() if day > last)
        missing = sum(overlap.missing(part.key, old.rows[day]) for day, part in old.parts.items() if day != NO_DAY)
        shrank = any(now.get(day, 0) < old.rows[day] for day in taken)
        rolled = moved_on and (shrank or 2 * missing > sum(old.rows[day] for day in taken))
        for day, part in [*old.parts.items()]:
            new = self.fresh.get((file.content, day))
            is_whole = not overlap.missing(part.key, old.rows[day])
            corrects = selection.dated or (day in now and (not rolled or selection.reloads(day)))
            if day == NO_DAY or day < self.request.pruned_before:
                continue
            if is_whole and not new:
                self._set_apart(old, day)  # its rows have moved to another file
            elif is_whole or corrects:
                del old.parts[day]
                if new:
                    new.part.key, new.part.batch = part.key, part.batch
                if is_whole and not selection.reads_again(file, day):
                    load.extended[part.key] = day
                    continue
                if new:
                    new.part.arrived, new.read_before = min(new.part.arrived, part.arrived), False
                self._replace(part.key, day, *([new.part] if new else []))
                load.corrected.add(day)
            elif not moved_on and file.path not in load.left_behind:
                load.left_behind.append(file.path)
        if not old.parts.keys() - {NO_DAY}:
            del self.contents[digest]

    def _follow_gone_files(self, overlap: Overlap) -> None:
        """A file that is gone keeps its rows, unless new files of its `{ds}` are plainly a new version of it."""
        selection = self.selection
        rows, edits = Counter[tuple[str | None, str]](), {file.content for file in selection.edited.values()}
        for digest, each in self.contents.items():
            is_new = digest not in selection.ledger.contents and digest not in edits
            rows[each.ds, "new" if is_new else "here" if digest in selection.present else "gone"] += sum(
                each.rows.values()
            )
        gone = {digest for digest, _, _ in overlap.question.stored.values()} - selection.present - {*selection.edited}
        again = {digest for digest in gone if overlap.is_mostly_repeated(digest)}
        explained = {self.contents[digest].ds for digest in again}
        for digest in sorted(gone):
            old = self.contents[digest]
            is_reloaded = selection.reloads(old.ds or "") and not rows[old.ds, "here"] and old.ds not in explained
            is_like = digest in again or (is_reloaded and 2 * rows[old.ds, "new"] >= rows[old.ds, "gone"])
            is_like &= bool(old.ds and rows[old.ds, "new"])
            for day in sorted(old.parts.keys() - {NO_DAY}):
                if overlap.is_repeated(old.parts[day].key):
                    self._set_apart(old, day)
                elif is_like and not old.parts[day].superseded and day >= self.request.pruned_before:
                    heirs = (new.part for (_, of), new in self.fresh.items() if of == day and new.file.ds == old.ds)
                    self._replace(old.parts.pop(day).key, day, *heirs)
                    self.load.corrected.add(day)

    def _set_apart(self, content: Content, day: str) -> None:
        """In a batch of its own, a part's rows are the same events as the new rows that equal them."""
        content.parts[day] = content.parts[day].model_copy(update={"batch": next(self.numbers), "superseded": True})

    def _replace(self, key: int, day: str, *successors: Part) -> None:
        if day != NO_DAY:
            self.load.replaced[key] = day
        self.load.successors |= {each.key for each in successors}

    def _set_arrival(self, each: Delivery, first_arrival: str) -> None:
        selection, day = self.selection, each.day
        is_repair = not self._is_tracked(day) and day in selection.ledger.days
        is_due = day > selection.ledger.newest_night or selection.reloads(day)
        if not (selection.dated or is_due or is_repair or each.part.key in self.load.successors):
            each.part.arrived = selection.through
        # The first `{ds}` may bring any amount of history.
        if day != NO_DAY and each.part.arrived != first_arrival:
            each.too_late = days_between(day, each.part.arrived) > self.request.lateness_days
        each.too_late |= NO_DAY < day < self.request.pruned_before

    def _list_standing(self) -> None:
        load, batches = self.load, defaultdict(set)
        for each in load.deliveries:
            batches[each.day].add(each.part.batch)
        load.compared = {*load.replaced.values(), *load.extended.values(), *self.request.untracked}
        load.compared |= {day for day, found in batches.items() if found != {DATED_BATCH}}
        days = load.compared | batches.keys()
        for digest, content in self.contents.items():
            for day in days & content.parts.keys():
                if (part := content.parts[day]).key in load.replaced:
                    continue
                load.standing[part.key] = part.batch, digest in self.selection.present
                if part.batch != DATED_BATCH:
                    load.compared.add(day)
