"""L2 penalties on the embeddings, one strength per field, steered by unseen ads (after Rendle, WSDM 2012)."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.data import Layout
from gme_core.ranker import BATCH_ROWS, BackboneRanker
from gme_core.training.census import Census
from gme_core.training.tasks import Tasks

PRECISION = 10.0
PER_AD = 20.0
FACTOR = 4.0


class Penalties:
    """`tables` holds, for the ads, the attributes and the context, each value's penalty per appearance."""

    def __init__(self, layout: Layout, census: Census, device: torch.device) -> None:
        self.census, self.device = census, device
        self.sizes = torch.tensor(
            [field.size for field in layout.attributes + layout.context], dtype=torch.int64
        )
        self.strength = torch.ones(len(self.sizes))
        self.tables = self._tables()

    def adapt(self, pressure: Tensor) -> None:
        self.strength *= FACTOR ** (pressure / 2).clamp(-1, 1).trunc()
        self.tables = self._tables()

    def _tables(self) -> list[Tensor]:
        census = self.census
        rate = census.clicks / census.rows
        information_per_ad = rate * (1 - rate) * census.rows / int(census.ads.count_nonzero())
        counts = [census.ads, census.attributes, census.context]
        # A Gaussian prior, spread over the value's rows. An attribute value's prior also weighs as much as
        # several ads, or a value that few ads hold would become their second ID.
        precisions = PRECISION, PRECISION + PER_AD * information_per_ad, PRECISION
        penalty = torch.cat([p / count.clamp(min=1) for p, count in zip(precisions, counts, strict=True)])
        penalty[len(census.ads) :] *= self.strength.repeat_interleave(self.sizes)
        return list(penalty.to(self.device).split([len(count) for count in counts]))


@torch.enable_grad()
def probe(ranker: BackboneRanker, vectors: Tensor, tasks: Tasks) -> tuple[float, Tensor]:
    """The log loss of unseen ads, and per field how much shrinking it would help, in standard errors."""
    device = vectors.device
    rows, attributes, vectors = tasks.rows.to(device), tasks.attributes.to(device), vectors.detach()
    parts = []
    for start in range(0, len(rows), BATCH_ROWS):
        batch = rows[start : start + BATCH_ROWS]
        fields = torch.cat([ranker.attributes(attributes[batch.ad]), ranker.context(batch.context)], 1)
        logits = ranker(vectors[batch.ad], fields.requires_grad_())
        (gradient,) = torch.autograd.grad(logits.sum(), fields)
        parts.append((logits.detach(), (gradient * fields.detach()).sum(2)))
    logits, slopes = (torch.cat(part).cpu() for part in zip(*parts, strict=True))

    # Calibration comes later, so a shared offset must not count for or against anything.
    label = tasks.rows.label
    for _ in range(3):
        logits += label.mean().logit() - logits.sigmoid().mean().logit()
    per_row = (logits.sigmoid() - label)[:, None] * (slopes - slopes.mean(0))
    per_ad = torch.zeros(len(tasks), slopes.shape[1]).index_add_(0, tasks.rows.ad, per_row)
    loss = float(binary_cross_entropy_with_logits(logits, label))
    return loss, (per_ad.sum(0) / per_ad.norm(dim=0)).nan_to_num()
