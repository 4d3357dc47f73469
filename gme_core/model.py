"""A trained model: a frozen ranker, the generator it serves, and the prior for warm-up.

In the shapes, m counts ads, n impressions and N an ad's neighbors, and k is the length of an ID vector.
Attributes and contexts are given as integer codes: see `data.py`.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from gme_core.data import MISSING, Ads, Field, Layout, Rows, check_codes, check_content, check_labels, total_width
from gme_core.embeddings import INITIAL_STD
from gme_core.evaluation import Evaluation
from gme_core.generators import GENERATORS
from gme_core.generators.base import Blueprint, Generator
from gme_core.graph import generate, neighborhoods
from gme_core.migrations.stored import ranker_for, stored_recipe
from gme_core.ranker import Ranker, batched_logits, seeded
from gme_core.recipe import Recipe
from gme_core.warmup.bayesian import bayesian_warm_up
from gme_core.warmup.gradient import gradient_warm_up

FORMAT = 2  # the version of a saved model's files
WEIGHTS = "weights.safetensors"
DESCRIPTION = "model.json"


def pick_device(name: str | None) -> torch.device:
    """Return the named device. Without a name, prefer CUDA to the CPU."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ValueError(f"device is {name!r}, but PyTorch finds no CUDA device")
    # Name the device by its number, because other threads do not share this one's current device.
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def build_generator(name: str, ranker: Ranker, layout: Layout, recipe: Recipe) -> Generator:
    """Return an untrained generator that fits the ranker, seeded by the recipe."""
    device = ranker.ad_vectors.device
    old_ads, dim = ranker.ad_vectors.shape
    # A user's ranker does not declare the length of its attribute embeddings, so it is measured on one blank ad.
    code_columns = total_width(layout.attributes)
    blank_ad = torch.full((1, code_columns), MISSING, dtype=torch.int32, device=device)
    attribute_dim = ranker.embed_attributes(blank_ad).shape[1]
    blueprint = Blueprint(
        layout.attributes, attribute_dim, dim, old_ads, recipe.gamma, recipe.attention, recipe.seed, layout.content
    )
    with seeded(recipe.seed):
        return GENERATORS[name](blueprint).to(device)


