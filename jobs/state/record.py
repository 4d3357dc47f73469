"""The record `State`, which holds the online model and a row for each live ad.

An ad's typical logit is the network's mean logit for it over a few fixed contexts. To move its vector is to shift it
until that logit is the one that the online model predicts. Throughout, `which` selects rows of the ads by number.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from gme_core.projection import ShiftDirections, project_shift
from gme_pipeline.jobs.columns import array_of, indices_in, list_column
from gme_pipeline.jobs.state.effects import effects_of
from gme_pipeline.jobs.state.online import AD_KEYS, OnlineModel, ad_keys_in
from gme_pipeline.jobs.warehouse.published import published_rows
from gme_pipeline.schemas.declaration import FLOATS, WORDS
from gme_pipeline.schemas.tables import CURRENT, HISTORY, REAL

COLUMNS = pa.schema(
    [
        *CURRENT.without("covariance", "model_version").arrow_schema,
        ("attribute_effects", pa.list_(REAL)),
        ("level", REAL),  # the typical logit to which the ad's vector was moved
        ("variance", REAL),  # of that logit
        # The vector before the move (`start`), its typical `logit`, and the line along which it moves.
        *zip(ShiftDirections._fields, (FLOATS, pa.float32(), FLOATS, pa.float32()), strict=True),
        ("generated", FLOATS),  # the generator's vector, before any warm-up
        *AD_KEYS,
        ("shown", REAL),  # impressions since the night
        ("clicked", REAL),  # clicks on those impressions
        ("neighbors", WORDS),  # their IDs, only for an ad that a refresh added
        ("awaits_catalog", pa.bool_()),  # whether the ad is known only from the log so far
    ]
)
# Work on all ads is done in blocks, since it takes several times the memory of the ads' own rows.
ADS_AT_ONCE = 50_000


@dataclass(frozen=True)
class State:
    """The online model, and a row with the `COLUMNS` for each live ad, at the time `as_of`."""

    online: OnlineModel
    ads: pa.Table  # in chunks, so that a state shares its unchanged columns with the one before it
    as_of: datetime

    def column(self, name: str, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return a copy of the rows `which` of a column. A column of lists becomes a matrix."""
        return array_of(self.ads[name])[which]

    def tensor(self, name: str, which: np.ndarray) -> Tensor:
        return torch.from_numpy(self.column(name, which))

    def blocks(self, which: np.ndarray) -> Iterator["StateBlock"]:
        """Cut the state into blocks of ads. Each gets those of the rows `which` that it holds, which must be sorted."""
        for start in range(0, len(self.ads), ADS_AT_ONCE):
            rows = slice(start, start + ADS_AT_ONCE)
            first, last = np.searchsorted(which, [rows.start, rows.stop])
            yield StateBlock(replace(self, ads=self.ads[rows]), rows, which[first:last] - start)

    def rows_of(self, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
        """Return the row of each of these ads, or -1 for one that the state lacks."""
        return indices_in(ids, self.ads["ad_id"])

    def with_values(self, which: np.ndarray, **values: np.ndarray | pa.Array) -> "State":
        """Return a state in which the rows `which` of the named columns have these values."""
        ads = self.ads
        for name, new_values in values.items():
            if isinstance(new_values, np.ndarray):
                all_values = self.column(name)
                all_values[which] = new_values
                column = list_column(all_values) if all_values.ndim == 2 else pa.array(all_values)
            else:
                # Arrow's arrays are immutable, so the new values are appended, and then taken instead of the old.
                source_rows = np.arange(len(ads))
                source_rows[which] = len(ads) + np.arange(len(which))
                column = pa.concat_arrays([*ads[name].chunks, new_values]).take(source_rows)
            ads = ads.set_column(COLUMNS.get_field_index(name), name, column)
        return replace(self, ads=ads)

    def click_rates(self, ad_logit: np.ndarray) -> np.ndarray:
        """Return every ad's click rate in the log's average context, were its vector moved to `ad_logit`."""
        return self.online.served_click_rates(ad_logit, self.column("logit"))

    def move_vectors(self, which: np.ndarray, ad_logit: np.ndarray, variance: np.ndarray) -> "State":
        """Return a state in which the vectors of the sorted rows `which` are moved to their `ad_logit`.

        `ad_logit` and its `variance` have an entry for every ad of the state.
        """

        def move(block: StateBlock) -> pa.Table:
            if not len(block.which):
                return block.state.ads
            return block.state._move_block(block.which, ad_logit[block.rows], variance[block.rows]).ads

        moved = self.online.model.map_blocks(move, self.blocks(which))
        no_ads = self.ads[:0]  # gives the schema if there is no block
        return replace(self, ads=pa.concat_tables([no_ads, *moved]))

    def _move_block(self, which: np.ndarray, ad_logit: np.ndarray, variance: np.ndarray) -> "State":
        core = self.online.model.core
        directions = ShiftDirections(*(self.tensor(name, which) for name in ShiftDirections._fields))
        vectors = directions.start
        if core.recipe.levels:  # otherwise the recipe keeps the online weights out of the vectors
            shift = torch.from_numpy(ad_logit[which]).float() - directions.logit
            vectors = project_shift(core, directions, self.tensor("attributes", which), self.online.contexts, shift)
        rate = self.click_rates(ad_logit)[which]
        effects = effects_of(self.online, ad_keys_in(self.ads.select(AD_KEYS.names).take(which)))
        return self.with_values(
            which,
            **effects._asdict(),
            embedding=vectors.numpy(),
            click_rate=rate,
            click_rate_sd=rate_deviation(rate, variance[which]),
            level=ad_logit[which],
            variance=variance[which],
            as_of=pa.repeat(self.as_of, len(which)).cast(COLUMNS.field("as_of").type),
        )

    def published(self, which: np.ndarray) -> Iterator[pa.Table]:
        """Yield the rows of `history` for the sorted rows `which`, in blocks."""
        for block in self.blocks(which):
            ads = block.state.ads.select([*HISTORY.without("model_version").arrow_schema.names, "attribute_effects"])
            yield published_rows(ads.take(block.which), self.online.model.version, self.online.attribute_names)


class StateBlock(NamedTuple):
    """Some consecutive ads of a state."""

    state: State  # with only these ads
    rows: slice  # their rows in the whole state
    which: np.ndarray  # the chosen ones among them, numbered from the block's start


def count_not_finite(ads: pa.Table, has_offset: bool) -> int:
    """Count the numbers that are not finite among those that these rows of a state serve."""
    columns = [pc.list_flatten(ads["embedding"]), pc.list_flatten(ads["direction"])]
    columns += [ads["click_rate"], ads["click_rate_sd"]]
    if has_offset:
        columns.append(ads["logit_offset"])
    return sum(int((~np.isfinite(column.to_numpy())).sum()) for column in columns)


def ad_rows(online: OnlineModel, embedded: pa.Table, **given: object) -> pa.Table:
    """Return a state's rows, yet to be moved, for the output of `VectorMaker.embed`. `given` overrides columns."""
    count = len(embedded)
    untrained_source = np.where(embedded["_impressions"].to_numpy() > 0, "warmed", "generated")
    columns = {
        **{name: np.zeros(count) for name in COLUMNS.names},  # the default for any column that is not set below
        **{name: embedded[f"_{name}"] for name in (*ShiftDirections._fields, "generated", "impressions", "clicks")},
        **{name: pa.nulls(count) for name in ("as_of", "neighbors")},
        "ad_id": embedded["ad_id"],
        "embedding": embedded["_start"],
        "attributes": embedded["_codes"],
        "attribute_effects": list_column(np.zeros((count, len(online.attribute_names)))),
        "source": np.where(embedded["_is_trained"].to_numpy(), "trained", untrained_source),
        **online.key_columns(embedded, embedded["_prior_logit"].to_numpy()),
    }
    return pa.table(columns | given).cast(COLUMNS)


def rate_deviation(rate: np.ndarray, logit_variance: np.ndarray) -> np.ndarray:
    """Return the standard deviation of a click rate, given the variance of its logit."""
    return rate * (1 - rate) * np.sqrt(logit_variance)
