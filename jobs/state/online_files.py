"""An online model as two files of a state's folder: its weights, and everything else."""

import json
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gme_core.online.keys import BIAS, family_of
from gme_core.online.weights import Weights
from gme_pipeline.jobs.features.delay_curve import Delay
from gme_pipeline.jobs.features.shown import joined
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.state.families import Family
from gme_pipeline.jobs.state.online import NAMES, Offsets, OnlineModel
from gme_pipeline.jobs.state.pending import Pending, Totals
from gme_pipeline.jobs.warehouse.states import StateFolder

POSTERIOR = ["mean", "variance", "fading_mean", "fading_variance", "last_hour", "loading", "first_hour", "impressions"]


def write_weights(folder: StateFolder, online: OnlineModel) -> str:
    """Write a row for each key. A key that is published in the table `weights` has that table's columns too."""
    weights = online.weights
    family = family_of(weights.keys)
    is_of_context = np.array([each.is_of_context for each in online.families])[family]
    weight = np.where(family == BIAS, online.published_bias, weights.means(weights.keys, online.serving_hour))
    fields = pa.array([each.field if each.is_of_context else None for each in online.families], pa.string())
    crossed_fields = pa.array([each.crossed_name or None for each in online.families], pa.string())
    columns = {
        "key": weights.keys,
        **dict(zip(POSTERIOR, weights.posterior.T, strict=True)),
        "field": fields.take(family),
        "crossed_field": crossed_fields.take(family),
        "weight": pa.array(weight, mask=~is_of_context & (family != BIAS)),
    }
    return folder.write_rows(joined(pa.table(columns), "key", online.names, "key"))


def write_parameters(folder: StateFolder, online: OnlineModel) -> str:
    described = {
        "families": online.families,
        "hour": online.hour,
        "period_hours": online.period_hours,
        "offsets": asdict(online.offsets),
    }
    arrays = {
        "priors": online.weights.priors,
        "contexts": online.contexts.numpy(),
        "covariance": online.model.core.prior_covariance.numpy(),
    }
    if pending := online.pending:
        described |= {"rate": pending.delay.rate, "counted_until": pending.counted_until}
        arrays["delay_shares"] = pending.delay.shares
        arrays |= {f"waiting.{name}": column for name, column in pending.waiting._asdict().items()}
    return folder.write_arrays(arrays | {"described": np.frombuffer(json.dumps(described).encode(), np.uint8)})


def read_online_model(folder: StateFolder, model: LoadedModel, parameters: str, weights: str) -> OnlineModel:
    arrays = folder.arrays(parameters)
    described = json.loads(arrays["described"].tobytes())
    rows = folder.rows(weights)
    posterior = np.column_stack([rows[name].to_numpy() for name in POSTERIOR])
    pending = None
    if "delay_shares" in arrays:
        waiting = Totals(*(arrays[f"waiting.{name}"] for name in Totals._fields))
        pending = Pending(Delay(arrays["delay_shares"], described["rate"]), waiting, described["counted_until"])
    return OnlineModel(
        model=model,
        contexts=torch.tensor(arrays["contexts"]),
        families=[Family(*family) for family in described["families"]],
        weights=Weights(arrays["priors"], rows["key"].to_numpy(), posterior),
        names=rows.select(NAMES.names).filter(pc.field("value").is_valid()),
        hour=described["hour"],
        period_hours=described["period_hours"],
        offsets=Offsets(**described["offsets"]),
        pending=pending,
    )
