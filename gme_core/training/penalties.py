"""L2 penalties on the embeddings, with one strength per field that is tuned on unseen ads (Rendle, WSDM 2012)."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from gme_core.data import FIRST_CODE, Layout
from gme_core.ranker import BackboneRanker, batch_rows
from gme_core.training.feature_counts import FeatureCounts
from gme_core.training.tasks import Tasks

PRECISION = 30.0  # at the start, an embedding's entries are expected within 0.18 of zero
PER_AD = 20.0  # an attribute value is half trusted once this many ads hold it
FACTOR = 4.0  # wide enough that the three adaptations of four passes span two orders of magnitude


class Penalties:
    """The L2 penalties of all embeddings.

    `table` holds each value's penalty per appearance: first the ads', then the attributes', then the context's.
    """

    def __init__(self, layout: Layout, feature_counts: FeatureCounts, shown_share: float, device: torch.device) -> None:
        rate = feature_counts.clicks / feature_counts.rows
        information_per_ad = rate * (1 - rate) * feature_counts.rows / int(feature_counts.ads.count_nonzero())
        counts = (
            pad(feature_counts.ads, (FIRST_CODE, 0)) * shown_share,
            feature_counts.attributes,
            feature_counts.context,
        )
        # A Gaussian prior, spread over the value's rows. An attribute value's prior also weighs as much as
        # several ads, or a value that few ads hold would become their second ID.
        precisions = PRECISION, PRECISION + PER_AD * information_per_ad, PRECISION
        penalties = [precision / count.clamp(min=1) for precision, count in zip(precisions, counts, strict=True)]
        self.table = torch.cat(penalties).to(device)
        sizes = [field.size for field in layout.attributes + layout.context]
        self.by_field = self.table.split([len(counts[0]), *sizes])[1:]

    def adapt(self, pressure: Tensor) -> None:
        """Tighten or loosen the fields whose `pressure` is two standard errors or more."""
        directions = (pressure / 2).clamp(-1, 1).trunc().tolist()
        for penalty, direction in zip(self.by_field, directions, strict=True):
            penalty *= FACTOR**direction


@torch.enable_grad()
def probe(ranker: BackboneRanker, vectors: Tensor, tasks: Tasks) -> tuple[Tensor, Tensor]:
    """Return the log loss of unseen ads, and for each field how much shrinking it would help, in standard errors."""
    device = vectors.device
    rows = tasks.rows.to(device)
    attributes = tasks.attributes.to(device)
    vectors = vectors.detach()
    parts = []
    for part in batch_rows(len(rows), device):
        batch = rows[part]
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
    loss = binary_cross_entropy_with_logits(logits, label)
    return loss, (per_ad.sum(0) / per_ad.norm(dim=0)).nan_to_num()
