"""The `publish` step: the night's vectors enter the feature store in one commit."""

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.gates.vectors import vector_limits
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.withdrawals import Withdrawals
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, VECTORS


def run(night: Night, draft: Draft) -> None:
    scored, files = finished(night, "score"), night.files(VECTORS)
    withdrawn = Withdrawals.read(night.warehouse)
    if scored.model_version in withdrawn.models:
        raise PipelineError(f"Model {scored.model_version} is withdrawn. Run `gme run --date {night.ds}`.")
    if withdrawn.nights.get(night.ds) == scored.token:
        raise PipelineError(
            f"These very vectors were withdrawn. To publish them anyway, run `gme rollback --date {night.ds} --undo`."
        )
    count = scored.rows[VECTORS.name]
    draft.gate.audit(AD_EMBEDDINGS, files)
    draft.gate.require(AD_EMBEDDINGS, *vector_limits(night.warehouse, files, count, scored.vector_length))
    store = FeatureStore(night.warehouse)
    store.replace(night.ds, files)
    if withdrawn.nights.pop(night.ds, None):
        withdrawn.write(night.warehouse)
    store.sync_feast(night.settings, sorted({*store.nights(), night.ds}))
    draft.findings.model_version, draft.findings.counts = scored.model_version, {"vectors_published": count}
