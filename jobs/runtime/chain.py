"""Checks that a step's output is current.

A manifest's `token` is a digest of its step's input, settings and output. Its `after` is the token that the step before
it had at the time, so a rerun that changes a step's output makes all later steps stale.
"""

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import step_key
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.step_list import STEP_BEFORE
from gme_pipeline.jobs.warehouse.manifests import Manifest


def finished_manifest(night: Night, step: str) -> Manifest:
    """Return the step's manifest, or raise unless it and every step before it are finished and current."""
    token = input_token(night, step)
    manifest = night.manifests.get(night.ds, step)
    if manifest is None and night.manifests.is_damaged(night.ds, step):
        problem = f"has a damaged manifest, {night.manifests.path(night.ds, step)}"
    elif manifest is None:
        problem = "has not run"
    elif manifest.settings_key != step_key(night.settings, step):
        problem = "ran with other settings"
    elif manifest.after != token:
        problem = "is stale: its input has changed since"
    else:
        return manifest
    raise PipelineError(f"Step {step} of night {night.ds} {problem}. Run `gme {step} --date {night.ds}`.")


def input_token(night: Night, step: str) -> str | None:
    """Return the token of the previous step, which must be finished and current. The first step has none."""
    return finished_manifest(night, STEP_BEFORE[step]).token if step in STEP_BEFORE else None
