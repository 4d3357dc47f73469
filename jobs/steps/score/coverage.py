"""Whether the night's warm-up rows are those that its new ads' counts call for."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.click_spikes import click_spikes_of
from gme_pipeline.jobs.gates.daily import describe_spikes
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night

# Rounding by chance may leave an ad with this many clicks without any row.
FEW_CLICKS = 20


def require_coverage(night: Night, model: LoadedModel, new_ads: pa.Table) -> None:
    """`new_ads` have their `_impressions`, `_clicks` and the number of their `_warm_up_rows`."""
    settings = night.settings
    # An ad's rows of a day are left out if a storm of clicks hit it.
    stormy = pa.array([storm.ad_id for storm in click_spikes_of(night)], pa.string())
    calm = new_ads.filter(~pc.field("ad_id").isin(stormy))
    used = calm["_warm_up_rows"].to_numpy()
    if settings.clicks or settings.impressions.totals:  # young non-clicks are thinned, and weights rounded by chance
        is_covered = (used > 0) | (calm["_clicks"].to_numpy() <= FEW_CLICKS)
    else:
        is_covered = used == np.minimum(calm["_impressions"].to_numpy(), settings.model.rows_per_ad)
    if not is_covered.all():
        raise PipelineError(
            f"The warm-up rows do not cover the new ads of model {model.version}. Run `gme run --date {night.ds}`."
        )


def warn_of_spikes(night: Night, draft: Draft) -> None:
    if storms := [storm for storm in click_spikes_of(night) if storm.day == night.ds]:
        draft.findings.warn(
            f"A storm of clicks hit {describe_spikes(storms)}. Those ads' rows of that day do not count."
        )
