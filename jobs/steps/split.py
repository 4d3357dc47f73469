"""The `split` step: old ads have more than `threshold` impressions as of the night."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.counts import is_recent, split_ads
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.history import as_of
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, DAILY_COUNTS, LIFE

MOST_ENDING = 0.5  # of the catalog, above the usual share: more is likelier a renamed status


def _live(night: Night) -> DataFrame:
    """Where a catalog says which ads are active, one that it lacks is live only while it is being shown."""
    settings, days = night.settings, night.settings.split.retire_after_days
    history = night.counts(night.history(DAILY_COUNTS))
    shown = history.groupBy("ad_id").agg(F.max("event_time").alias("_shown"))
    ads = night.frame(ADS.with_columns(*LIFE)).withColumn("_is_listed", F.lit(True)).join(shown, "ad_id", "full")
    is_live = F.when(F.col("_is_listed"), is_recent(night, F.greatest("_shown", "_created"), days)).otherwise(
        is_recent(night, F.col("_shown"), days or (1 if settings.ads.active else None))
    )
    return ads.where(is_live & F.coalesce("_is_active", F.lit(True))).select("ad_id", "_is_listed")


def run(night: Night, draft: Draft) -> None:
    split, history = night.settings.split, night.history(DAILY_COUNTS)
    counts = night.counts(as_of(history, night.ds, split.window_days))
    known = night.frame(ADS)
    if split.window_days:  # an ad last shown before the window still exists
        known = known.unionByName(night.counts(history).select("ad_id"))
    ads, catalog_ads = split_ads(counts, known, split.threshold), finished_manifest(night, "ingest").rows[ADS.name]
    listed = catalog_ads
    if night.settings.ads_end:
        live = _live(night).persist()
        ads, listed = ads.join(live, "ad_id", "left_semi"), live.where("_is_listed").count()
    files = draft.write_frame(AD_SPLIT, ads)

    total, gates = draft.findings.rows[AD_SPLIT.name], night.settings.gates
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
