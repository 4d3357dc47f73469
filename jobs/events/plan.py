"""The file-level half of deduplication: which parts a load takes in, and which stored parts it withdraws.

A part is one file's rows of one day. `repeats.py` then handles files that repeat others, and `rows.py` single rows.

The ledger knows a file by the digest of its bytes, `file.content`, and describes it in a `Content`. A file's `ds`, or
folder, is the day that `{ds}` matched in its path. Rows count from the night on which they `arrived`: a rerun of an
earlier night does not see them.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import count

from gme_pipeline.jobs.days import days_between, shift_day
from gme_pipeline.jobs.events.selection import Selection
from gme_pipeline.jobs.events.streams import NO_DAY
from gme_pipeline.jobs.events.survey import Seen, Summary
from gme_pipeline.jobs.sources.matching import SourceFile, days_in
from gme_pipeline.jobs.warehouse.ledger import Content, Part

# A folder of one UTC day may hold a few rows from just after it.
UTC_FOLDER_SPAN = timedelta(hours=25)
AFTER_ALL_DAYS = "9"  # as text, it sorts after every date


@dataclass
class Delivery:
    """One file's rows of one day, which this load checks against the stored events."""

    file: SourceFile
    day: str
    part: Part
    arrived: str  # the night from which the rows that are new events count
    has_keys: bool  # every row has a key, such as an event ID, by which its copies and versions are found
    is_fresh: bool = True  # the rows have never been compared with other files' rows
    corrects: bool = False  # the rows take the place of a withdrawn part
    read_before: bool = False  # the file was read before, so a row that is stored already is not counted as a duplicate

    def repeat(self, other: Part) -> None:
        """Record that these rows repeat `other`, so that if they are read again they count from when it arrived."""
        self.part.arrived = min(self.part.arrived, other.arrived)

    def mark_as_correction(self, other: Part, has_grown: bool = False) -> None:
        """Record that these rows correct `other`, so that they count from when it arrived.

        If the file has grown, the rows that it gained count from now.
        """
        self.repeat(other)
        # Equal rows in different batches are copies, so whatever `other` was a copy of, these rows are too.
        self.part.batch = max(self.part.batch, other.batch)
        self.corrects = True
        if not has_grown:
            self.arrived = self.part.arrived


@dataclass
class Plan:
    """The parts that one load takes in and withdraws."""

    selection: Selection
    contents: dict[str, Content]  # by digest, as the ledger will list them
    deliveries: list[Delivery] = field(default_factory=list)
    # The days of the withdrawn parts, by key. Their rows are removed, unless an existing file has them too.
    withdrawn: dict[int, str] = field(default_factory=dict)
    corrected: set[str] = field(default_factory=set)  # days on which a part was withdrawn other than to be read again
    future_rows: int = 0  # left for a later night
    skipped_rows: int = 0  # dealt with by an earlier load
    left_behind: list[str] = field(default_factory=list)  # edited files that dropped whole days, which stay stored

    @property
    def number(self) -> int:
        """Return this load's sequence number."""
        return self.selection.ledger.loads + 1

    def withdraw(self, digest: str, day: str) -> Part:
        """Withdraw a file's part of one day, and return it. If the file still exists, that part is not read again."""
        parts = self.contents[digest].parts
        part = parts.pop(day)
        if digest in self.selection.present:
            parts[day] = part.model_copy(update={"is_replaced": True})
        self.withdrawn[part.key] = day
        self.corrected.add(day)
        return part

    def open_parts(self, digest: str) -> dict[str, Part]:
        """Return the file's parts that hold stored rows, by day."""
        first_day = self.selection.request.pruned_before
        parts = self.contents[digest].parts
        return {day: part for day, part in parts.items() if day != NO_DAY and day >= first_day and not part.is_replaced}


