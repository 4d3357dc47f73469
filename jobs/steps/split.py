"""The `split` step: old ads have more than `threshold` impressions as of the night."""

import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.history import as_of, paths_of
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, DAILY_COUNTS


def split_ads(counts: DataFrame, known: DataFrame, threshold: int) -> DataFrame:
    """`counts` has the daily counts that matter, `known` the `ad_id` of ads that exist even without any."""
    never_shown = known.select("ad_id", F.lit(0).alias("_impressions"), F.lit(0).alias("_clicks"))
    totals = (
        counts.select(*never_shown.columns)
        .unionByName(never_shown)
        .groupBy("ad_id")
        .agg(F.sum("_impressions").alias("impressions"), F.sum("_clicks").alias("clicks"))
    )
    return totals.withColumn("status", F.when(F.col("impressions") > threshold, "old").otherwise("new"))


def run(night: Night, draft: Draft) -> None:
    split, history = night.settings.split, night.history(DAILY_COUNTS)
    counts = night.frame(DAILY_COUNTS, paths_of(as_of(history, night.ds, split.window_days)))
    known = night.frame(ADS)
    if split.window_days:  # an ad last shown before the window still exists
        known = known.unionByName(night.frame(DAILY_COUNTS, paths_of(history)).select("ad_id"))
    files = draft.write_frame(AD_SPLIT, split_ads(counts, known, split.threshold))

    ads, catalog_ads = draft.findings.rows[AD_SPLIT.name], finished(night, "ingest").rows[ADS.name]
    old = sum(pc.sum(pc.equal(b["status"], "old")).as_py() for b in night.warehouse.batches(AD_SPLIT, files))
    draft.findings.counts = {"old_ads": old, "new_ads": ads - old, "not_in_catalog": ads - catalog_ads}
    draft.gate.require(AD_SPLIT, Limit("ads", ads, minimum=max(catalog_ads, 1)))
    jump = night.settings.gates.max_missing_attribute_jump
    draft.gate.require_usual_share(AD_SPLIT, "share of ads not in the catalog", ads - catalog_ads, ads, jump)
