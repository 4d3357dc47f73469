"""Checks that the night's vectors predict much as the last published ones do, for the same ads and impressions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import expit, logit

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.shown import sample_ad_ids
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.models.loaded import LoadedModel, load_model
from gme_pipeline.jobs.models.tensors import attributes_of
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.jobs.warehouse.files import rows_of_ads
from gme_pipeline.jobs.warehouse.models import Models
from gme_pipeline.schemas.tables import VECTORS

MOST_ADS = 2000
ROWS_PER_AD = 8
MOST_MOVED = 0.5  # the share of ads whose predicted odds may change by more than gates.max_prediction_ratio


def check_drift(night: Night, draft: Draft, model: LoadedModel, files: list[str], rows: pa.Table) -> None:
    """Compare the predictions of the staged vectors in `files` with those of the last published night.

    Both predict the same sample of ads on the impressions in `rows`. A large change fails the gate if the two models
    are comparable, and is otherwise a warning.
    """
    store = FeatureStore(night.warehouse)
    published_ds = max((day for day in store.nights() if day < night.ds), default=None)
    if not published_ds:
        return
    staged = night.warehouse.dataset(VECTORS, files)
    columns = ["ad_id", "embedding", "model_version"]
    # Ten times too many ads are sampled at first, since only those that both nights have can be compared.
    ids = sample_ad_ids(staged, one_in=1 + draft.findings.rows[VECTORS.name] // (10 * MOST_ADS))
    vectors = rows_of_ads(staged, columns, ids)
    published = rows_of_ads(store.dataset(), columns, ids, pc.field("ds") == published_ds)
    ids = ids.filter(pc.is_in(ids, published["ad_id"].combine_chunks().cast(pa.string())))
    if len(ids) < FEWEST_CASES:
        return
    stride = 1 + len(ids) // MOST_ADS
    ids = ids[::stride]
    # The impressions supply only contexts, so any ad can take any of them. They repeat if there are too few.
    rows = rows.take(np.arange(len(ids) * ROWS_PER_AD) % len(rows))
    try:
        published_version = published["model_version"][0].as_py()
        is_same_model = published_version == model.version
        earlier_model = model if is_same_model else load_model(night, published_version, as_it_served=True)
        before = _mean_predictions(Night(night.settings, published_ds), earlier_model, published, ids, rows)
    except PipelineError:  # `report` says why that night cannot be replayed
        return
    after = _mean_predictions(night, model, vectors, ids, rows)
    max_logit_change = np.log(night.settings.gates.max_prediction_ratio)
    usual = float(before.mean())
    moved_share = float((abs(logit(after) - logit(before)) > max_logit_change).mean())
    low, high = expit(logit(usual) + np.array([-max_logit_change, max_logit_change])).tolist()
    limits = [
        Limit("mean predicted click rate", float(after.mean()), low, high, usual),
        Limit("share of ads whose prediction leapt", moved_share, maximum=MOST_MOVED, is_overridable=True),
    ]
    if _are_comparable(Models(night.warehouse), model.version, published_version):
        draft.gate.require(VECTORS, *limits)
        return
    for limit in limits:
        if not limit.holds:
            draft.findings.warn(f"With model {model.version}, the {limit.name} is {limit.finding}.")


def _mean_predictions(night: Night, model: LoadedModel, vectors: pa.Table, ids: pa.Array, rows: pa.Table) -> np.ndarray:
    """Return each ad's mean predicted click rate over its share of `rows`."""
    embeddings = model.vectors_in(vectors.take(pc.index_in(ids, vectors["ad_id"].combine_chunks())))
    ad_of_row = np.arange(len(ids)).repeat(ROWS_PER_AD)
    attributes = attributes_of(night, model.vocabulary, ids)
    predicted = model.core.predict(embeddings[ad_of_row], attributes[ad_of_row], model.context(rows))
    mean_by_ad = predicted.view(-1, ROWS_PER_AD).mean(1).double()
    return mean_by_ad.clamp(1e-9, 1 - 1e-9).numpy()  # so that its logit is finite


def _are_comparable(models: Models, *versions: str) -> bool:
    """Tell whether these models should predict alike.

    A jump is no surprise after a change of settings, or from a model that had too few rows to be evaluated.
    """
    records = [record for record in map(models.record, versions) if record]
    is_proven = all(record.verdict == "passed" for record in records)
    has_same_settings = len({record.model_key for record in records}) == 1
    return len({*versions}) == 1 or (is_proven and has_same_settings)
