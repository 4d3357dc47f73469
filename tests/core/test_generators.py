"""Each generator against its equation, written out one ad and one neighbor at a time."""

import math
from dataclasses import replace

import pytest
import torch

from gme_core import GENERATORS, PADDING, UNSEEN, Blueprint, Field, Neighborhood

ADS, NEIGHBORS, WIDTH, DIM, OLD = 6, 4, 7, 3, 30
FIELDS = Field("brand", 8), Field("tags", 9, 2)
LEARNED = [name for name in GENERATORS if name != "rnd-emb"]


def old_ads():
    random = torch.Generator().manual_seed(1)
    brand, tag = torch.randint(3, 8, (2, OLD), generator=random)
    codes = torch.stack([brand, tag, torch.where(tag < 5, 8, PADDING)], 1)
    return codes, torch.randn(OLD, DIM, generator=random) / 4 + brand[:, None] / 4


def built(name, **settings):
    torch.manual_seed(0)
    generator = GENERATORS[name](Blueprint(FIELDS, WIDTH, DIM, OLD, **{"gamma": 0.7, **settings}))
    generator.study(*old_ads(), torch.ones(OLD, dtype=torch.bool))
    for parameter in generator.parameters():
        parameter.data.normal_(0, 0.5)
    return generator.requires_grad_(False)


@pytest.fixture
def ads():
    """Ad 0 has no neighbor, ad 1 two, and the first neighbor of ad 2 has no trained vector."""
    random = torch.Generator().manual_seed(2)
    codes, vectors = old_ads()
    nodes = torch.randint(OLD, (ADS, 1 + NEIGHBORS), generator=random)
    present = torch.ones(ADS, NEIGHBORS, dtype=torch.bool)
    present[0], present[1, 2:] = False, False
    slot = torch.where(present, nodes[:, 1:], -1)
    slot[2, 0] = -1
    codes = codes[nodes]
    codes[3, 0, 0] = UNSEEN
    z = torch.randn(ADS, 1 + NEIGHBORS, WIDTH, generator=random)
    return Neighborhood(torch.arange(ADS), codes, z, present, slot, vectors[slot])


def eg(generator, x):
    return 0.7 * torch.tanh(generator.eg.W.weight @ x)


def gat(generator, nodes):
    moved = [generator.gat.V.weight @ h for h in nodes]
    weights = [1.0] * len(nodes)
    if generator.gat.a is not None:
        raw = [float(generator.gat.a.weight[0] @ torch.cat([moved[0], h])) for h in moved]
        weights = [math.exp(score if score > 0 else 0.2 * score) for score in raw]
    total = sum(weight * h for weight, h in zip(weights, moved, strict=True)) / sum(weights)
    return torch.where(total > 0, total, total.exp() - 1)


def values_of(codes):
    return {code + start for code, start in zip(codes.tolist(), (0, 8, 8), strict=True) if code >= 3}


def gme_r(generator, ads, i, attention):
    codes, vectors = old_ads()

    def regression(codes):
        return sum(generator.effect[value] for value in values_of(codes))

    def rarity(values):
        return sum(math.log((1 + OLD) / (1 + sum(v in values_of(old) for old in codes))) for v in values)

    own = values_of(ads.codes[i, 0])
    total, correction = math.exp(generator.s * attention), 0
    for slot in ads.slot[i][ads.slot[i] >= 0]:
        weight = math.exp(generator.t * attention * rarity(own & values_of(codes[slot])) / rarity(own))
        total += weight
        correction += weight * (vectors[slot] - generator.mean - regression(codes[slot]))
    regressed = generator.mean + generator.a * regression(ads.codes[i, 0])
    return regressed + generator.b * correction / total + eg(generator, ads.z[i, 0])


def naive(name, generator, ads, i, attention):
    z = [ads.z[i, 0], *ads.z[i, 1:][ads.present[i]]]
    p = list(ads.p[i][ads.slot[i] >= 0])
    return {
        "meta-emb": lambda: eg(generator, z[0]),
        "ngb-emb": lambda: eg(generator, sum(p) / len(p) if p else torch.zeros(DIM)),
        "gme-p": lambda: gat(generator, [eg(generator, z[0]), *p]),
        "gme-g": lambda: gat(generator, [eg(generator, each) for each in z]),
        "gme-a": lambda: eg(generator, gat(generator, z)),
        "gme-r": lambda: gme_r(generator, ads, i, attention),
    }[name]()


@pytest.mark.parametrize("attention", [True, False])
@pytest.mark.parametrize("name", LEARNED)
def test_matches_its_equation(name, attention, ads):
    generator = built(name, attention=attention)
    expected = torch.stack([naive(name, generator, ads, i, attention) for i in range(ADS)])
    torch.testing.assert_close(generator(ads), expected)


def with_neighbors(ads, order):
    nodes = [0, *(1 + j for j in order)]
    picked = ads.present[:, order], ads.slot[:, order], ads.p[:, order]
    return Neighborhood(ads.ad, ads.codes[:, nodes], ads.z[:, nodes], *picked)


@pytest.mark.parametrize("name", GENERATORS)
def test_ignores_the_order_of_neighbors(name, ads):
    generator = built(name)
    torch.testing.assert_close(generator(with_neighbors(ads, [2, 0, 3, 1])), generator(ads))


@pytest.mark.parametrize("name", GENERATORS)
def test_ignores_padding_whatever_it_holds(name, ads):
    padded = with_neighbors(ads, [0, 1, 2, 3, 0, 1])
    padded.present[:, 4:], padded.slot[:, 4:], padded.z[:, 5:], padded.p[:, 4:] = False, -1, 50, -50
    generator = built(name)
    torch.testing.assert_close(generator(padded), generator(ads))


@pytest.mark.parametrize("name", ["gme-p", "gme-g", "gme-a", "gme-r"])
def test_attention_is_shared_among_the_ad_and_its_real_neighbors(name, ads):
    weights = built(name).attention(ads)
    torch.testing.assert_close(weights.sum(1), torch.ones(ADS))
    assert torch.equal(weights[:, 1:] > 0, ads.trained if name in ("gme-p", "gme-r") else ads.present)


def test_random_vectors_look_like_an_untrained_table_and_depend_on_ad_and_seed_alone(ads):
    many = built("rnd-emb")(replace(ads, ad=torch.arange(2000)))
    assert many.std() == pytest.approx(0.01, rel=0.05)
    assert abs(many.mean()) < 0.001
    assert torch.equal(built("rnd-emb")(replace(ads, ad=torch.tensor([7, 3]))), many[[7, 3]])
    assert not torch.equal(built("rnd-emb", seed=1)(ads), many[:ADS])


def test_gme_r_regresses_on_the_known_ads_only():
    codes, _ = old_ads()
    truth = (codes[:, :1] / 4).repeat(1, DIM)
    known = torch.arange(OLD) >= 3
    generator = built("gme-r")
    generator.study(codes, torch.where(known[:, None], truth, 100), known)
    torch.testing.assert_close(generator.mean + generator.regression(codes), truth, atol=0.25, rtol=0)
