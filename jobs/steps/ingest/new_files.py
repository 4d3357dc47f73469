"""The starting point of a stream's load: its ledger, which is rebuilt if need be, and its source files."""

from copy import deepcopy
from dataclasses import replace

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.events.selection import Selection, request_for
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.steps.ingest.stored import StreamFiles
from gme_pipeline.jobs.warehouse.ledger import Ledger, read_ledger
from gme_pipeline.jobs.warehouse.manifests import Manifest
from gme_pipeline.jobs.warehouse.retention import pruned_before
from gme_pipeline.schemas import Settings


def select_files(night: Night, draft: Draft, stored: StreamFiles) -> Selection:
    """Return the selection of the stream's source files that this night must read."""
    settings = night.settings
    warehouse = night.warehouse
    stream = stored.stream
    ledger = read_ledger(warehouse, stream.ledger_file) or _rebuild_ledger(night, draft, stored)
    if ledger.timezone != settings.timezone:
        raise PipelineError(
            f"The days of {settings.warehouse} are cut in {ledger.timezone}, not {settings.timezone}. "
            "Set `timezone` back, or use a new warehouse."
        )
    files = list_files(stream.source)
    if not files and not stored.events:
        raise PipelineError(f"{stream.name}.path matches no file with content: {stream.source.path}")
    first_day = pruned_before(warehouse) or ""
    untracked = stored.untracked_days(warehouse, ledger, first_day)
    if damaged := sorted(untracked & ledger.days.keys()):
        draft.findings.warn(f"Stored files of {', '.join(damaged[:10])} were changed, so the log is read again.")
    has_rows_on_time = any(day_file.day == day_file.arrived == night.ds for day_file in stored.events)
    request = replace(
        request_for(stream, night.ds),
        reload=draft.flags.reload,
        remap=ledger.mapping_key != stream.mapping_key(),  # the settings by which files are parsed have changed
        is_gap=not has_rows_on_time,
        untracked=untracked,
        pruned_before=first_day,
    )
    return Selection(ledger, files, request)


def _rebuild_ledger(night: Night, draft: Draft, stored: StreamFiles) -> Ledger:
    """Return a ledger that lists no file and no day, so that each file is read again and matched to the stored rows."""
    stream = stored.stream
    day_files = stored.events + stored.counts + stored.origins
    if not day_files:
        return Ledger(timezone=night.settings.timezone, mapping_key=stream.mapping_key())
    draft.findings.warn(
        f"{stream.ledger_file} was missing or damaged, so it is rebuilt from the stored days and the log."
    )
    manifests = (night.manifests.get(ds, "ingest") for ds in night.manifests.nights())
    runs = [run for run in manifests if run]
    # The stored rows were parsed with the last run's settings, which may differ from tonight's.
    if last_run := max(runs, key=lambda run: run.started_at, default=None):
        stream = replace(stream, settings=_settings_of(last_run, night.settings))
    last_load = max(day_file.load for day_file in day_files)
    nights = sorted({run.ds for run in runs} | {day_file.arrived for day_file in stored.counts})
    return Ledger(
        timezone=stream.settings.timezone,
        mapping_key=stream.mapping_key(),
        field_types=stream.field_types,
        loads=last_load,
        since=last_load,
        loaded_after=dict(zip(nights, ["", *nights], strict=False)),  # the nights are assumed to have run in order
    )


def _settings_of(run: Manifest, tonight: Settings) -> Settings:
    """Return an earlier run's settings.

    A manifest spells out every default, but `whole_numbers` enters a fingerprint only if the user wrote it.
    So it is taken to have been unset where it is unset tonight, unless its value was another.
    """
    written = deepcopy(run.settings)
    for name, source in (("impressions", tonight.impressions), ("clicks", tonight.clicks)):
        section = written.get(name) or {}
        is_unset = source and "whole_numbers" not in source.model_fields_set
        if is_unset and section.get("whole_numbers"):
            del section["whole_numbers"]
    return Settings.model_validate(written)
