"""Which stored model a night would serve, and whether it should train a new one."""

from dataclasses import dataclass

from jobs.days import days_between
from jobs.fingerprint import model_key, step_key
from jobs.models.own_ranker import own_ranker_digest
from jobs.models.records import ModelRecord, Models
from jobs.night import Night
from jobs.warehouse.withdrawals import Withdrawals


@dataclass(frozen=True)
class Choice:
    serving: ModelRecord | None
    due: str | None  # why a new model is called for
    damaged: list[str]  # versions passed over


def choose_model(night: Night) -> Choice:
    models, key = Models(night.warehouse), model_key(night.settings)
    earlier = night.manifests.get(night.ds, "train")
    kept = earlier.model_version if earlier and earlier.settings_key == step_key(night.settings, "train") else None
    withdrawn, ranker = Withdrawals.read(night.warehouse).models, own_ranker_digest(night.settings)
    records = {version: models.record(version) for version in models.versions() if version[:10] <= night.ds}
    damaged = [version for version, record in records.items() if record is None]
    promoted = [
        each
        for each in records.values()
        if each and each.verdict != "rejected" and each.version not in withdrawn and each.own_ranker == ranker
    ]
    promoted.sort(key=lambda each: (each.version == kept, each.ds, each.model_key == key, each.created_at))
    while promoted and not models.is_intact(promoted[-1]):
        damaged.append(promoted.pop().version)
    serving = promoted[-1] if promoted else None

    if night.retrain:
        due = "retraining was asked for"
    elif serving is None:
        due = "there is no model to serve"
    elif serving.version == kept:
        due = None
    elif serving.model_key != key:
        due = "the features or model settings have changed"
    elif (age := days_between(serving.ds, night.ds)) >= night.settings.model.retrain_every_days:
        due = f"model {serving.version} is {age} days old"
    else:
        due = None
    return Choice(serving, due, damaged)
