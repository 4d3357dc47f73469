"""The log's rows as the reader gives them, without the rest of `ingest`."""

from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.sources.mapping import log_mapping
from gme_pipeline.jobs.sources.misreads import misread_aggregates, name_damaged_file, refuse_misread
from gme_pipeline.jobs.sources.reading import read_source


def read(project):
    night, mapping = project.night("2024-03-09"), log_mapping(project.settings)
    rows = read_source(night.spark, mapping, [file.path for file in list_files(mapping.source)]).persist()
    with name_damaged_file():
        project.warnings = refuse_misread(mapping, rows.groupBy("_uri").agg(*misread_aggregates()).collect())
    return rows.toArrow().to_pylist()
