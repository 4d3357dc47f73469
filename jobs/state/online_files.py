"""An online model as two files of a state's folder: its weights, and everything else.

A key is a hashed feature value that has a weight, and a family is the keys of one field or cross. The offset model,
which corrects the logged scores of the user's ranker, shares both files. Its keys are marked `is_offset`.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from gme_core.online.keys import BIAS, family_of
from gme_core.online.weights import Weights
from gme_pipeline.jobs.columns import left_join
from gme_pipeline.jobs.features.delay_curve import Delay
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.state.families import Family
from gme_pipeline.jobs.state.offset import OffsetModel
from gme_pipeline.jobs.state.online import NAMES, Intercepts, OnlineModel
from gme_pipeline.jobs.state.pending import Pending, Totals
from gme_pipeline.jobs.warehouse.states import StateFolder

# The stored names of the columns of `Weights.posterior`, which `gme_core/online/weights.py` explains.
POSTERIOR = ["mean", "variance", "fading_mean", "fading_variance", "last_hour", "loading", "first_hour", "impressions"]
KEYS_AT_ONCE = 1_000_000


def write_weights(folder: StateFolder, online: OnlineModel) -> str:
    """Write a row for each key, and return the file's name.

    A key that is published in the table `weights` has that table's columns too.
    """
    return folder.write_rows(_weight_rows(online))


def _weight_rows(online: OnlineModel) -> Iterator[pa.Table]:
    """Yield the rows of the file of weights in parts, since all at once would take several times their memory."""
    is_of_context = np.array([family.is_of_context for family in online.families])
    fields = pa.array([family.field if family.is_of_context else None for family in online.families], pa.string())
    crossed_fields = pa.array([family.crossed_name or None for family in online.families], pa.string())
    weights = online.weights
    for start in range(0, max(len(weights.keys), 1), KEYS_AT_ONCE):  # at least once, to give the file its schema
        part = slice(start, start + KEYS_AT_ONCE)
        keys = weights.keys[part]
        family = family_of(keys)
        weight = np.where(family == BIAS, online.published_bias, weights.means(keys, online.serving_hour))
        is_published = is_of_context[family] | (family == BIAS)  # the other keys' weights go into the ads' vectors
        columns = {
            "key": keys,
            **dict(zip(POSTERIOR, weights.posterior[part].T, strict=True)),
            "field": fields.take(family),
            "crossed_field": crossed_fields.take(family),
            "weight": pa.array(weight, mask=~is_published),
            "is_offset": pa.nulls(len(keys), pa.bool_()),
        }
        rows = left_join(pa.table(columns), "key", online.names, "key")
        yield rows
    if offset := online.offset:
        posterior = dict(zip(POSTERIOR, offset.weights.posterior.T, strict=True))
        is_offset = np.ones(len(offset.weights.keys), bool)
        offset_rows = pa.table({"key": offset.weights.keys, **posterior, "is_offset": is_offset})
        yield pa.concat_tables([rows.schema.empty_table(), offset_rows], promote_options="default")


def write_parameters(folder: StateFolder, online: OnlineModel) -> str:
    """Write all of the online model but its weights, and return the file's name."""
    metadata = {
        "families": online.families,
        "hour": online.hour,
        "period_hours": online.period_hours,
        "offsets": asdict(online.intercepts),
    }
    arrays = {
        "priors": online.weights.priors,
        "contexts": online.contexts.numpy(),
        "covariance": online.model.core.prior_covariance.numpy(),
    }
    if pending := online.pending:  # the impressions that still wait for clicks
        metadata |= {"rate": pending.delay.rate, "counted_until": pending.counted_until}
        arrays["delay_shares"] = pending.delay.shares
        arrays |= _waiting_arrays("waiting", pending)
    if offset := online.offset:
        metadata["mean_prior_logit"] = offset.mean_prior_logit
        arrays["offset_priors"] = offset.weights.priors
        if offset.pending:
            arrays |= _waiting_arrays("scored_waiting", offset.pending)
    json_bytes = np.frombuffer(json.dumps(metadata).encode(), np.uint8)  # the file can hold only arrays
    return folder.write_arrays(arrays | {"described": json_bytes})


def read_online_model(folder: StateFolder, model: LoadedModel, parameters: str, weights: str) -> OnlineModel:
    """Read the online model from the files whose names `write_parameters` and `write_weights` have returned."""
    arrays = folder.arrays(parameters)
    metadata = json.loads(arrays["described"].tobytes())
    rows = folder.rows(weights, NAMES.names)
    posterior = np.empty((len(rows), len(POSTERIOR)))
    for column, name in enumerate(POSTERIOR):  # one at a time, so that no second copy of all is in memory
        posterior[:, column] = folder.rows(weights, [name])[0].to_numpy()
    all_weights = Weights(arrays["priors"], rows["key"].to_numpy(), posterior)
    pending = None
    if "delay_shares" in arrays:
        delay = Delay(arrays["delay_shares"], metadata["rate"])
        pending = Pending(delay, _waiting_in(arrays, "waiting"), metadata["counted_until"])
    offset = None
    if "offset_priors" in arrays:
        is_offset = folder.rows(weights, ["is_offset"])[0].is_valid().to_numpy()
        offset_weights = replace(all_weights.where(is_offset), priors=arrays["offset_priors"])
        all_weights = all_weights.where(~is_offset)
        scored_pending = None
        if pending:
            scored_pending = replace(pending, waiting=_waiting_in(arrays, "scored_waiting"), are_scored=True)
        offset = OffsetModel(offset_weights, metadata["mean_prior_logit"], scored_pending)
    return OnlineModel(
        model=model,
        contexts=torch.tensor(arrays["contexts"]),
        families=[Family(*family) for family in metadata["families"]],
        weights=all_weights,
        names=rows.filter(pc.field("value").is_valid()),
        hour=metadata["hour"],
        period_hours=metadata["period_hours"],
        intercepts=Intercepts(**metadata["offsets"]),
        pending=pending,
        offset=offset,
    )


def _waiting_arrays(prefix: str, pending: Pending) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": column for name, column in pending.waiting._asdict().items()}


def _waiting_in(arrays: dict[str, np.ndarray], prefix: str) -> Totals:
    return Totals(*(arrays[f"{prefix}.{name}"] for name in Totals._fields))
