"""`gme check`."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_core.evaluation import FEWEST_ADS, FEWEST_CLICKS
from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.cli.onboarding.sample import MOST_ROWS, newest_files, sample_for_guesses
from gme_pipeline.jobs.cli.onboarding.suspects import catalog_suspicion, suspicion
from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.streams import Stream
from gme_pipeline.jobs.events.survey import survey_rows
from gme_pipeline.jobs.features.counts import rounded_sum, split_ads, with_counts
from gme_pipeline.jobs.frames import literal_column
from gme_pipeline.jobs.models.own_ranker import own_ranker, rankers_vocabulary
from gme_pipeline.jobs.models.recipe import recipe_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.formats import open_cells
from gme_pipeline.jobs.sources.listing import list_files, snapshot_files
from gme_pipeline.jobs.sources.mapping import Mapping, catalog_mapping, clicks_mapping, log_mapping, users_mapping
from gme_pipeline.jobs.sources.misreads import damage_named
from gme_pipeline.jobs.sources.reading import by_dialect, read_source
from gme_pipeline.jobs.sources.snapshots import parse_snapshot
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.secrets import mask_secrets

SHOWN_ROWS, SHOWN_FEATURES = 3, 6


@dataclass
class CheckResults:
    obstacles: list[str] = field(default_factory=list)
    warnings: int = 0

    def warn(self, text: str) -> None:
        self.warnings += 1
        print(f"WARNING: {text}")


def check_settings(settings: Settings, ds: str | None) -> None:
    night, findings = Night(settings, ds or settings.today().isoformat()), CheckResults()
    recipe_of(settings.model)
    if ranker := own_ranker(settings):
        rankers_vocabulary(ranker, settings)
    _check_warehouse(settings.warehouse)
    print(f"Java and Spark {night.spark.version} start on {mask_secrets(settings.spark.master)}.")

    events, is_whole = _read_log(night, findings)
    events = _with_clicks(night, events, findings) if settings.clicks else events
    [(first, last, rows, shown, clicks)] = events.agg(
        F.min("ds"), F.max("ds"), F.count("*"), rounded_sum(events, "_impressions"), rounded_sum(events, "_clicks")
    ).collect()
    events = with_counts(events.withColumn("draw", F.monotonically_increasing_id()))
    if not rows:
        raise PipelineError(f"The log has no usable row up to {night.ds}.")
    print(
        f"Its events run from {first} to {last}, with a click rate of {clicks / shown:.2%} ({clicks:,} of {shown:,})."
    )
    _check_totals(night, findings)
    if ds and ds != last and is_whole and not settings.impressions.allow_empty_days:
        findings.obstacles.append(f"The log has no impressions for {ds}.")
    night = Night(settings, ds or last)
    known = events.select("ad_id").limit(0)
    if settings.ads.path:
        known = _read_snapshot(night, catalog_mapping(settings), events.select("ad_id"), findings).toDF("ad_id")
        for name, attribute in settings.ads.attributes.items():
            if attribute.type == "number" and (flaw := catalog_suspicion(attribute.column or name)):
                findings.warn(f"The attribute '{name}' {flaw}.")
    if settings.users:
        _read_snapshot(night, users_mapping(settings), events.select(literal_column(settings.users.id)), findings)
    if not settings.ads.attributes:
        findings.warn("There are no ads.attributes, so every new ad will start from the same vector.")
    _check_features(settings, sample_for_guesses(events, rows), findings)
    _check_split(night, events, known, is_whole, findings)
    if findings.obstacles:
        raise PipelineError(f"Night {night.ds} would fail. {' '.join(findings.obstacles)}")
    print(f"Night {night.ds} would run{', but see the warnings' * bool(findings.warnings)}: gme run --date {night.ds}")


def _check_warehouse(root: Path | str) -> None:
    if isinstance(root, str):
        Warehouse(root)  # which lists the bucket
        return
    folder = next(path for path in (root, *root.parents) if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PipelineError(f"The warehouse cannot be written: {folder} is not a writable folder.")


def _read_log(night: Night, findings: CheckResults) -> tuple[DataFrame, bool]:
    """Its usable rows up to the night, and whether those are all."""
    log = night.settings.impressions
    files = [file for file in list_files(log) if (file.ds or "") <= night.ds]
    chosen = newest_files(files)
    if (parsed := read_source(night.spark, log_mapping(night.settings), chosen)) is None:
        raise PipelineError(f"impressions.path matches no file with content up to {night.ds}: {log.path}")
    rows, survey = survey_rows(Stream(night.settings), parsed.limit(MOST_ROWS))
    count = sum(summary.rows for days in survey.seen.values() for summary in days.values())
    for warning in survey.warnings:
        findings.warn(warning)
    if survey.filtered:
        print(f"{survey.filtered:,} rows are filtered out.")
    is_whole = len(chosen) == len(files) and count + survey.filtered < MOST_ROWS
    print(f"The log has {len(files):,} files; {'all its' if is_whole else 'a sample of'} {count:,} rows were read.")
    faulty, example = rows.agg(F.count("_problem"), F.min("_problem")).collect()[0]
    if faulty:
        report = findings.obstacles.append if faulty > count / 2 else findings.warn
        report(f"{faulty:,} rows would go to quarantine, such as: {example}.")
    events = rows.where(F.col("_problem").isNull() & (F.col("ds") <= night.ds))
    shown = [
        F.col("event_time").cast("string"),
        "label",
        *map(literal_column, [*night.settings.log_fields][:SHOWN_FEATURES]),
    ]
    _show(events.select("ad_id", *shown))
    return events, is_whole


def _with_clicks(night: Night, events: DataFrame, findings: CheckResults) -> DataFrame:
    mapping = clicks_mapping(night.settings)
    files = [file for file in list_files(mapping.source) if (file.ds or "") <= night.ds]
    if (rows := read_source(night.spark, mapping, newest_files(files))) is None:
        raise PipelineError(f"clicks.path matches no file with content up to {night.ds}: {mapping.source.path}")
    rows = rows.where("_passes").limit(MOST_ROWS).persist()
    with damage_named():
        [(count, faulty, example)] = rows.agg(F.count("*"), F.count("_problem"), F.min("_problem")).collect()
    clicked = rows.where("_problem IS NULL").select(F.col("_id").alias("event_id"), F.lit(1).alias("label")).distinct()
    events = events.drop("label").join(clicked, "event_id", "left").fillna({"label": 0}).persist()
    labelled = events.where("label = 1").count()
    print(f"clicks: {count:,} rows were read, which label {labelled:,} impressions.")
    if faulty:
        findings.warn(f"{faulty:,} clicks would go to quarantine, such as: {example}.")
    elif not labelled:
        findings.warn(f"No click has an impression. Is '{mapping.id}' the right column?")
    return events


def _check_totals(night: Night, findings: CheckResults) -> None:
    log = night.settings.impressions
    if log.totals or not log.label or not log.label.column:
        return
    mapping = log_mapping(night.settings)
    dialect, files = next(iter(by_dialect(mapping, newest_files(list_files(log))).items()))
    if not (count := guesses.first_named(dialect.columns, guesses.COUNT_NAMES)):
        return
    cells = open_cells(night.spark, log, dialect, files)
    texts = [
        cells.text(cells.column(name), name).cell.alias(f"_{at}") for at, name in enumerate((count, log.label.column))
    ]
    rows = cells.frame.select(texts).limit(MOST_ROWS).toArrow().to_pandas()
    if guesses.are_totals(rows["_0"], rows["_1"]):
        shown, clicks = (guesses.as_count(rows[name]).sum() for name in rows)
        findings.warn(
            f"The rows look like totals, of {shown:,.0f} impressions with {clicks / shown:.1%} clicked, but each is "
            f"read as one impression. Set `count: {count}` and `label: {log.label.column}` under `impressions`."
        )


def _read_snapshot(night: Night, mapping: Mapping, logged_ids: DataFrame, findings: CheckResults) -> DataFrame:
    rows, tallies, warnings, _ = parse_snapshot(
        night.spark, mapping, snapshot_files(mapping.source, mapping.name, night.ds), night.ds
    )
    rows = rows.where("_chosen")
    joined = logged_ids.toDF("_id").join(rows.select("_id", "_chosen"), "_id", "left")
    share = joined.agg(F.count("_chosen") / F.count("*")).collect()[0][0]
    print(f"{mapping.name}: {rows.count():,} rows, {tallies['repeated']:,} repeats; {share:.1%} of impressions match.")
    _show(rows.select(F.col("_id").alias(str(mapping.id)), *map(literal_column, [*mapping.features][:SHOWN_FEATURES])))
    for warning in warnings:
        findings.warn(warning)
    if mapping.where and not rows.where("_passes").take(1):
        findings.obstacles.append("No ad meets ads.active.")
    if share < 0.5:
        findings.warn(f"Most impressions are not in {mapping.name}.path. Is '{mapping.id}' the right column?")
    return rows.select("_id")


def _check_features(settings: Settings, sample: DataFrame, findings: CheckResults) -> None:
    fields = settings.logged_attributes | settings.impressions.features
    cells = [
        F.array_join(literal_column(name), "|").alias(name) if how.is_multivalued else literal_column(name)
        for name, how in fields.items()
    ]
    rows = sample.select("label", *cells).toArrow().to_pandas()
    for name, how in fields.items():
        if not rows[name].count():
            findings.warn(f"The feature '{name}' is empty in every row that was examined.")
        elif flaw := suspicion(rows[name], None if settings.impressions.count else rows["label"], how.type == "number"):
            findings.warn(f"The feature '{name}' {flaw}.")


def _check_split(night: Night, events: DataFrame, known: DataFrame, is_whole: bool, findings: CheckResults) -> None:
    split = night.settings.split
    if split.window_days:
        events = events.where(F.col("ds") > shift_day(night.ds, -split.window_days))
    if night.settings.impressions.event_id:
        events = events.where("event_id IS NULL").unionByName(
            events.dropna(subset="event_id").dropDuplicates(["event_id", "ad_id"])
        )
    ads = split_ads(events, known, split.threshold).toArrow().to_pandas()
    old, new = ads[ads.status == "old"], ads[ads.status == "new"]
    print(
        f"At a threshold of {split.threshold:,}, {len(old):,} ads are old, with {old.impressions.sum():,} impressions "
        f"and {old.clicks.sum():,} clicks, and {len(new):,} are new{'' if is_whole else ', going by the sample'}."
    )
    report = findings.obstacles.append if is_whole else findings.warn
    if old.empty:
        report(f"No ad is old: the most shown has {ads.impressions.max():,} impressions. Lower split.threshold.")
    elif not 0 < old.clicks.sum() < old.impressions.sum():
        report("The old ads' impressions all have the same label, so there is nothing to learn from.")
    # About half of the new ads and a fourteenth of the old ones judge a model.
    elif len(new[new.impressions > 0]) / 2 + len(old) / 14 < FEWEST_ADS or (
        new.clicks.sum() / 2 + old.clicks.sum() / 14 < FEWEST_CLICKS
    ):
        findings.warn(
            f"A model can be trained, but probably not judged: that takes {FEWEST_CLICKS} clicks on "
            f"{FEWEST_ADS} held-out ads. Its vectors will be unproven."
        )
    else:
        print("That is enough to train a model and judge it.")


def _show(rows: DataFrame) -> None:
    print_table(rows.columns, rows.take(SHOWN_ROWS))
