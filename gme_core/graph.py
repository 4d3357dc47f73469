"""Gathers each ad's neighborhood, and runs a generator over any number of ads."""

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
    present = neighbors >= 0
    slot = torch.where(present, ads.slot[neighbors], -1).to(device)
    codes = ads.attributes[torch.cat([which[:, None], neighbors], 1)].to(device)
    z = ranker.embed_attributes(codes.flatten(0, 1)).unflatten(0, codes.shape[:2])
    return Neighborhood(which, codes, z, present.to(device), slot, ranker.ad_vectors[slot], ads.content[which])


def neighborhoods(ranker: Ranker, ads: Ads, which: Tensor) -> Iterator[Neighborhood]:
    """Return the neighborhoods of the ads in rows `which`, one batch at a time."""
    return (neighborhood(ranker, ads, batch) for batch in which.split(BATCH_ADS))


@torch.no_grad()
def generate(generator: Generator, ranker: Ranker, ads: Ads, which: Tensor) -> Tensor:
    """Return the generator's vectors [m, k] for the ads in rows `which`, on the CPU."""
    return torch.cat([generator(batch).cpu() for batch in neighborhoods(ranker, ads, which)])
