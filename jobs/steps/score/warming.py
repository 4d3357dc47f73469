"""Warming up new ads, on the driver or on an executor."""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_core import Rows
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.storms import storms_of
from gme_pipeline.jobs.gates.daily import named
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night


def warm_up(model: LoadedModel, vectors: Tensor, codes: Tensor, used: Tensor, rows: pa.Table) -> None:
    """Moves the `vectors` and counts the rows `used`. These are all of some ads', in order of `_row` and draw."""
    ad, label = (torch.tensor(rows[name].to_numpy()) for name in ("_row", "label"))
    chosen, local, counts = ad.unique_consecutive(return_inverse=True, return_counts=True)
    used[chosen] = counts
    vectors[chosen] = model.core.warm_up(
        vectors[chosen], codes[chosen], Rows(local, model.context(rows), label.float())
    )


def are_covered(
    used: np.ndarray, impressions: np.ndarray, clicks: np.ndarray, most: int, labels_lag: bool
) -> np.ndarray:
    """Whether each ad has the warm-up rows that its counts call for."""
    wanted = np.minimum(impressions, most)
    if labels_lag:  # of the young impressions without a label, any number may be left out
        wanted = np.maximum(np.minimum(wanted, used), np.minimum(clicks, 1))
    return used == wanted


def not_covered(night: Night, model: LoadedModel) -> PipelineError:
    return PipelineError(
        f"The warm-up rows do not cover the new ads of model {model.version}. Run `gme run --date {night.ds}`."
    )


def storms_among(night: Night, draft: Draft, ids: pa.Array) -> Tensor:
    """The places of the new ads that a storm of clicks hit, which are warned of."""
    storms = storms_of(night)
    place = positions(pa.array([storm.ad_id for storm in storms], pa.string()), ids)
    if storms := [storm for storm, row in zip(storms, place.tolist(), strict=True) if row >= 0]:
        draft.findings.warn(
            f"After a storm of clicks, warm-up was held to an ordinary ad's length for {named(storms)}."
        )
    return place[place >= 0].unique()


def calmed(generated: Tensor, warmed: Tensor, longest: float) -> Tensor:
    """`longest` is the warm-up of the median other ad."""
    moves = warmed - generated
    return generated + moves * (longest / moves.norm(dim=1, keepdim=True).clamp(min=1e-12)).clamp(max=1)
