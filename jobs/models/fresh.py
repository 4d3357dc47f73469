"""A night's vectors, kept fresh by the clicks that follow it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy import sparse
from scipy.special import expit, logit
from torch import Tensor

from gme_core.ranker import batched_logits
from gme_core.state.kinship import variances
from gme_core.state.levels import Cells, Levels
from gme_core.state.steering import steered, typical_logits
from gme_pipeline.jobs.days import shifted
from gme_pipeline.jobs.features.shown import joined, shown_rows
from gme_pipeline.jobs.features.storms import storms_of
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.models.tensors import numbered, positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.history import as_of, paths_of
from gme_pipeline.schemas.sources import Features
from gme_pipeline.schemas.tables import ADS, DAILY_COUNTS, IMPRESSIONS

TYPICAL_CONTEXTS = 8
RECENT_DAYS, MOST_RECENT_ROWS = 14, 1_000_000
STANDING_VARIANCE = 0.25


class FreshVectors:
    """Rows have `ad_id`, `event_time`, `label` and the context features."""

    def __init__(self, model: LoadedModel, ads: pa.Table, warmed: Tensor, cold: Tensor) -> None:
        """`ads` have their `impressions` and attributes. `warmed` are the vectors from their own clicks."""
        self.model, self.ads, self.warmed, self.cold = model, ads, warmed, cold
        self.ids = ads["ad_id"].combine_chunks()
        self.codes = torch.from_numpy(model.vocabulary.encode("attribute", ads))

    def start(self, night: Night) -> bool:
        """From the night's last days. False if those have no rows."""
        settings, impressions = night.settings, self.ads["impressions"].to_numpy()
        recent, older = _recent_rows(night, self.ids)
        if not len(recent):
            return False
        self.contexts = self.model.context(recent[: TYPICAL_CONTEXTS if self.model.core.layout.context else 1])
        level, cold = (
            typical_logits(self.model.core, each, self.codes, self.contexts).numpy()
            for each in (self.warmed, self.cold)
        )
        ad, logits = self.logits(self.warmed, recent)
        label, count = recent["label"].to_numpy(), len(level)
        share = (np.bincount(ad, minlength=count) / np.maximum(impressions, 1)).clip(max=1)
        # What an ad learned alone from these rows is learned anew, now with its siblings. The rest stays.
        self.rate, self.unlearned = expit(level), (level - cold) * share
        average = expit(logits - level[ad] + logit(self.rate[ad].mean()))  # were it any ad
        fields = _fields(self.ads, settings.ads.coded)
        spreads = variances(
            fields, *(np.bincount(ad, each, count) for each in (label - average, average * (1 - average)))
        )
        # The generator errs in its own way on ads that the ranker has learned from, and on popular ones.
        is_trained = (positions(self.ids, self.model.ad_ids) >= 0).numpy()
        standing = np.stack([is_trained, np.log(np.maximum(impressions / (settings.split.threshold + 1), 1))], 1)
        self.levels = Levels(
            [sparse.eye_array(count, format="csr"), *fields, sparse.csr_array(standing * share[:, None])],
            [*spreads, STANDING_VARIANCE],
            np.where(pc.is_in(self.ids, older).to_numpy(zero_copy_only=False), -np.inf, np.inf),
        )
        self.levels.observe(Cells.of(ad, hours(recent), label, logits - self.unlearned[ad]))
        self.levels.learn_half_life(midnight(night))
        return True

    def observe(self, rows: pa.Table) -> None:
        ad, logits = self.logits(self.warmed, rows)
        self.levels.observe(Cells.of(ad, hours(rows), rows["label"].to_numpy(), logits - self.unlearned[ad]))

    def refreshed(self, which: Tensor, now: float, hours: float) -> Tensor:
        """The vectors of these ads for the `hours` from `now`."""
        level, variance = self.levels.ahead(now, hours)
        # The mean click rate of an uncertain ad is not the rate at its most probable level.
        shift = torch.tensor(level + variance * (0.5 - self.rate) - self.unlearned, dtype=torch.float32)
        return steered(self.model.core, self.warmed[which], self.codes[which], self.contexts, shift[which])

    def logits(self, vectors: Tensor, rows: pa.Table) -> tuple[np.ndarray, np.ndarray]:
        ad, context = positions(rows["ad_id"], self.ids), self.model.context(rows)
        return ad.numpy(), batched_logits(self.model.core.ranker, vectors, self.codes, ad, context).numpy()


def hours(rows: pa.Table) -> np.ndarray:
    """Since 1970."""
    return rows["event_time"].cast(pa.int64()).to_numpy() / 3.6e9


def midnight(night: Night) -> float:
    return night.settings.end_of_day(night.ds).timestamp() / 3600


def described(night: Night, ads: pa.Table) -> pa.Table:
    """With their attributes in the night's catalog."""
    return joined(ads, "ad_id", night.read(ADS.with_fields(night.settings.ads.coded)), "ad_id")


def _recent_rows(night: Night, ids: pa.Array) -> tuple[pa.Table, pa.Array]:
    """A sample of them, without storms of clicks; and the ads that were shown before them."""
    history = as_of(night.history(IMPRESSIONS), night.ds, night.settings.split.window_days)
    before = shifted(max((each.day for each in history), default=night.ds), -RECENT_DAYS)
    batches = [*shown_rows(night, [each for each in history if each.day > before], numbered(ids), MOST_RECENT_ROWS)]
    rows = pa.concat_tables(batches) if batches else IMPRESSIONS.arrow_schema.empty_table()
    rows = rows.filter(~pc.field("ad_id").isin(pa.array({each.ad_id for each in storms_of(night)}, pa.string())))
    earlier = paths_of(each for each in night.history(DAILY_COUNTS) if each.day <= before)
    return rows, pc.unique(night.warehouse.read(DAILY_COUNTS.only("ad_id"), earlier)["ad_id"])


def _fields(ads: pa.Table, attributes: Features) -> list[sparse.csr_array]:
    """Every value counts, also one that no old ad holds. A text counts as a whole, and by its words."""
    fields = []
    for name, attribute in attributes.items():
        column = ads[name].combine_chunks()
        if attribute.is_multivalued:
            ad = pc.list_parent_indices(column).to_numpy()
            fields.append(_holders(ad, column.flatten(), len(ads)))
            column = pc.binary_join(column, " ")
        if attribute.type != "number":
            fields.append(_holders(pc.indices_nonzero(column.is_valid()).to_numpy(), column.drop_null(), len(ads)))
    return fields


def _holders(ad: np.ndarray, values: pa.Array, ads: int) -> sparse.csr_array:
    """[ads, values], with rows of length 1."""
    codes, distinct = pd.factorize(values.to_numpy(zero_copy_only=False))
    ad = ad.astype(np.int64)
    return sparse.csr_array((np.bincount(ad)[ad] ** -0.5, (ad, codes)), shape=(ads, max(len(distinct), 1)))
