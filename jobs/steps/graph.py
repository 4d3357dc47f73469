"""The `graph` step."""

import pyarrow.compute as pc

from gme_pipeline.jobs.features.edges import attribute_values, neighbor_edges, popular_values
from gme_pipeline.jobs.features.joins import described
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.runtime.chain import finished
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, NEIGHBORS


def run(night: Night, draft: Draft) -> None:
    settings, graph = night.settings, night.settings.graph
    ads = described(night.frame(AD_SPLIT), night.frame(ADS.with_fields(settings.ads.stored)))
    ads = attribute_values(ads, settings.ads.coded | settings.ads.contents).persist()
    files = draft.write_frame(NEIGHBORS, neighbor_edges(ads, graph, settings.model.seed))

    split = finished(night, "split")
    draft.findings.popular_values = popular_values(ads, graph.max_holders)
    connected = loops = deepest = 0
    for edges in night.warehouse.batches(NEIGHBORS.only("ad_id", "neighbor_id", "rank"), files):
        connected += pc.sum(pc.equal(edges["rank"], 1)).as_py()
        loops += pc.sum(pc.equal(edges["ad_id"], edges["neighbor_id"])).as_py()
        deepest = max(deepest, pc.max(edges["rank"]).as_py())
    total = split.rows[AD_SPLIT.name]
    alone = total - connected
    draft.findings.counts = {"edges": draft.findings.rows[NEIGHBORS.name], "ads_without_neighbors": alone}
    draft.gate.require(
        NEIGHBORS,
        Limit.exactly("edges from an ad to itself", loops, 0),
        Limit("highest rank", deepest, maximum=graph.neighbors),
    )
    jump = settings.gates.max_no_neighbor_jump
    draft.gate.require_usual_share(NEIGHBORS, "share of ads without neighbors", alone, total, jump)
