"""The check that a day's files have all arrived. The Airflow sensor runs it, so it uses only file listings."""

from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median_low

from gme_pipeline.jobs.days import days_between, shift_day
from gme_pipeline.jobs.sources.matching import SourceFile, days_in, matching_files
from gme_pipeline.jobs.sources.trees import tree_of, upward
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Source

SUCCESS = "_SUCCESS"  # the marker file that Spark and Hadoop leave in a folder once they have written all of it
# How many earlier days, or gaps between snapshots, show what is usual.
RECENT = 7


def awaited_sources(settings: Settings, ds: str) -> list[str]:
    """Return a sentence for each source that night `ds` must still wait for, which names it and says why."""
    reasons: dict[str, str | None] = {}
    for name, events in (("impressions", settings.impressions), ("clicks", settings.clicks)):
        if events:
            reasons[name] = _Listing(events).why_events_are_awaited(ds, settings.end_of_day(ds))
    for name, snapshots in (("ads", settings.ads), ("users", settings.users)):
        if snapshots and snapshots.is_dated:
            reasons[name] = _Listing(snapshots).why_snapshot_is_awaited(ds)
    return [f"{name}.path {reason}." for name, reason in reasons.items() if reason]


def usual_gap(days: Iterable[str]) -> int | None:
    """Return the median gap between the latest of these snapshot dates, in days, or None if there is no gap."""
    gaps = [days_between(earlier, later) for earlier, later in pairwise(sorted({*days}))]
    return median_low(gaps[-RECENT:]) if gaps else None


class _Listing:
    """One source's data files, and the `_SUCCESS` markers in the folders of its days."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.files: list[SourceFile] = matching_files(source).files
        self.file_counts = Counter(file.ds for file in self.files if file.ds)  # by the day in their path

    def why_events_are_awaited(self, ds: str, end_of_day: datetime) -> str | None:
        """Say why the day's impressions or clicks look incomplete, or return None if they do not."""
        if not self.files:
            return "matches no file"
        write_times = [file.modified_ns for file in self.files]
        if self.source.is_dated:  # its path has `{ds}`
            markers = self._markers_around(ds)
            if reason := self._why_day_is_partial(ds, markers):
                return reason
            write_times += markers[ds]
        # The folder named `ds` is not enough: it may be a UTC day, which ends before the user's day does.
        newest = datetime.fromtimestamp(max(write_times) / 1e9, UTC)
        if newest < end_of_day:
            return f"was last written at {newest:%F %R} UTC, before the day ended at {end_of_day:%F %R} UTC"
        return None

    def why_snapshot_is_awaited(self, ds: str) -> str | None:
        """Say why the night must wait for a snapshot of the ads or the users, or return None if it need not."""
        newest = max(self.file_counts, default=None)
        if newest is None:
            return "matches no file"
        if newest == ds:
            return _why_markers_are_missing(ds, self._markers_around(ds))
        if newest < ds and usual_gap(self.file_counts) == 1:
            return f"gets a snapshot daily, but its newest is of {newest}"
        return None

    def _why_day_is_partial(self, ds: str, markers: dict[str, list[int]]) -> str | None:
        count = self.file_counts[ds]
        if not count:
            return f"has no file for {ds}"
        if markers[ds] or markers[shift_day(ds, -1)]:
            return _why_markers_are_missing(ds, markers)
        # An export's number of files varies with its size, so the day before alone would often ask for too many.
        recent_counts = (self.file_counts[shift_day(ds, -back)] for back in range(1, RECENT + 1))
        fewest = min(filter(None, recent_counts), default=0)
        if count < fewest and max(self.file_counts) == ds:
            return f"has {count:,} of the usual {fewest:,} or more files for {ds}, and none for a later day"
        return None

    def _markers_around(self, ds: str) -> dict[str, list[int]]:
        """Return when each marker was written, for `ds` and the days before and after it."""
        pattern = self.source.path or ""
        tree = tree_of(pattern)
        markers = {}
        for day in (shift_day(ds, -1), ds, shift_day(ds, 1)):
            parents = {file.path.rpartition("/")[0] for file in self.files if file.ds == day}
            folders = {folder for parent in parents for folder in upward(parent) if day in days_in(folder)}
            paths = {path for folder in folders for path in tree.below(folder) if path.endswith(f"/{SUCCESS}")}
            markers[day] = [marker.modified_ns for marker in map(tree.file, paths) if marker]
        return markers


def _why_markers_are_missing(ds: str, markers: dict[str, list[int]]) -> str | None:
    """Say why the day's `_SUCCESS` markers look incomplete, or return None if they do not.

    Markers are counted, because a writer may leave one in each hour's folder.
    """
    before, count, after = (len(markers[shift_day(ds, days)]) for days in (-1, 0, 1))
    if before and not count:
        return f"has no {SUCCESS} for {ds}, though the day before has one"
    # A day may have fewer hours than the one before. A marker of the next day shows that the writer is done with it.
    if count < before and not after:
        return f"has {count:,} {SUCCESS} markers for {ds}, where the day before has {before:,}"
    return None
