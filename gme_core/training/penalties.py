"""L2 penalties on the embeddings, with one strength per field that is tuned on unseen ads (Rendle, WSDM 2012).

A field is one feature. Unseen ads are those that the backbone does not learn from.
"""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from gme_core.data import FIRST_KNOWN_CODE, Layout
from gme_core.ranker import BackboneRanker, batch_rows
from gme_core.training.feature_counts import FeatureCounts
from gme_core.training.tasks import Tasks

PRECISION = 30.0  # of the starting Gaussian prior, which gives an embedding's entries a standard deviation of 0.18
PRIOR_ADS = 20.0  # an attribute value's prior also weighs as much as the rows of this many average ads
FACTOR = 4.0  # by which one adaptation changes a penalty; there is one between each two epochs


class Penalties:
    """The L2 penalties of all embeddings.

    `table` holds each value's penalty per appearance: first the ads', then the attributes', then the context's.
    `by_field` holds views of it, for each field but the ad's ID. `id_kept_share` is the share of rows in which training
    does not hide that ID.
    """

    def __init__(
        self, layout: Layout, feature_counts: FeatureCounts, id_kept_share: float, device: torch.device
    ) -> None:
        rate = feature_counts.clicks / feature_counts.rows
        # This is the Fisher information that an average ad's rows hold about its logit.
        information_per_ad = rate * (1 - rate) * feature_counts.rows / int(feature_counts.ads.count_nonzero())
        counts = (
            pad(feature_counts.ads, (FIRST_KNOWN_CODE, 0)) * id_kept_share,  # the ID field has the reserved codes too
            feature_counts.attributes,
            feature_counts.context,
        )
        # A value's prior is divided among the rows in which it appears. An attribute value's is stronger, since a value
        # that few ads hold would otherwise memorize them, as a second ID.
        precisions = PRECISION, PRECISION + PRIOR_ADS * information_per_ad, PRECISION
        penalties = [precision / count.clamp(min=1) for precision, count in zip(precisions, counts, strict=True)]
        self.table = torch.cat(penalties).to(device)
        sizes = [field.size for field in layout.attributes + layout.context]
        self.by_field = self.table.split([len(counts[0]), *sizes])[1:]

    def adapt(self, pressure: Tensor) -> None:
        """Raise the penalty of each field whose `pressure`, from `probe`, is 2 or more, and lower it at -2 or less."""
        directions = (pressure / 2).clamp(-1, 1).trunc().tolist()  # 1, -1 or 0
        for penalty, direction in zip(self.by_field, directions, strict=True):
            penalty *= FACTOR**direction


@torch.enable_grad()
def probe(ranker: BackboneRanker, vectors: Tensor, tasks: Tasks) -> tuple[Tensor, Tensor]:
    """Return the log loss of the unseen ads, and each field's pressure.

    `tasks` has those ads' rows, and `vectors` an ID vector for each of the ads.
    The pressure is the derivative of that loss with respect to the scale of the field's embeddings, in standard errors
    over the ads. Where it is positive, shrinking the field would help.
    """
    device = vectors.device
    rows = tasks.rows.to(device)
    attributes = tasks.attributes.to(device)
    vectors = vectors.detach()
    batch_logits = []
    batch_slopes = []
    for batch_slice in batch_rows(len(rows), device):
        batch = rows[batch_slice]
        fields = torch.cat([ranker.attributes(attributes[batch.ad]), ranker.context(batch.context)], 1)
        logits = ranker(vectors[batch.ad], fields.requires_grad_())
        (gradient,) = torch.autograd.grad(logits.sum(), fields)
        batch_logits.append(logits.detach())
        batch_slopes.append((gradient * fields.detach()).sum(2))
    logits = torch.cat(batch_logits).cpu()
    slopes = torch.cat(batch_slopes).cpu()  # the derivative of each row's logit with respect to each field's scale

    # The generator is calibrated later, so an error that all rows share must not count. A few fixed-point steps bring
    # the mean prediction to the click rate, and the slopes are centered.
    label = tasks.rows.label
    for _ in range(3):
        logits += label.mean().logit() - logits.sigmoid().mean().logit()
    row_derivatives = (logits.sigmoid() - label)[:, None] * (slopes - slopes.mean(0))
    ad_derivatives = torch.zeros(len(tasks), slopes.shape[1]).index_add_(0, tasks.rows.ad, row_derivatives)
    loss = binary_cross_entropy_with_logits(logits, label)
    pressure = ad_derivatives.sum(0) / ad_derivatives.norm(dim=0)
    return loss, pressure.nan_to_num()
