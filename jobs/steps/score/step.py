"""The `score` step."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.features.shown import own_day, shown_rows
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.vectors import vector_limits
from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.score import on_driver
from gme_pipeline.jobs.steps.score.drift import judge_drift
from gme_pipeline.jobs.steps.score.scored import Scored
from gme_pipeline.jobs.steps.score.unseen import judge_attributes, judge_context
from gme_pipeline.jobs.steps.score.warming import warn_of_storms
from gme_pipeline.jobs.warehouse.states import SCORED, SCORED_SNAPSHOT, StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, VECTORS, WARMED, WARMUP

SAMPLE_ROWS = 20_000  # of the day, for the gates
ROWS_PER_AD = 10  # that cost as much as an ad does


def run(night: Night, draft: Draft) -> None:
    model, warehouse = load_model(night, finished(night, "train").model_version), night.warehouse
    folder = StateFolder(warehouse, night.ds, draft.staging.stage(warehouse.partition(SCORED, night.ds)))
    if _is_for_executors(night, model):
        from gme_pipeline.jobs.steps.score import on_executors  # which loads Spark

        scored = on_executors.score(night, draft, model, folder)
    else:
        scored = on_driver.score(night, draft, model, folder)
    pa.default_memory_pool().release_unused()
    warn_of_storms(night, draft)
    judge_attributes(night, draft, model)  # not before, so that the gates' libraries and the fit never add up
    if scored.snapshot:
        warehouse.storage.write_text(folder.path(SCORED_SNAPSHOT), scored.snapshot.model_dump_json())
    draft.write_batches(WARMED, (pa.table([x["ad_id"], x["start"]], ["ad_id", "embedding"]) for x in scored.new_ads()))
    files, length = draft.write_batches(VECTORS, _vectors(night, model, scored)), model.core.ad_vectors.shape[1]
    finite = Limit.exactly("numbers of all ads' states that are not finite", scored.not_finite, 0)
    draft.gate.require(VECTORS, *vector_limits(warehouse, files, scored.expected, length), finite)
    if sample := [*shown_rows(night, own_day(night), pa.table({"ad_id": scored.shown}), SAMPLE_ROWS)]:
        pa.default_memory_pool().release_unused()
        judge_context(night, draft, model, pa.concat_tables(sample))
        judge_drift(night, draft, model, files, pa.concat_tables(sample))
    [warmed] = draft.gate.staged(VECTORS, files).figures("count(CASE WHEN source = 'warmed' THEN 1 END)")
    draft.findings.model_version, draft.findings.vector_length = model.version, length
    draft.findings.counts = {"generated": scored.expected - warmed, "warmed": warmed} | draft.findings.counts


def _is_for_executors(night: Night, model: LoadedModel) -> bool:
    """They cannot import a ranker of the user's own. The paper's warm-up and `rnd-emb` depend on an ad's place."""
    core, ads = model.core, finished(night, "split").rows[AD_SPLIT.name]
    is_large = ROWS_PER_AD * ads + finished(night, "samples").rows[WARMUP.name] > night.settings.spark.driver_rows
    return is_large and core.stores_ranker and core.recipe.warm_up == "bayesian" and core.generator_name != "rnd-emb"


def _vectors(night: Night, model: LoadedModel, scored: Scored) -> Iterator[pa.Table]:
    common = {
        "generator": model.core.generator_name,
        "model_version": model.version,
        "event_timestamp": night.settings.end_of_day(night.ds),
    }
    for ads in scored.new_ads():
        own = {name: ads[name] for name in ("ad_id", "embedding", "impressions", "neighbor_count")}
        source = pc.if_else(pc.greater(ads["used"], 0), "warmed", "generated")
        yield pa.table(own | {"source": source} | {name: pa.repeat(value, len(ads)) for name, value in common.items()})
