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
from gme_pipeline.jobs.warehouse.states import Snapshot, StateFolder, new_name
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals, WithdrawnVectors
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, VECTORS


def run(night: Night, draft: Draft) -> None:
    score_manifest = finished_manifest(night, "score")
    files = night.files(VECTORS)
    store = FeatureStore(night.warehouse)
    withdrawn = Withdrawals.read(night.warehouse)
    if refusal := _refusal_reason(night, score_manifest, withdrawn):
        store.sync_tables(night.settings, store.nights())  # the store may have been down during the rollback
        raise PipelineError(refusal)
    vector_count = score_manifest.rows[VECTORS.name]
    draft.gate.audit(AD_EMBEDDINGS, files)
    draft.gate.require(
        AD_EMBEDDINGS, *vector_limits(night.warehouse, files, vector_count, score_manifest.vector_length)
    )
    if night.settings.publish.export:
        from gme_pipeline.jobs.models.export import keep_export  # imported late, since it loads torch

        keep_export(night, score_manifest.model_version, draft.staging.scratch("export"))
    store.finish_history()
    _publish_state(night, draft, store)
    store.replace(night.ds, files)
    if withdrawn.nights.pop(night.ds, None) is not None:
        withdrawn.write(night.warehouse)
    nights = sorted({*store.nights(), night.ds})
    store.sync_tables(night.settings, nights)
    earlier_nights = [ds for ds in nights if ds < night.ds]
    if earlier_nights:  # refreshes now continue from this night, so those of the night before are no longer needed
        StateFolder(night.warehouse, earlier_nights[-1]).forget_refreshes()
    if not vector_count:
        say("  No ad is new, so the night publishes no vector. `current` has the old ads'; see `split.threshold`.")
    draft.findings.model_version = score_manifest.model_version
    draft.findings.counts = {"vectors_published": vector_count}


def _publish_state(night: Night, draft: Draft, store: FeatureStore) -> None:
    """Publish the state that `score` left, which is as of the end of the night's day.

    Refreshes may have learned from later events while the night ran. `hand_over` applies those to the new state too.
    """
    warehouse = night.warehouse
    published = StateFolder(warehouse, night.ds)
    scored_folder = StateFolder.scored(warehouse, night.ds)
    snapshot = scored_folder.scored_snapshot()
    if not snapshot:
        warehouse.storage.delete(published.folder)
        return
    snapshot = snapshot.model_copy(update={"id": new_name()})
    latest = snapshot
    staged = StateFolder(warehouse, night.ds, draft.staging.scratch("handover"))
    if latest_refresh := _served_since(snapshot, store):
        from gme_pipeline.jobs.refresh.handover import hand_over  # imported late, since it loads torch

        try:
            latest = hand_over(night, scored_folder, snapshot, latest_refresh, staged)
        except PipelineError as error:  # the night may be the rerun that mends a damaged state
            draft.findings.warn(f"The ads and clicks since midnight wait for the next refresh. {error}")
    published.commit(snapshot, latest, staged.folder, scored_folder.folder)


def _served_since(snapshot: Snapshot, store: FeatureStore) -> Snapshot | None:
    """Return the state that serves now, if a refresh has taken it past the time of the night's `snapshot`.

    A state of a later night is not returned, since this night does not replace it.
    """
    record = store.state(store.nights())
    if record and record.latest.ds <= snapshot.ds and record.latest.as_of > snapshot.as_of:
        return record.latest
    return None


def _refusal_reason(night: Night, score_manifest: Manifest, withdrawn: Withdrawals) -> str | None:
    """Return why the night may not be published, if its model or its vectors were withdrawn.

    Contents are compared, because a model's version and a manifest's token, which is its digest, also change with
    settings that may change no number. The token decides only if no withdrawn vectors are stored.
    """
    version = score_manifest.model_version or ""
    models = Models(night.warehouse)
    if version in withdrawn.models:
        return f"Model {version} is withdrawn. Run `gme run --date {night.ds}`."
    twin = next((other for other in withdrawn.models if models.are_same(version, other)), None)
    if twin:
        return (
            f"Model {version} is the withdrawn model {twin} under another name. Run `gme rollback --model {version}`, "
            "and for another model correct the input or change model.seed."
        )
    withdrawn_vectors = WithdrawnVectors(night.warehouse, night.ds)
    if withdrawn_vectors.files():
        are_withdrawn = withdrawn_vectors.contains(night.read(VECTORS))
    else:
        are_withdrawn = withdrawn.nights.get(night.ds) == score_manifest.token
    if are_withdrawn:
        return (
            f"These very vectors were withdrawn. To publish them anyway, run `gme rollback --date {night.ds} --undo`."
        )
    return None
