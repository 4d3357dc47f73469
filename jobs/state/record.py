"""A state: the outlook, and a row for each live ad."""

from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse
from scipy.special import expit
from torch import Tensor

from gme_core.ranker import batched_logits
from gme_core.state.cells import Cells
from gme_core.state.steering import Lines, steered
from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.state.outlook import Outlook
from gme_pipeline.schemas.declaration import FLOATS, WORDS
from gme_pipeline.schemas.tables import CURRENT, REAL

PUBLISHED = CURRENT.only(
    "ad_id", "embedding", "click_rate", "click_rate_sd", "source", "impressions", "as_of", "attributes"
)
COLUMNS = pa.schema(
    [
        *PUBLISHED.arrow_schema,
        *dict.fromkeys(("level", "variance"), REAL).items(),  # that the vector was last steered to
        *zip(Lines._fields, (FLOATS, pa.float32(), FLOATS, pa.float32()), strict=True),
        ("unlearned", REAL),  # what `start` holds of the clicks that the levels learn from anew
        ("born", REAL),
        ("traits", pa.list_(pa.int32())),
        ("weights", FLOATS),
        *dict.fromkeys(("shown", "clicked"), pa.int64()).items(),  # since the night
        ("neighbors", WORDS),  # of an ad that a refresh took in
        ("awaits_catalog", pa.bool_()),
    ]
)
KEYS = pa.field("keys", pa.list_(pa.int64()))  # in the blocks that executors made


@dataclass(frozen=True)
class State:
    outlook: Outlook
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

    def traits(self) -> sparse.csr_array:
        effects, weights = (self.ads[name].combine_chunks() for name in ("traits", "weights"))
        parts = weights.flatten().to_numpy().astype(float), np.array(effects.flatten()), np.array(effects.offsets)
        return sparse.csr_array(parts, (len(self.ads), len(self.outlook.levels.prior)))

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

    def with_cells(self, cells: Cells) -> "State":
        return replace(self, outlook=replace(self.outlook, levels=replace(self.outlook.levels, cells=cells)))

    def logits(self, ad: np.ndarray, context: Tensor) -> np.ndarray:
        """Of impressions, by their ads' vectors without any level."""
        which, local = np.unique(ad, return_inverse=True)
        inputs = self.tensor("start", which), self.tensor("attributes", which), torch.from_numpy(local), context
        return batched_logits(self.outlook.model.core.ranker, *inputs).numpy() - self.column("unlearned", ad)

    def fitted(self, hours: float) -> tuple["State", np.ndarray, np.ndarray]:
        """With each ad's level for the coming `hours`, and its variance. No vector has moved yet."""
        levels, belief = self.outlook.levels.fitted(self.traits(), self.column("born"), hour_of(self.as_of), hours)
        outlook = replace(self.outlook, levels=levels)
        level = outlook.mean_level(belief, expit(self.column("logit") + outlook.offset))
        return replace(self, outlook=outlook), level, belief.variance

    def moved(self, which: np.ndarray, level: np.ndarray, variance: np.ndarray) -> "State":
        outlook, lines = self.outlook, Lines(*(self.tensor(name, which) for name in Lines._fields))
        level, variance = level[which], variance[which]
        shift = level - self.column("unlearned", which)
        codes, rate = self.tensor("attributes", which), expit(lines.logit.numpy() + shift + outlook.offset)
        return self.with_values(
            which,
            embedding=steered(outlook.model.core, lines, codes, outlook.contexts, torch.tensor(shift).float()).numpy(),
            click_rate=rate,
            click_rate_sd=rate * (1 - rate) * np.sqrt(variance),
            level=level,
            variance=variance,
            as_of=pa.repeat(self.as_of, len(which)).cast(COLUMNS.field("as_of").type),
        )

    def not_finite(self, which: np.ndarray | slice = slice(None)) -> int:
        names = "embedding", "direction", "click_rate", "click_rate_sd"
        return sum(int((~np.isfinite(self.column(name, which))).sum()) for name in names)


def ad_rows(ids: pa.Array, codes: Tensor, lines: Lines, traits: sparse.csr_array, **given: object) -> pa.Table:
    """Of ads that were never shown, but for what is `given`. They are complete once `moved`."""
    count, ends = len(ids), traits.indptr.astype(np.int32)
    columns = {
        **{name: np.zeros(count) for name in COLUMNS.names},
        **{name: list_column(x.numpy()) if x.ndim == 2 else x.numpy() for name, x in lines._asdict().items()},
        **{name: pa.nulls(count) for name in ("as_of", "neighbors")},
        "ad_id": ids,
        "embedding": list_column(lines.start.numpy()),
        "attributes": list_column(codes.numpy()),
        "source": pa.repeat("generated", count),
        "born": np.full(count, np.inf),
        "traits": pa.ListArray.from_arrays(ends, traits.indices),
        "weights": pa.ListArray.from_arrays(ends, traits.data.astype(np.float32)),
    }
    return pa.table(columns | given).cast(COLUMNS)


def hour_of(time: datetime) -> float:
    return time.timestamp() / 3600
