"""Whether what a night takes in is like what the log usually holds."""

from collections import Counter

import pyarrow.compute as pc

from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.gates.usual import LOOK_BACK, Traffic, traffic_limits
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.history import Slice, as_of
from gme_pipeline.schemas.tables import ADS, DAILY_COUNTS, IMPRESSIONS


def judge_days(night: Night, draft: Draft, counts: list[Slice], changed: set[str], is_first_load: bool) -> None:
    """`counts` are all slices of `daily_counts` as they will be after the commit, and `changed` the days that differ."""
    impressions, clicks = Counter[str](), Counter[str]()
    for each in as_of(counts, night.ds):
        if each.day >= shifted(night.ds, -LOOK_BACK):
            rows = night.warehouse.read(DAILY_COUNTS, [each.path])
            impressions[each.day] += pc.sum(rows["_impressions"]).as_py()
            clicks[each.day] += pc.sum(rows["_clicks"]).as_py()
    today = Traffic(impressions.pop(night.ds, 0), clicks[night.ds])
    earlier = [Traffic(count, clicks[day]) for day, count in impressions.items()]
    draft.gate.require(IMPRESSIONS, *traffic_limits(today, earlier, night.settings.gates))


def judge_catalog(night: Night, draft: Draft, files: list[str]) -> None:
    attributes = night.settings.ads.attributes
    missing = Counter[str]()
    for batch in night.warehouse.batches(ADS.with_fields(attributes), files):
        missing.update({name: batch[name].null_count for name in attributes})
    total, jump = draft.findings.rows[ADS.name], night.settings.gates.max_missing_attribute_jump
    for name in attributes:
        draft.gate.require_usual_share(ADS, f"share of ads without {name}", missing[name], total, jump)
