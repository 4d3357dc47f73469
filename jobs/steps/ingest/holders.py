"""Which files hold each stored row: that decides whether it goes, and which new rows may be its copies."""

from collections import defaultdict
from collections.abc import Set

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.frames import conformed
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.ingest.plan import DATED_BATCH, Load
from gme_pipeline.jobs.steps.ingest.selection import NO_DAY, Selection
from gme_pipeline.jobs.steps.ingest.stored import Change, Stored, events_in, of_days, origins_in
from gme_pipeline.schemas.tables import IMPRESSIONS

TEXT, NUMBER, FLAG = pa.string(), pa.int64(), pa.bool_()


class Held:
    """The stored events that a load bears on."""

    def __init__(self, night: Night, selection: Selection, load: Load, stored: Stored) -> None:
        self.night, self.selection, self.load, self.stored = night, selection, load, stored
        self.rewritten = {*load.replaced.values()}
        arrivals = {(each.day, each.part.arrived) for each in load.deliveries if each.day != NO_DAY}
        self._delivered = {day for day, _ in arrivals}
        self._joined = {each.day for each in stored.impressions if (each.day, each.arrived) in arrivals}

    def comparable(self) -> DataFrame:
        """Each staying event once for every `_batch` that does not have it yet. One with an ID just once."""
        log, batches = self.night.settings.impressions, defaultdict(set)
        for each in self.load.deliveries:
            batches[each.day].add(each.part.batch)
        reach = range(-log.lateness_days, log.lateness_days + 1) if log.event_id else ()
        compared = self._delivered & self.load.compared
        events = self._events(compared | {shifted(day, step) for day in self._delivered for step in reach}, compared)
        new = _frame(self.night.spark, [(day, [*batches[day]]) for day in compared], ds=TEXT, _new=pa.list_(NUMBER))
        free = F.when(F.col("event_id").isNull(), F.array_except("_new", "_batches")).otherwise(F.array(F.lit(0)))
        events = events.where("NOT _goes").join(new, "ds", "left").withColumn("_batch", F.explode(free))
        return events.drop("_new", "_batches", "_goes")

    def taken(self) -> DataFrame | None:
        return self._events(self._joined).where("NOT _goes").select("draw") if self._joined else None

    def joined_by(self, kept: DataFrame, days: Set[str]) -> Change:
        table = IMPRESSIONS.with_fields(self.night.settings.log_fields)
        rows = conformed(kept, table, "ds")
        return Change(rows.unionByName(conformed(self._events(days).where("NOT _goes"), table, "ds")), days)

    def fates(self, kept: DataFrame) -> tuple[int, dict[str, int]]:
        """Of the rewritten days' events: how many stay, and by day how many go and do not come back."""
        if not self.rewritten:
            return 0, {}
        events = self._events(self.rewritten)
        gone = events.where("_goes").join(kept, "draw", "left_anti").groupBy("ds").count()
        return events.where("NOT _goes").count(), {row["ds"]: row["count"] for row in gone.collect()}

    def days_with_survivors(self) -> set[str]:
        staying = self._events(self.rewritten).where("NOT _goes").select("ds").distinct().collect()
        return {day for (day,) in staying} | ({each.day for each in self.stored.impressions} - self.rewritten)

    def _events(self, days: Set[str], compared: Set[str] = frozenset()) -> DataFrame:
        """With `_goes`, and on the `compared` days `_batches`: those that have the event already."""
        night, load, untracked = self.night, self.load, self.selection.request.untracked.keys()
        events = events_in(night, of_days(self.stored.impressions, days))
        # A row without an origin is about to be claimed, or its file was gone when its day was repaired.
        batches = F.when(F.col("ds").isin(*untracked), F.array()).otherwise(F.array(F.lit(DATED_BATCH).cast("long")))
        goes = F.lit(False)
        if origins := of_days(self.stored.origins, (days & (self.rewritten | compared)) - untracked):
            parts: list[tuple] = [(key, batch, is_here, False) for key, (batch, is_here) in load.standing.items()]
            parts += [(key, None, key in load.extended, key in load.replaced) for key in load.extended | load.replaced]
            holders = (
                origins_in(night, origins)
                .join(_frame(night.spark, parts, part=NUMBER, batch=NUMBER, keeps=FLAG, drops=FLAG), "part")
                .groupBy("draw")
                .agg(
                    F.collect_set("batch").alias("_batches"), (F.bool_or("drops") & ~F.bool_or("keeps")).alias("_goes")
                )
            )
            events = events.join(holders, "draw", "left")
            batches, goes = F.coalesce("_batches", batches), F.coalesce("_goes", goes)
        return events.withColumns({"_batches": batches, "_goes": goes})


def delivered(rows: DataFrame, uris: dict[str, str], load: Load) -> DataFrame:
    """The parsed rows that the load judges, with what the planner decided for each."""
    first: dict[tuple[str, str], int] = {}
    decided = []
    for each in load.deliveries:
        part, where = each.part, (uris[each.file.path], each.day, each.part.arrived)
        salt = None if first.setdefault((each.day, part.arrived), part.batch) == part.batch else part.batch
        decided.append((*where, part.key, part.batch, salt, each.too_late, each.read_before))
    columns = {"_uri": TEXT, "ds": TEXT, "arrived_ds": TEXT, "_part": NUMBER, "_batch": NUMBER, "_salt": NUMBER}
    decisions = _frame(rows.sparkSession, decided, **columns, _too_late=FLAG, _read_before=FLAG)
    return rows.join(decisions, ["_uri", "ds"], "inner")


def _frame(spark: SparkSession, rows: list[tuple], **types: pa.DataType) -> DataFrame:
    table = pa.Table.from_pylist([dict(zip(types, row, strict=True)) for row in rows], pa.schema(types))
    return F.broadcast(spark.createDataFrame(table))
