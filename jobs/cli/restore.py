"""`gme restore`. It is a correction like any other, so running it again undoes it."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import mapping_key
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.ingest.corrections import keep_replaced
from gme_pipeline.jobs.steps.ingest.labels import relabel
from gme_pipeline.jobs.steps.ingest.stored import Change, Stored, events_in, of_days, origins_in, stage_days
from gme_pipeline.jobs.warehouse.files import INGEST
from gme_pipeline.jobs.warehouse.history import RECORD, REPLACED, Correction, Slice
from gme_pipeline.jobs.warehouse.ledger import LEDGER, read_ledger
from gme_pipeline.jobs.warehouse.staging import Staging


def restore_day(night: Night) -> None:
    warehouse, day, storage = night.warehouse, night.ds, night.warehouse.storage
    with night.lock(INGEST):
        (staging := Staging(warehouse, INGEST)).settle()
        if not (saved := storage.names(folder := warehouse.partition(REPLACED, day))):
            raise PipelineError(f"No correction has taken impressions from {day}, or `gme prune` has deleted them.")
        folder, ledger, stored = f"{folder}/{saved[-1]}", read_ledger(warehouse), Stored.find(warehouse)
        correction = Correction.model_validate_json(storage.read_text(f"{folder}/{RECORD}") or "")
        parts = [each.parts[day] for each in ledger.contents.values() if day in each.parts] if ledger else []
        if (
            not ledger
            or day in stored.untracked(warehouse, ledger, day)
            or not ledger.mapping_key == correction.mapping_key == mapping_key(night.settings)
            or correction.ledger != ledger.since
        ):
            raise PipelineError(
                f"The column mapping or the ledger has changed since {day} was corrected. Its earlier rows are in "
                f"{folder}/impressions; to use them, put them back in the log."
            )

        def earlier(name: str) -> list[Slice]:
            return [Slice(day, "", path) for path in warehouse.parquet_files(f"{folder}/{name}")]

        swapped = F.col("part").isin(*correction.parts)
        now, then = origins_in(night, of_days(stored.origins, [day])), origins_in(night, earlier("origins"))
        staying = _without(
            events_in(night, of_days(stored.impressions, [day])), now.where(swapped), now.where(~swapped)
        )
        returning = _without(events_in(night, earlier("impressions")), then.where(~swapped), then.where(swapped))
        events = Change(staying.unionByName(returning.join(staying, "draw", "left_anti")).persist(), [day])
        heirs = F.create_map(*(F.lit(key).cast("long") for pair in correction.parts.items() for key in pair))
        origins = now.where(~swapped).unionByName(then.where(swapped).withColumn("part", heirs[F.col("part")]))

        ledger.loads += 1
        draft = new_draft(night, "ingest", staging, Flags())
        after = stage_days(night, draft, stored, ledger.loads, events, events, Change(origins, [day]))
        relabel(night, draft, after.impressions, [day])
        correction.parts, correction.night = {key: key for key in correction.parts.values()}, ledger.newest_night
        keep_replaced(staging, stored, day, ledger.loads, correction)
        for part in parts:
            if part.key in correction.parts:
                part.checksum = 0  # whatever its file's next version holds is a correction
        ledger.days = {each: it for each, it in ledger.days.items() if each != day} | after.described(warehouse, [day])
        storage.write_text(staging.stage(warehouse.path(LEDGER)), ledger.model_dump_json())
        count = events.rows.count()
        staging.commit(mark=warehouse.path(LEDGER))
    night.spark.catalog.clearCache()
    print(f"{day} has {count:,} impressions again. For the nights from it on to use them, run those again.")


def _without(events: DataFrame, holders: DataFrame, other_holders: DataFrame) -> DataFrame:
    return events.join(holders.join(other_holders, "draw", "left_anti"), "draw", "left_anti")
