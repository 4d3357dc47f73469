"""The `publish` step: the night's vectors enter the feature store in one commit."""

from jobs.draft import Draft
from jobs.errors import PipelineError
from jobs.gates.vectors import vector_limits
from jobs.night import Night
from jobs.store.delta import FeatureStore
from jobs.store.feast_sync import sync_feast
from jobs.warehouse.withdrawals import Withdrawals
from schemas.tables import AD_EMBEDDINGS, VECTORS


def run(night: Night, draft: Draft) -> None:
    scored, files = night.finished("score"), night.files(VECTORS)
    withdrawn = Withdrawals.read(night.warehouse)
    if scored.model_version in withdrawn.models:
        raise PipelineError(f"Model {scored.model_version} is withdrawn. Run `gme run --date {night.ds}`.")
    if withdrawn.nights.get(night.ds) == scored.token:
        raise PipelineError(
            f"These very vectors were withdrawn. To publish them anyway, run `gme rollback --date {night.ds} --undo`."
        )
    count = scored.rows[VECTORS.name]
    draft.audit(AD_EMBEDDINGS, files)
    draft.require(AD_EMBEDDINGS, *vector_limits(night.warehouse, files, count, scored.vector_length))
    store = FeatureStore(night.warehouse)
    store.replace(night.ds, files)
    if withdrawn.nights.pop(night.ds, None):
        withdrawn.write(night.warehouse)
    sync_feast(night.settings, store, sorted({*store.nights(), night.ds}))
    draft.manifest.model_version, draft.manifest.counts = scored.model_version, {"vectors_published": count}
