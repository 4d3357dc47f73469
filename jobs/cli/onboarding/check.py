"""`gme check`: read a sample of the sources, and say whether a night would run.

The sources' reader adds columns to the rows: `_id` is the source's ID, `_problem` says why a row is faulty, `_passes`
is whether it meets the source's filter, and `_chosen` marks the one row that is used of each ad or user.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_core.evaluation import FEWEST_ADS, FEWEST_CLICKS
from gme_core.training.tasks import HELD_OUT_SHARE
from gme_pipeline.jobs.cli.onboarding import guesses
from gme_pipeline.jobs.cli.onboarding.flaws import catalog_leak, feature_flaw
from gme_pipeline.jobs.cli.onboarding.sampling import MOST_ROWS, newest_files, sample_for_guesses
from gme_pipeline.jobs.cli.printing import print_table
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.load import faulty_share_limit
from gme_pipeline.jobs.events.streams import Stream
from gme_pipeline.jobs.events.survey import survey_rows
from gme_pipeline.jobs.features.counts import rounded_sum, split_ads, with_counts
from gme_pipeline.jobs.frames import quoted_column
from gme_pipeline.jobs.models.own_ranker import own_ranker, rankers_vocabulary
from gme_pipeline.jobs.models.recipe import recipe_of
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.formats import open_raw_rows
from gme_pipeline.jobs.sources.listing import list_files, snapshot_files
from gme_pipeline.jobs.sources.mapping import ColumnMapping, catalog_mapping, clicks_mapping, log_mapping, users_mapping
from gme_pipeline.jobs.sources.matching import files_up_to
from gme_pipeline.jobs.sources.misreads import name_damaged_file
from gme_pipeline.jobs.sources.reading import by_dialect, read_source
from gme_pipeline.jobs.sources.snapshots import parse_snapshot
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.secrets import mask_secrets

SHOWN_ROWS = 3
SHOWN_FEATURES = 6


@dataclass
class CheckResults:
    """What the check has found. An obstacle would make the night fail, and a warning would not."""

    obstacles: list[str] = field(default_factory=list)
    warnings: int = 0

    def warn(self, text: str) -> None:
        self.warnings += 1
        print(f"WARNING: {text}")


def check_settings(settings: Settings, ds: str | None) -> None:
    night = Night(settings, ds or settings.today().isoformat())
    results = CheckResults()
    # These two calls are made only for the errors that they raise on bad settings.
    recipe_of(settings.model)
    if ranker := own_ranker(settings):
        rankers_vocabulary(ranker, settings)
    _check_warehouse(settings.warehouse)
    print(f"Java and Spark {night.spark.version} start on {mask_secrets(settings.spark.master)}.")

    events, is_whole = _read_log(night, results)
    if settings.clicks:
        events = _with_clicks(night, events, results)
    [(first_day, last_day, row_count, impressions, clicks)] = events.agg(
        F.min("ds"), F.max("ds"), F.count("*"), rounded_sum(events, "_impressions"), rounded_sum(events, "_clicks")
    ).collect()
    # `with_counts` rounds fractional weights at random by each row's draw, for which any distinct number will do here.
    events = with_counts(events.withColumn("draw", F.monotonically_increasing_id()))
    if not row_count:
        raise PipelineError(f"The log has no usable row up to {night.ds}.")
    print(
        f"Its events run from {first_day} to {last_day}, "
        f"with a click rate of {clicks / impressions:.2%} ({clicks:,} of {impressions:,})."
    )
    _check_totals(night, results)
    if ds and ds != last_day and is_whole and not settings.impressions.allow_empty_days:
        results.obstacles.append(f"The log has no impressions for {ds}.")
    night = Night(settings, ds or last_day)
    catalog_ids = events.select("ad_id").limit(0)
    if settings.ads.path:
        catalog_ids = _read_snapshot(night, catalog_mapping(settings), events.select("ad_id"), results).toDF("ad_id")
        for name, attribute in settings.ads.attributes.items():
            flaw = catalog_leak(attribute.column or name) if attribute.type == "number" else None
            if flaw:
                results.warn(f"The attribute '{name}' {flaw}.")
    if settings.users:
        _read_snapshot(night, users_mapping(settings), events.select(quoted_column(settings.users.id)), results)
    if not settings.ads.attributes:
        results.warn("There are no ads.attributes, so every new ad will start from the same vector.")
    _check_features(settings, sample_for_guesses(events, row_count), results)
    _check_split(night, events, catalog_ids, is_whole, results)
    if results.obstacles:
        raise PipelineError(f"Night {night.ds} would fail. {' '.join(results.obstacles)}")
    caveat = ", but see the warnings" if results.warnings else ""
    print(f"Night {night.ds} would run{caveat}: gme run --date {night.ds}")


def _check_warehouse(root: Path | str) -> None:
    if isinstance(root, str):  # the address of a bucket
        Warehouse(root)  # opening it lists the bucket, which checks the access
        return
    folder = next(path for path in (root, *root.parents) if path.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PipelineError(f"The warehouse cannot be written: {folder} is not a writable folder.")


def _read_log(night: Night, results: CheckResults) -> tuple[DataFrame, bool]:
    """Return the log's usable rows up to the night, and whether they are all of them rather than a sample."""
    log = night.settings.impressions
    files = files_up_to(list_files(log), night.ds)
    chosen_files = newest_files(files)
    parsed = read_source(night.spark, log_mapping(night.settings), chosen_files)
    if parsed is None:
        raise PipelineError(f"impressions.path matches no file with content up to {night.ds}: {log.path}")
    rows, survey = survey_rows(Stream(night.settings), parsed.limit(MOST_ROWS))
    count = sum(summary.rows for days in survey.seen.values() for summary in days.values())
    for warning in survey.warnings:
        results.warn(warning)
    if survey.filtered:
        print(f"{survey.filtered:,} rows are filtered out.")
    is_whole = len(chosen_files) == len(files) and count + survey.filtered < MOST_ROWS
    print(f"The log has {len(files):,} files; {'all its' if is_whole else 'a sample of'} {count:,} rows were read.")
    faulty, example = rows.agg(F.count("_problem"), F.min("_problem")).collect()[0]
    if faulty:
        limit = faulty_share_limit("faulty rows", faulty, count, night.settings.gates.max_quarantined_jump)
        report = results.warn if limit.holds else results.obstacles.append
        report(f"{faulty:,} rows would go to quarantine, such as: {example}.")
    events = rows.where(F.col("_problem").isNull() & (F.col("ds") <= night.ds))
    shown_columns = [
        F.col("event_time").cast("string"),
        "label",
        *map(quoted_column, [*night.settings.log_fields][:SHOWN_FEATURES]),
    ]
    _print_first_rows(events.select("ad_id", *shown_columns))
    return events, is_whole


