"""Upgrades format 4 to format 5, whose nights store what a refresh needs to find a new ad's neighbors."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.graph.similarity import Similarity
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, ATTRIBUTE_WEIGHTS, EARLIER_ADS


def upgrade(night: Night) -> None:
    """Add two tables to the night that serves. A night that is damaged, or has other attributes, is left as it is."""
    for ds in FeatureStore(night.warehouse).nights()[-1:]:
        with suppress(PipelineError, pa.ArrowException):
            _write_earlier_ads(Night(night.settings, ds))


def _write_earlier_ads(night: Night) -> None:
    """Write the tables `attribute_weights` and `earlier_ads`, the second of which lists the possible neighbors.

    It gets only the old ads, all with full evidence and recency, since the night's generator was trained with those.
    """
    attributes = night.settings.ads.model_inputs
    old_ads = night.read(AD_SPLIT).filter(pc.field("status") == "old").sort_by("ad_id")
    ones = np.ones(len(old_ads))
    counts = {
        "ad_id": old_ads["ad_id"],
        "_impressions": old_ads["impressions"],
        "_clicks": old_ads["clicks"],
        "_recency": ones,
    }
    ads = left_join(pa.table(counts), "ad_id", night.read(ADS.with_fields(attributes)), "ad_id")
    similarity = Similarity.learn(attributes, ads)
    earlier = similarity.describe(ads).append_column("evidence", [ones]).append_column("recency", [ones])
    warehouse = night.warehouse
    for table, rows in ((ATTRIBUTE_WEIGHTS, similarity.to_table()), (EARLIER_ADS, earlier)):
        warehouse.write(table, f"{warehouse.partition(table.name, night.ds)}/part-00000.parquet", [rows])
