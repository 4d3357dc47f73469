"""`gme restore`: bring back the rows that a day's latest correction replaced.

A correction is a load that took rows out of a stored day. Each leaves a copy of the earlier rows in `replaced/`.
The restore is stored as a correction like any other, so running it again undoes it.
"""

from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import streams_of
from gme_pipeline.jobs.frames import cast_to_table
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.steps.ingest.corrections import keep_replaced
from gme_pipeline.jobs.steps.ingest.labels import stage_labels
from gme_pipeline.jobs.steps.ingest.stored import (
    DayChange,
    StreamFiles,
    events_in,
    files_of_days,
    origins_in,
    rewrite_days,
)
from gme_pipeline.jobs.warehouse.day_files import REPLACED, Correction, DayFile
from gme_pipeline.jobs.warehouse.files import INGEST
from gme_pipeline.jobs.warehouse.ledger import read_ledger


def restore_day(night: Night) -> None:
    warehouse = night.warehouse
    storage = warehouse.storage
    day = night.ds
    with night.lock_and_recover(INGEST) as staging:
        correction_names = storage.names(warehouse.partition(REPLACED, day))  # oldest first
        if not correction_names:
            raise PipelineError(f"No correction has taken rows from {day}, or `gme prune` has deleted them.")
        folder = f"{warehouse.partition(REPLACED, day)}/{correction_names[-1]}"
        correction = Correction.read(warehouse, folder)
        files_by_stream = {stream.name: StreamFiles.find(warehouse, stream) for stream in streams_of(night.settings)}
        stored = files_by_stream.get(correction.stream)
        ledger = read_ledger(warehouse, stored.stream.ledger_file) if stored else None
        # The correction's record holds only while the day's files are those in the ledger, the log is parsed by the
        # same settings (`mapping_key`), and the ledger has not been rebuilt (`since`).
        if (
            not stored
            or not ledger
            or day in stored.untracked_days(warehouse, ledger, pruned_before=day)
            or not ledger.mapping_key == correction.mapping_key == stored.stream.mapping_key()
            or correction.ledger != ledger.since
        ):
            raise PipelineError(
                f"The column mapping or the ledger has changed since {day} was corrected. Its earlier rows are in "
                f"{folder}/{correction.stream}; to use them, put them back in the log."
            )
        stream = stored.stream
        correcting_parts = sorted(correction.parts.values())
        earlier_files = warehouse.parquet_files(f"{folder}/{stream.name}")
        earlier_day_files = [DayFile(day, name="", path=path) for path in earlier_files]  # only their paths are read
        events, origins = _restored_rows(night, stored, earlier_day_files, correcting_parts)

        for content in ledger.contents.values():
            part = content.parts.get(day)
            if part and part.key in correcting_parts:
                part.checksum = 0  # so that the file's next version counts as a correction, whatever it holds
        draft = new_draft(night, "ingest", staging, Flags())
        files_by_stream[stream.name] = rewrite_days(draft, stored, ledger, events, origins)
        if clicks := night.settings.clicks:
            first_day = shift_day(day, -clicks.window_days)  # the day's clicks may label impressions from then on
            impression_files = files_by_stream["impressions"].events
            click_files = files_by_stream["clicks"].events
            stage_labels(night, draft, impression_files, click_files, first_day)
        keep_replaced(staging, stored, day, correction.model_copy(update={"night": ledger.newest_night}))
        count = events.rows.count()
        staging.commit(mark=warehouse.path(stream.ledger_file))
    night.spark.catalog.clearCache()
    print(f"{day} has {count:,} {stream.name} again. For the nights from it on to use them, run those again.")


def _restored_rows(
    night: Night, stored: StreamFiles, earlier_day_files: list[DayFile], correcting_parts: list[int]
) -> tuple[DayChange, DayChange]:
    """Return the day's events and origins as they were before the correction.

    The `correcting_parts` are the parts of source files that made it. The returning rows are attributed to them.
    """
    day = night.ds
    stream = stored.stream
    earlier_events = events_in(night, stream, earlier_day_files)
    current_events = events_in(night, stream, files_of_days(stored.events, [day]))
    origins = origins_in(night, files_of_days(stored.origins, [day]))
    is_correcting = F.col("part").isin(correcting_parts)
    only_in_correction = origins.where(is_correcting).join(origins.where(~is_correcting), "draw", "anti")
    leaving = only_in_correction.join(earlier_events, "draw", "anti")
    returning = earlier_events.join(current_events, "draw", "anti")
    events = current_events.join(leaving, "draw", "anti").unionByName(returning).persist()
    lineage = {"source_file": F.lit(REPLACED), "part": F.lit(correcting_parts[0]), "content": F.col("_content")}
    returning_origins = cast_to_table(returning.withColumns(lineage), stream.origins, "ds")
    origins = origins.join(leaving, "draw", "anti").unionByName(returning_origins)
    return DayChange(events, [day]), DayChange(origins, [day])
