"""Every ad's vector on a night, as a ranker would have them."""

import pyarrow as pa

from jobs.errors import PipelineError
from jobs.models.loaded import LoadedModel, embedding_column, load_model
from jobs.night import Night
from jobs.store.delta import FeatureStore


def served_vectors(night: Night) -> tuple[LoadedModel, pa.Table]:
    """The model of the night's published vectors, and `ad_id`, `embedding` and `source` of trained and new ads."""
    store = FeatureStore(night.warehouse)
    if night.ds not in store.nights():
        raise PipelineError(f"Night {night.ds} is not published. Run `gme run --date {night.ds}`, or see `gme status`.")
    model = load_model(night, store.model_version(night.ds))
    published = store.read(night.ds).select(["ad_id", "embedding", "source"])
    trained = [model.ad_ids, embedding_column(model.core.ad_vectors), pa.repeat("trained", len(model.ad_ids))]
    return model, pa.concat_tables([pa.table(trained, schema=published.schema), published]).sort_by("ad_id")
