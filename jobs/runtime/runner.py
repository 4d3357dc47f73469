"""The runner of a step: it takes the locks, checks preconditions, commits the output and records any failure."""

import importlib
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.fingerprint import fingerprint, step_key
from gme_pipeline.jobs.gates.keeper import Gatekeeper
from gme_pipeline.jobs.gates.usual import BASELINE_DAYS
from gme_pipeline.jobs.runtime.chain import input_token
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.progress import reporting
from gme_pipeline.jobs.runtime.step_list import STEPS, Flags, Step
from gme_pipeline.jobs.sources.transcoding import discard_transcoded_copies
from gme_pipeline.jobs.warehouse.files import FORMAT_VERSION, INGEST, MODELS, STORE
from gme_pipeline.jobs.warehouse.manifests import Failure, Findings, Manifest
from gme_pipeline.jobs.warehouse.retention import pruned_before
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.withdrawals import needs_repair, repair_withdrawals
from gme_pipeline.schemas.tables import IMPRESSIONS

# These steps write what all nights share, so they take a lock beside their night's own.
SHARED_LOCKS = {"ingest": INGEST, "train": MODELS, "publish": STORE}


def run_night(night: Night, flags: Flags) -> None:
    for step in STEPS:
        run_step(night, step, flags)


def run_step(night: Night, step: Step, flags: Flags) -> Manifest:
    """Run one step under its locks, commit its output, and return its manifest."""
    today = night.settings.today().isoformat()
    if night.ds > today:
        raise PipelineError(f"Night {night.ds} is in the future: today is {today}.")
    say(f"{night.ds} {step.name}")
    night = replace(night)  # a copy without the last step's cached session and history
    warehouse = night.warehouse
    assert warehouse.stored_format() == FORMAT_VERSION, "callers migrate the warehouse first"
    warehouse.stamp()  # records the format's version, if that is missing
    _require_history(night)
    if needs_repair(warehouse):  # the record of the nights and models that were rolled back is damaged
        with night.lock(STORE):
            repair_withdrawals(warehouse)
    with ExitStack() as stack:
        stack.enter_context(night.lock())
        if shared_lock := SHARED_LOCKS.get(step.name):
            stack.enter_context(night.lock(shared_lock))
        staging = Staging(warehouse, shared_lock or step.staging_name(night.ds))
        findings = Findings()
        try:
            # This finishes or drops what a killed run has left, and on the way out does the same for this run.
            staging.recover()
            stack.callback(staging.recover)
            if step.engine == "spark" and shared_lock != INGEST:
                # The listing is cached now, since it takes a lock, and waiting for one ends the Spark application.
                night.day_files(IMPRESSIONS)
            draft = new_draft(night, step.name, staging, flags)
            findings = draft.findings
            manifest = _execute_step(night, step, draft)
            manifest_path = night.manifests.path(night.ds, step.name)
            warehouse.storage.write_text(staging.stage(manifest_path), manifest.model_dump_json(indent=2))
            staging.commit(mark=manifest_path)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no `Exception`
            _record_failure(night, step, findings, error)
            raise
        night.manifests.clear_failure(night.ds, step.name)
    counts = [f"{count:,} {name.replace('_', ' ')}" for name, count in manifest.counts.items() if count]
    say(f"  {', '.join(counts) or 'done'} ({manifest.seconds:.1f} s)")
    return manifest


def new_draft(night: Night, step: str, staging: Staging, flags: Flags) -> Draft:
    """Return an empty draft, whose gate knows the step's manifests of earlier nights and of this night's last run."""
    findings = Findings()
    last_run = night.manifests.get(night.ds, step)
    earlier_nights = night.manifests.before(night.ds, step, BASELINE_DAYS)
    gate = Gatekeeper(
        staging,
        findings,
        earlier_nights,
        last_run.gates if last_run else [],
        flags.accept_unusual,
        executors=night.executors_for,
    )
    return Draft(night.ds, flags, staging, gate, findings, last_run)


def _require_history(night: Night) -> None:
    """Raise if the night needs impressions that `gme prune` has deleted."""
    window_days = night.settings.split.window_days
    first_kept_day = pruned_before(night.warehouse)
    if first_kept_day and (not window_days or shift_day(night.ds, 1 - window_days) < first_kept_day):
        raise PipelineError(
            f"Night {night.ds} needs impressions from before {first_kept_day}, which `gme prune` has deleted. "
            "Shorten split.window_days, or run it into a new warehouse."
        )


def _execute_step(night: Night, step: Step, draft: Draft) -> Manifest:
    """Run the step's module into the draft, and return the manifest of that run."""
    started = datetime.now(UTC)
    findings = draft.findings
    previous_token = input_token(night, step.name)
    settings_key = step_key(night.settings, step.name)
    try:
        with reporting(night):
            importlib.import_module(f"gme_pipeline.jobs.steps.{step.module}").run(night, draft)
    finally:
        if night.started_spark:
            discard_transcoded_copies()  # of source files that Spark could not read as they were
            with suppress(Exception):  # with a dead JVM, this error would hide the step's own
                night.spark.catalog.clearCache()
    findings.seconds = (datetime.now(UTC) - started).total_seconds()
    return Manifest(
        **dict(findings),
        step=step.name,
        ds=night.ds,
        code_version=version("gme-pipeline"),
        host=socket.gethostname(),
        started_at=started,
        settings=night.settings.without_secrets(),
        settings_key=settings_key,
        after=previous_token,
        token=fingerprint(previous_token, settings_key, findings.history, findings.model_version, draft.digests),
    )


def _record_failure(night: Night, step: Step, findings: Findings, error: BaseException) -> None:
    from gme_pipeline.jobs.steps.report.page import page_path, render_page

    failure = Failure(step=step.name, ds=night.ds, at=datetime.now(UTC), message=one_line(error), gates=findings.gates)
    try:
        night.warehouse.storage.write_text(night.manifests.path(night.ds, "failure"), failure.model_dump_json(indent=2))
        night.warehouse.storage.write_text(page_path(night), render_page(night))
    except BaseException as recording_error:  # a full disk, say: the first error is the one to raise
        say(f"  The failure could not be recorded: {one_line(recording_error)}")
