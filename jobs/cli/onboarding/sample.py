"""The limits on how much of a source `gme init` and `gme check` read."""

from pyspark.sql import DataFrame

from gme_pipeline.jobs.sources.listing import SourceFile

MOST_BYTES = 128 * 2**20
MOST_ROWS = 2_000_000  # the rows that are counted
STUDIED_ROWS = 50_000  # the rows whose values are examined


def newest_files(files: list[SourceFile]) -> list[str]:
    """Return the newest file, and as many of the next newest as fit in `MOST_BYTES`."""
    chosen: list[str] = []
    size = 0
    for file in sorted(files, key=lambda file: (file.ds or "", file.path), reverse=True):
        size += file.bytes
        if chosen and size > MOST_BYTES:
            break
        chosen.append(file.path)
    return chosen


def sample_for_guesses(rows: DataFrame, count: int) -> DataFrame:
    """Return a random sample of about `STUDIED_ROWS` rows, given that there are `count`."""
    return rows.sample(fraction=min(1.0, STUDIED_ROWS / max(count, 1)), seed=0)
