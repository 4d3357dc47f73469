"""The `samples` step, which writes the warm-up rows, and the training input if a new model is due.

A manifest's `history` is a digest of the day files that its step could see.
"""

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import step_key
from gme_pipeline.jobs.models.choice import choose_model
from gme_pipeline.jobs.runtime.chain import finished_manifest, input_token
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.samples.rows import impressions_in
from gme_pipeline.jobs.steps.samples.warmup import write_warmup_rows
from gme_pipeline.jobs.warehouse.day_files import digest_of
from gme_pipeline.jobs.warehouse.manifests import Manifest
from gme_pipeline.schemas.tables import IMPRESSIONS, LABELS, WARMUP


def run(night: Night, draft: Draft) -> None:
    findings = draft.findings
    previous = draft.previous
    all_files = night.day_files(IMPRESSIONS) + night.day_files(LABELS)
    if digest_of(all_files) != finished_manifest(night, "ingest").history:
        raise PipelineError(
            f"The stored impressions have changed since this night took them in. Run `gme ingest --date {night.ds}`."
        )
    day_files = night.day_files_in_window(IMPRESSIONS)
    findings.history = digest_of(day_files)
    choice = choose_model(night, draft.flags.retrain)
    findings.choice = choice
    if choice.due:
        from gme_pipeline.jobs.steps.samples.training import write_training_input  # imported late: it loads torch

        say(f"  A model is due: {choice.due}.")
        write_training_input(night, draft, impressions_in(night, day_files))
    elif previous and _is_same_run(night, previous):
        # What the earlier run wrote for training still stands, with the row counts and shares that its gates checked.
        findings.rows |= {name: rows for name, rows in previous.rows.items() if name != WARMUP.name}
        findings.shares = previous.shares
    write_warmup_rows(night, draft, day_files, serving_version=choice.serving)


def _is_same_run(night: Night, previous: Manifest) -> bool:
    """Return whether this step's previous run had the same output of the step before, and the same settings."""
    has_same_input = previous.after == input_token(night, "samples")
    return has_same_input and previous.settings_key == step_key(night.settings, "samples")
