import random
from collections import Counter, defaultdict

import pyarrow as pa
import pytest

from gme_pipeline.jobs.features.edges import attribute_values, neighbor_edges, popular_values
from gme_pipeline.schemas.settings import Graph
from gme_pipeline.schemas.sources import Feature

ATTRIBUTES = {"brand": Feature(type="category"), "a.b": Feature(type="category"), "tags": Feature(type="list")}


def random_ads(seed, count, brands):
    draw = random.Random(seed)
    return [
        {
            "ad_id": f"ad{number}",
            "_status": draw.choice(["old", "old", "new"]),
            "brand": draw.choice(brands),
            "a.b": draw.choice([None, "x", *map(str, range(count // 10))]),
            "tags": draw.sample(["x", *map(str, range(count // 8))], draw.randrange(4)) or None,
        }
        for number in range(count)
    ]


def values_of(ad):
    single = {f"{name}={ad[name]}" for name in ("brand", "a.b") if ad[name] is not None}
    return single | {f"tags={tag}" for tag in ad["tags"] or ()}


def brute_force_scores(ads, neighbors):
    old = [(ad["ad_id"], values_of(ad)) for ad in ads if ad["_status"] == "old"]
    best = {}
    for ad, values in ((ad["ad_id"], values_of(ad)) for ad in ads):
        scores = (len(values & theirs) for other, theirs in old if other != ad)
        best[ad] = sorted(filter(None, scores), reverse=True)[:neighbors]
    return best


def frame_of(spark, ads):
    return attribute_values(spark.createDataFrame(pa.Table.from_pylist(ads)), ATTRIBUTES)


def edges_of(spark, ads, seed=0, **graph):
    edges = neighbor_edges(frame_of(spark, ads), Graph(**graph), seed).toArrow()
    return edges.sort_by([("ad_id", "ascending"), ("rank", "ascending")]).to_pylist()


def assert_best(edges, ads, neighbors):
    by_id, found = {ad["ad_id"]: ad for ad in ads}, defaultdict(list)
    for edge in edges:
        ad, neighbor = by_id[edge["ad_id"]], by_id[edge["neighbor_id"]]
        assert neighbor["_status"] == "old" and neighbor is not ad
        assert edge["shared"] == sorted(values_of(ad) & values_of(neighbor))
        assert (edge["score"], edge["rank"]) == (len(edge["shared"]), len(found[ad["ad_id"]]) + 1)
        found[ad["ad_id"]].append(edge["score"])
    assert len({(edge["ad_id"], edge["neighbor_id"]) for edge in edges}) == len(edges)
    assert {ad: found[ad] for ad in by_id} == brute_force_scores(ads, neighbors)


@pytest.mark.parametrize("seed", range(2))
def test_equals_brute_force_however_the_ads_are_ordered_or_cut(spark, seed):
    ads = random_ads(seed, 300, [None, None, *"xyz", *map(str, range(60))])
    edges = edges_of(spark, ads, neighbors=5)
    assert_best(edges, ads, 5)
    assert edges_of(spark, ads[::-1], neighbors=5, block_size=70) == edges


def test_a_popular_value_still_counts_and_is_named(spark):
    ads = random_ads(2, 1500, ["unknown"] * 9 + ["acme"])
    assert_best(edges_of(spark, ads, max_holders=200), ads, 10)
    holders = sum(ad["brand"] == "unknown" and ad["_status"] == "old" for ad in ads)
    assert next(iter(popular_values(frame_of(spark, ads), 200).items())) == ("brand=unknown", holders)


@pytest.mark.parametrize("max_holders", [2000, 100])
def test_ties_favor_no_ad_and_follow_the_seed(spark, max_holders):
    alike = {"brand": "acme", "a.b": "x", "tags": ["t"]}
    ads = [alike | {"ad_id": f"ad{number}", "_status": "old" if number < 600 else "new"} for number in range(3000)]
    edges = edges_of(spark, ads, max_holders=max_holders)
    chosen = Counter(edge["neighbor_id"] for edge in edges)  # 50 each on average, give or take 7
    assert len(chosen) == 600 and min(chosen.values()) > 20 and max(chosen.values()) < 85
    assert edges_of(spark, ads, seed=1, max_holders=max_holders) != edges


def test_numbers_match_by_quantile_bucket(spark):
    prices = [*map(float, range(100)), None]
    ads = pa.table({"ad_id": list(map(str, range(101))), "_status": ["old"] * 101, "price": prices})
    values = dict(
        attribute_values(spark.createDataFrame(ads), {"price": Feature(type="number")}).drop("is_old").collect()
    )
    assert [values[ad] for ad in ("0", "19", "99", "100")] == [
        ["price=[-inf, 10)"],
        ["price=[10, 20)"],
        ["price=[90, inf)"],
        [],
    ]
