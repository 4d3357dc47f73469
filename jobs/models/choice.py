"""Which stored model a night would serve, and whether it should train a new one."""

from itertools import chain, groupby

from gme_pipeline.jobs.days import days_between
from gme_pipeline.jobs.fingerprint import fingerprint, model_key, step_key
from gme_pipeline.jobs.models.own_ranker import own_ranker_digest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.manifests import Choice
from gme_pipeline.jobs.warehouse.models import ModelRecord, Models
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas.settings import Settings


def choose_model(night: Night, retrain: bool = False, recorded: Choice | None = None) -> Choice:
    """The `recorded` choice stands, unless a model has since been added, withdrawn or damaged, or on `retrain`."""
    models, key = Models(night.warehouse), model_key(night.settings)
    earlier = night.manifests.get(night.ds, "train")
    kept = earlier.model_version if earlier and earlier.settings_key == step_key(night.settings, "train") else None
    withdrawn, ranker = Withdrawals.read(night.warehouse).models, own_ranker_digest(night.settings)
    versions = [version for version in models.versions() if version[:10] <= night.ds]
    serving, damaged, misfits = None, list[str](), dict[str, str]()
    # The kept one comes first, and then each day's, so that no older record is read.
    days = (list(group) for _, group in groupby(versions[::-1], lambda version: version[:10]))
    for group in chain([[version for version in versions if version == kept]], days):
        records = {version: models.record(version) for version in group if version not in damaged}
        damaged += [version for version, record in records.items() if record is None]
        promoted = [
            each
            for each in records.values()
            if each and each.verdict != "rejected" and each.version not in withdrawn and each.own_ranker == ranker
        ]
        misfits |= {each.version: reason for each in promoted if (reason := incompatibility(each, night.settings))}
        promoted = [each for each in promoted if each.version not in misfits]
        promoted.sort(key=lambda each: (each.model_key == key, each.created_at))
        while promoted and not models.is_intact(promoted[-1]):
            damaged.append(promoted.pop().version)
        if serving := promoted[-1] if promoted else None:
            break
    is_tainted = bool(serving and serving.version in Forgotten.read(night.warehouse).models)
    among = fingerprint(versions, withdrawn, damaged, ranker, kept, *misfits, *["forgotten"] * is_tainted)
    if recorded and recorded.among == among and not retrain:
        return recorded

    if retrain:
        due = "retraining was asked for"
    elif serving is None and misfits:
        due = f"the features or model settings have changed: {misfits[max(misfits)]}"
    elif serving is None:
        due = "there is no model to serve"
    elif is_tainted:
        due = f"model {serving.version} learned from users who have since been forgotten"
    elif serving.version == kept:
        due = None
    elif serving.model_key != key:
        due = "the features or model settings have changed"
    elif (age := days_between(serving.ds, night.ds)) >= night.settings.model.retrain_every_days:
        due = f"model {serving.version} is {age} days old"
    else:
        due = None
    return Choice(serving=serving.version if serving else None, due=due, damaged=damaged, among=among)


def incompatibility(record: ModelRecord, settings: Settings) -> str | None:
    """Why the model would misread what these settings give it: its ads are others, or a feature of it is gone."""

    def features(given: dict) -> dict[tuple[str, str], str]:
        context = given["impressions"]["features"] | (given["users"] or {}).get("features", {})
        roles = {"attribute": given["ads"]["attributes"], "feature": context}
        return {(role, name): each["type"] for role, named in roles.items() for name, each in named.items()}

    then, now = record.settings, settings.without_secrets()
    if (column := then["impressions"]["ad_id"]) != now["impressions"]["ad_id"]:
        return f"it was trained with '{column}' as impressions.ad_id"
    if gone := features(then).items() - features(now).items():
        (role, name), type = min(gone)
        return f"it was trained with the {role} '{name}' as a {type}"
    for name, each in then["ads"]["attributes"].items():
        if each.get("encoder") not in (None, settings.ads.attributes[name].encoder):
            return f"it was trained with the encoder {each['encoder']} for '{name}'"
    return None
