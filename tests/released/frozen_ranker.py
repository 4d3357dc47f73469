"""A tiny ranker of one's own for the synthetic log. Its weights are formulas, so they are the same everywhere."""

import torch


class FrozenRanker(torch.nn.Module):
    ad_ids = [f"ad-{number:05}" for number in range(30)]
    vocabulary = {"brand": [f"brand-{number:02}" for number in range(48)], "position": list("1234")}

    def __init__(self):
        super().__init__()
        self.register_buffer("ad_vectors", (torch.arange(120).reshape(30, 4) % 7 - 3) / 8)
        self.register_buffer("brands", (torch.arange(102).reshape(51, 2) % 5 - 2) / 8)

    def embed_attributes(self, attributes):
        return self.brands[attributes[:, 0]]

    def logits(self, vectors, attributes, context):
        return vectors[:, 0] + (vectors[:, 1:3] * self.embed_attributes(attributes)).sum(1) - context[:, 0] / 8 - 2.5
