"""The `graph` step, which links each live ad to the earlier ads that are most like it."""

import pyarrow.dataset as pads
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.features.click_spikes import spiked_ad_ids
from gme_pipeline.jobs.features.counts import logged_ads
from gme_pipeline.jobs.frames import day_of, quoted_column
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.graph.edges import describe_earlier, earlier_ads, learn_similarity, neighbor_edges, with_evidence
from gme_pipeline.jobs.graph.rule import GraphRule, LocalGraph
from gme_pipeline.jobs.runtime.chain import finished_manifest
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.schemas.tables import AD_SPLIT, ADS, ATTRIBUTE_WEIGHTS, DAILY_COUNTS, EARLIER_ADS, NEIGHBORS

RECENCY_HALF_LIFE_DAYS = 90
MOST_ADS_ON_DRIVER = 10_000  # these are searched in less time than Spark takes to start its Python workers
# The report lists between these numbers of the most widely held attribute values.
MOST_NAMED_VALUES = 50
FEWEST_NAMED_VALUES = 5


def run(night: Night, draft: Draft) -> None:
    settings = night.settings
    attributes = settings.ads.model_inputs
    catalog = night.frame(ADS.with_fields(attributes))
    shown = _shown_ads(night, catalog)
    if settings.model.uses_paper_recipe:  # with the GME paper's recipe, only old ads can be neighbors
        shown = shown.where(F.col("_impressions") > settings.split.threshold)
    shown = with_evidence(shown).persist()  # an ad with more impressions counts for more as a neighbor
    # How much each attribute matters is learned from click rates, so ads that had a click spike are left out.
    is_spiked = F.col("ad_id").isin(spiked_ad_ids(night).to_pylist())
    rule = GraphRule.of_settings(learn_similarity(shown.where(~is_spiked), attributes), settings)
    draft.write_batches(ATTRIBUTE_WEIGHTS, [rule.similarity.to_table()])
    live = catalog.join(night.frame(AD_SPLIT), "ad_id", "left_semi")
    live_count = finished_manifest(night, "split").rows[AD_SPLIT.name]
    earlier, neighbor_files = _write_graph(night, draft, rule, shown, live, live_count)

    draft.findings.popular_values = _popular_values(earlier, settings.graph.max_holders)
    aggregates = "count(CASE WHEN rank = 1 THEN 1 END)", "count(CASE WHEN ad_id = neighbor_id THEN 1 END)", "max(rank)"
    connected, self_edges, highest_rank = draft.gate.staged(NEIGHBORS, neighbor_files).aggregate(*aggregates)
    isolated = live_count - connected
    draft.findings.counts = {"edges": draft.findings.rows[NEIGHBORS.name], "ads_without_neighbors": isolated}
    draft.gate.require(
        NEIGHBORS,
        Limit.exactly("edges from an ad to itself", self_edges, 0),
        Limit("highest rank", highest_rank or 0, maximum=settings.graph.neighbors),
    )
    max_rise = settings.gates.max_no_neighbor_jump
    draft.gate.require_usual_share(NEIGHBORS, "share of ads without neighbors", isolated, live_count, max_rise)


def _write_graph(
    night: Night, draft: Draft, rule: GraphRule, shown: DataFrame, live: DataFrame, live_count: int
) -> tuple[pads.Dataset, list[str]]:
    """Write the tables `earlier_ads` and `neighbors`, and return the first one's rows and the second one's files.

    A large graph is searched on Spark's executors, and a small one on the driver.
    """
    if max(live_count, shown.count()) > min(MOST_ADS_ON_DRIVER, night.settings.spark.driver_rows):
        earlier_files = draft.write_frame(EARLIER_ADS, earlier_ads(shown, rule.similarity))
        earlier = night.warehouse.dataset(EARLIER_ADS, earlier_files)
        return earlier, draft.write_frame(NEIGHBORS, neighbor_edges(live, earlier, rule))
    earlier_files = draft.write_batches(EARLIER_ADS, [describe_earlier(rule.similarity, shown.toArrow())])
    earlier = night.warehouse.dataset(EARLIER_ADS, earlier_files)
    ads = live.toArrow()
    return earlier, draft.write_batches(NEIGHBORS, [LocalGraph(rule, earlier).edges(ads)] if ads else [])


def _shown_ads(night: Night, catalog: DataFrame) -> DataFrame:
    """Return the ads that have been shown, ended ones included, with their attributes, counts and `_recency`."""
    settings = night.settings
    history = night.day_files(DAILY_COUNTS)
    idle_days = F.datediff(F.lit(night.ds), day_of(F.max("event_time")))
    counts = (
        night.counts(night.day_files_in_window(DAILY_COUNTS))
        .groupBy("ad_id")
        .agg(
            F.sum("_impressions").alias("_impressions"),
            F.sum("_clicks").alias("_clicks"),
            F.pow(0.5, idle_days / RECENCY_HALF_LIFE_DAYS).alias("_recency"),
        )
    )
    if settings.ads_end and not settings.ads.path:  # the table `ads` then has only the live ones
        ended = logged_ads(night, history).join(catalog, "ad_id", "left_anti")
        catalog = catalog.unionByName(ended, allowMissingColumns=True).select(*map(quoted_column, catalog.columns))
    return counts.where("_impressions > 0").join(catalog, "ad_id")


def _popular_values(earlier: pads.Dataset, max_holders: int) -> dict[str, int]:
    """Return the values that more than `max_holders` ads hold, or else the most widely held, with their counts."""
    with duck.connect() as connection:
        values = connection.from_arrow(earlier).select('unnest("values") AS value')
        top = values.aggregate("value, count(*) AS ads").order("ads DESC, value").limit(MOST_NAMED_VALUES).fetchall()
    return {value: ads for rank, (value, ads) in enumerate(top) if rank < FEWEST_NAMED_VALUES or ads > max_holders}