@dataclass(frozen=True, eq=False)
class Model:
    """A trained model, made by `train` or `Model.load`. Every method takes and returns CPU tensors."""

    layout: Layout
    recipe: Recipe
    ranker: Ranker
    generator_name: str
    generator: Generator
    prior_covariance: Tensor  # [k, k]: how far a new ad's true vector may lie from its generated one
    evaluation: Evaluation
    stores_ranker: bool  # False when the ranker was handed to `train`
    # The test ads: rows of the training data's `ads` that the model learned nothing from. They are not saved.
    judges: Tensor | None = None

    @property
    def ad_vectors(self) -> Tensor:
        """Return every old ad's vector [old ads, k]. `Ads.slot` says which row is whose."""
        return self.ranker.ad_vectors.detach().cpu()

    def generate(self, ads: Ads, which: Tensor) -> Tensor:
        """Return generated vectors [m, k] for the rows `which` of `ads`."""
        check_codes(ads.attributes[which], self.layout.attributes)
        check_content(ads.content, self.layout.content)
        return generate(self.generator, self.ranker, ads, which)

    @torch.no_grad()
    def attention(self, ads: Ads, which: Tensor) -> Tensor | None:
        """Return the weights [m, 1 + N] on each ad itself and on its neighbors, or None if the generator has none."""
        weights_by_batch = []
        for batch in neighborhoods(self.ranker, ads, which):
            weights = self.generator.attention(batch)
            if weights is None:
                return None
            weights_by_batch.append(weights.cpu())
        return torch.cat(weights_by_batch)

    def warm_up(self, prior: Tensor, attributes: Tensor, rows: Rows) -> Tensor:
        """Return the vectors [m, k] after learning from `rows`, starting from the generated vectors `prior`.

        `rows.ad` indexes `prior` and `attributes`.
        """
        self._check_inputs(prior, attributes, rows.context)
        check_labels(rows.label)
        if self.recipe.warm_up == "gradient":
            return gradient_warm_up(self.ranker, prior, attributes, rows, self.recipe.task_size, self.recipe.seed)
        return bayesian_warm_up(self.ranker, prior, attributes, rows, self.prior_covariance)

    def predict(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        """Return the click probability [n] of each row."""
        return self.logits(vectors, attributes, context).sigmoid()

    def logits(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> Tensor:
        """Return the ranker's logit [n] for each row."""
        self._check_inputs(vectors, attributes, context)
        if len(context) != len(vectors):
            raise ValueError(f"expected {len(vectors)} rows of context, got {len(context)}")
        return batched_logits(self.ranker, vectors, attributes, torch.arange(len(vectors)), context)

    def baseline_vectors(self, kind: Literal["random", "mean"], count: int) -> Tensor:
        """Return what new ads would get without a generator: untrained vectors, or the old ads' mean."""
        if kind == "mean":
            return self.ad_vectors.mean(0).repeat(count, 1)
        if kind != "random":
            raise ValueError(f"kind must be one of random, mean, not {kind!r}")
        random = torch.Generator().manual_seed(self.recipe.seed)
        return torch.randn(count, self.ranker.ad_vectors.shape[1], generator=random) * INITIAL_STD

    def weights(self) -> dict[str, Tensor]:
        """Return all the tensors that `save` stores. A ranker that the user supplied is not among them."""
        return {"prior_covariance": self.prior_covariance, **self._stored_modules().state_dict()}

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: value.cpu().contiguous() for name, value in self.weights().items()}, folder / WEIGHTS)
        description = {
            "format": FORMAT,
            "layout": asdict(self.layout),
            "recipe": asdict(self.recipe),
            "generator": self.generator_name,
            "evaluation": asdict(self.evaluation),
        }
        (folder / DESCRIPTION).write_text(json.dumps(description, indent=2, allow_nan=False) + "\n")

    @classmethod
    def load(cls, folder: Path, device: str | None = None, ranker: Ranker | None = None) -> "Model":
        """Load a saved model. One that was trained for the user's own ranker needs that `ranker` again."""
        description = json.loads((folder / DESCRIPTION).read_text())
        if description["format"] not in range(1, FORMAT + 1):
            raise ValueError(f"{folder} holds model format {description['format']}; this version reads up to {FORMAT}")
        fields_by_part = {
            part: tuple(Field(**field) for field in fields) for part, fields in description["layout"].items()
        }
        layout = Layout(**fields_by_part)
        recipe = stored_recipe(description["recipe"])
        generator_name = description["generator"]
        weights = load_file(folder / WEIGHTS)
        covariance = weights.pop("prior_covariance")
        stores_ranker = "ranker.ad_vectors" in weights
        is_ranker_given = ranker is not None
        if stores_ranker == is_ranker_given:  # exactly one of the two must supply the ranker
            advice = "holds its ranker: pass none" if stores_ranker else "needs a ranker of your own: pass `ranker`"
            raise ValueError(f"{folder} {advice}")
        if ranker is None:
            ranker = ranker_for(weights, layout, recipe).to(pick_device(device)).requires_grad_(False)
        generator = build_generator(generator_name, ranker, layout, recipe).requires_grad_(False)
        evaluation = Evaluation.from_dict(description["evaluation"])
        model = cls(layout, recipe, ranker, generator_name, generator, covariance, evaluation, stores_ranker)
        try:
            model._stored_modules().load_state_dict(weights)
        except RuntimeError as error:
            raise ValueError(f"the weights in {folder} do not fit its description or the ranker: {error}") from None
        return model

    def _stored_modules(self) -> nn.Module:
        modules: dict[str, nn.Module] = {"generator": self.generator}
        if self.stores_ranker:
            modules["ranker"] = cast(nn.Module, self.ranker)
        return nn.ModuleDict(modules)

    def _check_inputs(self, vectors: Tensor, attributes: Tensor, context: Tensor) -> None:
        check_codes(attributes, self.layout.attributes)
        check_codes(context, self.layout.context)
        expected = len(attributes), self.ranker.ad_vectors.shape[1]
        if vectors.shape != expected:
            raise ValueError(f"expected vectors of shape {expected}, got {tuple(vectors.shape)}")
