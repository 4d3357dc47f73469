"""The night's copy of the catalog and of the users."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import snapshot_files
from gme_pipeline.jobs.sources.mapping import Mapping
from gme_pipeline.jobs.sources.snapshots import parse_snapshot
from gme_pipeline.jobs.steps.ingest.refusals import quarantine_rows
from gme_pipeline.jobs.warehouse.manifests import InputFile


def read_snapshot(night: Night, draft: Draft, mapping: Mapping) -> tuple[DataFrame, DataFrame]:
    """One row for each `_id`, and the rows for quarantine. A row with a bad value is in both."""
    files = snapshot_files(mapping.source, mapping.name, night.ds)
    draft.findings.inputs += [InputFile(path=file.path, bytes=file.bytes) for file in files]
    rows, tallies, warnings = parse_snapshot(night.spark, mapping, files, night.ds)
    draft.findings.counts |= {f"{mapping.name}_{name}": count for name, count in tallies.items()}
    for warning in warnings:
        draft.findings.warn(warning)
    return rows.where("_chosen"), quarantine_rows(rows.where(F.col("_problem").isNotNull()))
