"""The `publish` step: the night's vectors enter the feature store in one commit."""

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.gates.vectors import vector_limits
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.manifests import Manifest
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.jobs.warehouse.states import SCORED, Snapshot, StateFolder, new_name
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals, WithdrawnVectors
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, VECTORS


def run(night: Night, draft: Draft) -> None:
    scored, files = finished_manifest(night, "score"), night.files(VECTORS)
    store, withdrawn = FeatureStore(night.warehouse), Withdrawals.read(night.warehouse)
    if refusal := _refusal(night, scored, withdrawn):
        store.sync_with_record(night.settings, store.nights())  # which may have been down during the rollback
        raise PipelineError(refusal)
    count = scored.rows[VECTORS.name]
    draft.gate.audit(AD_EMBEDDINGS, files)
    draft.gate.require(AD_EMBEDDINGS, *vector_limits(night.warehouse, files, count, scored.vector_length))
    if night.settings.publish.export:
        from gme_pipeline.jobs.models.export import keep_export  # which loads torch

        keep_export(night, scored.model_version, draft.staging.scratch("export"))
    store.finish_history()
    _publish_state(night, draft, store)
    store.replace(night.ds, files)
    if withdrawn.nights.pop(night.ds, None) is not None:
        withdrawn.write(night.warehouse)
    store.sync_with_record(night.settings, nights := sorted({*store.nights(), night.ds}))
    for earlier in [ds for ds in nights if ds < night.ds][-1:]:
        StateFolder(night.warehouse, earlier).forget_refreshes()
    if not count:
        say("  No ad is new, so the night publishes no vector. `current` has the old ads'; see `split.threshold`.")
    draft.findings.model_version, draft.findings.counts = scored.model_version, {"vectors_published": count}


def _publish_state(night: Night, draft: Draft, store: FeatureStore) -> None:
    """Publish the state that `score` left, continued with the hours that have been served since the night's end."""
    warehouse = night.warehouse
    published = StateFolder(warehouse, night.ds)
    scored = StateFolder(warehouse, night.ds, warehouse.partition(SCORED, night.ds))
    if not (snapshot := scored.scored_snapshot()):
        warehouse.storage.delete(published.folder)
        return
    latest = snapshot = snapshot.model_copy(update={"id": new_name()})
    staged = StateFolder(warehouse, night.ds, draft.staging.scratch("handover"))
    if served := _served_since(snapshot, store):
        from gme_pipeline.jobs.refresh.handover import hand_over  # which loads torch

        try:
            latest = hand_over(night, scored, snapshot, served, staged)
        except PipelineError as error:  # the night may be the rerun that mends a damaged state
            draft.findings.warn(f"The ads and clicks since midnight wait for the next refresh. {error}")
    published.commit(snapshot, latest, staged.folder, scored.folder)


def _served_since(snapshot: Snapshot, store: FeatureStore) -> Snapshot | None:
    """Return the refresh that serves now, if it is from after the snapshot and the snapshot is to replace it."""
    record = store.state(store.nights())
    is_replaced = record and record.latest.ds <= snapshot.ds and record.latest.as_of > snapshot.as_of
    return record.latest if record and is_replaced else None


def _refusal(night: Night, scored: Manifest, withdrawn: Withdrawals) -> str | None:
    """Versions and tokens change with settings that may change no number, so contents are compared."""
    version, models = scored.model_version or "", Models(night.warehouse)
    if version in withdrawn.models:
        return f"Model {version} is withdrawn. Run `gme run --date {night.ds}`."
    if twin := next((each for each in withdrawn.models if models.are_same(version, each)), None):
        return (
            f"Model {version} is the withdrawn model {twin} under another name. Run `gme rollback --model {version}`, "
            "and for another model correct the input or change model.seed."
        )
    kept = WithdrawnVectors(night.warehouse, night.ds)
    if kept.include(night.read(VECTORS)) if kept.files() else withdrawn.nights.get(night.ds) == scored.token:
        return (
            f"These very vectors were withdrawn. To publish them anyway, run `gme rollback --date {night.ds} --undo`."
        )
    return None
