"""The `ingest` step."""

from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.counts import is_recent, logged_ads
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.mapping import catalog_mapping, users_mapping
from gme_pipeline.jobs.steps.ingest.clicks import Days, take_in_clicks
from gme_pipeline.jobs.steps.ingest.content import with_content
from gme_pipeline.jobs.steps.ingest.corrections import settle_days
from gme_pipeline.jobs.steps.ingest.intake import Intake, take_in
from gme_pipeline.jobs.steps.ingest.judging import judge_catalog, judge_days
from gme_pipeline.jobs.steps.ingest.opening import select_files
from gme_pipeline.jobs.steps.ingest.snapshots import stage_snapshot
from gme_pipeline.jobs.steps.ingest.stored import Stored
from gme_pipeline.jobs.warehouse.history import Slice, as_of, digest_of
from gme_pipeline.jobs.warehouse.ledger import LEDGER
from gme_pipeline.jobs.warehouse.packs import stage_packs
from gme_pipeline.schemas.tables import ADS, LIFE, QUARANTINE, USERS

MOST_QUARANTINED_AT_FIRST = 0.5  # with no earlier night to compare with


def run(night: Night, draft: Draft) -> None:
    settings, warehouse = night.settings, night.warehouse
    stored = Stored.find(warehouse)
    selection = select_files(night, draft, stored)
    newest_night = selection.ledger.newest_night
    intake = take_in(night, draft, selection, stored)
    _judge_rows(night, draft, intake, is_first_load=not stored.counts)
    changed = settle_days(night, draft, selection, stored, intake)
    refused, labels = [*intake.refused], list[Slice]()
    if settings.clicks:
        days = Days(newest_night, changed, {*intake.removed, *selection.request.untracked})
        labels, refused_clicks = take_in_clicks(night, draft, intake.load.ledger, intake.stored.impressions, days)
        refused.append(refused_clicks)
    judge_days(night, draft, intake.stored.counts, labels, changed, is_first_load=not stored.counts)

    refused += _stage_catalog(night, draft, intake)
    if settings.users:
        refused += stage_snapshot(night, draft, users_mapping(settings), USERS.with_fields(settings.user_features))[1]
    if refused:
        draft.write_frame(QUARANTINE, reduce(DataFrame.unionByName, refused))
    else:
        draft.write_batches(QUARANTINE, [])

    if night.ds >= newest_night:
        stage_packs(draft.staging, intake.stored.counts + labels, night.ds, settings.logged_attributes)
    draft.findings.history = digest_of(as_of(intake.stored.impressions + labels, night.ds))
    warehouse.storage.write_text(draft.staging.stage(warehouse.path(LEDGER)), intake.load.ledger.model_dump_json())


def _stage_catalog(night: Night, draft: Draft, intake: Intake) -> list[DataFrame]:
    """Returns any rows for quarantine."""
    settings, table = night.settings, ADS.with_fields(night.settings.ads.stored)

    def shaped(ads: DataFrame) -> DataFrame:
        created = F.col("event_time") if settings.ads.created else F.lit(None)
        ads = ads.withColumnRenamed("_id", "ad_id").withColumns({"_is_active": F.col("_passes"), "_created": created})
        return with_content(night, draft, ads)

    if settings.ads.path:
        table = table.with_columns(*LIFE * settings.ads_end)
        draft.findings.counts |= {f"{name}_encoded": 0 for name, x in settings.ads.attributes.items() if x.encoder}
        files, refused = stage_snapshot(night, draft, catalog_mapping(settings), table, shaped)
    else:
        ads = logged_ads(night, as_of(intake.stored.counts, night.ds))
        ads = ads.where(is_recent(night, F.col("_shown"), settings.split.retire_after_days))
        files, refused = draft.write_frame(table, ads), []
    judge_catalog(night, draft, files)
    return refused


def _judge_rows(night: Night, draft: Draft, intake: Intake, is_first_load: bool) -> None:
    log, gates, counts = night.settings.impressions, night.settings.gates, draft.findings.counts
    refusal = ""
    has_any = intake.refused and (counts["quarantined"] or counts["late"])
    if has_any and (example := reduce(DataFrame.unionByName, intake.refused).orderBy("reason").first()):
        refusal = (
            f"{counts['quarantined']:,} rows of the log were quarantined and {counts['late']:,} came too late, "
            f"such as in {example['source_file']}: {example['reason']}."
        )
        draft.findings.warn(refusal)
    if not any(each.day == night.ds for each in as_of(intake.stored.counts, night.ds)) and not log.allow_empty_days:
        days = [day for each in intake.load.ledger.contents.values() for day in each.rows if day]
        found = refusal or (f"Its events run from {min(days)} to {max(days)}." if days else "")
        raise PipelineError(
            f"The log has no impressions for {night.ds} ({night.settings.timezone}) in {log.path}. {found} "
            "If the day really had none, set impressions.allow_empty_days."
        )
    judged = sum(counts[fate] for fate in ("kept", "duplicate", "late", "quarantined"))
    name = "share of rows quarantined"
    draft.gate.require_usual_share(QUARANTINE, name, counts["quarantined"], judged, gates.max_quarantined_jump)
    if judged and is_first_load:
        share = counts["quarantined"] / judged
        limit = max(MOST_QUARANTINED_AT_FIRST, gates.max_quarantined_jump, FEWEST_CASES / judged)
        draft.gate.require(QUARANTINE, Limit(name, share, maximum=limit, usual=0))
