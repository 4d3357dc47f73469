"""The `split` step: old ads have more than `threshold` impressions as of the night."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.counts import is_recent, split_ads
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, DAILY_COUNTS, LIVENESS_COLUMNS

# The share of the catalog that has ended may rise this far above the usual. A larger rise more likely means that the
# catalog has renamed the status that `ads.active` looks for.
MOST_ENDED_SHARE_RISE = 0.5


def _live_ads(night: Night) -> DataFrame:
    """Return the ads that have not ended, and whether the catalog lists each.

    Where a catalog says which ads are active, an ad that it lacks is live only while it is being shown.
    """
    settings = night.settings
    retire_after_days = settings.split.retire_after_days
    history = night.counts(night.day_files(DAILY_COUNTS))
    last_shown = history.groupBy("ad_id").agg(F.max("event_time").alias("_last_shown"))
    catalog = night.frame(ADS.with_columns(*LIVENESS_COLUMNS))
    ads = catalog.withColumn("_is_listed", F.lit(True)).join(last_shown, "ad_id", "full")
    days_if_unlisted = retire_after_days or (1 if settings.ads.active else None)
    is_live_if_listed = is_recent(night, F.greatest("_last_shown", "_created"), retire_after_days)
    is_live_if_unlisted = is_recent(night, F.col("_last_shown"), days_if_unlisted)
    is_live = F.when(F.col("_is_listed"), is_live_if_listed).otherwise(is_live_if_unlisted)
    return ads.where(is_live & F.coalesce("_is_active", F.lit(True))).select("ad_id", "_is_listed")


def run(night: Night, draft: Draft) -> None:
    split = night.settings.split
    counts = night.counts(night.day_files_in_window(DAILY_COUNTS))
    known_ads = night.frame(ADS)
    if split.window_days:  # an ad last shown before the window still exists
        history = night.counts(night.day_files(DAILY_COUNTS))
        known_ads = known_ads.unionByName(history.select("ad_id"))
    ads = split_ads(counts, known_ads, split.threshold)
    catalog_count = finished_manifest(night, "ingest").rows[ADS.name]
    listed_count = catalog_count  # of the live ads that are in the catalog
    if night.settings.ads_end:  # the settings say when an ad ends
        live = _live_ads(night).persist()
        ads = ads.join(live, "ad_id", "left_semi")
        listed_count = live.where("_is_listed").count()
    files = draft.write_frame(AD_SPLIT, ads)

    live_count = draft.findings.rows[AD_SPLIT.name]
    gates = night.settings.gates
    [old_count] = draft.gate.staged(AD_SPLIT, files).aggregate("count(CASE WHEN status = 'old' THEN 1 END)")
    draft.findings.counts = {
        "old_ads": old_count,
        "new_ads": live_count - old_count,
        "not_in_catalog": live_count - listed_count,
    }
    if night.settings.ads_end and not live_count:
        raise PipelineError(f"On {night.ds} every ad has ended. See ads.active and split.retire_after_days.")
    draft.gate.require(AD_SPLIT, Limit("ads", live_count, minimum=max(listed_count, 1)))
    max_rise = gates.max_missing_attribute_jump  # an ad that is not in the catalog lacks all attributes
    draft.gate.require_usual_share(
        AD_SPLIT, "share of ads not in the catalog", live_count - listed_count, live_count, max_rise
    )
    if night.settings.ads.path and night.settings.ads_end:
        draft.findings.counts["ended_in_catalog"] = catalog_count - listed_count
        draft.gate.require_usual_share(
            AD_SPLIT, "share of ended ads", catalog_count - listed_count, catalog_count, MOST_ENDED_SHARE_RISE
        )
