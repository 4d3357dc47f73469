"""One step of backbone training, and the state that it changes.

Cold-aware training, the default, keeps the network from memorizing ads: see `Recipe`. An ad's vector is its row of the
embedding table plus its popularity effect, which is the centered log of its impressions times one learned vector, the
trend. A rank is one process of a distributed training.
"""

import copy
import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from gme_core.data import FIRST_KNOWN_CODE, PADDING, Field, TrainingData
from gme_core.embeddings import FieldEmbeddings
from gme_core.ranker import BackboneRanker, seeded
from gme_core.recipe import Recipe
from gme_core.training.feature_counts import FeatureCounts
from gme_core.training.penalties import Penalties
from gme_core.training.popularity import popularity
from gme_core.training.ranks import all_gather, all_reduce, rank_count
from gme_core.training.shards import Batch
from gme_core.training.sparse_adam import SparseAdam

HIDDEN_ID_SHARE = 0.5  # the share of rows on which cold-aware training hides the ad's ID


class Trainer:
    """Dense Adam for the backbone, and sparse Adam for one table of all ads, attributes and context."""

    def __init__(self, data: TrainingData, recipe: Recipe, counts: FeatureCounts, device: torch.device) -> None:
        layout = data.layout
        old_ads = data.old_ads
        on_gpu = device.type == "cuda"
        self.device = device
        self.bfloat16 = recipe.mixed_precision and has_fast_bfloat16(device)
        ranker = BackboneRanker(layout, old_ads, recipe).to(device)
        self.ranker = ranker
        with seeded(recipe.seed + 1):
            fields = Field("ad", FIRST_KNOWN_CODE + old_ads), *layout.attributes, *layout.context
            self.embeddings = FieldEmbeddings(fields, recipe.embedding_dim).to(device)
        # The ranker's tables become views of the one table that is trained.
        sizes = [FIRST_KNOWN_CODE, old_ads, len(ranker.attributes.table), len(ranker.context.table)]
        _, ad_table, ranker.attributes.table, ranker.context.table = self.embeddings.table.split(sizes)
        ranker.ad_vectors = ad_table[:, :-1]  # the table's last column holds linear weights, which an ID does not use

        # Downsampling non-clicks multiplies the odds by a known factor. Its log is added to the logit in training only,
        # which leaves the ranker unbiased.
        self.sampling_logit = -math.log(data.negative_rate)
        self.hidden_share = 0.0
        self.penalties = None
        weight = torch.ones(old_ads)
        if recipe.cold_aware:
            self.hidden_share = HIDDEN_ID_SHARE
            self.penalties = Penalties(layout, counts, id_kept_share=1 - HIDDEN_ID_SHARE, device=device)
            ranker.base_logit += math.log(counts.clicks / (counts.rows - counts.clicks)) - self.sampling_logit
            # A few large ads must not define their attributes. A row's weight is therefore halfway, geometrically,
            # between counting every row alike and every ad alike. It is scaled to a mean of 1 over the rows.
            weight = data.impressions[:old_ads].clamp(min=1) ** -0.5
            weight *= counts.rows / (weight * counts.ads).sum()
        # Rows that only fill a batch up have the ad -1. They find this extra last entry, with no weight or attributes.
        self.weight = pad(weight, (0, 1)).to(device)
        self.attributes = pad(data.ads.attributes[:old_ads], (0, 0, 0, 1), value=PADDING).to(device)
        ad_popularity = popularity(data, recipe)
        self.popularity = (ad_popularity - ad_popularity[:old_ads].mean()).to(device)
        self.trend = torch.zeros(recipe.embedding_dim, device=device, requires_grad=True)

        self.learning_rate = torch.tensor(recipe.learning_rate, device=device)
        self.parameters = [self.trend, *ranker.parameters()]
        self.dense = torch.optim.Adam(self.parameters, self.learning_rate, fused=True, capturable=on_gpu)
        self.sparse = SparseAdam(self.embeddings.table, fixed_shapes=on_gpu)

    def popularity_effect(self, ad: Tensor) -> Tensor:
        """Return the popularity effect in the ads' vectors."""
        return self.popularity[ad, None] * self.trend

    @torch.enable_grad()
    def step(self, batch: Batch) -> None:
        """Update the backbone, the trend and the embeddings on one batch."""
        ad_code = (batch.ad + FIRST_KNOWN_CODE).masked_fill_(~batch.has_id, PADDING)
        codes = torch.cat([ad_code[:, None], self.attributes[batch.ad], batch.context], 1)
        fields = self.embeddings(codes).requires_grad_()
        ad_field, other_fields = fields.split([1, fields.shape[1] - 1], 1)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16, cache_enabled=False):
            vectors = ad_field[:, 0, :-1] + self.popularity_effect(batch.ad)
            logits = self.ranker(vectors, other_fields)
        loss = binary_cross_entropy_with_logits(
            logits.float() + self.sampling_logit, batch.label, weight=self.weight[batch.ad], reduction="sum"
        )
        field_gradient, *dense_gradients = torch.autograd.grad(loss, [fields, *self.parameters])
        if rank_count() > 1:
            # Every rank applies all ranks' gradients. The dense ones are summed in a single message.
            codes = all_gather(codes, self.device)
            field_gradient = all_gather(field_gradient, self.device)
            flat = all_reduce(torch.cat([gradient.flatten() for gradient in dense_gradients]), self.device)
            pieces = flat.split([gradient.numel() for gradient in dense_gradients])
            dense_gradients = [piece.view_as(gradient) for piece, gradient in zip(pieces, dense_gradients, strict=True)]
        for parameter, gradient in zip(self.parameters, dense_gradients, strict=True):
            parameter.grad = gradient.contiguous()
        self.dense.step()

        table = self.embeddings.table
        offsets = self.embeddings.offsets
        # A field's embedding is the sum over its columns of codes, so each column gets its field's gradient.
        column_gradient = field_gradient.index_select(1, self.embeddings.fields).flatten(0, 1)
        penalty = self.penalties.table if self.penalties else None
        self.sparse.step((codes + offsets).flatten(), column_gradient, self.learning_rate, penalty)
        table.index_fill_(0, offsets + PADDING, 0)  # the step has moved the padding's rows, which must stay zero

    @torch.no_grad()
    def frozen(self) -> BackboneRanker:
        """Return a frozen copy of the ranker, with the popularity effect folded into its vectors."""
        ranker = copy.deepcopy(self.ranker).requires_grad_(False)
        ranker.zero_grad()
        ranker.ad_vectors = ranker.ad_vectors + self.popularity_effect(torch.arange(len(ranker.ad_vectors)))
        for embeddings in (ranker.attributes, ranker.context):
            embeddings.table = embeddings.table.clone()  # safetensors refuses views of one storage
        return ranker


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether the device has native bfloat16. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
