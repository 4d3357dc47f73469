"""The two graphs' time and recall on synthetic ads, on one core: `pipeline_graph.py [ADS]`.

Recall is the share of an ad's ten heaviest edges, by brute force, that the search finds.
"""

import sys
import time

import numpy as np
import pyarrow as pa
from pipeline_runs import SKEWED_ATTRIBUTES, skewed_ads
from scipy.special import expit
from threadpoolctl import threadpool_limits

from gme_pipeline.jobs.columns import list_column
from gme_pipeline.jobs.graph.edges import HALF_EVIDENCE, LEARNING_ADS
from gme_pipeline.jobs.graph.rule import GraphRule
from gme_pipeline.jobs.graph.similarity import Similarity, distinct_values, value_matrix, vector_matrix
from gme_pipeline.schemas.sections import Graph
from gme_pipeline.schemas.sources import Feature, Features

ASKING_ADS, CHECKED_ADS = 2_000, 200
WIDTH, TOPICS, TOPIC_DIMENSIONS = 384, 2000, 24
VALUES = dict.fromkeys(SKEWED_ATTRIBUTES, Feature(type="category"))
VECTORS = {"image": Feature(type="vector")}


def synthetic_ads(count: int) -> pa.Table:
    """Their vectors lie around topics that overlap, and their traffic is very unequal."""
    random = np.random.default_rng(0)
    ads = skewed_ads(count, 0)
    latent = random.normal(size=(TOPICS, TOPIC_DIMENSIONS))[random.integers(TOPICS, size=count)]
    latent += random.normal(0, 0.7, latent.shape)
    vectors = (latent @ random.normal(size=(TOPIC_DIMENSIONS, WIDTH))).astype(np.float32)
    vectors += 3 * random.standard_normal(vectors.shape, np.float32)
    logit = -3.5 + 0.2 * latent[:, 0]
    for name in SKEWED_ATTRIBUTES:
        codes = ads[name].factorize()[0]
        logit += random.normal(0, 0.2, codes.max() + 1)[codes]
    impressions = np.ceil(random.lognormal(4, 2, count)).astype(int)
    counts = {"_impressions": impressions, "_clicks": random.binomial(impressions, expit(logit)), "_recency": 1.0}
    return pa.table(ads.assign(**counts)).append_column("image", list_column(vectors))


def recall(earlier: pa.Table, edges: pa.Table) -> tuple[float, float]:
    """Return it for the first ads, where a tie counts as found, and also their edges' share of the best weight."""
    held = value_matrix(earlier, distinct_values(earlier))
    vectors = vector_matrix(earlier)
    weights = (held[:CHECKED_ADS] @ held.T).toarray() + vectors[:CHECKED_ADS] @ vectors.T
    weights *= earlier["evidence"].to_numpy()
    np.fill_diagonal(weights, 0)
    best = np.sort(weights)[:, -Graph().neighbors :]
    found = edges.select(["ad_id", "weight"]).to_pandas().groupby("ad_id").weight.agg(list)
    ours = found[earlier["ad_id"][:CHECKED_ADS].to_pylist()]
    hits = sum(np.sum(np.array(own) >= lowest - 1e-6) for own, lowest in zip(ours, best[:, 0], strict=True))
    return hits / best.size, sum(map(sum, ours)) / best.sum()


def measure(name: str, ads: pa.Table, attributes: Features, uses_paper_recipe: bool = False) -> None:
    rule = GraphRule(Similarity.learn(attributes, ads[:LEARNING_ADS]), Graph(), 0, uses_paper_recipe)
    information = 0.03 * ads["_impressions"].to_numpy()
    earlier = rule.similarity.describe(ads).append_column("recency", ads["_recency"])
    earlier = earlier.append_column("evidence", [information / (information + HALF_EVIDENCE)])
    started = time.monotonic()
    search = rule.search(earlier)
    built = time.monotonic()
    edges = search.edges(earlier[:ASKING_ADS])
    each = 1e6 * (time.monotonic() - built) / ASKING_ADS
    quality = "exact" if uses_paper_recipe else "recall {:.3f}, weight {:.3f}".format(*recall(earlier, edges))
    print(f"{len(ads):,} ads, {name}: {built - started:.1f} s to build, {each:.0f} µs an ad, {quality}", flush=True)


if __name__ == "__main__":
    import faiss  # noqa: F401  (loaded first, so that its threads are limited too)

    everyone = synthetic_ads(int(sys.argv[1]) if sys.argv[1:] else Graph().block_size)
    with threadpool_limits(1):
        for ads in (everyone[: len(everyone) // 10], everyone):
            measure("the paper's graph", ads, VALUES, uses_paper_recipe=True)
            measure("values", ads, VALUES)
            measure("vectors", ads, VECTORS)
            measure("values and vectors", ads, VALUES | VECTORS)
