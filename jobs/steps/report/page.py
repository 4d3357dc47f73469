"""The night's HTML page, from whatever its steps have left."""

from typing import Any

import numpy as np
import pyarrow as pa

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.runtime.step_list import STEPS
from gme_pipeline.jobs.steps.report import charts, verdicts
from gme_pipeline.jobs.steps.report.templating import load_template
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.manifests import Findings
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.schemas.tables import AD_SPLIT, METRICS, NEIGHBORS

REPORTS = "reports"
RECENT_NIGHTS = 14


def page_path(night: Night) -> str:
    return f"{night.warehouse.partition(REPORTS, night.ds)}/index.html"


def render_page(night: Night, report: Findings | None = None, metrics: pa.Table | None = None) -> str:
    """Return the night's page as HTML.

    A finished night passes its `report` step's findings and metrics, which are not committed yet.
    """
    failure = None if report else night.manifests.failure(night.ds)
    steps: dict[str, Findings] = {}
    for step in STEPS:
        manifest = report if step.name == "report" else night.manifests.get(night.ds, step.name)
        if not manifest or (failure and failure.step == step.name):
            break
        steps[step.name] = manifest
    gates = [gate for findings in (*steps.values(), failure) if findings for gate in findings.gates]
    earlier = _earlier_metrics(night)
    tonight = [row | {"ds": night.ds} for row in metrics.to_pylist()] if metrics else []
    return load_template("page.html").render(
        ds=night.ds,
        settings=night.settings,
        steps=steps,
        failure=failure,
        serving_night=max(FeatureStore(night.warehouse).nights(), default=None),
        warnings=[warning for findings in steps.values() for warning in findings.warnings],
        gates=sorted(gates, key=lambda gate: gate.outcome == "passed"),
        doubt=verdicts.reason_for_doubt(tonight, earlier),
        offset=report and report.offset_change,  # by how much the offset changed the logged ranker's log loss
        live=_live_section(night, earlier + tonight),
        reliability=report and report.reliability and charts.reliability_curve(report.reliability),
        graph=_graph_section(night, steps),
        model=_model_section(night, steps["train"]) if "train" in steps else None,
    )


def _earlier_metrics(night: Night) -> list[verdicts.Row]:
    days = [shift_day(night.ds, -back) for back in range(RECENT_NIGHTS - 1, 0, -1)]
    tables = {ds: night.warehouse.read(METRICS, night.warehouse.files(METRICS, ds)) for ds in days}
    return [row | {"ds": ds} for ds, table in tables.items() for row in table.to_pylist()]


def _live_section(night: Night, rows: list[verdicts.Row]) -> dict[str, Any] | None:
    """Return what the page shows of the live metrics: the verdict, charts of the recent days, and tonight's buckets.

    A bucket is the ads with a certain number of earlier impressions. Its figures are keyed by "METHOD METRIC".
    The table `metrics` names the method in its column `vectors`.
    """
    overall = [row for row in rows if row["bucket"] == "all"]
    if not overall:
        return None
    buckets: dict[str, dict[str, Any]] = {}
    for row in rows:
        if row["ds"] == night.ds:
            bucket = buckets.setdefault(row["bucket"], dict(row))
            bucket[f"{row['vectors']} {row['metric']}"] = row
    return {
        **verdicts.answer(rows),
        "auc": charts.over_nights(overall, "auc"),
        "logloss": charts.over_nights(overall, "logloss"),
        "buckets": buckets,
    }


def _graph_section(night: Night, steps: dict[str, Any]) -> dict[str, Any]:
    section: dict[str, Any] = {"impressions": None, "neighbors": None}
    if "split" in steps:
        impressions = night.read(AD_SPLIT.only("impressions"))[0].to_numpy()
        section["impressions"] = charts.impressions_per_ad(impressions, steps["split"].settings["split"]["threshold"])
    if "graph" in steps:
        # Element k counts the ads with at least k neighbors, which is the number of edges of rank k.
        at_least = np.zeros(steps["graph"].settings["graph"]["neighbors"] + 2, np.int64)
        for edges in night.warehouse.batches(NEIGHBORS.only("rank"), night.files(NEIGHBORS)):
            at_least += np.bincount(edges[0].to_numpy(), minlength=len(at_least))
        at_least[0] = len(impressions)
        section["neighbors"] = charts.neighbors_per_ad(-np.diff(at_least))
    return section


def _model_section(night: Night, train: Findings) -> dict[str, Any] | None:
    models = Models(night.warehouse)
    record = models.record(train.model_version or "")
    if not record or not models.is_intact(record):
        return None
    evaluation = models.description(models.folder(record.version))["evaluation"]
    # "warm" has the test ads' metrics by the number of warm-up rows, and "cold" each method's without any.
    curve = {int(rows): scores["auc"] for rows, scores in evaluation["warm"].items() if scores["auc"] is not None}
    return {
        "record": record,
        "compared": sorted(evaluation["cold"].items(), key=lambda pair: pair[1]["logloss"]),
        "warm_up": curve and charts.warm_up_curve(curve),
    }
