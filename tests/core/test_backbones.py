"""Each backbone against its equation, written out one row at a time."""

import math
from itertools import combinations

import pytest
import torch

from gme_core import BACKBONES, Field, Layout, Recipe
from gme_core.embeddings import FieldEmbeddings
from gme_core.ranker import BackboneRanker

FIELDS, DIM = 4, 3


def mlp(backbone, x):
    first, second = (layer.weight for layer in backbone.mlp.hidden)
    assert (len(first), len(second)) == (256, 128)
    return backbone.mlp.output.weight[0] @ (second @ (first @ x).clamp(min=0)).clamp(min=0)


def self_attention(backbone, fields):
    outputs = []
    for field in fields:
        heads = []
        for head in (slice(0, 8), slice(8, 16)):
            query, key, value = (part.weight[head] for part in (backbone.query, backbone.key, backbone.value))
            weights = [math.exp((query @ field) @ (key @ other)) for other in fields]
            heads.append(sum(w * (value @ other) for w, other in zip(weights, fields, strict=True)) / sum(weights))
        outputs.append((torch.cat(heads) + backbone.residual.weight @ field).clamp(min=0))
    return backbone.output.weight[0] @ torch.cat(outputs)


def naive(name, backbone, fields, linear):
    flat, products = fields.flatten(), torch.stack([a @ b for a, b in combinations(fields, 2)])
    return {
        "dnn": lambda: mlp(backbone, flat),
        "pnn": lambda: mlp(backbone, torch.cat([flat, products])),
        "wide-deep": lambda: linear + mlp(backbone, flat),
        "deepfm": lambda: linear + products.sum() + mlp(backbone, flat),
        "autoint": lambda: self_attention(backbone, fields) + mlp(backbone, flat),
    }[name]()


@pytest.mark.parametrize("name", BACKBONES)
def test_matches_its_equation(name):
    torch.manual_seed(0)
    backbone = BACKBONES[name](FIELDS, DIM).requires_grad_(False)
    fields, linear = torch.randn(5, FIELDS, DIM), torch.randn(5)
    expected = torch.stack([naive(name, backbone, *row) for row in zip(fields, linear, strict=True)])
    torch.testing.assert_close(backbone(fields, linear), expected)


def test_a_field_is_the_sum_of_its_values_and_padding_adds_nothing():
    embeddings = FieldEmbeddings([Field("brand", 5), Field("tags", 7, 3)], DIM)
    table = embeddings.table
    expected = torch.stack([table[4], table[5 + 3] + table[5 + 6]])
    torch.testing.assert_close(embeddings(torch.tensor([[4, 3, 6, 0], [4, 0, 6, 3]])), expected.expand(2, 2, -1))


@pytest.mark.parametrize("name", BACKBONES)
def test_logits_ignore_value_order_padding_and_other_rows(name):
    layout = Layout((Field("tags", 7, 3),), (Field("user", 6),))
    ranker = BackboneRanker(layout, 2, Recipe(backbone=name))
    ranker.attributes.table[3:].normal_()
    vectors, users = torch.randn(1, 10).repeat(3, 1), torch.tensor([[3], [3], [3]])
    tags = torch.tensor([[3, 6, 0], [0, 6, 3], [3, 5, 0]])
    logits = ranker.logits(vectors, tags, users)
    torch.testing.assert_close(logits[0], logits[1])
    torch.testing.assert_close(logits[:1], ranker.logits(vectors[:1], tags[:1], users[:1]))
    assert not torch.isclose(logits[0], logits[2])
