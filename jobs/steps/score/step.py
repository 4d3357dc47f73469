"""The `score` step: embed every live ad, apply the online model, and write the new ads' vectors."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.columns import indices_in
from gme_pipeline.jobs.features.shown import files_of_own_day, sample_as_table
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.vectors import vector_limits
from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.memory import release_memory
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.local_blocks import embed_locally
from gme_pipeline.jobs.state.nightly import Blocks, typical_contexts, write_state
from gme_pipeline.jobs.state.online import ad_keys_in
from gme_pipeline.jobs.state.record import count_not_finite
from gme_pipeline.jobs.state.vectors import VectorMaker
from gme_pipeline.jobs.steps.score.coverage import require_warm_up_rows, warn_of_spikes
from gme_pipeline.jobs.steps.score.drift import check_drift
from gme_pipeline.jobs.steps.score.unseen import check_attributes, check_context
from gme_pipeline.jobs.warehouse.states import SCORED, SCORED_SNAPSHOT, Snapshot, StateFolder
from gme_pipeline.schemas.tables import AD_SPLIT, VECTORS, WARMED, WARMUP

SAMPLE_ROWS = 20_000  # of the day, for the gates
ROWS_PER_AD = 10  # this many warm-up rows cost as much to process as one ad
# An ad `_is_trained` if the model has a trained vector for it. In this file, all other ads are called new.
# Its `_impressions` and `_clicks` are those of the split, which a state's rows have as `impressions` and `clicks`.
COUNT_COLUMNS = ["ad_id", "_impressions", "_clicks", "_warm_up_rows", "_is_trained"]


def run(night: Night, draft: Draft) -> None:
    warehouse = night.warehouse
    model = load_model(night, finished_manifest(night, "train").model_version)
    maker = VectorMaker.of_night(night, model, typical_contexts(night, model))
    blocks = _embed_ads(night, draft, maker)  # each call of it yields all the embedded ads, a table at a time
    shown, new_count = _audit_blocks(night, draft, blocks)
    shown_new = shown.filter(~pc.field("_is_trained"))
    require_warm_up_rows(night, model, shown_new)

    folder = StateFolder(warehouse, night.ds, draft.staging.stage(warehouse.partition(SCORED, night.ds)))
    snapshot = write_state(night, maker, blocks, folder)
    warehouse.storage.write_text(folder.path(SCORED_SNAPSHOT), snapshot.model_dump_json())
    del blocks
    release_memory()
    warn_of_spikes(night, draft)
    check_attributes(night, draft, model)

    warmed_ids = shown_new.filter(pc.field("_warm_up_rows") > 0)["ad_id"].combine_chunks()
    # `start` is an ad's vector as the warm-up left it, before it was moved to the online model's logit.
    warmed_vectors = (ads.select(["ad_id", "start"]) for ads in _new_ads(folder, snapshot))
    draft.write_batches(WARMED, (ads.rename_columns(WARMED.arrow_schema.names) for ads in warmed_vectors))
    files = draft.write_batches(
        VECTORS, (_vector_rows(night, model, ads, warmed_ids) for ads in _new_ads(folder, snapshot))
    )
    vector_length = model.core.ad_vectors.shape[1]
    has_offset = bool(night.settings.impressions.score)
    not_finite = sum(count_not_finite(ads, has_offset) for ads in folder.blocks(snapshot.blocks))
    finite_limit = Limit.exactly("numbers of all ads' states that are not finite", not_finite, 0)
    draft.gate.require(VECTORS, *vector_limits(warehouse, files, new_count, vector_length), finite_limit)
    sample = sample_as_table(night, files_of_own_day(night), shown.select(["ad_id"]), SAMPLE_ROWS)
    if sample is not None:
        check_context(night, draft, model, sample)
        check_drift(night, draft, model, files, sample)
    draft.findings.model_version = model.version
    draft.findings.vector_length = vector_length
    draft.findings.counts = {"generated": new_count - len(warmed_ids), "warmed": len(warmed_ids)}


def _embed_ads(night: Night, draft: Draft, maker: VectorMaker) -> Blocks:
    """Embed every live ad: on Spark's executors if the night is large and the model allows, or else locally.

    Executors cannot import a ranker of the user's own. And the GME paper's warm-up and its generator `rnd-emb` use
    random numbers, so an ad's vector would depend on which other ads share its block.
    """
    core = maker.model.core
    ad_count = finished_manifest(night, "split").rows[AD_SPLIT.name]
    row_count = finished_manifest(night, "samples").rows[WARMUP.name]
    work = ROWS_PER_AD * ad_count + row_count
    is_built_in = core.stores_ranker
    can_run_on_executors = is_built_in and core.recipe.warm_up == "bayesian" and core.generator_name != "rnd-emb"
    if can_run_on_executors and work > night.settings.spark.driver_rows:
        from gme_pipeline.jobs.steps.score.spark_blocks import embed_on_executors  # imported late: it loads Spark

        return embed_on_executors(night, maker, draft.staging.scratch("embedded"))
    blocks = [*embed_locally(night, maker)]
    return lambda: blocks


def _audit_blocks(night: Night, draft: Draft, blocks: Blocks) -> tuple[pa.Table, int]:
    """Require a finite `start` for every ad. Return the `COUNT_COLUMNS` of the shown ads, and the number of new ads.

    That is the trained or warmed-up vector, from which the move to the online model's logit starts.
    """
    shown = []
    ad_count = trained_count = finite_count = 0
    for ads in blocks():
        shown.append(ads.select(COUNT_COLUMNS).filter(pc.field("_impressions") > 0))
        ad_count += len(ads)
        trained_count += pc.sum(ads["_is_trained"]).as_py()
        finite_count += pc.sum(ads["_is_finite"]).as_py()
    draft.gate.require(
        VECTORS,
        Limit.exactly("ads scored", ad_count, finished_manifest(night, "split").rows[AD_SPLIT.name]),
        Limit.exactly("starting vectors with numbers that are not finite", ad_count - finite_count, 0),
    )
    return pa.concat_tables(shown), ad_count - trained_count


def _new_ads(folder: StateFolder, snapshot: Snapshot) -> Iterator[pa.Table]:
    return (ads.filter(pc.field("source") != "trained") for ads in folder.blocks(snapshot.blocks))


def _vector_rows(night: Night, model: LoadedModel, ads: pa.Table, warmed_ids: pa.Array) -> pa.Table:
    """Return the rows of the table `vectors` for these rows of the state."""
    is_warmed = indices_in(ads["ad_id"], warmed_ids) >= 0
    columns = {
        **{name: ads[name] for name in ("ad_id", "embedding", "impressions")},
        "neighbor_count": np.diff(ad_keys_in(ads).neighbors.starts),  # `starts` has the offsets of the ads' lists
        "source": pc.if_else(is_warmed, "warmed", "generated"),
        "generator": pa.repeat(model.core.generator_name, len(ads)),
        "model_version": pa.repeat(model.version, len(ads)),
        "event_timestamp": pa.repeat(night.end_of_day, len(ads)),
    }
    return pa.table(columns)
