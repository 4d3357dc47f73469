"""The `report` step."""

import pyarrow as pa

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.report.live import metric_rows, reliability, replay_day
from gme_pipeline.jobs.steps.report.page import page_path, render_page
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas.tables import METRICS


def run(night: Night, draft: Draft) -> None:
    metrics = _measure(night, draft)
    draft.write_batches(METRICS, [metrics])
    page = render_page(night, draft.findings, metrics)
    night.warehouse.storage.write_text(draft.staging.stage(page_path(night)), page)


def _measure(night: Night, draft: Draft) -> pa.Table:
    nothing = METRICS.arrow_schema.empty_table()
    published = FeatureStore(night.warehouse).read(shifted(night.ds, -1)).sort_by("ad_id")
    if not len(published):
        return nothing
    try:
        model = load_model(night, published["model_version"][0].as_py())
    except PipelineError:
        draft.findings.warn(
            "There are no live metrics, because last night's model is damaged, or was made for another ranker."
        )
        return nothing
    if not (outcomes := replay_day(night, model, published)):
        return nothing
    draft.findings.counts = {"impressions_measured": len(outcomes.ad)}
    draft.findings.reliability = reliability(outcomes)
    return metric_rows(outcomes, published["impressions"].to_numpy(), model.version)
