"""Clicks that come in files of their own. The stored ones are only added to, so a file may be read again."""

from collections.abc import Collection
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import clicks_key
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import SourceFile, list_files
from gme_pipeline.jobs.sources.mapping import clicks_mapping
from gme_pipeline.jobs.sources.misreads import damage_named, findings, path_of, refuse_misread, source_file
from gme_pipeline.jobs.sources.reading import read_source
from gme_pipeline.jobs.steps.ingest.labels import matched, next_load, since, stage_labels
from gme_pipeline.jobs.steps.ingest.refusals import quarantine_rows
from gme_pipeline.jobs.steps.ingest.stored import Change, stage_slices
from gme_pipeline.jobs.warehouse.history import Slice, stored_slices
from gme_pipeline.jobs.warehouse.ledger import ClickFile, Ledger
from gme_pipeline.jobs.warehouse.retention import pruned_before
from gme_pipeline.schemas.tables import CLICKS, LABELS, QUARANTINE

FURTHER_DAYS = 14  # past the window, in which a click's impression is still looked for, to tell late from unmatched
MOST_FAULTY, MOST_UNMATCHED = 0.5, 0.99
COUNTS = ("clicks", "labels", "clicks_late", "clicks_unmatched", "clicks_quarantined")


class Days(NamedTuple):
    newest_night: str  # before this run
    changed: Collection[str]  # whose impressions differ
    replaced: Collection[str]  # that have lost some


def take_in_clicks(
    night: Night, draft: Draft, ledger: Ledger, impressions: list[Slice], days: Days
) -> tuple[list[Slice], DataFrame]:
    """Returns the slices of `labels` as they will be after the commit, and the rows for quarantine."""
    source, counts, labels = night.settings.clicks, draft.findings.counts, stored_slices(night.warehouse, LABELS)
    assert source
    counts |= {name: draft.previous.counts.get(name, 0) if draft.previous else 0 for name in COUNTS}
    through, stored = max(night.ds, days.newest_night), stored_slices(night.warehouse, CLICKS)
    if not (files := [file for file in list_files(source) if (file.ds or "") <= through]) and not stored:
        raise PipelineError(f"clicks.path matches no file with content up to {through}: {source.path}")
    replaced = {*days.replaced}
    if ledger.clicks_key != clicks_key(night.settings):
        ledger.clicks_key, ledger.click_files = clicks_key(night.settings), {}
        replaced |= {each.day for each in impressions}
    edited = [file for file in files if not (seen := ledger.click_files.get(file.name)) or seen.stat != file.stat]
    ahead = [
        file for file in files if file not in edited and (ledger.click_files[file.name].next_day or "9") <= through
    ]
    standing = sorted({file.path for file in files} - {file.path for file in edited})
    refused = night.frame(QUARANTINE, night.warehouse.files(QUARANTINE, night.ds))
    refused, starts = refused.where(F.col("source_file").isin(standing)), [*days.changed, *replaced]

    clicks = stored
    if (rows := read_source(night.spark, clicks_mapping(night.settings), [f.path for f in edited + ahead])) is not None:
        rows = rows.where("_passes").withColumn("ds", day_of("event_time")).persist()
        first = _survey(night, draft, ledger, rows, edited, ahead, through)
        faulty = rows.where(F.col("_problem").isNotNull() & source_file().isin([file.path for file in edited]))
        refused = refused.unionByName(quarantine_rows(faulty))
        new = _dated(night, rows, edited + ahead, days.newest_night).where(F.col("ds") <= through)
        new = new.join(since(night, CLICKS, stored, first), ["event_id", "click_time"], "left_anti")
        clicks = stage_slices(draft, CLICKS, Change(new, ()), stored, next_load(stored))
    added = [each for each in clicks if each not in stored]
    starts += [shifted(each.day, -source.window_days - FURTHER_DAYS) for each in added]
    if not starts:
        return labels, refused
    pairs = matched(night, since(night, CLICKS, clicks, shifted(min(starts), -1)), impressions, min(starts)).persist()
    labels = stage_labels(night, draft, pairs, min(starts), replaced)
    if added:
        _account(night, draft, pairs.join(since(night, CLICKS, added, ""), ["event_id", "click_time"], "left_semi"))
    counts["labels"] += draft.findings.rows[LABELS.name]
    return labels, refused


