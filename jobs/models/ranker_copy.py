"""A copy of the weights of the user's own ranker.

`report` evaluates last night's vectors with the weights that they were made for, even if the user has since retrained.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from gme_core import Ranker
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.vocabulary import FIRST_KNOWN_CODE, Role, Vocabulary
from gme_pipeline.jobs.models.own_ranker import OwnRanker

COPY_FILE = "ranker.safetensors"
PROBES = 256  # the number of made-up rows on which a copy is checked


@dataclass(frozen=True)
class EarlierRanker:
    """The user's ranker with the weights that it had when a model was trained."""

    ad_vectors: Tensor
    embed_attributes: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor, Tensor, Tensor], Tensor]


def save_ranker_copy(ranker: OwnRanker, vocabulary: Vocabulary, folder: Path) -> None:
    """Save the ranker's weights, and its logits on made-up rows, by which a restored copy is checked."""
    tensors = {f"state.{name}": value for name, value in ranker.state_dict().items()}
    tensors |= {"ad_vectors": ranker.ad_vectors, "answers": _probe_logits(ranker, vocabulary)}
    save_file({name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}, folder / COPY_FILE)


def restore_ranker(ranker: OwnRanker, vocabulary: Vocabulary, folder: Path) -> Ranker:
    """Return the ranker's present code with the stored weights, provided that it gives the logits that it did."""
    error_prefix = "The earlier weights of model.ranker cannot be put back"
    try:
        stored = load_file(folder / COPY_FILE, str(ranker.ad_vectors.device))
        ranker_copy = copy.deepcopy(ranker)
        copied_state = (
            ranker_copy.state_dict(keep_vars=True)
            if isinstance(ranker_copy, torch.nn.Module)
            else ranker_copy.state_dict()
        )
        present_state = ranker.state_dict()
        for name, tensor in copied_state.items():
            if tensor.data_ptr() == present_state[name].data_ptr():  # a global, which copying the ranker did not copy
                continue
            value = stored[f"state.{name}"]
            if value.shape == tensor.shape:
                tensor.data.copy_(value)
            else:  # tables grow with the ads and the vocabulary
                tensor.data = value
        earlier = EarlierRanker(stored["ad_vectors"], ranker_copy.embed_attributes, ranker_copy.logits)
        is_same = torch.allclose(_probe_logits(earlier, vocabulary), stored["answers"], rtol=1e-3, atol=1e-3)
    except Exception as error:  # the user's code may raise anything
        raise PipelineError(f"{error_prefix}: {type(error).__name__}: {error}") from None
    if not is_same:
        raise PipelineError(f"{error_prefix}: with them it gives other logits than it did.")
    return earlier


@torch.no_grad()
def _probe_logits(ranker: Ranker, vocabulary: Vocabulary) -> Tensor:
    """Return the ranker's logits for a fixed set of made-up rows."""
    row = torch.arange(PROBES)[:, None]
    vectors = ranker.ad_vectors

    def codes(role: Role) -> Tensor:
        """Return a vocabulary code for each row and column, but never 0, which is padding.

        A text or a list takes `width` columns, one for each of its values.
        """
        sizes = [FIRST_KNOWN_CODE + len(field.values) for field in vocabulary.fields(role) for _ in range(field.width)]
        # Each column steps through its codes by a large odd stride of its own, so that the rows vary with no seed.
        strides = 7919 + 2 * torch.arange(len(sizes))
        nonzero_code_counts = torch.tensor(sizes, dtype=torch.int64) - 1
        made_up = 1 + ((row + 1) * strides) % nonzero_code_counts
        return made_up.int().to(vectors.device)

    return ranker.logits(vectors[row[:, 0] % len(vectors)], codes("attribute"), codes("context"))
