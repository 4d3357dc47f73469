"""The `train` step, which fits a new model if `samples` found one due, and decides whether it may serve."""

from datetime import UTC, datetime

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import fingerprint, model_key
from gme_pipeline.jobs.models.choice import choose_model
from gme_pipeline.jobs.models.own_ranker import own_ranker_digest
from gme_pipeline.jobs.models.ranks import fit_on_ranks
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.models import RECORD, ModelRecord, Models
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas.tables import SHARDS


def run(night: Night, draft: Draft) -> None:
    findings = draft.findings
    previous = draft.previous
    samples_manifest = finished_manifest(night, "samples")
    choice = choose_model(night, draft.flags.retrain, samples_manifest.choice)
    findings.model_version = choice.serving
    if not choice.due and previous and previous.model_version == findings.model_version:
        # A rerun that trains nothing keeps what the night's earlier run reported of its training.
        findings.trained_version = previous.trained_version
        findings.warnings = previous.warnings
    for version in choice.damaged:
        draft.findings.warn(f"Model {version} is damaged, so it was passed over.")
    if choice.due:
        if SHARDS.name not in samples_manifest.rows:
            command = f"gme samples --date {night.ds}"
            if draft.flags.retrain:
                command += " --retrain"
            raise PipelineError(f"A model is due ({choice.due}), but its input was not written. Run `{command}`.")
        _promote(night, draft, _stage_new_model(night, draft))
    say(f"  Model {findings.model_version} serves.")


def _stage_new_model(night: Night, draft: Draft) -> ModelRecord:
    """Train a model, compare it with the serving one, stage its folder, and return its record."""
    from gme_pipeline.jobs.models.fitting import device_name, fit  # imported late, since it loads torch

    models = Models(night.warehouse)
    scratch = draft.staging.scratch("model")
    device = device_name(night.settings.model.device)
    say(f"  Training on {device}.")
    if night.settings.model.torchrun:
        fit_on_ranks(night, scratch)
    else:
        fit(night, scratch, night.settings.model.device)
    description = models.description(scratch)
    checksums = models.checksums(scratch)
    settings_digest = model_key(night.settings)
    ranker_digest = own_ranker_digest(night.settings)
    record = ModelRecord(
        version=f"{night.ds}-{fingerprint(checksums, settings_digest, ranker_digest)[:10]}",
        ds=night.ds,
        created_at=datetime.now(UTC),
        verdict=description["evaluation"]["verdict"],
        reason=description["evaluation"]["reason"],
        generator=description["generator"],
        model_key=settings_digest,
        own_ranker=ranker_digest,
        device=device,
        checksums=checksums,
        settings=night.settings.without_secrets(),
    )
    stored_record = models.record(record.version)
    serving_version = draft.findings.model_version
    if stored_record and stored_record.verdict != "rejected":  # this very model was accepted before
        record = stored_record
    elif (
        record.verdict != "rejected"
        and serving_version
        and serving_version not in Forgotten.read(night.warehouse).models
    ):
        # The new model is compared with the serving one, unless that has learned from an erased user and must go.
        from gme_pipeline.jobs.models.challenger import rejection_reason

        if reason := rejection_reason(night, scratch, serving_version):
            record.verdict = "rejected"
            record.reason = reason
    if not stored_record or not models.is_intact(stored_record) or stored_record.verdict != record.verdict:
        night.warehouse.storage.write_text(f"{scratch}/{RECORD}", record.model_dump_json(indent=2))
        night.warehouse.storage.install(scratch, draft.staging.stage(models.folder(record.version)))
    return record


def _promote(night: Night, draft: Draft, record: ModelRecord) -> None:
    """Make the new model the serving one, unless it was rejected or withdrawn."""
    findings = draft.findings
    findings.trained_version = record.version
    if record.verdict == "rejected":
        refusal = f"The new model {record.version} was REJECTED. {record.reason}"
    elif record.version in Withdrawals.read(night.warehouse).models:
        refusal = (
            f"Training gave the withdrawn model {record.version} again. For another, correct the input or "
            f"change model.seed; `gme rollback --model {record.version} --undo` brings this one back."
        )
    else:
        findings.model_version = record.version
        if record.verdict == "too_few_rows":
            draft.findings.warn(f"Model {record.version} serves unproven. {record.reason}")
        return
    if not findings.model_version:
        raise PipelineError(f"{refusal} There is no earlier model to serve, so nothing is published.")
    draft.findings.warn(f"{refusal} Model {findings.model_version} keeps serving.")
    notify(night.settings, "model_rejected", night.ds, "train", findings.warnings[-1])
