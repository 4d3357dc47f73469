"""Everything that decides an ad's neighbors. A night applies it in Spark, and a refresh in its own process.

The earlier ads are those that can be neighbors. They are cut into blocks, and each block has an index of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as pads

from gme_pipeline.jobs.columns import indices_in
from gme_pipeline.jobs.graph.paper_search import PaperSearch
from gme_pipeline.jobs.graph.search import CANDIDATE_EDGES, Search, best_edges
from gme_pipeline.jobs.graph.similarity import Similarity
from gme_pipeline.jobs.graph.weighted_search import WeightedSearch
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import rows_of_ads
from gme_pipeline.schemas.sections import Graph
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.tables import ATTRIBUTE_WEIGHTS, EARLIER_ADS

ADS_PER_AD_WITH_VECTOR = 4  # an ad with a content vector takes the memory of this many without


@dataclass(frozen=True)
class GraphRule:
    """The similarity and the settings by which neighbors are chosen. `uses_paper_recipe` selects the paper's graph."""

    similarity: Similarity
    graph: Graph
    seed: int
    uses_paper_recipe: bool

    @classmethod
    def of_night(cls, night: Night) -> "GraphRule":
        """Return the rule with the attribute weights that the night's `graph` step has stored."""
        weights = night.warehouse.read(ATTRIBUTE_WEIGHTS, night.warehouse.files(ATTRIBUTE_WEIGHTS, night.ds))
        return cls.of_settings(Similarity.from_table(weights), night.settings)

    @classmethod
    def of_settings(cls, similarity: Similarity, settings: Settings) -> "GraphRule":
        return cls(similarity, settings.graph, settings.model.seed, settings.model.uses_paper_recipe)

    @property
    def block_size(self) -> int:
        """Return the most earlier ads in one index. Every ad is searched for in each, so few blocks are best."""
        has_vectors = any(attribute.type == "vector" for attribute in self.similarity.attributes)
        is_set_by_user = "block_size" in self.graph.model_fields_set
        if has_vectors or is_set_by_user:
            return self.graph.block_size
        return ADS_PER_AD_WITH_VECTOR * self.graph.block_size

    def blocks(self, earlier: pads.Dataset) -> Iterator[pa.Table]:
        """Cut the table `earlier_ads` into blocks that do not depend on the order of its rows."""
        ids = earlier.to_table(["ad_id"])[0].combine_chunks().sort()
        block_count = math.ceil(len(ids) / self.block_size) if self.graph.neighbors else 0
        for block in range(block_count):
            yield rows_of_ads(earlier, EARLIER_ADS.arrow_schema.names, ids[block::block_count])

    def search(self, block: pa.Table) -> Search:
        """Return a search over one block of earlier ads."""
        if self.uses_paper_recipe:
            return PaperSearch(block, self.graph, self.seed)
        return WeightedSearch(block, self.graph, self.seed)


def earlier_ads_of(night: Night) -> pads.Dataset:
    """Return the night's table `earlier_ads`, which is empty if the night has none."""
    return night.warehouse.dataset(EARLIER_ADS, night.warehouse.files(EARLIER_ADS, night.ds))


class LocalGraph:
    """A search without Spark, for the neighbors of a small catalog, or of the few ads that came after the night."""

    def __init__(self, rule: GraphRule, earlier: pads.Dataset) -> None:
        self.rule = rule
        self.searches = [rule.search(block) for block in rule.blocks(earlier)]

    def edges(self, ads: pa.Table) -> pa.Table:
        """Return rows of the table `neighbors` for these rows of a catalog."""
        described = self.rule.similarity.describe(ads)
        candidates = pa.concat_tables(
            [CANDIDATE_EDGES.empty_table(), *(search.edges(described) for search in self.searches)]
        )
        ad_of_edge = indices_in(candidates["ad_id"], ads["ad_id"].combine_chunks())
        best, rank = best_edges(
            ad_of_edge, candidates["weight"].to_numpy(), candidates["tie"].to_numpy(), self.rule.graph.neighbors
        )
        return candidates.take(best).drop_columns(["rank", "tie"]).append_column("rank", pa.array(rank))
