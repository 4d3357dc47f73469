"""Running a step: its locks, its preconditions, its commit, and what a failure leaves."""

import importlib
import re
import socket
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from jobs.console import say
from jobs.days import shifted
from jobs.draft import Draft
from jobs.errors import PipelineError, one_line
from jobs.fingerprint import step_key
from jobs.models.records import MODELS
from jobs.night import Night
from jobs.steps import STEPS, Step
from jobs.store.delta import STORE
from jobs.warehouse.history import FIRST_DAY_FILE, INGEST
from jobs.warehouse.manifests import Failure, Manifest
from jobs.warehouse.staging import Staging
from schemas.settings import Settings

# What all nights share, and so take turns at.
SHARED_LOCKS = {"ingest": INGEST, "train": MODELS, "publish": STORE}
SECRET = re.compile(r"secret|password|token|credential|key", re.IGNORECASE)


def run_night(night: Night) -> None:
    for step in STEPS:
        run_step(night, step)


def run_step(night: Night, step: Step) -> Manifest:
    if night.ds > (today := night.settings.today().isoformat()):
        raise PipelineError(f"Night {night.ds} is in the future: today is {today}.")
    say(f"{night.ds} {step.name}")
    warehouse = night.warehouse
    warehouse.stamp()
    _require_history(night)
    with ExitStack() as stack:
        stack.enter_context(warehouse.lock(night.lock_name))
        if shared := SHARED_LOCKS.get(step.name):
            stack.enter_context(warehouse.lock(shared))
        staging = Staging(warehouse, shared or f"{night.ds}-{step.name}")
        staging.settle()
        stack.callback(staging.settle)
        draft = Draft(night, staging, _blank_manifest(night, step))
        try:
            _fill(night, step, draft)
            draft.commit()
        except Exception as error:
            _record_failure(night, draft.manifest, error)
            raise
        if (failure := night.manifests.failure(night.ds)) and failure.step == step.name:
            warehouse.delete(night.manifests.path(night.ds, "failure"))
    figures = [f"{count:,} {name.replace('_', ' ')}" for name, count in draft.manifest.counts.items() if count]
    say(f"  {', '.join(figures) or 'done'} ({draft.manifest.seconds:.1f} s)")
    return draft.manifest


def _require_history(night: Night) -> None:
    window = night.settings.split.window_days
    pruned = night.warehouse.read_text(night.warehouse.path(FIRST_DAY_FILE))
    if pruned and (not window or shifted(night.ds, 1 - window) < pruned):
        raise PipelineError(
            f"Night {night.ds} needs impressions from before {pruned}, which `gme prune` has deleted. "
            "Shorten split.window_days, or run it into a new warehouse."
        )


def _fill(night: Night, step: Step, draft: Draft) -> None:
    started = time.monotonic()
    if position := STEPS.index(step):
        draft.manifest.after = night.finished(STEPS[position - 1].name).token
    try:
        importlib.import_module(step.module).run(night, draft)
    finally:
        if step.engine == "spark" and "spark" in vars(night):
            night.spark.catalog.clearCache()
    draft.manifest.seconds = time.monotonic() - started


def _blank_manifest(night: Night, step: Step) -> Manifest:
    return Manifest(
        step=step.name,
        ds=night.ds,
        code_version=version("gme-pipeline"),
        host=socket.gethostname(),
        started_at=datetime.now(UTC),
        settings=_without_secrets(night.settings),
        settings_key=step_key(night.settings, step.name),
    )


def _without_secrets(settings: Settings) -> dict[str, Any]:
    resolved = settings.model_dump(mode="json", exclude={"notify", "feast"})
    conf = resolved["spark"]["conf"]
    conf.update({key: "***" for key in conf if SECRET.search(key)})
    return resolved


def _record_failure(night: Night, manifest: Manifest, error: Exception) -> None:
    from jobs.report.page import page_path, render_page

    failure = Failure(
        step=manifest.step, ds=night.ds, at=datetime.now(UTC), message=one_line(error), gates=manifest.gates
    )
    try:
        night.warehouse.write_text(night.manifests.path(night.ds, "failure"), failure.model_dump_json(indent=2))
        night.warehouse.write_text(page_path(night), render_page(night))
    except Exception as second:  # a full disk, say: the first error is the one to raise
        say(f"  The failure could not be recorded: {one_line(second)}")
