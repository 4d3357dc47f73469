"""The `ingest` step."""

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.fingerprint import mapping_key
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.gates.usual import FEWEST_CASES
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.sources.reading import catalog_mapping, users_mapping
from gme_pipeline.jobs.steps.ingest.events import latest
from gme_pipeline.jobs.steps.ingest.intake import Intake, take_in
from gme_pipeline.jobs.steps.ingest.judging import judge_catalog, judge_days
from gme_pipeline.jobs.steps.ingest.ledger import LEDGER, Ledger, read_ledger
from gme_pipeline.jobs.steps.ingest.plan import Plan
from gme_pipeline.jobs.steps.ingest.snapshots import read_snapshot
from gme_pipeline.jobs.warehouse.history import as_of, digest_of, paths_of, stored_slices
from gme_pipeline.schemas.declaration import FEATURE_TYPES
from gme_pipeline.schemas.tables import ADS, DAILY_COUNTS, IMPRESSIONS, QUARANTINE, USERS

MOST_QUARANTINED_AT_FIRST = 0.5  # with no earlier night to compare with


def run(night: Night, draft: Draft) -> None:
    settings, warehouse = night.settings, night.warehouse
    plan = _plan(night, draft.flags.reload)
    intake = take_in(night, draft, plan)
    ledger = _remapped_ledger(night, draft, plan, intake)
    _judge_traffic(night, draft, plan, intake)

    refused = intake.refused
    if settings.ads.path:
        ads, refused_ads = read_snapshot(night, draft, catalog_mapping(settings))
        ads, refused = ads.withColumnRenamed("_id", "ad_id"), refused.unionByName(refused_ads)
    else:
        table = DAILY_COUNTS.with_fields(settings.logged_attributes)
        counts = night.frame(table, paths_of(as_of(intake.counts, night.ds)))
        attributes = latest(settings.logged_attributes)
        ads = counts.groupBy("ad_id").agg(*attributes) if attributes else counts.select("ad_id").distinct()
    judge_catalog(night, draft, draft.write_frame(ADS.with_fields(settings.ads.attributes), ads))
    if settings.users:
        users, refused_users = read_snapshot(night, draft, users_mapping(settings))
        draft.write_frame(USERS.with_fields(settings.user_features), users)
        refused = refused.unionByName(refused_users)
    draft.write_frame(QUARANTINE, refused)

    draft.findings.history = digest_of(as_of(intake.impressions, night.ds))
    warehouse.storage.write_text(draft.staging.stage(warehouse.path(LEDGER)), ledger.model_dump_json())


def _plan(night: Night, reload: bool) -> Plan:
    settings, key = night.settings, mapping_key(night.settings)
    ledger = read_ledger(night.warehouse) or Ledger(timezone=settings.timezone, mapping_key=key)
    if ledger.timezone != settings.timezone:
        raise PipelineError(
            f"The days of {settings.warehouse} are cut in {ledger.timezone}, not {settings.timezone}. "
            "Set `timezone` back, or use a new warehouse."
        )
    files, stored = list_files(settings.impressions), stored_slices(night.warehouse, IMPRESSIONS)
    if not files and not stored:
        raise PipelineError(f"impressions.path matches no file with content: {settings.impressions.path}")
    return Plan(ledger, files, stored, night.ds, reload, remap=ledger.mapping_key != key)


def _remapped_ledger(night: Night, draft: Draft, plan: Plan, intake: Intake) -> Ledger:
    types = {name: str(FEATURE_TYPES[field.type]) for name, field in night.settings.log_fields.items()}
    outdated = {each.day for each in {*plan.stored} - {*intake.load.replaced}} if plan.remap else set()
    earlier = plan.ledger.field_types if outdated or not plan.remap else {}
    for name in types:
        if earlier.get(name, types[name]) != types[name]:
            raise PipelineError(
                f"'{name}' has a new type, but the files of {len(outdated)} stored days are gone, so they cannot "
                f"be read again. Give the feature a new name, with `column: {name}`."
            )
    if outdated:
        draft.findings.warn(
            f"The column mapping changed, but the files of {len(outdated)} days up to {max(outdated)} are gone. "
            "Those days stay as they were read, with new features missing."
        )
    update = {"mapping_key": mapping_key(night.settings), "field_types": earlier | types}
    return intake.load.ledger.model_copy(update=update)


def _judge_traffic(night: Night, draft: Draft, plan: Plan, intake: Intake) -> None:
    log, gates, counts = night.settings.impressions, night.settings.gates, draft.findings.counts
    refusal = ""
    if (counts["quarantined"] or counts["late"]) and (example := intake.refused.orderBy("reason").first()):
        refusal = (
            f"{counts['quarantined']:,} rows of the log were quarantined and {counts['late']:,} came too late, "
            f"such as in {example['source_file']}: {example['reason']}."
        )
        draft.findings.warn(refusal)
    if not any(each.day == night.ds for each in as_of(intake.counts, night.ds)) and not log.allow_empty_days:
        days = [day for record in intake.load.ledger.files.values() for day in record.days]
        found = refusal or (f"Its events run from {min(days)} to {max(days)}." if days else "")
        raise PipelineError(
            f"The log has no impressions for {night.ds} ({night.settings.timezone}) in {log.path}. {found} "
            "If the day really had none, set impressions.allow_empty_days."
        )
    changed = {each.day for each in {*intake.impressions} ^ {*plan.stored}}
    judge_days(night, draft, intake.counts, changed, is_first_load=not plan.stored)
    judged = sum(counts[fate] for fate in ("kept", "duplicate", "late", "quarantined"))
    name = "share of rows quarantined"
    draft.gate.require_usual_share(QUARANTINE, name, counts["quarantined"], judged, gates.max_quarantined_jump)
    if judged and not plan.stored:
        share = counts["quarantined"] / judged
        limit = max(MOST_QUARANTINED_AT_FIRST, gates.max_quarantined_jump, FEWEST_CASES / judged)
        draft.gate.require(QUARANTINE, Limit(name, share, maximum=limit, usual=0))
