"""The stored days: their files as found, and as a load leaves them."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.frames import conformed, day_of
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.cutting import Cutting, cut
from gme_pipeline.jobs.steps.ingest.events import daily_counts
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.history import Slice, paths_of, slice_name, stored_slices
from gme_pipeline.jobs.warehouse.ledger import Ledger, StoredDay
from gme_pipeline.schemas.declaration import Table
from gme_pipeline.schemas.tables import DAILY_COUNTS, IMPRESSIONS, ORIGINS


@dataclass(frozen=True)
class Stored:
    impressions: list[Slice]
    counts: list[Slice]
    origins: list[Slice]

    @classmethod
    def find(cls, warehouse: Warehouse) -> "Stored":
        return cls(*(stored_slices(warehouse, table) for table in (IMPRESSIONS, DAILY_COUNTS, ORIGINS)))

    def listings(self) -> dict[str, str]:
        files = defaultdict(list)
        for table, slices in enumerate((self.impressions, self.counts, self.origins)):
            for each in slices:
                files[each.day].append((table, each.name, each.bytes))
        return {day: fingerprint(sorted(found)) for day, found in files.items()}

    def untracked(self, warehouse: Warehouse, ledger: Ledger, pruned_before: str) -> dict[str, int]:
        """The rows of each day whose files are not those that the ledger lists."""
        found, listed = self.listings(), {day: each.files for day, each in ledger.days.items()}
        rows = {day: 0 for day in found | listed if day >= pruned_before and found.get(day) != listed.get(day)}
        for each in self.impressions:
            try:
                if each.day in rows:
                    rows[each.day] += warehouse.row_count([each.path])
            except pa.ArrowInvalid:
                raise PipelineError(
                    f"{each.path} is damaged. Delete it and run `gme ingest` again, to read that day from the log."
                ) from None
        return rows

    def described(self, warehouse: Warehouse, days: Collection[str]) -> dict[str, StoredDay]:
        found = {day: StoredDay(files=files, impressions=0, clicks=0) for day, files in self.listings().items()}
        for each in self.counts:
            if each.day in days:
                rows = warehouse.read(DAILY_COUNTS, [each.path])
                found[each.day].impressions += pc.sum(rows["_impressions"]).as_py()
                found[each.day].clicks += pc.sum(rows["_clicks"]).as_py()
        return {day: each for day, each in found.items() if day in days}


def of_days(slices: list[Slice], days: Collection[str]) -> list[Slice]:
    return [each for each in slices if each.day in days]


def events_in(night: Night, slices: list[Slice]) -> DataFrame:
    table = IMPRESSIONS.with_fields(night.settings.log_fields)
    return night.frame(table, paths_of(slices)).withColumn("ds", day_of("event_time"))


def origins_in(night: Night, slices: list[Slice]) -> DataFrame:
    path = F.col("_metadata.file_path") if slices else F.lit("")
    day = F.regexp_extract(path, r".*/ds=([\d-]{10})/", 1)
    return night.frame(ORIGINS, paths_of(slices)).withColumn("ds", day)


@dataclass(frozen=True)
class Change:
    """Rows for one table, with their `ds`. On the days `rewritten` they are all that it then has."""

    rows: DataFrame
    rewritten: Collection[str]


def stage_days(
    night: Night,
    draft: Draft,
    stored: Stored,
    load: int,
    events: Change,
    counted: Change,
    origins: Change,
    cutting: Cutting = Cutting.SHUFFLED,
) -> Stored:
    """`counted` holds events too. The result's paths can be read until the commit."""
    settings = night.settings
    counts = Change(daily_counts(counted.rows, settings.logged_attributes), counted.rewritten)
    origins = Change(origins.rows.withColumn("arrived_ds", F.col("ds")), origins.rewritten)
    stage = partial(stage_slices, draft, load=load, cutting=cutting)
    summed = Cutting.SHUFFLED if cutting is Cutting.AS_READ else cutting
    return Stored(
        stage(IMPRESSIONS.with_fields(settings.log_fields), events, stored.impressions),
        stage(DAILY_COUNTS.with_fields(settings.logged_attributes), counts, stored.counts, cutting=summed),
        stage(ORIGINS, origins, stored.origins),
    )


def stage_slices(
    draft: Draft, table: Table, change: Change, stored: list[Slice], load: int, cutting: Cutting = Cutting.SHUFFLED
) -> list[Slice]:
    """Stages a whole new partition for each day that changes, and returns all of the table's slices."""
    warehouse, storage, added = draft.staging.warehouse, draft.staging.warehouse.storage, list[Slice]()

    def folder_of(day: str) -> str:
        return draft.staging.stage(warehouse.partition(table.name, day))

    def next_path(day: str, arrived: str) -> str:
        name = slice_name(arrived, load, len(added))
        added.append(Slice(day, name, f"{folder_of(day)}/{name}"))
        return added[-1].path

    rows = conformed(change.rows.withColumn("_arrived", F.col("arrived_ds")), table, "ds", "_arrived")
    cut(draft.staging, table, rows, cutting, next_path)
    sizes = storage.sizes(draft.staging.staged(warehouse.path(table.name)))
    added = [replace(each, bytes=sizes[each.path]) for each in added]
    draft.gate.audit(table, paths_of(added))
    days = {each.day for each in added}
    for day in {each.day for each in of_days(stored, change.rewritten)} - days:
        storage.write_text(f"{folder_of(day)}/_empty", "")
    standing = [each for each in stored if each.day not in change.rewritten]
    for each in of_days(standing, days):
        storage.copy(each.path, f"{folder_of(each.day)}/{each.name}")
    return standing + added