def _with_clicks(night: Night, events: DataFrame, results: CheckResults) -> DataFrame:
    """Return the impressions, labeled by the clicks' own files."""
    mapping = clicks_mapping(night.settings)
    files = files_up_to(list_files(mapping.source), night.ds)
    rows = read_source(night.spark, mapping, newest_files(files))
    if rows is None:
        raise PipelineError(f"clicks.path matches no file with content up to {night.ds}: {mapping.source.path}")
    rows = rows.where("_passes").limit(MOST_ROWS).persist()
    with name_damaged_file():
        [(count, faulty, example)] = rows.agg(F.count("*"), F.count("_problem"), F.min("_problem")).collect()
    clicked = rows.where("_problem IS NULL").select(F.col("_id").alias("event_id"), F.lit(1).alias("label")).distinct()
    events = events.drop("label").join(clicked, "event_id", "left").fillna({"label": 0}).persist()
    labelled = events.where("label = 1").count()
    print(f"clicks: {count:,} rows were read, which label {labelled:,} impressions.")
    if faulty:
        results.warn(f"{faulty:,} clicks would go to quarantine, such as: {example}.")
    elif not labelled:
        results.warn(f"No click has an impression. Is '{mapping.id}' the right column?")
    return events


def _check_totals(night: Night, results: CheckResults) -> None:
    """Warn if the rows look like aggregated counts, but the settings read each as one impression."""
    log = night.settings.impressions
    if log.totals or not log.label or not log.label.column:
        return
    mapping = log_mapping(night.settings)
    dialect, files = next(iter(by_dialect(mapping, newest_files(list_files(log))).items()))
    count_column = guesses.first_named(dialect.columns, guesses.COUNT_NAMES)
    if not count_column:
        return
    raw_rows = open_raw_rows(night.spark, log, dialect, files)
    texts = [
        raw_rows.text(raw_rows.column(name), name).cell.alias(alias)
        for name, alias in ((count_column, "_count"), (log.label.column, "_label"))
    ]
    rows = raw_rows.frame.select(texts).limit(MOST_ROWS).toArrow().to_pandas()
    if guesses.are_totals(rows["_count"], rows["_label"]):
        impressions = guesses.as_count(rows["_count"]).sum()
        clicks = guesses.as_count(rows["_label"]).sum()
        results.warn(
            f"The rows look like totals, of {impressions:,.0f} impressions with {clicks / impressions:.1%} clicked, "
            "but each is read as one impression. "
            f"Set `count: {count_column}` and `label: {log.label.column}` under `impressions`."
        )


