"""A state: the online model, and a row for each live ad."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core.projection import ShiftDirections, project_shift
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.state.effects import effects_of
from gme_pipeline.jobs.state.online import AD_KEYS, OnlineModel, ad_keys_in
from gme_pipeline.jobs.warehouse.published import published_rows
from gme_pipeline.schemas.declaration import FLOATS, WORDS
from gme_pipeline.schemas.tables import CURRENT, REAL

COLUMNS = pa.schema(
    [
        *CURRENT.without("covariance", "model_version").arrow_schema,
        ("attribute_effects", pa.list_(REAL)),
        *dict.fromkeys(("level", "variance"), REAL).items(),  # of the typical logit that the vector was moved to
        *zip(ShiftDirections._fields, (FLOATS, pa.float32(), FLOATS, pa.float32()), strict=True),
        ("generated", FLOATS),
        *AD_KEYS,
        *dict.fromkeys(("shown", "clicked"), REAL).items(),  # since the night
        ("neighbors", WORDS),  # of an ad that a refresh took in
        ("awaits_catalog", pa.bool_()),
    ]
)


@dataclass(frozen=True)
class State:
    online: OnlineModel
    ads: pa.Table  # in chunks, so that a state shares its unchanged columns with the one before it
    as_of: datetime

    def column(self, name: str, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """A copy. A column of lists is a matrix."""
        column = self.ads[name].combine_chunks()
        if pa.types.is_list(column.type):
            values = column.flatten().to_numpy()
            return values.reshape(len(column), len(values) // max(len(column), 1))[which].copy()
        return column.to_numpy(zero_copy_only=False)[which].copy()

    def tensor(self, name: str, which: np.ndarray) -> Tensor:
        return torch.from_numpy(self.column(name, which))

    def places(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Each one's row, or -1."""
        own = self.ads["ad_id"].combine_chunks()
        rows = pc.indices_nonzero(pc.is_in(own, pc.unique(ids)))  # hashes the few rather than the many
        return np.append(rows.to_numpy().astype(np.int64), -1)[positions(ids, own.take(rows)).numpy()]

    def with_values(self, which: np.ndarray, **values: np.ndarray | pa.Array) -> "State":
        ads = self.ads
        for name, given in values.items():
            if isinstance(given, np.ndarray):
                (whole := self.column(name))[which] = given
                column = list_column(whole) if whole.ndim == 2 else pa.array(whole)
            else:
                (place := np.arange(len(ads)))[which] = len(ads) + np.arange(len(which))
                column = pa.concat_arrays([*ads[name].chunks, given]).take(place)
            ads = ads.set_column(COLUMNS.get_field_index(name), name, column)
        return replace(self, ads=ads)

    def click_rates(self, level: np.ndarray) -> np.ndarray:
        """Return every ad's click rate in the log's average context, were its vector moved to the `level`."""
        return self.online.click_rates(level if self.online.model.core.recipe.levels else self.column("logit"))

    def move_vectors(self, which: np.ndarray, level: np.ndarray, variance: np.ndarray) -> "State":
        """Move the vectors of the ads `which`. `level` and `variance` have an entry for every ad."""
        core = self.online.model.core
        lines = ShiftDirections(*(self.tensor(name, which) for name in ShiftDirections._fields))
        vectors = lines.start
        if core.recipe.levels:
            shift = torch.from_numpy(level[which]).float() - lines.logit
            vectors = project_shift(core, lines, self.tensor("attributes", which), self.online.contexts, shift)
        rate = self.click_rates(level)[which]
        effects = effects_of(self.online, ad_keys_in(self.ads.select(AD_KEYS.names).take(which)))
        return self.with_values(
            which,
            **effects._asdict(),
            embedding=vectors.numpy(),
            click_rate=rate,
            click_rate_sd=rate_deviation(rate, variance[which]),
            level=level[which],
            variance=variance[which],
            as_of=pa.repeat(self.as_of, len(which)).cast(COLUMNS.field("as_of").type),
        )

    def published(self, which: np.ndarray) -> pa.Table:
        """Return these ads' rows of `history`."""
        return published_rows(self.ads.take(which), self.online.model.version, self.online.attribute_names)


def count_not_finite(ads: pa.Table, has_offset: bool) -> int:
    """Count the numbers that are not finite among those that these rows of a state serve."""
    columns = [pc.list_flatten(ads["embedding"]), pc.list_flatten(ads["direction"])]
    columns += [ads["click_rate"], ads["click_rate_sd"]]
    if has_offset:
        columns.append(ads["logit_offset"])
    return sum(int((~np.isfinite(column.to_numpy())).sum()) for column in columns)


def ad_rows(online: OnlineModel, embedded: pa.Table, **given: object) -> pa.Table:
    """Return a state's rows, yet to be moved, for ads that `VectorMaker.embed` has embedded."""
    count = len(embedded)
    untrained = np.where(embedded["_impressions"].to_numpy() > 0, "warmed", "generated")
    columns = {
        **{name: np.zeros(count) for name in COLUMNS.names},
        **{name: embedded[f"_{name}"] for name in (*ShiftDirections._fields, "generated", "impressions", "clicks")},
        **{name: pa.nulls(count) for name in ("as_of", "neighbors")},
        "ad_id": embedded["ad_id"],
        "embedding": embedded["_start"],
        "attributes": embedded["_codes"],
        "attribute_effects": list_column(np.zeros((count, len(online.attribute_names)))),
        "source": np.where(embedded["_is_trained"].to_numpy(), "trained", untrained),
        **online.key_columns(embedded, embedded["_prior_logit"].to_numpy()),
    }
    return pa.table(columns | given).cast(COLUMNS)


def rate_deviation(rate: np.ndarray, logit_variance: np.ndarray) -> np.ndarray:
    return rate * (1 - rate) * np.sqrt(logit_variance)


def hour_of(time: datetime) -> float:
    return time.timestamp() / 3600
