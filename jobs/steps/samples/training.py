"""A model's input: the vocabulary, the backbone's shards and the generators' tasks.

A shard is one file of old ads' impressions. A task, as in meta-learning, is a capped sample of one ad's impressions.
"""

import math
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.click_spikes import click_spikes_of
from gme_pipeline.jobs.features.fit_vocabulary import fit_vocabularies
from gme_pipeline.jobs.features.joins import of_ads, with_attributes, with_users
from gme_pipeline.jobs.features.vocabulary import FieldVocabulary, Vocabulary
from gme_pipeline.jobs.frames import quoted_column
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
# From a log of aggregated rows, training samples at most the first number of impressions in all, or the second number
# times the log's rows if that is more.
DRAWN_FROM_TOTALS = 2_000_000
DRAWN_FROM_EACH = 10
# Fractional weights are rounded at random, so the rows written may miss the expected count by this many times its
# square root.
ROUNDING_SLACK = 5


def write_training_input(night: Night, draft: Draft, impressions: DataFrame) -> None:
    """Write the vocabulary, the backbone's shards of old ads' impressions, and the generators' tasks."""
    settings = night.settings
    model = settings.model
    recipe = recipe_of(model)
    user_ranker = own_ranker(settings)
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
        return with_users(night, rows).select("ad_id", "label", "draw", *map(quoted_column, settings.context_features))

    old_totals = totals["old"]
    share = 1.0  # of the clicks that are kept; of the non-clicks, `negative_rate` times this share are
    negative_rate = model.negative_rate
    if settings.impressions.totals:  # the rows are aggregated or weighted
        # A weighted row is sampled about once, since copies of it would add no information.
        most_rows = impressions.count()
        if settings.impressions.count:
            most_rows = max(DRAWN_FROM_TOTALS, DRAWN_FROM_EACH * most_rows)
        clicks = sum(status_totals["clicks"] for status_totals in totals.values())
        impressions_in_all = sum(status_totals["impressions"] for status_totals in totals.values())
        share, negative_rate = _sampling_rates(clicks, impressions_in_all - clicks, most_rows, negative_rate)
        draft.findings.shares[NEGATIVE_RATE] = negative_rate
    kept = downsample(impressions, share, negative_rate, model.seed)
    rows = of_ads(night, kept, split.where("status = 'old'"))
    if user_ranker:
        vocabulary = rankers_vocabulary(user_ranker, settings)
        rows = rows.limit(0)  # no backbone is trained
        require_gradients(user_ranker, vocabulary)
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
    expected_rows = share * (old_totals["clicks"] + (old_totals["impressions"] - old_totals["clicks"]) * negative_rate)
    shard_count = 1 if user_ranker else math.ceil(expected_rows / SHARD_ROWS)
    shards = encode_rows(columns_to_encode(rows), shared_vocabulary).repartition(shard_count, "draw")
    draft.write_frame(SHARDS, shards, rebalance=False)
    if not user_ranker:
        # The shards must have all of the old ads' impressions if none is sampled out, or else at least the clicks if
        # none of those is. With a stream of clicks, recent non-clicks are always thinned.
        if negative_rate == 1 and not settings.clicks:
            fewest_rows = old_totals["impressions"]
        else:
            fewest_rows = old_totals["clicks"] if share == 1 else 0
        fewest_rows -= sum(spike.impressions for spike in spikes)
        slack = ROUNDING_SLACK * math.sqrt(old_totals["impressions"]) if settings.impressions.totals else 0
        limit = Limit("rows", draft.findings.rows[SHARDS.name], fewest_rows - slack, old_totals["impressions"] + slack)
        draft.gate.require(SHARDS, limit)

    # Whole ads are sampled as tasks. Old and new ads each get half of `TASK_ROWS`, and whatever the other kind leaves.
    is_task = F.lit(False)
    all_capped = sum(status_totals["capped"] for status_totals in totals.values())
    for status, status_totals in totals.items():
        allowed_rows = max(TASK_ROWS / 2, TASK_ROWS - (all_capped - status_totals["capped"]))
        share_of_ads = allowed_rows / max(status_totals["capped"], 1)
        is_task |= (F.col("status") == status) & by_chance("ad_id", share_of_ads, model.seed)
    tasks = capped_rows(night, impressions, split.where(is_task))
    draft.write_frame(TASKS, encode_rows(columns_to_encode(tasks), shared_vocabulary))
    shared_vocabulary.destroy()
    written = draft.findings.rows
    draft.findings.counts |= {"training_rows": written[SHARDS.name], "task_rows": written[TASKS.name]}


def _context_vocabularies(night: Night, rows: DataFrame, fewest_rows: int) -> list[FieldVocabulary]:
    """Fit the vocabularies of the log's and the users' features. A value needs `fewest_rows` rows to get a code."""
    settings = night.settings
    fit = partial(fit_vocabularies, role="context", fewest_rows=fewest_rows, most_values=settings.model.max_vocabulary)
    fitted = fit(rows, features=settings.impressions.features)
    if users := settings.users:
        numbers = {name: feature for name, feature in users.features.items() if feature.type == "number"}
        others = {name: feature for name, feature in users.features.items() if name not in numbers}
        # Values can be counted from one row for each user, weighted by `_rows`, which is far fewer rows to join.
        by_user = rows.groupBy(quoted_column(users.id)).agg(F.count("*").alias("_rows"))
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
