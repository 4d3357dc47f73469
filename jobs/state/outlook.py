"""What all ads' states share, which is enough to give a vector to an ad that nobody has seen."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_core.state.cells import Cells
from gme_core.state.levels import Belief, Levels
from gme_core.state.steering import adds_first_number, lines_through, steered
from gme_pipeline.jobs.features.delay_curve import Delay
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.state.ripening import Ripening
from gme_pipeline.jobs.state.traits import Traits


@dataclass(frozen=True)
class Outlook:
    model: LoadedModel
    traits: Traits
    levels: Levels
    contexts: Tensor  # typical ones
    offset: float  # from the logit in those to that of the log's mean click rate
    ripening: Ripening | None = None  # where labels come in files of their own

    def mean_level(self, belief: Belief, rate: np.ndarray | float) -> np.ndarray:
        """The mean click rate of an uncertain ad is not the `rate` at its most probable level."""
        doubt = (belief.variance - self.levels.observed_variance) * self.model.core.recipe.levels
        return belief.level + doubt * (0.5 - rate)

    def strangers(self, ads: pa.Table) -> tuple[Tensor, Tensor]:
        """The vectors and codes of ads known by their attributes alone: without neighbors, but with siblings."""
        core, (vectors, codes) = self.model.core, self.model.generated_alone(ads)
        if not core.recipe.levels:
            return vectors, codes
        belief = self.levels.of_strangers(self.traits.of(self.model.vocabulary, ads))
        shift = torch.tensor(self.mean_level(belief, self._usual_rate), dtype=torch.float32)
        if adds_first_number(core):  # so no lines are needed
            vectors[:, 0] += shift
            return vectors, codes
        return steered(core, lines_through(core, vectors, codes, self.contexts), codes, self.contexts, shift), codes

    @cached_property
    def _usual_rate(self) -> float:
        return (self.levels.cells.clicks.sum() + 1) / (self.levels.cells.rows.sum() + 2)

    def to_arrays(self) -> dict[str, np.ndarray]:
        levels = {name: value for name, value in vars(self.levels).items() if name != "cells"}
        return {
            **{f"levels.{name}": np.asarray(value) for name, value in levels.items()},
            **{f"cells.{name}": value for name, value in self.levels.cells._asdict().items()},
            **{f"traits.{each.name}": getattr(self.traits, each.name) for each in fields(Traits)},
            **(_ripening_arrays(self.ripening) if self.ripening else {}),
            "contexts": self.contexts.numpy(),
            "offset": np.asarray(self.offset),
            "covariance": self.model.core.prior_covariance.numpy(),
        }

    @classmethod
    def from_arrays(cls, model: LoadedModel, arrays: dict[str, np.ndarray]) -> "Outlook":
        def part(prefix: str) -> dict:
            return {name.removeprefix(prefix): each[()] for name, each in arrays.items() if name.startswith(prefix)}

        levels = Levels(cells=Cells(**part("cells.")), **part("levels."))
        ripening = None
        if delay := part("delay."):
            ripening = Ripening(Delay(**delay), Cells(**part("waiting.")), **part("ripening."))
        contexts = torch.tensor(arrays["contexts"])
        return cls(model, Traits(**part("traits.")), levels, contexts, float(arrays["offset"]), ripening)


def _ripening_arrays(ripening: Ripening) -> dict[str, np.ndarray]:
    own = {name: value for name, value in vars(ripening).items() if name not in ("delay", "waiting")}
    parts = {"delay": vars(ripening.delay), "waiting": ripening.waiting._asdict(), "ripening": own}
    return {f"{part}.{name}": np.asarray(value) for part, named in parts.items() for name, value in named.items()}
