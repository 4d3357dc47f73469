import numpy as np
import torch
from torch import Tensor

from gme_core.embeddings import INITIAL_STD
from gme_core.generators.base import Blueprint, Generator, Neighborhood


class RndEmb(Generator):
    """Random vectors, drawn from the distribution with which the embedding table was initialized."""

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.seed = blueprint.seed

    def equation(self, ads: Neighborhood) -> Tensor:
        # Each ad has its own random stream, so that its vector does not depend on the rest of the batch.
        dim = len(self.offset)
        vectors = np.empty((len(ads.ad), dim), np.float32)
        for vector, ad in zip(vectors, ads.ad.tolist(), strict=True):
            vector[:] = np.random.default_rng((self.seed, ad)).normal(0, INITIAL_STD, dim)
        return torch.from_numpy(vectors).to(self.offset.device, self.offset.dtype)
