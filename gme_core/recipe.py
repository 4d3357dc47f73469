"""The settings of training, and the two named sets of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields

from gme_core.backbones import BACKBONES
from gme_core.generators import GENERATORS


@dataclass(frozen=True)
class Recipe:
    """The settings that say how to train a model. The defaults are the pipeline's."""

    backbone: str = "dnn"
    generator: str = "gme-r"  # "auto" fits them all and serves the best on held-out ads
    embedding_dim: int = 10
    seed: int = 0

    # Vocabulary: whoever encodes the data gives rarer values the shared code UNSEEN.
    min_ads_per_value: int = 2  # for an attribute's value
    min_rows_per_value: int = 20  # for a context's; the network would overfit a rarer one

    # Backbone
    # Cold-aware training keeps the backbone from memorizing ads. It hides the ad's ID on some rows, weights down the
    # rows of large ads, and chooses its L2 penalties and its best pass on ads that it has not seen.
    cold_aware: bool = True
    # Old ads are those that did well. This separates that effect from their vectors, so new ads do not inherit it.
    popularity: bool = True
    passes: int = 4  # the most epochs over the training rows
    batch_size: int = 1024
    learning_rate: float = 5e-3
    mixed_precision: bool = True  # multiply in bfloat16 while training, where the hardware has it

    # Generator. It is meta-learned: each ad is a task with two batches of rows. The generated vector is scored on the
    # first batch, takes one gradient step (the inner step) on it, and is scored again on the second.
    unseen_ads: bool = True  # fit and calibrate on ads that the backbone has not seen, not on old ads
    gamma: float = 1.0  # bound on each number that the embedding generator (EG) outputs
    attention: bool = True  # False pools neighbors by average
    beta: float = 0.1  # weight of the loss before the inner step
    eta: float = 0.1  # size of the inner step
    task_size: int = 20  # rows in each of a task's two batches, and in a round of gradient warm-up
    meta_steps: int = 60  # the most updates of the generator
    meta_ads: int = 24  # the ads in each update
    meta_learning_rate: float = 1e-2

    warm_up: str = "bayesian"  # or "gradient", as in the GME paper

    # These two say which of the online model's weights are applied. That is done by whoever serves the model.
    all_rows: bool = True  # those of the context, the user and the feature crosses
    levels: bool = True  # those of the ad, its age and its attributes

    def __post_init__(self) -> None:
        self._require_choice("backbone", BACKBONES)
        self._require_choice("generator", ["auto", *GENERATORS])
        self._require_choice("warm_up", ["bayesian", "gradient"])
        count_settings = (field.name for field in fields(self) if field.type is int and field.name != "seed")
        for name in count_settings:
            value = getattr(self, name)
            self._require(name, isinstance(value, int) and value >= 1, "a whole number of at least 1")
        for name in ("learning_rate", "meta_learning_rate"):
            self._require(name, 0 < getattr(self, name) < math.inf, "above 0")
        self._require("seed", 0 <= self.seed < 2**63, "from 0 to 2^63 - 1")
        self._require("gamma", 0 < self.gamma <= 1, "above 0 and at most 1")
        self._require("beta", 0 <= self.beta <= 1, "from 0 to 1")
        self._require("eta", 0 <= self.eta < math.inf, "at least 0")

    @property
    def reserves_first_coordinate(self) -> bool:
        """Return whether a vector's first number is added to the logit and hidden from the network.

        The online model can then shift an ad's logit by an exact amount, by adding to that number.
        """
        return self.all_rows and self.cold_aware and self.unseen_ads

    def _require_choice(self, name: str, choices: Collection[str]) -> None:
        self._require(name, getattr(self, name) in choices, f"one of {', '.join(choices)}")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")


RECIPES = {
    "default": Recipe(),
    # The method of Ouyang et al., SIGIR 2021. Its two learning rates were tuned here, on warm-up rows.
    "paper": Recipe(
        generator="gme-a",
        min_ads_per_value=1,
        min_rows_per_value=1,
        cold_aware=False,
        popularity=False,
        passes=1,
        batch_size=128,
        learning_rate=2e-3,  # the authors' script has 1e-3
        mixed_precision=False,
        unseen_ads=False,
        eta=1e-4,
        meta_steps=700,
        meta_ads=3,
        meta_learning_rate=3e-4,  # the authors' script has 5e-3
        warm_up="gradient",
        all_rows=False,
        levels=False,
    ),
}
