"""The two graphs on synthetic ads, against brute force."""

import math
import random
from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pads
import pyarrow.parquet as pq
import pytest
from project import THIRD
from scipy.special import expit

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.graph.edges import earlier_ads, learn_similarity, neighbor_edges, with_evidence
from gme_pipeline.jobs.graph.rule import GraphRule, LocalGraph, earlier_ads_of
from gme_pipeline.jobs.graph.similarity import Attribute, Similarity
from gme_pipeline.schemas.sections import Graph
from gme_pipeline.schemas.sources import Feature
from gme_pipeline.schemas.tables import ADS

ATTRIBUTES = {"brand": Feature(type="category"), "a.b": Feature(type="category"), "tags": Feature(type="list")}


def random_ads(seed, count, brands):
    draw = random.Random(seed)
    return [
        {
            "ad_id": f"ad{number}",
            "_impressions": (impressions := draw.choice([0, draw.randrange(1, 50), draw.randrange(50, 5000)])),
            "_clicks": round(impressions * draw.uniform(0, 0.1)),
            "_recency": draw.uniform(0.2, 1),
            "brand": draw.choice(brands),
            "a.b": draw.choice([None, "x", *map(str, range(count // 10))]),
            "tags": draw.sample(["x", *map(str, range(count // 8))], draw.randrange(4)) or None,
        }
        for number in range(count)
    ]


def graph_of(spark, folder, ads, uses_paper_recipe, seed=0, **graph):
    frame = spark.createDataFrame(pa.Table.from_pylist(ads))
    shown = with_evidence(frame.where("_impressions > 0"))
    similarity = learn_similarity(shown, ATTRIBUTES)
    pq.write_table(earlier_ads(shown, similarity).toArrow(), folder / "earlier.parquet")
    earlier = pads.dataset(folder / "earlier.parquet")
    edges = neighbor_edges(frame, earlier, GraphRule(similarity, Graph(**graph), seed, uses_paper_recipe)).toArrow()
    return edges.sort_by([("ad_id", "ascending"), ("rank", "ascending")]).to_pylist(), similarity


def values_of(ad):
    single = {f"{name}={ad[name]}" for name in ("brand", "a.b") if ad[name] is not None}
    return single | {f"tags={tag}" for tag in ad["tags"] or ()}


def papers_weight(ad, other):
    return len(values_of(ad) & values_of(other)) / max(len(values_of(ad)), 1)


def default_weight(ads, similarity):
    weights = {attribute.attribute: attribute.weight for attribute in similarity.attributes}
    shown = [ad for ad in ads if ad["_impressions"]]
    rate = (sum(ad["_clicks"] for ad in shown) + 0.5) / (sum(ad["_impressions"] for ad in shown) + 1)
    holders = Counter(tag for ad in shown for tag in ad["tags"] or ())

    def rarity(tags):
        return sum(math.log1p(len(shown) / holders[tag] if holders[tag] else 1000) for tag in tags)

    def weight(ad, other):
        alike = sum(weights[name] for name in ("brand", "a.b") if ad[name] is not None and ad[name] == other[name])
        if both := {*(ad["tags"] or ())} & {*(other["tags"] or ())}:
            alike += weights["tags"] * rarity(both) / math.sqrt(rarity(ad["tags"]) * rarity(other["tags"]))
        information = other["_impressions"] * rate * (1 - rate)
        return alike * other["_recency"] * information / (information + 5)

    return weight


def assert_best(edges, ads, neighbors, weight):
    by_id, found = {ad["ad_id"]: ad for ad in ads}, defaultdict(list)
    for edge in edges:
        ad, neighbor = by_id[edge["ad_id"]], by_id[edge["neighbor_id"]]
        assert neighbor["_impressions"] and neighbor is not ad
        assert edge["shared"] == sorted(values_of(ad) & values_of(neighbor))
        assert (edge["score"], edge["rank"]) == (len(edge["shared"]), len(found[ad["ad_id"]]) + 1)
        assert edge["weight"] == pytest.approx(weight(ad, neighbor), rel=1e-5)
        found[ad["ad_id"]].append(edge["weight"])
    assert len({(edge["ad_id"], edge["neighbor_id"]) for edge in edges}) == len(edges)
    for ad in ads:
        weights = (weight(ad, other) for other in ads if other["_impressions"] and other is not ad)
        assert found[ad["ad_id"]] == pytest.approx(sorted(filter(None, weights), reverse=True)[:neighbors], rel=1e-5)


@pytest.mark.parametrize("uses_paper_recipe", [False, True])
def test_equals_brute_force_however_the_ads_are_ordered_or_cut(spark, tmp_path, uses_paper_recipe):
    ads = random_ads(0, 300, [None, None, *"xyz", *map(str, range(60))])
    edges, similarity = graph_of(spark, tmp_path, ads, uses_paper_recipe, neighbors=5)
    assert_best(edges, ads, 5, papers_weight if uses_paper_recipe else default_weight(ads, similarity))
    assert graph_of(spark, tmp_path, ads[::-1], uses_paper_recipe, neighbors=5, block_size=70)[0] == edges
    assert graph_of(spark, tmp_path, ads, uses_paper_recipe, neighbors=0)[0] == []


def described(ads, similarity):
    """Return the rows of `earlier_ads` for ads that are all known equally well."""
    ones = [np.ones(len(ads))]
    return similarity.describe(ads).append_column("evidence", ones).append_column("recency", ones)


def local_edges(ads, attributes, uses_paper_recipe=False, seed=0, **graph):
    ads = pa.Table.from_pylist(ads) if isinstance(ads, list) else ads
    shown = ads.filter(ads["_impressions"].to_numpy() > 0)
    rule = GraphRule(Similarity.learn(attributes, shown), Graph(**graph), seed, uses_paper_recipe)
    return rule.search(described(shown, rule.similarity)).edges(rule.similarity.describe(ads)).to_pylist()


def test_in_the_papers_graph_a_popular_value_still_counts():
    ads = random_ads(2, 900, ["unknown"] * 9 + ["acme"])
    assert_best(local_edges(ads, ATTRIBUTES, uses_paper_recipe=True, max_holders=200), ads, 10, papers_weight)


def test_a_popular_value_costs_the_default_graph_little_of_its_weight():
    ads = random_ads(2, 3000, ["unknown"] * 9 + ["acme"])
    capped, exact = (local_edges(ads, ATTRIBUTES, max_holders=most) for most in (100, 3000))
    assert sum(edge["weight"] for edge in capped) > 0.99 * sum(edge["weight"] for edge in exact)


@pytest.mark.parametrize("max_holders", [2000, 100])
def test_the_papers_ties_favor_no_ad_and_follow_the_seed(max_holders):
    alike = {"brand": "acme", "a.b": "x", "tags": ["t"], "_clicks": 0, "_recency": 1.0}
    ads = [alike | {"ad_id": f"ad{number}", "_impressions": int(number < 600)} for number in range(3000)]
    edges = local_edges(ads, ATTRIBUTES, uses_paper_recipe=True, max_holders=max_holders)
    chosen = Counter(edge["neighbor_id"] for edge in edges)  # 50 each on average, give or take 7
    assert len(chosen) == 600 and min(chosen.values()) > 20 and max(chosen.values()) < 85
    assert local_edges(ads, ATTRIBUTES, uses_paper_recipe=True, seed=1, max_holders=max_holders) != edges


def counted(logit, impressions=500, **columns):
    count = len(logit)
    clicks = np.random.default_rng(1).binomial(impressions, expit(logit))
    counts = {"_impressions": np.full(count, impressions), "_clicks": clicks, "_recency": np.ones(count)}
    return pa.table({"ad_id": [*map(str, range(count))], **counts, **columns})


def test_attributes_are_weighted_by_what_they_say_about_clicks():
    draw = np.random.default_rng(0)
    brand, shop, color = draw.integers(150, size=(3, 3000))
    logit = -3 + draw.normal(0, 0.6, 150)[brand] + draw.normal(0, 0.3, 150)[shop] + draw.normal(0, 0.3, 3000)
    columns = {"brand": brand, "shop": shop, "color": color}
    ads = counted(logit, **{name: column.astype(str) for name, column in columns.items()})
    similarity = Similarity.learn(dict.fromkeys(columns, Feature(type="category")), ads)
    assert [attribute.weight for attribute in similarity.attributes] == pytest.approx([0.8, 0.2, 0], abs=0.07)


def test_the_vector_index_finds_the_true_neighbors():
    draw = np.random.default_rng(0)
    vectors = (draw.normal(size=(40, 24))[draw.integers(40, size=3000)] + draw.normal(size=(3000, 24))).astype("f4")
    ads = counted(np.full(3000, -3), image=list_column(vectors))
    directions = vectors - vectors.mean(0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    nearest = (directions @ directions.T).argsort(1)[:, -11:-1]
    truth = {(str(ad), str(other)) for ad, others in enumerate(nearest) for other in others}
    edges = local_edges(ads, {"image": Feature(type="vector")})
    assert len(truth & {(edge["ad_id"], edge["neighbor_id"]) for edge in edges}) > 0.999 * len(truth)


def test_numbers_match_by_quantile_bucket():
    ads = counted(np.zeros(101), price=[*map(float, range(100)), None])
    values = Similarity.learn({"price": Feature(type="number")}, ads).describe(ads)["values"].to_pylist()
    assert [values[ad] for ad in (0, 19, 99, 100)] == [
        ["price=[-inf, 10)"],
        ["price=[10, 20)"],
        ["price=[90, inf)"],
        [],
    ]


def test_a_refresh_finds_the_neighbors_that_the_executors_do_and_they_include_new_ads(finished, tmp_path):
    on_executors = finished.copy(tmp_path / "copy", spark={"driver_rows": 0})
    on_executors.run(THIRD, "graph")
    edges = on_executors.rows("neighbors", THIRD, "ad_id", "rank", "neighbor_id", "weight")
    night = finished.night(THIRD)
    graph = LocalGraph(GraphRule.of_night(night), earlier_ads_of(night))
    found = graph.edges(night.read(ADS.with_fields(night.settings.ads.embedded_attributes))).to_pylist()
    assert sorted((edge["ad_id"], edge["rank"], edge["neighbor_id"], edge["weight"]) for edge in found) == sorted(edges)
    status = dict(finished.rows("ad_split", THIRD, "ad_id", "status"))
    assert {status[neighbor] for _, _, neighbor, _ in edges} == {"old", "new"}


def test_the_most_widely_held_value_is_named(finished):
    holders = Counter(value for ad in finished.rows("earlier_ads", THIRD) for value in ad["values"])
    value, count = next(iter(finished.manifest(THIRD, "graph").popular_values.items()))
    assert holders[value] == count == max(holders.values())


@pytest.mark.parametrize(
    ("kind", "graph", "expected"),
    [("category", {}, 1_000_000), ("vector", {}, 250_000), ("category", {"block_size": 9}, 9)],
)
def test_a_block_holds_more_ads_without_vectors_unless_its_size_is_set(kind, graph, expected):
    assert GraphRule(Similarity([Attribute("look", kind)]), Graph(**graph), 0, False).block_size == expected