def _survey(
    night: Night,
    draft: Draft,
    ledger: Ledger,
    rows: DataFrame,
    edited: list[SourceFile],
    ahead: list[SourceFile],
    through: str,
) -> str:
    """Notes the files in the ledger, and returns their first day."""
    figures = {
        "rows": F.count("*"),
        "faulty": F.count("_problem"),
        "problem": F.min("_problem"),
        "first": F.min("ds"),
        "next": F.min(F.when(F.col("ds") > through, F.col("ds"))),
    }
    with damage_named():
        found = rows.groupBy("_uri").agg(*(each.alias(name) for name, each in figures.items()), *findings()).collect()
    for warning in refuse_misread(clicks_mapping(night.settings), found):
        draft.findings.warn(warning)
    by_path = {path_of(row["_uri"]): row for row in found}
    for file in edited + ahead:
        row = by_path.get(file.path)
        ledger.click_files[file.name] = ClickFile(stat=file.stat, next_day=row["next"] if row else None)
    unseen = [row for file in edited if (row := by_path.get(file.path))]
    if faulty := sum(row["faulty"] for row in unseen):
        worst, total = max(unseen, key=lambda row: row["faulty"]), sum(row["rows"] for row in unseen)
        example = f"such as in {path_of(worst['_uri'])}: {worst['problem']}."
        draft.findings.counts["clicks_quarantined"] += faulty
        draft.findings.warn(f"{faulty:,} clicks were quarantined, {example}")
        share = 1 if faulty == total > 1 else faulty / max(total, FEWEST_CASES)
        limit = Limit("share of faulty clicks", share, maximum=MOST_FAULTY, usual=0)
        draft.gate.require(QUARANTINE, limit, advice=f" They are {example}")
    return min((row["first"] for row in found if row["first"]), default=through)


def _dated(night: Night, rows: DataFrame, files: list[SourceFile], newest_night: str) -> DataFrame:
    """Each distinct click, with the first night that may use it. No night that has run gains one, but the newest."""
    earliest = newest_night and (shifted(newest_night, 1) if night.ds > newest_night else newest_night)
    delivered = [(file.path, max(file.ds or "", earliest)) for file in files]
    deliveries = F.broadcast(night.spark.createDataFrame(delivered, "source_file string, delivered string"))
    usable = rows.where(F.col("_problem").isNull() & (F.col("ds") >= (pruned_before(night.warehouse) or "")))
    return (
        usable.select(source_file(), F.col("_id").alias("event_id"), F.col("event_time").alias("click_time"), "ds")
        .join(deliveries, "source_file")
        .groupBy("event_id", "click_time", "ds")
        .agg(F.min(F.greatest("ds", "delivered")).alias("arrived_ds"))
    )


def _account(night: Night, draft: Draft, pairs: DataFrame) -> None:
    [(total, late, unmatched)] = pairs.agg(
        F.count("*"), F.count_if(~F.col("_in_time")), F.count_if(F.col("ad_id").isNull())
    ).collect()
    for name, count in (("clicks", total), ("clicks_late", late), ("clicks_unmatched", unmatched)):
        draft.findings.counts[name] += count
    name, advice = "share of clicks without an impression", " Do clicks.event_id and impressions.event_id match?"
    limit = Limit(name, unmatched / max(total, FEWEST_CASES), maximum=MOST_UNMATCHED, usual=0)
    draft.gate.require(CLICKS, limit, advice=advice)
    draft.gate.require_usual_share(CLICKS, name, unmatched, total, night.settings.gates.max_missing_attribute_jump)
