"""Running a step: its locks, its preconditions, its commit, and what a failure leaves."""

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
from gme_pipeline.jobs.gates.usual import LOOK_BACK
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

SHARED_LOCKS = {"ingest": INGEST, "train": MODELS, "publish": STORE}


def run_night(night: Night, flags: Flags) -> None:
    for step in STEPS:
        run_step(night, step, flags)


def run_step(night: Night, step: Step, flags: Flags) -> Manifest:
    if night.ds > (today := night.settings.today().isoformat()):
        raise PipelineError(f"Night {night.ds} is in the future: today is {today}.")
    say(f"{night.ds} {step.name}")
    night = replace(night)  # without the last step's session and history
    warehouse = night.warehouse
    assert warehouse.stored_format() == FORMAT_VERSION, "callers migrate the warehouse first"
    warehouse.stamp()
    _require_history(night)
    if needs_repair(warehouse):
        with night.lock(STORE):
            repair_withdrawals(warehouse)
    with ExitStack() as stack:
        stack.enter_context(night.lock())
        if shared := SHARED_LOCKS.get(step.name):
            stack.enter_context(night.lock(shared))
        staging, findings = Staging(warehouse, shared or f"{night.ds}-{step.name}"), Findings()
        try:
            staging.recover()
            stack.callback(staging.recover)
            if step.engine == "spark" and shared != INGEST:
                night.history(IMPRESSIONS)  # which takes a lock
            draft = new_draft(night, step.name, staging, flags)
            findings = draft.findings
            manifest = _fill(night, step, draft)
            target = night.manifests.path(night.ds, step.name)
            warehouse.storage.write_text(staging.stage(target), manifest.model_dump_json(indent=2))
            staging.commit(mark=target)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no `Exception`
            _record_failure(night, step, findings, error)
            raise
        night.manifests.clear_failure(night.ds, step.name)
    figures = [f"{count:,} {name.replace('_', ' ')}" for name, count in manifest.counts.items() if count]
    say(f"  {', '.join(figures) or 'done'} ({manifest.seconds:.1f} s)")
    return manifest


def new_draft(night: Night, step: str, staging: Staging, flags: Flags) -> Draft:
    findings, previous = Findings(), night.manifests.get(night.ds, step)
    earlier = night.manifests.before(night.ds, step, LOOK_BACK)
    gate = Gatekeeper(
        staging,
        findings,
        earlier,
        previous.gates if previous else [],
        flags.accept_unusual,
        executors=night.executors_for,
    )
    return Draft(night.ds, flags, staging, gate, findings, previous)


def _require_history(night: Night) -> None:
    window = night.settings.split.window_days
    pruned = pruned_before(night.warehouse)
    if pruned and (not window or shift_day(night.ds, 1 - window) < pruned):
        raise PipelineError(
            f"Night {night.ds} needs impressions from before {pruned}, which `gme prune` has deleted. "
            "Shorten split.window_days, or run it into a new warehouse."
        )


def _fill(night: Night, step: Step, draft: Draft) -> Manifest:
    started, findings = datetime.now(UTC), draft.findings
    after, key = input_token(night, step.name), step_key(night.settings, step.name)
    try:
        with reporting(night):
            importlib.import_module(f"gme_pipeline.jobs.steps.{step.module}").run(night, draft)
    finally:
        if "spark" in vars(night):
            discard_transcoded_copies()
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
        settings_key=key,
        after=after,
        token=fingerprint(after, key, findings.history, findings.model_version, draft.digests),
    )


def _record_failure(night: Night, step: Step, findings: Findings, error: BaseException) -> None:
    from gme_pipeline.jobs.steps.report.page import page_path, render_page

    failure = Failure(step=step.name, ds=night.ds, at=datetime.now(UTC), message=one_line(error), gates=findings.gates)
    try:
        night.warehouse.storage.write_text(night.manifests.path(night.ds, "failure"), failure.model_dump_json(indent=2))
        night.warehouse.storage.write_text(page_path(night), render_page(night))
    except BaseException as second:  # a full disk, say: the first error is the one to raise
        say(f"  The failure could not be recorded: {one_line(second)}")
