"""Checks that the night's warm-up rows are those that its new ads' counts call for."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.click_spikes import click_spikes_of, spiked_ad_ids
from gme_pipeline.jobs.gates.daily import describe_spikes
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night

# Where rows are sampled or rounded at random, an ad with up to this many clicks may be left without any.
FEW_CLICKS = 20


def require_warm_up_rows(night: Night, model: LoadedModel, new_ads: pa.Table) -> None:
    """Fail if a new ad lacks the warm-up rows that its counts call for.

    `new_ads` have their `_impressions`, `_clicks` and the number of their `_warm_up_rows`.
    """
    settings = night.settings
    # An ad's rows of a day are left out if it had a click spike.
    spiked_ids = spiked_ad_ids(night)
    ads = new_ads.filter(~pc.field("ad_id").isin(spiked_ids))
    warm_up_rows = ads["_warm_up_rows"].to_numpy()
    if settings.clicks or settings.impressions.totals:
        # No exact count is known: recent non-clicks are thinned for delayed feedback, and weights rounded at random.
        is_covered = (warm_up_rows > 0) | (ads["_clicks"].to_numpy() <= FEW_CLICKS)
    else:
        is_covered = warm_up_rows == np.minimum(ads["_impressions"].to_numpy(), settings.model.rows_per_ad)
    if not is_covered.all():
        raise PipelineError(
            f"The warm-up rows do not cover the new ads of model {model.version}. Run `gme run --date {night.ds}`."
        )


def warn_of_spikes(night: Night, draft: Draft) -> None:
    spikes = [spike for spike in click_spikes_of(night) if spike.day == night.ds]
    if spikes:
        draft.findings.warn(
            f"A spike of clicks hit {describe_spikes(spikes)}. Those ads' rows of that day do not count."
        )
