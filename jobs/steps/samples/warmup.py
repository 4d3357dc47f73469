"""The rows that warm up new ads: last night's, plus what has arrived since."""

from contextlib import ExitStack

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.days import shift_day
from gme_pipeline.jobs.features.click_spikes import click_spikes_of
from gme_pipeline.jobs.features.joins import of_ads, with_users
from gme_pipeline.jobs.fingerprint import step_key
from gme_pipeline.jobs.frames import day_of, quoted_column
from gme_pipeline.jobs.gates.daily import ClickSpike
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.samples.rows import capped_rows, impressions_in, without_spikes
from gme_pipeline.jobs.warehouse.day_files import DayFile, as_of, digest_of
from gme_pipeline.jobs.warehouse.models import AD_IDS, Models
from gme_pipeline.schemas.tables import AD_SPLIT, DAILY_COUNTS, WARMUP

MANY_ADS = 50_000  # with more, each Spark task has enough rows for a file of its own


def write_warmup_rows(night: Night, draft: Draft, history: list[DayFile], serving_version: str | None) -> None:
    """Write a capped sample of the impressions of each ad that may need a warm-up.

    `history` has the day files of `impressions` to sample from. `serving_version` is None while no model serves.
    """
    settings = night.settings
    spikes = click_spikes_of(night)
    ads = _ads_to_warm(night, serving_version, spikes).persist()
    table = WARMUP.with_fields(settings.row_fields)
    with ExitStack() as stack:
        # Last night's rows can be reused only if neither their labels nor their sampling can change. A stream of
        # clicks changes the labels, and aggregated or weighted rows are sampled anew.
        are_final = not (settings.clicks or settings.impressions.totals)
        carried = _last_nights_rows(night, history, ads, stack) if are_final else None
        if carried is None:
            rows = without_spikes(night, impressions_in(night, history), spikes)
        else:
            known_last_night = {*as_of(history, shift_day(night.ds, -1))}
            arrived = impressions_in(night, [day_file for day_file in history if day_file not in known_last_night])
            rows = carried.unionByName(
                without_spikes(night, arrived, spikes).select(*map(quoted_column, carried.columns))
            )
        rows = with_users(night, capped_rows(night, rows, ads))
        is_large = finished_manifest(night, "split").rows[AD_SPLIT.name] > MANY_ADS
        draft.write_frame(table.with_fields(settings.user_features), rows, rebalance=not is_large)
    draft.findings.counts |= {"warmup_rows": draft.findings.rows[WARMUP.name]}
    draft.findings.counts["warmup_rows_from_history"] = 0 if carried is not None else draft.findings.rows[WARMUP.name]


def _ads_to_warm(night: Night, serving_version: str | None, spikes: list[ClickSpike]) -> DataFrame:
    """Return the ads that may need a warm-up, with their `impressions`, and those as of `last_night`.

    An ad is left out only if every model that may serve has a trained vector for it. The model is not chosen yet:
    tonight's may be rejected, and a night that runs beside this one may supply it.
    """
    settings = night.settings
    counts = without_spikes(night, night.counts(night.day_files_in_window(DAILY_COUNTS)), spikes)

    def impressions_as_of(days_ago: int) -> Column:
        is_known = F.greatest("arrived_ds", day_of("event_time")) <= shift_day(night.ds, -days_ago)
        return F.sum(F.when(is_known, F.col("_impressions")).otherwise(0))

    # An ad that was old a whole retraining period ago has a trained vector in any model that is younger than that.
    was_old_long_ago = impressions_as_of(days_ago=settings.model.retrain_every_days) > settings.split.threshold
    ads = counts.groupBy("ad_id").agg(
        impressions_as_of(days_ago=0).alias("impressions"),
        impressions_as_of(days_ago=1).alias("last_night"),
        was_old_long_ago.alias("is_trained"),
    )
    if settings.ads_end:  # the split has only the live ads
        ads = ads.join(night.frame(AD_SPLIT), "ad_id", "left_semi")
    if serving_version:
        trained = night.frame(AD_IDS, [Models(night.warehouse).ad_ids_file(serving_version)])
        ads = ads.join(trained.withColumn("is_served", F.lit(True)), "ad_id", "left")
        return ads.where(~F.col("is_trained") | F.col("is_served").isNull())
    # Which ads a user's own ranker has vectors for does not follow from their counts.
    return ads if settings.model.ranker else ads.where(~F.col("is_trained"))


def _last_nights_rows(night: Night, history: list[DayFile], ads: DataFrame, stack: ExitStack) -> DataFrame | None:
    """Return last night's warm-up rows, or None unless they are just what the history up to then would give.

    Last night's lock is held until `stack` closes.
    """
    last_ds = shift_day(night.ds, -1)
    try:
        stack.enter_context(night.warehouse.night_lock(last_ds, wait=False))
    except TimeoutError:
        return None
    manifest = night.manifests.get(last_ds, "samples")
    files = night.warehouse.files(WARMUP, last_ds)
    wanted = (step_key(night.settings, "samples"), digest_of(as_of(history, last_ds)))
    if not files or not manifest or (manifest.settings_key, manifest.history) != wanted:
        return None
    rows = night.frame(WARMUP.with_fields(night.settings.row_fields), files)
    # Last night may have left out an ad that needs rows tonight. One sum finds that: each ad adds the rows that it
    # should have, and each row that is there subtracts 1.
    expected = ads.select(F.least("last_night", F.lit(night.settings.model.rows_per_ad)).alias("rows"))
    present = of_ads(night, rows, ads).select(F.lit(-1).alias("rows"))
    [(shortfall,)] = expected.unionByName(present).agg(F.sum("rows")).collect()
    return None if shortfall else rows
