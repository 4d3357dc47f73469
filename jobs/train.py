"""The `train` step: a new model if one is due, and the choice of the one that serves the night."""

from datetime import UTC, datetime

from jobs.console import say
from jobs.draft import Draft
from jobs.errors import PipelineError
from jobs.fingerprint import fingerprint, model_key
from jobs.models.choice import choose_model
from jobs.models.own_ranker import own_ranker_digest
from jobs.models.ranks import fit_on_ranks
from jobs.models.records import RECORD, ModelRecord, Models
from jobs.night import Night
from jobs.notify import notify
from jobs.warehouse.withdrawals import Withdrawals
from schemas.tables import SHARDS


def run(night: Night, draft: Draft) -> None:
    manifest, previous, choice = draft.manifest, draft.previous, choose_model(night)
    manifest.model_version = choice.serving.version if choice.serving else None
    if not choice.due and previous and previous.model_version == manifest.model_version:
        manifest.trained_version, manifest.warnings = previous.trained_version, previous.warnings
    for version in choice.damaged:
        draft.warn(f"Model {version} is damaged, so it was passed over.")
    if choice.due:
        if SHARDS.name not in night.finished("samples").rows:
            again = f"gme samples --date {night.ds}{' --retrain' * night.retrain}"
            raise PipelineError(f"A model is due ({choice.due}), but its input was not written. Run `{again}`.")
        _promote(night, draft, _stage_new_model(night, draft))
    say(f"  Model {manifest.model_version} serves.")


def _stage_new_model(night: Night, draft: Draft) -> ModelRecord:
    models, scratch = Models(night.warehouse), f"{draft.staging.folder}/model"
    if night.settings.model.torchrun:
        fit_on_ranks(night, scratch)
    else:
        from jobs.models.fitting import fit  # which loads torch

        fit(night, scratch, night.settings.model.device)
    description = models.description(scratch)
    checksums, key, ranker = (
        models.checksums(scratch),
        model_key(night.settings),
        own_ranker_digest(night.settings),
    )
    record = ModelRecord(
        version=f"{night.ds}-{fingerprint(checksums, key, ranker)[:10]}",
        ds=night.ds,
        created_at=datetime.now(UTC),
        verdict=description["evaluation"]["verdict"],
        reason=description["evaluation"]["reason"],
        generator=description["generator"],
        model_key=key,
        own_ranker=ranker,
        checksums=checksums,
        settings=draft.manifest.settings,
    )
    stored = models.record(record.version)
    if not stored or not models.is_intact(stored):
        night.warehouse.write_text(f"{scratch}/{RECORD}", record.model_dump_json(indent=2))
        night.warehouse.move(scratch, draft.staging.stage(models.folder(record.version)))
    return record


def _promote(night: Night, draft: Draft, record: ModelRecord) -> None:
    manifest = draft.manifest
    manifest.trained_version = record.version
    if record.verdict == "rejected":
        refusal = f"The new model {record.version} was REJECTED. {record.reason}"
    elif record.version in Withdrawals.read(night.warehouse).models:
        refusal = (
            f"Training gave the withdrawn model {record.version} again. For another, correct the input or "
            f"change model.seed; `gme rollback --model {record.version} --undo` brings this one back."
        )
    else:
        manifest.model_version = record.version
        if record.verdict == "too_few_rows":
            draft.warn(f"Model {record.version} serves unproven. {record.reason}")
        return
    if not manifest.model_version:
        raise PipelineError(f"{refusal} There is no earlier model to serve, so nothing is published.")
    draft.warn(f"{refusal} Model {manifest.model_version} keeps serving.")
    notify(night.settings, "model_rejected", night.ds, "train", manifest.warnings[-1])
