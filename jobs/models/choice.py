"""Which stored model a night would serve, and whether it should train a new one."""

from itertools import chain, groupby

from gme_pipeline.jobs.days import days_between
from gme_pipeline.jobs.fingerprint import fingerprint, model_key, step_key
from gme_pipeline.jobs.models.own_ranker import own_ranker_digest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import FORMAT_VERSION
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.manifests import Choice
from gme_pipeline.jobs.warehouse.models import ModelRecord, Models
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas.settings import Settings


def choose_model(night: Night, retrain: bool = False, recorded: Choice | None = None) -> Choice:
    """Return which stored model the night would serve, and why a new one is due, if it is.

    The `recorded` choice stands, unless a model has since been added, withdrawn or damaged, or on `retrain`.
    """
    models = Models(night.warehouse)
    key = model_key(night.settings)
    earlier = night.manifests.get(night.ds, "train")
    kept = earlier.model_version if earlier and earlier.settings_key == step_key(night.settings, "train") else None
    withdrawn = Withdrawals.read(night.warehouse).models
    ranker = own_ranker_digest(night.settings)
    versions = [version for version in models.versions() if version[:10] <= night.ds]
    serving = None
    damaged: list[str] = []
    incompatible: dict[str, str] = {}  # the reason, by version
    # The model that an earlier run of this night kept comes first. Then come each day's models, the newest day first,
    # so that no record older than the serving model's is read.
    days = (list(group) for _, group in groupby(versions[::-1], lambda version: version[:10]))
    for group in chain([[version for version in versions if version == kept]], days):
        records = {version: models.record(version) for version in group if version not in damaged}
        damaged += [version for version, record in records.items() if record is None]
        promoted = [
            record
            for record in records.values()
            if record
            and record.verdict != "rejected"
            and record.version not in withdrawn
            and record.own_ranker == ranker
        ]
        for record in promoted:
            if reason := incompatibility(record, night.settings):
                incompatible[record.version] = reason
        promoted = [record for record in promoted if record.version not in incompatible]
        promoted.sort(key=lambda record: (record.model_key == key, record.created_at))
        while promoted and not models.is_intact(promoted[-1]):
            damaged.append(promoted.pop().version)
        if promoted:
            serving = promoted[-1]
            break
    is_tainted = bool(serving and serving.version in Forgotten.read(night.warehouse).models)
    taint = ["forgotten"] if is_tainted else []
    among = fingerprint(versions, withdrawn, damaged, ranker, kept, *incompatible, *taint)
    if recorded and recorded.among == among and not retrain:
        return recorded

    if retrain:
        due = "retraining was asked for"
    elif serving is None and incompatible:
        due = f"the features or model settings have changed: {incompatible[max(incompatible)]}"
    elif serving is None:
        due = "there is no model to serve"
    elif is_tainted:
        due = f"model {serving.version} learned from users who have since been forgotten"
    elif serving.version == kept:
        due = None
    elif serving.format_version < FORMAT_VERSION:  # its generator would get neighbors unlike those that it knows
        due = f"model {serving.version} was trained by an earlier release"
    elif serving.model_key != key:
        due = "the features or model settings have changed"
    else:
        age = days_between(serving.ds, night.ds)
        is_too_old = age >= night.settings.model.retrain_every_days
        due = f"model {serving.version} is {age} days old" if is_too_old else None
    return Choice(serving=serving.version if serving else None, due=due, damaged=damaged, among=among)


def incompatibility(record: ModelRecord, settings: Settings) -> str | None:
    """Return why the model would misread what these settings give it, or None if it would not.

    It would if another column now names the ads, or if one of its features or encoders is gone.
    """

    def features(given: dict) -> dict[tuple[str, str], str]:
        context = given["impressions"]["features"] | (given["users"] or {}).get("features", {})
        roles = {"attribute": given["ads"]["attributes"], "feature": context}
        return {(role, name): feature["type"] for role, named in roles.items() for name, feature in named.items()}

    trained_with = record.settings
    current = settings.without_secrets()
    column = trained_with["impressions"]["ad_id"]
    if column != current["impressions"]["ad_id"]:
        return f"it was trained with '{column}' as impressions.ad_id"
    if gone := features(trained_with).items() - features(current).items():
        (role, name), feature_type = min(gone)
        return f"it was trained with the {role} '{name}' as a {feature_type}"
    for name, feature in trained_with["ads"]["attributes"].items():
        if feature.get("encoder") not in (None, settings.ads.attributes[name].encoder):
            return f"it was trained with the encoder {feature['encoder']} for '{name}'"
    return None
