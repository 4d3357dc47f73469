"""The ads that have ended. They serve only as training data, so only a night that trains looks at them."""

from pyspark.sql import DataFrame

from gme_pipeline.jobs.features.counts import logged_ads, split_ads
from gme_pipeline.jobs.graph.edges import neighbor_edges
from gme_pipeline.jobs.graph.rule import GraphRule, earlier_ads_of
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, DAILY_COUNTS, ENDED_ADS, ENDED_NEIGHBORS, ENDED_SPLIT


def training_ads(night: Night, draft: Draft) -> tuple[DataFrame, DataFrame]:
    """Return the rows of `ad_split` and of the catalog for both the live and the ended ads.

    The night's own split and graph have only live ads, so the same tables are staged for the ended ones, for `train`.
    """
    settings = night.settings
    history = night.day_files(DAILY_COUNTS)
    split = night.frame(AD_SPLIT)
    ads = night.frame(ADS.with_fields(settings.ads.stored))
    if not settings.ads_end:
        return split, ads
    counts = night.counts(night.day_files_in_window(DAILY_COUNTS))
    ended_counts = counts.join(split, "ad_id", "left_anti")
    no_ads = split.limit(0)  # an ended ad without impressions is of no use to training, so none is added
    ended_files = draft.write_frame(ENDED_SPLIT, split_ads(ended_counts, no_ads, settings.split.threshold))
    ended = night.frame(ENDED_SPLIT, ended_files)
    if not settings.ads.path:  # without a catalog, the table `ads` has only the live ones
        table = ENDED_ADS.with_fields(settings.ads.stored)
        files = draft.write_frame(table, logged_ads(night, history).join(ended, "ad_id", "left_semi"))
        ads = ads.unionByName(night.frame(table, files))
    ended_ads = ads.join(ended, "ad_id", "left_semi")
    draft.write_frame(ENDED_NEIGHBORS, neighbor_edges(ended_ads, earlier_ads_of(night), GraphRule.of_night(night)))
    return split.unionByName(ended), ads
