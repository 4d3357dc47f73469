"""The `report` step."""

import pyarrow as pa

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.report.live import NO_VECTOR, metric_rows, reliability, replay_day
from gme_pipeline.jobs.steps.report.offset import measure_offset
from gme_pipeline.jobs.steps.report.page import page_path, render_page
from gme_pipeline.jobs.steps.report.verdicts import faults
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas.tables import METRICS


def run(night: Night, draft: Draft) -> None:
    metrics = _measure(night, draft)
    draft.write_batches(METRICS, [metrics])
    for fault in faults(metrics.to_pylist()):
        draft.findings.warn(fault)
    if night.settings.impressions.score:
        change = draft.findings.offset_change = measure_offset(night)
        if change and (change.low or 0) > 0:
            draft.findings.warn("The offset clearly raised your ranker's log loss on this day.")
    page = render_page(night, draft.findings, metrics)
    night.warehouse.storage.write_text(draft.staging.stage(page_path(night)), page)


def _measure(night: Night, draft: Draft) -> pa.Table:
    nothing = METRICS.arrow_schema.empty_table()
    eve = Night(night.settings, shift_day(night.ds, -1))
    if eve.ds not in (store := FeatureStore(night.warehouse)).nights():
        return nothing
    try:
        model = load_model(eve, store.model_version(eve.ds), as_it_served=True)
        outcomes = replay_day(night, eve, model, store.read(eve.ds).sort_by("ad_id"))
    except PipelineError as error:
        draft.findings.warn(f"There are no live metrics. {str(error).partition(' Run `')[0]}")
        return nothing
    if not outcomes:
        return nothing
    without = int((outcomes.impressions == NO_VECTOR).sum())
    draft.findings.counts = {
        "impressions_measured": len(outcomes.ad) - without,
        "impressions_without_a_vector": without,
    }
    draft.findings.reliability = reliability(outcomes)
    return metric_rows(outcomes, model.version)
