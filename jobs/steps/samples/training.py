"""A model's input: the vocabulary, the backbone's shards and the generators' tasks."""

import math
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.click_spikes import click_spikes_of
from gme_pipeline.jobs.features.fit_vocabulary import fit_vocabularies
from gme_pipeline.jobs.features.joins import of_ads, with_attributes, with_users
from gme_pipeline.jobs.features.vocabulary import FieldVocabulary, Vocabulary
from gme_pipeline.jobs.frames import literal_column
from gme_pipeline.jobs.gates.limit import Limit
from gme_pipeline.jobs.models.own_ranker import own_ranker, rankers_vocabulary, require_gradients
from gme_pipeline.jobs.models.recipe import recipe_of
from gme_pipeline.jobs.models.tensors import NEGATIVE_RATE
from gme_pipeline.jobs.runtime.draft import Draft
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.steps.samples.encoding import encode_rows
from gme_pipeline.jobs.steps.samples.ended import training_ads
from gme_pipeline.jobs.steps.samples.rows import by_chance, capped_rows, downsample, without_spikes
from gme_pipeline.schemas.tables import SHARDS, TASKS, VOCABULARY

SHARD_ROWS = 500_000  # the trainer holds one shard at a time
TASK_ROWS = 2_000_000  # the trainer holds all the tasks at once
# Rows that are totals give this many impressions to train on, or this many each if that is more.
DRAWN_FROM_TOTALS = 2_000_000
DRAWN_FROM_EACH = 10
# Fractional weights are rounded by chance, so the rows may miss the counts by a few times their square root.
ROUNDING_SLACK = 5


def write_training_input(night: Night, draft: Draft, impressions: DataFrame) -> None:
    """Write the vocabulary, the backbone's shards of old ads' impressions, and the generators' tasks."""
    settings = night.settings
    model = settings.model
    recipe = recipe_of(model)
    ranker = own_ranker(settings)
    split, catalog = training_ads(night, draft)
    totals = {row["status"]: row for row in _totals_by_status(split, model.rows_per_ad).collect()}
    if "old" not in totals:
        raise PipelineError(
            f"No ad has more than split.threshold ({settings.split.threshold:,}) impressions, so there is no old "
            f"ad to learn from. The most that any has is {totals['new']['most']:,}: lower the threshold, "
            "or add history."
        )

    spikes = click_spikes_of(night)
    impressions = without_spikes(night, impressions, spikes)

    def columns_to_encode(rows: DataFrame) -> DataFrame:
        return with_users(night, rows).select("ad_id", "label", "draw", *map(literal_column, settings.context_features))

    old = totals["old"]
    share = 1.0
    negative_rate = model.negative_rate
    if settings.impressions.totals:
        # A weighted row is drawn about once, since copies of it would add no information.
        most = impressions.count()
        if settings.impressions.count:
            most = max(DRAWN_FROM_TOTALS, DRAWN_FROM_EACH * most)
        clicks = sum(total["clicks"] for total in totals.values())
        impressions_in_all = sum(total["impressions"] for total in totals.values())
        share, negative_rate = _sampling_rates(clicks, impressions_in_all - clicks, most, negative_rate)
        draft.findings.shares[NEGATIVE_RATE] = negative_rate
    kept = downsample(impressions, share, negative_rate, model.seed)
    rows = of_ads(night, kept, split.where("status = 'old'"))
    if ranker:
        vocabulary = rankers_vocabulary(ranker, settings)
        rows = rows.limit(0)  # no backbone is trained
        require_gradients(ranker, vocabulary)
    else:
        ads = with_attributes(split, catalog).where("_status = 'old'")
        vocabulary = Vocabulary(
            fit_vocabularies(
                ads, "attribute", settings.ads.embedded_attributes, recipe.min_ads_per_value, model.max_vocabulary
            )
            + _context_vocabularies(night, rows, recipe.min_rows_per_value)
        )
    for field in vocabulary.all_fields:
        if len(field.values) == model.max_vocabulary:
            draft.findings.warn(
                f"'{field.name}' has filled model.max_vocabulary; any rarer values share one embedding."
            )
    draft.write_batches(VOCABULARY, [vocabulary.to_table()])

    shared_vocabulary = night.spark.sparkContext.broadcast(vocabulary)
    expected = share * (old["clicks"] + (old["impressions"] - old["clicks"]) * negative_rate)
    shard_count = 1 if ranker else math.ceil(expected / SHARD_ROWS)
    shards = encode_rows(columns_to_encode(rows), shared_vocabulary).repartition(shard_count, "draw")
    draft.write_frame(SHARDS, shards, rebalance=False)
    if not ranker:
        if negative_rate == 1 and not settings.clicks:
            fewest = old["impressions"]
        else:
            fewest = old["clicks"] if share == 1 else 0
        fewest -= sum(spike.impressions for spike in spikes)
        slack = ROUNDING_SLACK * math.sqrt(old["impressions"]) if settings.impressions.totals else 0
        limit = Limit("rows", draft.findings.rows[SHARDS.name], fewest - slack, old["impressions"] + slack)
        draft.gate.require(SHARDS, limit)

    # Old and new ads each get half of the rows, and whatever the other kind leaves.
    is_task = F.lit(False)
    all_capped = sum(total["capped"] for total in totals.values())
    for status, total in totals.items():
        allowance = max(TASK_ROWS / 2, TASK_ROWS - (all_capped - total["capped"]))
        is_task |= (F.col("status") == status) & by_chance("ad_id", allowance / max(total["capped"], 1), model.seed)
    tasks = capped_rows(night, impressions, split.where(is_task))
    draft.write_frame(TASKS, encode_rows(columns_to_encode(tasks), shared_vocabulary))
    shared_vocabulary.destroy()
    written = draft.findings.rows
    draft.findings.counts |= {"training_rows": written[SHARDS.name], "task_rows": written[TASKS.name]}


def _context_vocabularies(night: Night, rows: DataFrame, fewest_rows: int) -> list[FieldVocabulary]:
    settings = night.settings
    fit = partial(fit_vocabularies, role="context", fewest_rows=fewest_rows, most_values=settings.model.max_vocabulary)
    fitted = fit(rows, features=settings.impressions.features)
    if users := settings.users:
        numbers = {name: feature for name, feature in users.features.items() if feature.type == "number"}
        others = {name: feature for name, feature in users.features.items() if name not in numbers}
        by_user = rows.groupBy(literal_column(users.id)).agg(F.count("*").alias("_rows"))  # far fewer to join
        fitted += fit(with_users(night, rows), features=numbers) + fit(with_users(night, by_user), features=others)
    return fitted


def _sampling_rates(clicks: int, non_clicks: int, most: int, negative_rate: float) -> tuple[float, float]:
    """Return the `share` and the `negative_rate` with which `downsample` leaves at most `most` rows.

    A click is more informative than a non-click, so clicks get up to half of the rows.
    """
    if clicks + non_clicks * negative_rate <= most:
        return 1, negative_rate
    negative_rate = min(max(most - clicks, clicks) / max(non_clicks, 1), negative_rate)
    return min(most / (clicks + non_clicks * negative_rate), 1), negative_rate


def _totals_by_status(split: DataFrame, rows_per_ad: int) -> DataFrame:
    """Return the totals of the old ads and of the new ads. `capped` counts at most `rows_per_ad` for each ad."""
    return split.groupBy("status").agg(
        F.sum("impressions").alias("impressions"),
        F.sum("clicks").alias("clicks"),
        F.max("impressions").alias("most"),
        F.sum(F.least("impressions", F.lit(rows_per_ad))).alias("capped"),
    )
