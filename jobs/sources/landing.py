"""Whether a source's files for a day have arrived, judged by listings alone."""

from datetime import datetime

from gme_pipeline.jobs.sources.listing import matching_files
from gme_pipeline.schemas.sources import Source


def log_has_landed(log: Source, ds: str, end_of_day: datetime) -> bool:
    """With `{ds}`, the day has a file. Without, some file was written after the day ended."""
    files, _ = matching_files(log)
    return any(file.ds == ds if log.is_dated else file.modified_ns >= end_of_day.timestamp() * 1e9 for file in files)
