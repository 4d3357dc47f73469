"""What the pipeline would have served: its own nights, and between them its refreshed vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from scipy.special import expit
from torch import Tensor

from gme_pipeline.jobs.backtest.log import INGEST, LEARNING, Log
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.fresh import FreshVectors, described
from gme_pipeline.jobs.models.loaded import served_vectors
from gme_pipeline.jobs.models.tensors import positions
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import AD_SPLIT, WARMED


class Pipeline:
    def __init__(self, log: Log, first_night: str, hours: float | None, columns: dict[str, str]) -> None:
        """`hours` pass between refreshes. `columns` names its features among the judged rows, where those differ."""
        self.log, self.hours, self.columns = log, hours, columns
        self.serving = first_night
        self.refusals: dict[str, str] = {}
        log.take_in(first_night)
        if refusal := log.attempt(first_night, LEARNING):
            raise PipelineError(f"The first night, {first_night}, gave nothing to serve. {refusal}")

    def morning(self, shown: pa.ChunkedArray, catalog: Night) -> None:
        """An ad's attributes are known when it is shown, so `catalog` describes those that the night lacks."""
        night = self.log.night(self.serving)
        model, served = served_vectors(night)
        split = night.read(AD_SPLIT.only("ad_id", "impressions")).sort_by("ad_id")
        ids = pc.unique(shown).sort()
        ids = ids.filter(pc.invert(pc.is_in(ids, split["ad_id"].combine_chunks())))
        unknown = pa.table([ids, pa.repeat(0, len(ids))], schema=split.schema)
        ads = pa.concat_tables([described(night, split), described(catalog, unknown)])
        ids, graph = ads["ad_id"].combine_chunks(), model.ads(night, split["ad_id"].combine_chunks())
        alone = model.ads(catalog, unknown["ad_id"].combine_chunks(), linked=False)
        cold = torch.cat([model.core.generate(each, torch.arange(len(each))) for each in (graph, alone)])

        def laid_over(vectors: Tensor, rows: pa.Table) -> Tensor:
            at = positions(rows["ad_id"], ids)
            return vectors.index_copy(0, at[at >= 0], model.vectors_in(rows)[at >= 0])

        self.vectors = laid_over(cold, served)
        self.state = FreshVectors(model, ads, laid_over(self.vectors, night.read(WARMED)), cold)
        self.is_fresh = bool(self.hours and model.core.recipe.levels and self.state.start(night))

    def take_in(self, day: str) -> Night:
        """The first step of the day's night. Returns the night whose catalog has the day's ads."""
        if refusal := self.log.attempt(day, [INGEST]):
            self.refusals[day] = refusal
        return self.log.night(self.log.last if refusal else day)

    def predict(self, rows: pa.Table, now: float) -> np.ndarray:
        if self.hours and self.is_fresh:
            shown = positions(rows["ad_id"], self.state.ids).unique()
            self.vectors[shown] = self.state.refreshed(shown, now, self.hours)
        return expit(self.state.logits(self.vectors, self._own(rows))[1])

    def observe(self, rows: pa.Table) -> None:
        if self.is_fresh:
            self.state.observe(self._own(rows))

    def night(self, day: str) -> None:
        if refusal := self.refusals.get(day) or self.log.attempt(day, LEARNING):
            self.refusals[day] = refusal
        else:
            self.serving = day

    def _own(self, rows: pa.Table) -> pa.Table:
        names = {name: name for name in ("ad_id", "event_time", "label", *self.log.settings.row_fields)} | self.columns
        return self.log.with_users(pa.table({name: rows[column] for name, column in names.items()}), self.serving)