def plan_load(selection: Selection, seen: Seen) -> Plan:
    """Plan a load from the selected files and the summary of each file's rows by day."""
    untracked = selection.request.untracked
    contents = {}
    for digest, content in selection.ledger.contents.items():
        parts = {day: part for day, part in content.parts.items() if day not in untracked or part.is_replaced}
        contents[digest] = content.model_copy(update={"parts": parts})
    plan = Plan(selection, contents)
    part_keys = count(plan.number << 32)  # the load's number in the high bits keeps them apart from earlier loads' keys
    earlier_versions = {file.content: contents[digest] for digest, file in selection.edited.items()}
    for file in selection.to_read:
        _deliver_file(plan, file, seen.get(file.path, {}), earlier_versions.get(file.content), part_keys)
    fresh = {(delivery.file.content, delivery.day): delivery for delivery in plan.deliveries if delivery.is_fresh}
    if selection.is_table:
        _apply_table_snapshot(plan)
    for digest, file in selection.edited.items():
        _apply_edit(plan, digest, file, fresh)
    return plan


def _deliver_file(
    plan: Plan, file: SourceFile, days: dict[str, Summary], earlier: Content | None, part_keys: "count[int]"
) -> None:
    """Add a delivery for each of the file's days that is due, and record the file in the plan's contents.

    `earlier` is the file's previous version, if it was edited.
    """
    selection = plan.selection
    request = selection.request
    known = plan.contents.get(file.content)
    parts = known.parts if known else {}
    last_time = max((summary.last for summary in days.values()), default=0)
    for day, summary in sorted(days.items()):
        arrived = _arrival_night(selection, file, day, last_time)
        measures = {"rows": summary.rows, "checksum": summary.checksum, "first": summary.first, "last": summary.last}
        key = next(part_keys)
        # Equal rows in different batches are copies, so with `merge` each part is a batch of its own.
        batch = key if request.overlap == "merge" else 0
        part = Part.model_validate({"key": key, "batch": batch, "arrived": arrived} | measures)
        earlier_part = earlier.parts.get(day) if earlier else None
        if earlier and earlier_part and day not in parts and earlier_part.checksum == summary.checksum:
            parts[day] = earlier.parts.pop(day)  # the edit left this day alone
        is_pruned = day != NO_DAY and day < request.pruned_before
        if is_pruned and not selection.ledger.contents:
            parts[day] = part  # the ledger has no record of what was read, so assume that a pruned day was read
        known_part = parts.get(day)
        if max(day, arrived) > selection.through:
            plan.future_rows += summary.rows
        elif known_part and (known_part.is_replaced or not selection.reads_again(file, day)):
            plan.skipped_rows += summary.rows
        elif known_part:  # it is read again: its stored rows are withdrawn, and the delivery claims them back
            parts[day] = known_part.model_copy(update=measures | {"arrived": min(known_part.arrived, arrived)})
            redelivery = Delivery(
                file, day, parts[day], parts[day].arrived, summary.has_keys, is_fresh=False, read_before=True
            )
            plan.deliveries.append(redelivery)
            if day != NO_DAY:
                plan.withdrawn[known_part.key] = day
        else:
            parts[day] = part
            read_before = bool(earlier_part) or day in request.untracked
            plan.deliveries.append(Delivery(file, day, part, arrived, summary.has_keys, read_before=read_before))
    rows = {day: summary.rows for day, summary in days.items()}
    age = known.age if known else (plan.number, _day_written(file), file.modified_ns // 10**9)
    plan.contents[file.content] = Content(path=file.path, ds=file.ds, rows=rows, parts=parts, age=age)


def _day_written(file: SourceFile) -> str:
    """Return the day on which the file was written.

    A date in its name takes precedence over its modification time, which copying does not keep.
    """
    return max(days_in(file.name), default=f"{datetime.fromtimestamp(file.modified_ns / 1e9, UTC):%F}")


def _arrival_night(selection: Selection, file: SourceFile, day: str, last_time: int) -> str:
    """Return the first night that may use the file's rows of that day.

    `last_time` is the time of the file's last row, in microseconds since 1970.
    """
    if file.ds:
        # West of UTC, a folder of one UTC day begins with the local evening before it. Those rows are not late.
        folder_end = datetime.fromisoformat(file.ds).replace(tzinfo=UTC) + UTC_FOLDER_SPAN
        is_utc_folder = selection.request.is_west and last_time < folder_end.timestamp() * 1e6
        return day if is_utc_folder and day == shift_day(file.ds, -1) else file.ds
    is_repair = day in selection.request.untracked and day in selection.ledger.days  # its stored files were damaged
    is_on_time = day > selection.ledger.newest_night or selection.reloads(day) or is_repair
    return day if is_on_time else selection.through


def _apply_edit(plan: Plan, digest: str, file: SourceFile, fresh: dict[tuple[str, str], Delivery]) -> None:
    """Replace an edited file's earlier parts with its new ones.

    `digest` is that of its earlier version, and `fresh` has the fresh deliveries by digest and day. Without `{ds}`, a
    file may be a rolling log, overwritten with later rows. That is no correction, so its earlier rows stay stored.
    """
    selection = plan.selection
    before_edit = selection.ledger.contents[digest]
    after_edit = plan.contents[file.content]
    ends_later = _end_of(after_edit) > _end_of(before_edit)
    for day, part in plan.open_parts(digest).items():
        delivery = fresh.get((file.content, day))
        if not selection.dated and day not in after_edit.rows:
            if not ends_later and file.path not in plan.left_behind:
                plan.left_behind.append(file.path)
            continue
        if delivery:
            lost_its_start = delivery.part.first > part.first or delivery.part.rows < part.rows
            if ends_later and lost_its_start and not selection.dated and not selection.reloads(day):
                continue
            delivery.part.key = part.key
            delivery.mark_as_correction(part, has_grown=delivery.part.rows > part.rows)
        plan.withdraw(digest, day)
    if not plan.contents[digest].parts.keys() - {NO_DAY}:
        del plan.contents[digest]


def _end_of(content: Content) -> tuple[str, int]:
    """Return the file's last day and its last time on that day."""
    day = max(content.rows, default="")
    return day, content.parts[day].last if day in content.parts else 0


def _apply_table_snapshot(plan: Plan) -> None:
    """Withdraw the parts of the files that are no longer in the snapshot of a Delta or Iceberg table.

    Days before the snapshot's first day stay stored, since the table's retention has deleted those, not a correction.
    """
    selection = plan.selection
    if selection.reads_nothing:
        return
    live = (plan.contents[digest] for digest in selection.present & plan.contents.keys())
    first_day = min((day for content in live for day in content.rows if day != NO_DAY), default=AFTER_ALL_DAYS)
    earliest: dict[str, Part] = {}  # for each day, the withdrawn part that arrived first
    for digest, content in plan.contents.items():
        if digest in selection.present or (content.ds or "") > selection.last_folder:
            continue
        for day in plan.open_parts(digest):
            if day >= first_day:
                part = plan.withdraw(digest, day)
                earliest[day] = min(earliest.get(day, part), part, key=lambda part: part.arrived)
    for delivery in plan.deliveries:
        if delivery.day in earliest:
            delivery.mark_as_correction(earliest[delivery.day])


def is_too_late(plan: Plan, delivery: Delivery, first_folder: str) -> bool:
    """Return whether a delivery's day has been pruned, or its rows came more than `lateness_days` after that day.

    Rows in `first_folder`, the log's earliest `{ds}`, may be of any age, since that one often holds the history.
    """
    request = plan.selection.request
    day = delivery.day
    arrived = delivery.part.arrived
    if day == NO_DAY:
        return False
    if day < request.pruned_before:
        return True
    lateness = request.lateness_days
    return lateness is not None and arrived != first_folder and days_between(day, arrived) > lateness
