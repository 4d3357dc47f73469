"""Which stored model a night would serve, and whether it should train a new one."""

from itertools import chain, groupby

from gme_pipeline.jobs.days import days_between
from gme_pipeline.jobs.fingerprint import fingerprint, model_key, step_key
from gme_pipeline.jobs.models.own_ranker import own_ranker_digest
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import FORMAT_VERSION
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.jobs.warehouse.manifests import Choice
from gme_pipeline.jobs.warehouse.models import ModelRecord, Models, training_day_of
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas.settings import Settings


def choose_model(night: Night, retrain: bool = False, recorded: Choice | None = None) -> Choice:
    """Return which stored model the night would serve, and why a new one is due, if it is.

    `recorded` is the choice that an earlier step made. It stands, unless a model has since been added, withdrawn or
    damaged, or `retrain` is set.
    """
    models = Models(night.warehouse)
    settings_digest = model_key(night.settings)
    earlier_run = night.manifests.get(night.ds, "train")
    earlier_version = None  # the model that an earlier run of this night chose, with the same settings
    if earlier_run and earlier_run.settings_key == step_key(night.settings, "train"):
        earlier_version = earlier_run.model_version
    withdrawn = Withdrawals.read(night.warehouse).models
    ranker_digest = own_ranker_digest(night.settings)
    versions = [version for version in models.versions() if training_day_of(version) <= night.ds]
    serving = None
    damaged: list[str] = []
    incompatible: dict[str, str] = {}  # the reason, by version
    # The model that an earlier run of this night kept comes first. Then come each day's models, the newest day first,
    # so that no record older than the serving model's is read.
    versions_by_day = (list(group) for _, group in groupby(versions[::-1], training_day_of))
    first_group = [version for version in versions if version == earlier_version]
    for group in chain([first_group], versions_by_day):
        records = {version: models.record(version) for version in group if version not in damaged}
        damaged += [version for version, record in records.items() if record is None]
        candidates = [
            record
            for record in records.values()
            if record
            and record.verdict != "rejected"
            and record.version not in withdrawn
            and record.own_ranker == ranker_digest
        ]
        for record in candidates:
            if reason := incompatibility(record, night.settings):
                incompatible[record.version] = reason
        candidates = [record for record in candidates if record.version not in incompatible]
        # The best comes last: the newest of those that were trained with today's settings, or else the newest.
        candidates.sort(key=lambda record: (record.model_key == settings_digest, record.created_at))
        while candidates and not models.is_intact(candidates[-1]):
            damaged.append(candidates.pop().version)
        if candidates:
            serving = candidates[-1]
            break
    has_forgotten_users = bool(serving and serving.version in Forgotten.read(night.warehouse).models)
    forgotten_mark = ["forgotten"] if has_forgotten_users else []
    candidates_digest = fingerprint(
        versions, withdrawn, damaged, ranker_digest, earlier_version, *incompatible, *forgotten_mark
    )
    if recorded and recorded.among == candidates_digest and not retrain:
        return recorded

    if retrain:
        due = "retraining was asked for"
    elif serving is None and incompatible:
        due = f"the features or model settings have changed: {incompatible[max(incompatible)]}"
    elif serving is None:
        due = "there is no model to serve"
    elif has_forgotten_users:
        due = f"model {serving.version} learned from users who have since been forgotten"
    elif serving.version == earlier_version:
        due = None
    elif serving.format_version < FORMAT_VERSION:  # its generator was trained on a graph of another kind
        due = f"model {serving.version} was trained by an earlier release"
    elif serving.model_key != settings_digest:
        due = "the features or model settings have changed"
    else:
        age = days_between(serving.ds, night.ds)
        is_too_old = age >= night.settings.model.retrain_every_days
        due = f"model {serving.version} is {age} days old" if is_too_old else None
    return Choice(serving=serving.version if serving else None, due=due, damaged=damaged, among=candidates_digest)


def incompatibility(record: ModelRecord, settings: Settings) -> str | None:
    """Return why the model would misread what these settings give it, or None if it would not.

    It would if another column now names the ads, or if one of its features or encoders is gone.
    """

    def features(dumped_settings: dict) -> dict[tuple[str, str], str]:
        """Return the type of each feature, by its role and name."""
        context = dumped_settings["impressions"]["features"] | (dumped_settings["users"] or {}).get("features", {})
        roles = {"attribute": dumped_settings["ads"]["attributes"], "feature": context}
        return {
            (role, name): feature["type"]
            for role, role_features in roles.items()
            for name, feature in role_features.items()
        }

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
