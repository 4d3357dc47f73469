"""The `split` step: old ads have more than `threshold` impressions as of the night."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.counts import is_recent, split_ads
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.slices import as_of
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, DAILY_COUNTS, LIFE

# The share of the catalog that has ended may rise this far above the usual. More is likelier a renamed status.
MOST_ENDING = 0.5


def _live_ads(night: Night) -> DataFrame:
    """Return the ads that have not ended, and whether the catalog lists each.

    Where a catalog says which ads are active, an ad that it lacks is live only while it is being shown.
    """
    settings = night.settings
    days = settings.split.retire_after_days
    history = night.counts(night.history(DAILY_COUNTS))
    shown = history.groupBy("ad_id").agg(F.max("event_time").alias("_shown"))
    ads = night.frame(ADS.with_columns(*LIFE)).withColumn("_is_listed", F.lit(True)).join(shown, "ad_id", "full")
    days_if_unlisted = days or (1 if settings.ads.active else None)
    is_live_if_listed = is_recent(night, F.greatest("_shown", "_created"), days)
    is_live_if_unlisted = is_recent(night, F.col("_shown"), days_if_unlisted)
    is_live = F.when(F.col("_is_listed"), is_live_if_listed).otherwise(is_live_if_unlisted)
    return ads.where(is_live & F.coalesce("_is_active", F.lit(True))).select("ad_id", "_is_listed")


def run(night: Night, draft: Draft) -> None:
    split = night.settings.split
    history = night.history(DAILY_COUNTS)
    counts = night.counts(as_of(history, night.ds, split.window_days))
    known = night.frame(ADS)
    if split.window_days:  # an ad last shown before the window still exists
        known = known.unionByName(night.counts(history).select("ad_id"))
    ads = split_ads(counts, known, split.threshold)
    catalog_ads = finished_manifest(night, "ingest").rows[ADS.name]
    listed = catalog_ads
    if night.settings.ads_end:
        live = _live_ads(night).persist()
        ads = ads.join(live, "ad_id", "left_semi")
        listed = live.where("_is_listed").count()
    files = draft.write_frame(AD_SPLIT, ads)

    total = draft.findings.rows[AD_SPLIT.name]
    gates = night.settings.gates
    [old] = draft.gate.staged(AD_SPLIT, files).figures("count(CASE WHEN status = 'old' THEN 1 END)")
    draft.findings.counts = {"old_ads": old, "new_ads": total - old, "not_in_catalog": total - listed}
    if night.settings.ads_end and not total:
        raise PipelineError(f"On {night.ds} every ad has ended. See ads.active and split.retire_after_days.")
    draft.gate.require(AD_SPLIT, Limit("ads", total, minimum=max(listed, 1)))
    jump = gates.max_missing_attribute_jump
    draft.gate.require_usual_share(AD_SPLIT, "share of ads not in the catalog", total - listed, total, jump)
    if night.settings.ads.path and night.settings.ads_end:
        draft.findings.counts["ended_in_catalog"] = catalog_ads - listed
        draft.gate.require_usual_share(AD_SPLIT, "share of ended ads", catalog_ads - listed, catalog_ads, MOST_ENDING)
