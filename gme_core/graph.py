"""Gathers each ad's neighborhood, and runs a generator over any number of ads.

`which` always holds row numbers of the table `ads`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gme_core.data import Ads
from gme_core.generators.base import Generator, Neighborhood
from gme_core.ranker import Ranker

BATCH_ADS = 2048


@torch.no_grad()
def neighborhood(ranker: Ranker, ads: Ads, which: Tensor) -> Neighborhood:
    """Gather what a generator reads of the ads in rows `which`, on the ranker's device."""
    device = ranker.ad_vectors.device
    neighbors = ads.neighbors[which].long()
    present = neighbors >= 0  # -1 pads an ad's list of neighbors
    # A slot is the row of a neighbor's trained vector, or -1 if it has none. Generators mask what -1 picks up below.
    slot = torch.where(present, ads.slot[neighbors], -1).to(device)
    ad_and_neighbors = torch.cat([which[:, None], neighbors], 1)
    codes = ads.attributes[ad_and_neighbors].to(device)
    attribute_embeddings = ranker.embed_attributes(codes.flatten(0, 1)).unflatten(0, codes.shape[:2])
    return Neighborhood(
        ad=which,
        codes=codes,
        z=attribute_embeddings,
        present=present.to(device),
        slot=slot,
        p=ranker.ad_vectors[slot],
        content=ads.content[which],
    )


def neighborhoods(ranker: Ranker, ads: Ads, which: Tensor) -> Iterator[Neighborhood]:
    """Return the neighborhoods of the ads in rows `which`, one batch at a time."""
    return (neighborhood(ranker, ads, batch) for batch in which.split(BATCH_ADS))


@torch.no_grad()
def generate(generator: Generator, ranker: Ranker, ads: Ads, which: Tensor) -> Tensor:
    """Return the generator's vector for each of the ads in rows `which`, on the CPU."""
    return torch.cat([generator(batch).cpu() for batch in neighborhoods(ranker, ads, which)])
