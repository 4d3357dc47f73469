"""The `graph` step."""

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
    figures = "count(CASE WHEN rank = 1 THEN 1 END)", "count(CASE WHEN ad_id = neighbor_id THEN 1 END)", "max(rank)"
    connected, loops, deepest = draft.gate.staged(NEIGHBORS, files).figures(*figures)
    total = split.rows[AD_SPLIT.name]
    alone = total - connected
    draft.findings.counts = {"edges": draft.findings.rows[NEIGHBORS.name], "ads_without_neighbors": alone}
    draft.gate.require(
        NEIGHBORS,
        Limit.exactly("edges from an ad to itself", loops, 0),
        Limit("highest rank", deepest or 0, maximum=graph.neighbors),
    )
    jump = settings.gates.max_no_neighbor_jump
    draft.gate.require_usual_share(NEIGHBORS, "share of ads without neighbors", alone, total, jump)
