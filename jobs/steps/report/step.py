"""The `report` step, which evaluates last night's vectors on this night's day, and writes the night's page."""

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
        change = measure_offset(night)
        draft.findings.offset_change = change
        if change and (change.low or 0) > 0:  # the whole 95% interval of the change in log loss is above 0
            draft.findings.warn("The offset clearly raised your ranker's log loss on this day.")
    page = render_page(night, draft.findings, metrics)
    night.warehouse.storage.write_text(draft.staging.stage(page_path(night)), page)


def _measure(night: Night, draft: Draft) -> pa.Table:
    """Return the metrics of last night's vectors on this day, or an empty table if they cannot be measured."""
    no_metrics = METRICS.arrow_schema.empty_table()
    last_night = Night(night.settings, shift_day(night.ds, -1))
    store = FeatureStore(night.warehouse)
    if last_night.ds not in store.nights():
        return no_metrics
    try:
        model = load_model(last_night, store.model_version(last_night.ds), as_it_served=True)
        outcomes = replay_day(night, last_night, model, store.read(last_night.ds).sort_by("ad_id"))
    except PipelineError as error:
        reason = str(error).partition(" Run `")[0]  # without the error's advice on which command to run
        draft.findings.warn(f"There are no live metrics. {reason}")
        return no_metrics
    if not outcomes:
        return no_metrics
    without_vector = int((outcomes.impressions == NO_VECTOR).sum())
    draft.findings.counts = {
        "impressions_measured": len(outcomes.ad) - without_vector,
        "impressions_without_a_vector": without_vector,
    }
    draft.findings.reliability = reliability(outcomes)
    return metric_rows(outcomes, model.version)
