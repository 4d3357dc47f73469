"""Warming up new ads, on the driver or on an executor."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core import Rows
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.storms import storms_of
from gme_pipeline.jobs.gates.daily import named
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night

# Rounding by chance may leave an ad with this many clicks without any row.
FEW_CLICKS = 20


def warm_up(model: LoadedModel, vectors: Tensor, codes: Tensor, used: Tensor, rows: pa.Table) -> None:
    """Moves the `vectors` and counts the rows `used`. These are all of some ads', in order of `_row` and draw."""
    ad, label = (torch.tensor(rows[name].to_numpy()) for name in ("_row", "label"))
    chosen, local, counts = ad.unique_consecutive(return_inverse=True, return_counts=True)
    used[chosen] = counts
    vectors[chosen] = model.core.warm_up(
        vectors[chosen], codes[chosen], Rows(local, model.context(rows), label.float())
    )


@dataclass(frozen=True)
class Coverage:
    """How many warm-up rows an ad's counts call for."""

    rows_per_ad: int
    # If not, young impressions without a label were left out, or weights were rounded by chance.
    are_counts_exact: bool
    stormy_ads: list[str]  # some of whose days were left out

    @classmethod
    def of(cls, night: Night) -> "Coverage":
        settings = night.settings
        are_exact = not (settings.clicks or settings.impressions.totals)
        return cls(settings.model.rows_per_ad, are_exact, [storm.ad_id for storm in storms_of(night)])

    def holds(self, ids: pa.Array, used: np.ndarray, impressions: np.ndarray, clicks: np.ndarray) -> np.ndarray:
        is_exact = used == np.minimum(impressions, self.rows_per_ad)
        is_plausible = (used > 0) | (clicks <= FEW_CLICKS)
        is_stormy = pc.is_in(ids, pa.array(self.stormy_ads, pa.string())).to_numpy(zero_copy_only=False)
        return is_stormy | (is_exact if self.are_counts_exact else is_plausible)


def not_covered(night: Night, model: LoadedModel) -> PipelineError:
    return PipelineError(
        f"The warm-up rows do not cover the new ads of model {model.version}. Run `gme run --date {night.ds}`."
    )


def warn_of_storms(night: Night, draft: Draft) -> None:
    if storms := [storm for storm in storms_of(night) if storm.day == night.ds]:
        draft.findings.warn(f"A storm of clicks hit {named(storms)}. Those ads' rows of that day do not count.")