def _read_snapshot(night: Night, mapping: ColumnMapping, logged_ids: DataFrame, results: CheckResults) -> DataFrame:
    """Check the catalog or the users' file against the log's IDs, and return its own IDs."""
    rows, tallies, warnings, _ = parse_snapshot(
        night.spark, mapping, snapshot_files(mapping.source, mapping.name, night.ds), night.ds
    )
    rows = rows.where("_chosen")
    joined = logged_ids.toDF("_id").join(rows.select("_id", "_chosen"), "_id", "left")
    matched_share = joined.agg(F.count("_chosen") / F.count("*")).collect()[0][0]
    repeats = tallies["repeated"]
    print(f"{mapping.name}: {rows.count():,} rows, {repeats:,} repeats; {matched_share:.1%} of impressions match.")
    _print_first_rows(
        rows.select(F.col("_id").alias(str(mapping.id)), *map(quoted_column, [*mapping.features][:SHOWN_FEATURES]))
    )
    for warning in warnings:
        results.warn(warning)
    if mapping.where and not rows.where("_passes").take(1):
        results.obstacles.append("No ad meets ads.active.")
    if matched_share < 0.5:
        results.warn(f"Most impressions are not in {mapping.name}.path. Is '{mapping.id}' the right column?")
    return rows.select("_id")


def _check_features(settings: Settings, sample: DataFrame, results: CheckResults) -> None:
    fields = settings.logged_attributes | settings.impressions.features
    columns = [
        F.array_join(quoted_column(name), "|").alias(name) if feature.is_multivalued else quoted_column(name)
        for name, feature in fields.items()
    ]
    rows = sample.select("label", *columns).toArrow().to_pandas()
    label = None if settings.impressions.count else rows["label"]  # a row of totals has no single label
    for name, feature in fields.items():
        if not rows[name].count():
            results.warn(f"The feature '{name}' is empty in every row that was examined.")
        elif flaw := feature_flaw(rows[name], label, feature.type == "number"):
            results.warn(f"The feature '{name}' {flaw}.")


def _check_split(
    night: Night, events: DataFrame, catalog_ids: DataFrame, is_whole: bool, results: CheckResults
) -> None:
    """Split the ads into old and new, and say whether that is enough to train a model and to evaluate it.

    `is_whole` says that the events are the whole log. If they are a sample, a shortage is only a warning.
    """
    split = night.settings.split
    if split.window_days:
        events = events.where(F.col("ds") > shift_day(night.ds, -split.window_days))
    if night.settings.impressions.event_id:  # an event that was delivered twice counts once
        events = events.where("event_id IS NULL").unionByName(
            events.dropna(subset="event_id").dropDuplicates(["event_id", "ad_id"])
        )
    ads = split_ads(events, catalog_ids, split.threshold).toArrow().to_pandas()
    old = ads[ads.status == "old"]
    new = ads[ads.status == "new"]
    print(
        f"At a threshold of {split.threshold:,}, {len(old):,} ads are old, with {old.impressions.sum():,} impressions "
        f"and {old.clicks.sum():,} clicks, and {len(new):,} are new{'' if is_whole else ', going by the sample'}."
    )
    # A model is evaluated on half of the ads that its network has not seen: the new ones, and if need be some old ones.
    test_ads = (len(new[new.impressions > 0]) + HELD_OUT_SHARE * len(old)) / 2
    test_clicks = (new.clicks.sum() + HELD_OUT_SHARE * old.clicks.sum()) / 2
    report = results.obstacles.append if is_whole else results.warn
    if old.empty:
        report(f"No ad is old: the most shown has {ads.impressions.max():,} impressions. Lower split.threshold.")
    elif not 0 < old.clicks.sum() < old.impressions.sum():
        report("The old ads' impressions all have the same label, so there is nothing to learn from.")
    elif test_ads < FEWEST_ADS or test_clicks < FEWEST_CLICKS:
        results.warn(
            f"A model can be trained, but probably not judged: that takes {FEWEST_CLICKS} clicks on "
            f"{FEWEST_ADS} held-out ads. Its vectors will be unproven."
        )
    else:
        print("That is enough to train a model and judge it.")


def _print_first_rows(rows: DataFrame) -> None:
    print_table(rows.columns, rows.take(SHOWN_ROWS))
