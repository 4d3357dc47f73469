"""A frozen ranker of the user's own, in place of our backbone."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import pyarrow as pa

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.features.vocabulary import FieldVocabulary, Role, Vocabulary
from gme_pipeline.jobs.fingerprint import fingerprint
from gme_pipeline.jobs.runtime.user_code import user_function
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Features

if TYPE_CHECKING:
    from torch import Tensor

MEMBERS = ("ad_ids", "ad_vectors", "vocabulary", "embed_attributes", "logits", "state_dict")
WITHOUT_GRADIENTS = (
    "For trees, TensorFlow or any ranker without PyTorch's gradients, leave model.ranker unset, and give it click_rate "
    "and click_rate_sd from the table `current` as features: see docs/serve.md."
)


class OwnRanker(Protocol):
    """What the factory named by `model.ranker` returns.

    `attributes` and `context` are int32 codes [n, columns], with the features side by side in the order of
    their names. A `text` or `list` feature takes `max_values` columns and any other one. Code 0 pads, 1 is a
    missing value, 2 a value outside `vocabulary`, and 3 + i its i-th value.
    """

    @property
    def ad_ids(self) -> Sequence[str]:
        """Return the IDs of the ads that have a trained vector."""

    @property
    def ad_vectors(self) -> "Tensor":
        """Return the trained vectors, in the order of `ad_ids`: float32 [ads, k]."""

    @property
    def vocabulary(self) -> Mapping[str, Sequence[str] | Sequence[float]]:
        """Return each feature's values, or for a `number` its buckets' lower ends, ascending."""

    def embed_attributes(self, attributes: "Tensor") -> "Tensor":
        """Return the attributes' embeddings, concatenated: [n, any width]."""

    def logits(self, vectors: "Tensor", attributes: "Tensor", context: "Tensor") -> "Tensor":
        """Return one logit a row, with `vectors` [n, k] as the ads' ID embeddings, twice differentiable in them."""

    def state_dict(self) -> Mapping[str, "Tensor"]:
        """Return the weights. When they change, the vectors are made anew."""


def own_ranker(settings: Settings) -> OwnRanker | None:
    """Return the user's ranker, which is loaded once, or None if the settings name none."""
    return _load_ranker(settings.model.ranker, settings.folder)[0] if settings.model.ranker else None


def own_ranker_digest(settings: Settings) -> str | None:
    """Return a digest of the user's ranker's weights, ads and vocabulary, or None if the settings name none."""
    return _load_ranker(settings.model.ranker, settings.folder)[1] if settings.model.ranker else None


def forget_rankers() -> None:
    """Clear the cache of rankers, so that the next use calls the factory again, which may give new weights."""
    _load_ranker.cache_clear()


def rankers_vocabulary(ranker: OwnRanker, settings: Settings) -> Vocabulary:
    """Return the ranker's vocabulary in our form, after checking that it has the same features as the settings."""
    roles: dict[Role, Features] = {"attribute": settings.ads.embedded_attributes, "context": settings.context_features}
    declared = {name for features in roles.values() for name in features}
    if differing := sorted(declared ^ ranker.vocabulary.keys()):
        raise PipelineError(
            "The ranker's vocabulary and the settings must name the same features; "
            f"only one has {', '.join(differing)}."
        )
    return Vocabulary(
        [
            FieldVocabulary(
                role,
                name,
                feature.type,
                feature.max_values if feature.is_multivalued else 1,
                pa.array(ranker.vocabulary[name]).cast(pa.float64() if feature.type == "number" else pa.string()),
            )
            for role, features in roles.items()
            for name, feature in features.items()
        ]
    )


def require_gradients(ranker: OwnRanker, vocabulary: Vocabulary) -> None:
    """Raise an error unless the ranker's logits have a gradient in the ads' vectors."""
    import torch

    vectors = ranker.ad_vectors[:1].detach().clone().requires_grad_()
    row_without_features = pa.table({"ad_id": [""]})
    roles: tuple[Role, ...] = "attribute", "context"
    codes = [torch.from_numpy(vocabulary.encode(role, row_without_features)).to(vectors.device) for role in roles]
    try:
        with torch.enable_grad():
            torch.autograd.grad(ranker.logits(vectors, *codes).sum(), vectors)
    except Exception as error:  # the user's code may raise anything
        raise PipelineError(
            f"model.ranker gives no gradient in the vectors: {one_line(error)} {WITHOUT_GRADIENTS}"
        ) from None


@cache
def _load_ranker(factory: str, folder: Path) -> tuple[OwnRanker, str]:
    """Call the user's factory, check the ranker that it returns, and return that with its digest."""
    import torch

    ranker = user_function("model.ranker", factory, folder)()
    if lacking := [name for name in MEMBERS if not hasattr(ranker, name)]:
        raise PipelineError(f"The ranker from {factory} has no {', '.join(lacking)}. {WITHOUT_GRADIENTS}")
    if isinstance(ranker, torch.nn.Module):
        ranker.eval().requires_grad_(False)
    ids = list(ranker.ad_ids)
    vectors = ranker.ad_vectors
    if not all(isinstance(ad_id, str) for ad_id in ids) or not len(ids) == len(set(ids)) == len(vectors):
        raise PipelineError(f"The ranker from {factory} needs one distinct string in ad_ids for each of its vectors.")
    if not isinstance(vectors, torch.Tensor):
        raise PipelineError(f"The ranker from {factory} has no PyTorch tensor in ad_vectors. {WITHOUT_GRADIENTS}")
    weights_hash = hashlib.sha256()
    tensors = {**ranker.state_dict(), "": vectors}  # no weight has the blank name
    for _, tensor in sorted(tensors.items()):
        weights_hash.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy())
    values = {name: pa.array(known).to_pylist() for name, known in ranker.vocabulary.items()}
    return ranker, fingerprint(weights_hash.hexdigest(), ids, values)
