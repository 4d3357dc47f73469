"""Parsing of a snapshot of the ad catalog or the users file into one row per ID.

The columns `_id`, `_uri`, `_passes`, `_problem` and `_cut` come from `read_source`, which explains them. Here its
`event_time` is when an ad was `created`.
"""

from collections.abc import Iterable
from typing import NamedTuple

from pyspark import StorageLevel
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.frames import day_of, quoted_column
from gme_pipeline.jobs.sources.mapping import ColumnMapping
from gme_pipeline.jobs.sources.matching import SourceFile, days_in
from gme_pipeline.jobs.sources.misreads import misread_aggregates, name_damaged_file, path_of, refuse_misread
from gme_pipeline.jobs.sources.reading import content_hash, read_source
from gme_pipeline.schemas.sources import Time

# The rows that are counted: those that another row of their ID beats, faulty ones, and those with a truncated value.
TALLIES = "repeated", "quarantined", "cut"


class ParsedSnapshot(NamedTuple):
    rows: DataFrame  # as `one_row_each` marks them
    tallies: dict[str, int]  # by the names in `TALLIES`
    warnings: list[str]
    next_created: str | None  # the first day after the night's on which one of the ads is `created`


def creation_time(setting: Time | None) -> Column:
    """Return when each of the reader's rows was created, which is null without the setting `ads.created`."""
    return F.col("event_time") if setting else F.lit(None).cast("timestamp")


def one_row_each(rows: DataFrame, mapping: ColumnMapping, ds: str) -> DataFrame:
    """Add `_chosen`, true on one row of each ID that exists on `ds`, and `_repeat` on its other rows.

    A row exists unless it is `created` after `ds`. The highest version wins, and then the newest `created`. A row that
    ties with the winner but differs from it has the winner's file in `_tied_with`.
    """
    created = creation_time(mapping.time)
    exists = F.col("_id").isNotNull() & ~F.col("_is_malformed") & F.coalesce(day_of(created) <= ds, F.lit(True))
    version = F.col("_version") if mapping.version else F.lit(0)
    rank = F.struct(exists.alias("exists"), version.alias("version"), created.alias("created"))
    content = content_hash(["_passes", *sorted(mapping.features)])
    best_first = Window.partitionBy("_id").orderBy(rank.desc(), content)
    is_first = F.row_number().over(best_first) == 1
    is_tied = exists & rank.eqNullSafe(F.first(rank).over(best_first)) & (content != F.first(content).over(best_first))
    marks = {
        "_chosen": exists & is_first,
        "_repeat": exists & ~is_first,
        "_tied_with": F.when(is_tied, F.first("_uri").over(best_first)),
    }
    return rows.withColumns(marks)


def parse_snapshot(spark: SparkSession, mapping: ColumnMapping, files: list[SourceFile], ds: str) -> ParsedSnapshot:
    """Read and check a snapshot's files, and mark the row that describes each ID on `ds`."""
    rows = read_source(spark, mapping, [file.path for file in files])
    if rows is None:
        raise PipelineError(f"{files[0].path} is empty.")
    if mapping.forgotten:  # drop erased users. A catalog has none, and keeps its inactive ads, which do not pass.
        rows = rows.where("_passes")
    rows = one_row_each(_reject_total_rows(rows, mapping), mapping, ds).persist(StorageLevel.DISK_ONLY)
    counters = F.count_if("_repeat"), F.count("_problem"), F.count(F.when(F.col("_chosen"), F.col("_cut")))
    tallies = [counter.alias(name) for counter, name in zip(counters, TALLIES, strict=True)]
    tie = F.when(F.col("_tied_with").isNotNull(), F.struct("_id", "_tied_with"))
    diagnostics = [
        F.min("_problem").alias("problem"),
        F.collect_set("_cut").alias("cut_features"),
        *misread_aggregates(),
        F.min(tie).alias("tie"),
    ]
    if mapping.time:
        # If none of a file's times can be read, the format is at fault, and not the rows.
        format_problem = F.when(F.col("_problem").contains("created.format"), F.col("_problem"))
        diagnostics.append(F.when(F.count("event_time") == 0, F.min(format_problem)).alias("format_problem"))
        later_day = F.when(day_of("event_time") > ds, day_of("event_time"))
        diagnostics.append(F.min(later_day).alias("next_created"))
    with name_damaged_file():
        by_file = rows.groupBy("_uri").agg(*tallies, *diagnostics).collect()
    warnings = refuse_misread(mapping, by_file)
    for row in by_file:
        if mapping.time and row["format_problem"]:
            raise PipelineError(f"{path_of(row['_uri'])}: {row['format_problem']}.")
    ties = [(*row["tie"], row["_uri"]) for row in by_file if row["tie"]]  # an ID, and the two files of its rows
    if ties:
        rows.unpersist()
        raise _tie_error(mapping, *min(ties))
    warnings += [
        f"{path_of(row['_uri'])} has {row['quarantined']:,} faulty rows, such as: {row['problem']}."
        for row in by_file
        if row["problem"]
    ]
    counts = {name: sum(row[name] for row in by_file) for name in TALLIES}
    if counts["cut"]:
        cut_features = {f"'{name}'" for row in by_file for name in row["cut_features"] if not name.startswith("_")}
        cut_names = ", ".join(sorted(cut_features)) or "text"
        say(f"  {counts['cut']:,} {mapping.name} are kept, with a long {cut_names} cut short; see `max_values`.")
    if not by_file:
        warnings.append(f"{files[0].path} has no rows, so {mapping.name}.path describes nothing.")
    if counts["repeated"] and not mapping.version and _span_several_days(file.path for file in files):
        warnings.append(
            f"{mapping.name}.path holds snapshots of several days, so an ID that the newest lacks is still read. "
            "Put {ds} in place of the date, and each night takes the newest."
        )
    next_created = min((row["next_created"] for row in by_file if mapping.time and row["next_created"]), default=None)
    return ParsedSnapshot(rows, counts, warnings, next_created)


def _span_several_days(paths: Iterable[str]) -> bool:
    return len({tuple(days_in(path)) for path in paths}) > 1


def _tie_error(mapping: ColumnMapping, id: str, *uris: str) -> PipelineError:
    paths = sorted({*map(path_of, uris)})
    name = mapping.name
    if mapping.version:
        advice = f"They have the same {name}.version, so set that to a column or `sql` that tells them apart."
    else:
        advice = f"Set {name}.version to the column that says which is newer, such as the time of the last update."
    if _span_several_days(paths):
        advice += f" If each file is a whole snapshot, put {{ds}} in place of the date in {name}.path."
    # An alert may be posted to a chat, where a user's ID does not belong.
    whose = f"the ID '{id}'" if name == "ads" else "one ID"
    return PipelineError(
        f"{' and '.join(paths)}: {whose} has rows that disagree. {advice} "
        f"If they describe different {name}, set {name}.id to `sql` over all the columns of the key."
    )


def _reject_total_rows(rows: DataFrame, mapping: ColumnMapping) -> DataFrame:
    """Mark a report's closing row of totals as faulty. It has a word for an ID, and otherwise only numbers."""
    is_total = F.col("_id").rlike(r"(?i)^(grand )?totals?(:.*)?$")
    for name, feature in mapping.features.items():
        if feature.type != "number":
            is_total &= quoted_column(name).isNull()
    overrides = {"_id": F.lit(None), "_problem": F.lit("it is a row of totals"), "_raw": F.col("_id")}
    return rows.withColumns({name: F.when(is_total, value).otherwise(F.col(name)) for name, value in overrides.items()})
