"""Taking in the night's share of the log: the planner's decisions, carried out in Spark."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import mapping_key
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.mapping import log_mapping
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.jobs.steps.ingest.cutting import cutting_for
from gme_pipeline.jobs.steps.ingest.events import is_sifted, judged, with_hashes
from gme_pipeline.jobs.steps.ingest.holders import Held, delivered
from gme_pipeline.jobs.steps.ingest.plan import Load, plan_load
from gme_pipeline.jobs.steps.ingest.refusals import quarantine_rows, refused_earlier_tonight, without_old_refusals
from gme_pipeline.jobs.steps.ingest.selection import Selection
from gme_pipeline.jobs.steps.ingest.stored import Change, Stored, events_in, of_days, origins_in, stage_days
from gme_pipeline.jobs.steps.ingest.survey import Survey, as_events, count_days, overlap_of
from gme_pipeline.jobs.warehouse.manifests import InputFile
from gme_pipeline.schemas.declaration import FEATURE_TYPES
from gme_pipeline.schemas.tables import IMPRESSIONS

FATES = ("kept", "duplicate", "late", "quarantined", "read_before")
QUIET_MEGABYTES = 5  # less is read in seconds
FILE_NAMES = pa.schema({"_uri": pa.string(), "_source_file": pa.string()})


@dataclass(frozen=True)
class Intake:
    load: Load
    stored: Stored  # as it will be after the commit, at paths that can be read now
    refused: list[DataFrame]  # the night's quarantine, as far as it comes from the log
    removed: dict[str, int]  # by day, the stored events that are no more


def take_in(night: Night, draft: Draft, selection: Selection, stored: Stored) -> Intake:
    read_bytes = sum(file.bytes for file in selection.to_read)
    megabytes = read_bytes / 1e6

    def show(stage: str) -> None:
        if megabytes >= QUIET_MEGABYTES:
            say(f"  {stage}")

    show(f"reading {megabytes:,.0f} MB of the log")
    rows, (uris, seen, filtered, warnings) = _parse(night, selection)
    for warning in warnings:
        draft.findings.warn(warning)
    load = plan_load(selection, seen, partial(overlap_of, night, rows, uris, stored.origins))
    _account(draft, selection, load, filtered)
    refused, held = refused_earlier_tonight(night, selection), Held(night, selection, load, stored)
    _note_mapping(night, draft, selection, load, held)
    if not (load.deliveries or held.rewritten or selection.request.untracked):
        return Intake(load, stored, refused, {})

    count = sum(each.rows for each in load.deliveries)
    show(f"looking for copies among {count:,} rows")
    copied = _hashed(night, selection, held.comparable())
    new = delivered(rows, uris, load)
    taken = held.taken()
    events = judged(new, copied, taken, night.settings, load.ledger.loads, count)
    is_reread = any(each.read_before or each.part.key in load.replaced for each in load.deliveries)
    if is_reread:
        events = without_old_refusals(night, events, refused)
    # Rows that no shuffle has moved are sooner judged again than cached again.
    is_as_read = is_sifted(count) and taken is None and not is_reread
    events, tally, counts = events if is_as_read else events.persist(), Counter[str](), draft.findings.counts
    for fate, rows_of_fate, cut in events.groupBy("_fate").agg(F.count("*"), F.count("_cut")).collect():
        tally.update({fate: rows_of_fate, "rows_cut": cut if fate == "kept" else 0})
    counts |= {name: counts[name] + tally[name] for name in (*FATES, "rows_cut")}

    show(f"storing and checking {tally['kept']:,} rows")
    kept, untracked = events.where("_fate = 'kept'"), selection.request.untracked.keys()
    written, counted = (held.joined_by(kept, days) for days in (held.rewritten, held.rewritten | untracked))
    origins = _origins(night, stored, load, events, uris, untracked)
    driver_rows, cores = night.settings.spark.driver_rows, night.spark.sparkContext.defaultParallelism
    cutting = cutting_for(load, read_bytes, driver_rows, cores, not stored.impressions, is_as_read)
    after = stage_days(night, draft, stored, load.ledger.loads, written, counted, origins, cutting)
    carried, removed = held.fates(kept)
    draft.gate.require(
        IMPRESSIONS,
        Limit.exactly("rows accounted for", sum(tally[f] for f in FATES), count),
        Limit.exactly("rows written", draft.findings.rows[IMPRESSIONS.name], tally["kept"] + carried),
    )
    if tally["late"] or tally["quarantined"]:
        refused.append(quarantine_rows(events.where(F.col("_fate").isin("late", "quarantined"))))
    return Intake(load, after, refused, removed)


def _parse(night: Night, selection: Selection) -> tuple[DataFrame, Survey]:
    paths = [file.path for file in selection.to_read]
    if (parsed := read_source(night.spark, log_mapping(night.settings), paths)) is None:
        nothing = Survey({}, {}, 0, [])
        blank = dict.fromkeys(("_uri", "_problem", "_raw", "_cut"), F.lit(None).cast("string"))
        return _hashed(night, selection, events_in(night, []).drop("draw", "arrived_ds").withColumns(blank)), nothing
    # Parsed once, so that a file which grows meanwhile is the same to every look.
    rows = _hashed(night, selection, as_events(parsed)).persist()
    return rows.where("_passes"), count_days(night, rows)


def _hashed(night: Night, selection: Selection, rows: DataFrame) -> DataFrame:
    fields, stored = night.settings.log_fields, selection.ledger.field_types
    return with_hashes(rows, fields, fields.keys() & stored.keys() if selection.request.remap else fields)


def _origins(
    night: Night, stored: Stored, load: Load, events: DataFrame, uris: dict[str, str], untracked: Set[str]
) -> Change:
    ended = load.replaced | load.extended
    others = origins_in(night, of_days(stored.origins, {*ended.values()})).where(~F.col("part").isin(*ended))
    files = night.spark.createDataFrame(pa.table([[*uris.values()], [*uris]], schema=FILE_NAMES))
    events = events.join(F.broadcast(files), "_uri")
    names = [F.col(f"_{name}").alias(name) for name in ("source_file", "part", "content")]
    return Change(
        events.where("_is_usable").select(*names, "draw", "ds").unionByName(others), {*ended.values(), *untracked}
    )


def _note_mapping(night: Night, draft: Draft, selection: Selection, load: Load, held: Held) -> None:
    types = {name: str(FEATURE_TYPES[field.type]) for name, field in night.settings.log_fields.items()}
    outdated = held.days_with_survivors() if selection.request.remap else set()
    earlier = selection.ledger.field_types if outdated or not selection.request.remap else {}
    for name in types:
        if earlier.get(name, types[name]) != types[name]:
            raise PipelineError(
                f"'{name}' has a new type, but the files of {len(outdated)} stored days are gone, so they cannot "
                f"be read again. Give the feature a new name, with `column: {name}`."
            )
    if outdated:
        draft.findings.warn(
            f"The column mapping changed, but files of {len(outdated)} days up to {max(outdated)} are gone. "
            "Their rows stay as they were read, with new features missing."
        )
    load.ledger.mapping_key, load.ledger.field_types = mapping_key(night.settings), earlier | types


def _account(draft: Draft, selection: Selection, load: Load, filtered: int) -> None:
    findings, previous = draft.findings, draft.previous
    read = filtered + load.future_rows + load.skipped_rows + sum(each.rows for each in load.deliveries)
    findings.counts = {"read": read, **dict.fromkeys(FATES, 0), "future": load.future_rows, "rows_cut": 0}
    findings.counts |= {"read_before": load.skipped_rows, "removed": 0, "files_known": selection.known_anew()}
    findings.counts |= {"filtered": filtered} if filtered or (previous and "filtered" in previous.counts) else {}
    findings.inputs = [InputFile(path=file.path, bytes=file.bytes) for file in selection.to_read]
    if previous and not load.deliveries:  # a rerun with nothing new: the first run's account stands
        logs = {each.path for each in selection.ledger.contents.values()}
        findings.counts = {name: previous.counts.get(name) or count for name, count in findings.counts.items()}
        findings.inputs, findings.rows = [each for each in previous.inputs if each.path in logs], dict(previous.rows)
