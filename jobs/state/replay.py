"""A night's online model: an earlier night's checkpoint, continued with the days since.

Without a checkpoint that fits, such as after a training or a correction, the replay starts from nothing.
It then takes the days long before the model from the daily counts, so that its cost is bounded.

A key is a hashed feature value that has a weight in the online model, and a family is the keys of one field or cross.
An ad's `prior_logit` is the network's mean logit for its generated vector, over a few fixed `contexts`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.optimize import brentq
from scipy.special import expit, logit
from torch import Tensor

from gme_core.online.keys import AGE, family_of
from gme_core.online.weights import FADING_PRIOR, LASTING_PRIOR, Weights
from gme_core.projection import typical_logits
from gme_pipeline.jobs.columns import left_join, list_matrix
from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.days import hour_of, shift_day
from gme_pipeline.jobs.features.click_spikes import click_spikes_of
from gme_pipeline.jobs.features.delays import delay_of
from gme_pipeline.jobs.features.shown import BATCH_ROWS, rows_in_time, sample_stored_rows, weighted_counts
from gme_pipeline.jobs.gates.daily import counts_of, register_counts, spike_table
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.state.checkpoints import all_reused_ids, latest_checkpoint, night_of
from gme_pipeline.jobs.state.families import AD_ID, own_keys
from gme_pipeline.jobs.state.learning import OnlineBatch, OnlineTrainer, expected_clicks, online_batch
from gme_pipeline.jobs.state.online import NIGHT_HOURS, Intercepts, OnlineModel
from gme_pipeline.jobs.state.pending import Pending, Totals
from gme_pipeline.jobs.state.priors import tuned_online_model
from gme_pipeline.jobs.warehouse import duck
from gme_pipeline.jobs.warehouse.day_files import DayFile
from gme_pipeline.jobs.warehouse.files import rows_in_order
from gme_pipeline.jobs.warehouse.models import training_day_of
from gme_pipeline.schemas.tables import ADS, DAILY_COUNTS, IMPRESSIONS

# The days up to a model's training that are replayed row by row.
REPLAYED_DAYS = 28
# The `Intercepts` are measured on this many of the last day's rows. Nothing is learned from that sample.
INTERCEPT_ROWS = 50_000
# Each ad ID that has gone to another creative, with the last day on which it may have been the earlier one.
REUSED = pa.schema({"reused_id": pa.string(), "last_day": pa.string()})
# Each ad's daily totals, dated at the day's noon in hours since the Unix epoch.
EARLIER_COUNTS = """
SELECT ad_id, epoch(day::DATE) / 3600 + 12 AS hour, sum(_impressions)::DOUBLE AS impressions,
    sum(_clicks)::DOUBLE AS clicks
FROM counts ANTI JOIN spikes USING (day, ad_id)
    ANTI JOIN reused ON reused_id = ad_id AND day <= last_day
GROUP BY ad_id, day HAVING impressions > 0 ORDER BY hour, hash(ad_id)
"""


@dataclass(frozen=True)
class Replayed:
    """The result of a night's replay."""

    online: OnlineModel
    # Where the next night starts. It lacks the days whose clicks may still come, which every night learns anew.
    checkpoint: OnlineModel
    checkpoint_night: str  # the last night whose impressions the checkpoint has learned
    reused_ids: dict[str, str]  # as in `REUSED`


class NightReplay:
    """The replay of one night's history through the online model."""

    def __init__(self, night: Night, model: LoadedModel, contexts: Tensor, priors: pa.Table) -> None:
        """Prepare the replay. `priors` has `ad_id`, `generated` and `prior_logit` of the live ads that were shown."""
        self.night = night
        self.model = model
        self.contexts = contexts
        self.priors = priors
        self.delay = delay_of(night)  # None unless clicks come in files of their own
        self.click_spikes = spike_table(click_spikes_of(night))
        self.reused_ids = all_reused_ids(night)
        self.reused = pa.table([[*self.reused_ids], [*self.reused_ids.values()]], schema=REUSED)
        self.midnight = hour_of(night.end_of_day)

    def run(self) -> Replayed:
        night = self.night
        history = night.day_files(IMPRESSIONS)
        training_day = training_day_of(self.model.version)
        first_day = shift_day(training_day, 1 - REPLAYED_DAYS)
        first_stored_day = min((day_file.day for day_file in history), default=first_day)
        first_day = max(first_day, first_stored_day)
        checkpoint_night = night.ds
        if night.settings.clicks:  # the days within the click window may still get clicks
            checkpoint_night = shift_day(night.ds, -night.settings.clicks.window_days - 1)
        day_files = [day_file for day_file in history if day_file.day >= first_day]
        earlier_counts = [day_file for day_file in night.day_files(DAILY_COUNTS) if day_file.day < first_day]

        earlier_checkpoint = latest_checkpoint(night, self.model)
        newly_reused = sum(day == shift_day(night.ds, -1) for day in self.reused_ids.values())
        if newly_reused:
            say(f"  {newly_reused:,} ads' IDs have gone to other creatives, and start afresh")
        if earlier_checkpoint:
            day_files = [day_file for day_file in day_files if night_of(day_file) > earlier_checkpoint.night]
            online = _without_ads(earlier_checkpoint.online, self._reused_since(earlier_checkpoint.night))
            self.ads = self._describe_ads(online, day_files, counts=[])
        else:
            say("  tuning the online model")
            until_training = [day_file for day_file in day_files if night_of(day_file) <= training_day]
            tuning_files = until_training or day_files
            mean_prior_logit = pc.mean(self.priors["prior_logit"]).as_py() or 0.0
            online = tuned_online_model(
                night, self.model, self.contexts, tuning_files, self.click_spikes, mean_prior_logit
            )
            self.ads = self._describe_ads(online, day_files, earlier_counts)
            online = self._learn_counts(online, earlier_counts)

        say(f"  replaying {len({day_file.day for day_file in day_files}):,} days through the online model")
        checkpoint_files = [day_file for day_file in day_files if night_of(day_file) <= checkpoint_night]
        checkpoint = _without_pending(self._learn(online, checkpoint_files))
        online = checkpoint
        if self.delay:
            recent_files = [day_file for day_file in day_files if night_of(day_file) > checkpoint_night]
            online = self._learn(checkpoint, recent_files)
        if day_files:
            last_day = max(day_file.day for day_file in day_files)
            last_files = [day_file for day_file in day_files if day_file.day == last_day]
            online = replace(online, intercepts=self._intercepts(online, last_files))
        return Replayed(online, replace(checkpoint, intercepts=online.intercepts), checkpoint_night, self.reused_ids)

    def _reused_since(self, day: str) -> pa.Array:
        """Return the IDs that may still have been an earlier creative's on the `day`."""
        return self.reused.filter(pc.field("last_day") >= day)["reused_id"].combine_chunks()

    def _describe_ads(self, online: OnlineModel, day_files: list[DayFile], counts: list[DayFile]) -> pa.Table:
        """Return the ads of these day files of impressions and of daily `counts`, as `online_batch` takes them."""
        night = self.night
        days = {day_file.day for day_file in day_files}
        with duck.connect() as connection:
            counts_of_days = [day_file for day_file in night.day_files(DAILY_COUNTS) if day_file.day in days]
            register_counts(connection, counts_of(night.warehouse, counts + counts_of_days))
            ids = connection.sql("SELECT DISTINCT ad_id FROM counts ORDER BY 1").to_arrow_table()[0]
        ids = ids.cast(pa.string()).combine_chunks()
        ads = rows_in_order(night.dataset(ADS.with_fields(night.settings.ads.model_inputs)), ids)
        priors = left_join(ads.select(["ad_id"]), "ad_id", self.priors, "ad_id")
        prior_logit = priors["prior_logit"].to_numpy().copy()
        generated = np.empty((len(ids), self.model.core.ad_vectors.shape[1]), np.float32)
        has_ended = np.isnan(prior_logit)  # `priors` has only the live ads
        generated[~has_ended] = list_matrix(priors["generated"].filter(~has_ended), generated.shape[1])
        if has_ended.any():
            vectors, codes = self.model.generated_alone(ads.filter(has_ended))
            generated[has_ended] = vectors.numpy()
            prior_logit[has_ended] = typical_logits(self.model.core, vectors, codes, self.contexts).numpy()
        return online.batch_ads(ads, self.model.vocabulary.encode("attribute", ads), generated, prior_logit)

    def _learn_counts(self, online: OnlineModel, counts: list[DayFile]) -> OnlineModel:
        """Learn each ad's daily totals. They say when it was first shown, but not how it fared at which age."""
        if not counts:
            return online
        priors = online.weights.priors
        ageless = priors.copy()
        ageless[AGE, [LASTING_PRIOR, FADING_PRIOR]] = 0  # with no prior variance, the age's weights stay 0
        trainer = OnlineTrainer(replace(online, weights=Weights.untrained(ageless)))
        with duck.connect() as connection:
            register_counts(connection, counts_of(self.night.warehouse, counts))
            connection.register("spikes", self.click_spikes)
            connection.register("reused", self.reused)
            for batch in connection.sql(EARLIER_COUNTS).to_arrow_reader(BATCH_ROWS):
                hour, impressions, clicks = (column.to_numpy() for column in batch.columns[1:])
                keys = own_keys(batch["ad_id"])
                totals = Totals(keys, hour, impressions, clicks, context_logit=np.zeros(len(batch)))
                trainer.learn_totals(totals, self.ads)
        weights = trainer.learner.weights()
        without_age_keys = weights.where(family_of(weights.keys) != AGE)
        return replace(online, weights=replace(without_age_keys, priors=priors))

    def _learn(self, online: OnlineModel, day_files: list[DayFile]) -> OnlineModel:
        """Learn the day files row by row, in the order in which nights would have seen them.

        Keys whose weights have decayed back to their priors are then dropped.
        """
        trainer = OnlineTrainer(online)
        # The impressions whose clicks may still come are collected for the refreshes. The offset model, which
        # corrects the logged scores of the user's ranker, has its own collection of those that have a score.
        no_totals = Totals.concatenate()
        pending = Pending(self.delay, no_totals, counted_until=self.midnight) if self.delay else None
        scored_pending = replace(pending, are_scored=True) if pending else None
        # Preparing a batch takes far longer than learning it, and does not depend on what has been learned.
        for batch in self.model.map_blocks(partial(self._training_batch, online), self._rows_by_night(day_files)):
            trainer.learn(batch)
            if pending and scored_pending:
                # The batch's impressions are discounted for their age, and those that wait must count in full.
                pending = pending.add(batch.totals()._replace(impressions=batch.rows))
                scored_pending = scored_pending.add(batch.scored_rows)
        online = trainer.online_model(self.midnight, NIGHT_HOURS)
        weights = online.weights.without_faded(self.midnight)
        offset = online.offset
        if offset:
            offset = replace(offset, weights=offset.weights.without_faded(self.midnight), pending=scored_pending)
        return replace(online, weights=weights, pending=pending, offset=offset)

    def _rows_by_night(self, day_files: list[DayFile]) -> Iterator[pa.Table]:
        """Yield the day files' rows in batches: by the night that first saw them, and within it by time."""

        def night_and_day(day_file: DayFile) -> tuple[str, str]:
            return night_of(day_file), day_file.day

        for (_, day), files_of_day in groupby(sorted(day_files, key=night_and_day), key=night_and_day):
            yield from self._without_excluded_ads(day, rows_in_time(self.night, [*files_of_day]))

    def _training_batch(self, online: OnlineModel, rows: pa.Table) -> OnlineBatch:
        return online_batch(online, rows, *weighted_counts(rows, self.delay, self.midnight), self.ads)

    def _without_excluded_ads(self, day: str, batches: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Leave out an ad's day if it had a click spike, or if its ID has since gone to another creative."""
        spiking = self.click_spikes.filter(pc.field("day") == day)["ad_id"]
        excluded = pa.concat_arrays([spiking.combine_chunks(), self._reused_since(day)])
        return filter(len, (rows.filter(~pc.field("ad_id").isin(excluded)) for rows in batches))

    def _intercepts(self, online: OnlineModel, day_files: list[DayFile]) -> Intercepts:
        """Measure the intercepts on a sample of one day's day files."""
        sample = sample_stored_rows(self.night, day_files, self.ads.select(["ad_id"]), INTERCEPT_ROWS)
        batches = list(self._without_excluded_ads(day_files[0].day, sample))
        if not batches:
            return online.intercepts
        training_batch = self._training_batch(online, pa.concat_tables(batches))
        events = training_batch.events
        ad_logit, _ = online.weights.ad_logits(events.ads, online.hour, online.period_hours)
        expected = expected_clicks(online, events).sum()

        def matching_intercept(logits: np.ndarray) -> float:
            """Return the constant to add to the rows' logits for them to predict the `expected` clicks."""
            return brentq(lambda offset: events.impressions @ expit(logits + offset) - expected, a=-50, b=50)

        without_context = ad_logit[events.ad] + online.weights.bias(online.serving_hour)
        trained_impressions = np.bincount(events.ad, events.impressions) * online.is_trained(training_batch.ids)
        anchor = online.intercepts.anchor
        if trained_impressions.any():
            anchor = float(np.average(ad_logit - training_batch.reference_logit, weights=trained_impressions))
        context = matching_intercept(without_context + events.context_logit)
        usual = float(logit(expected / events.impressions.sum()))
        return Intercepts(anchor=anchor, context=context, rate=matching_intercept(without_context), usual=usual)


def _without_ads(online: OnlineModel, ids: pa.Array) -> OnlineModel:
    """Drop these ads' own keys and their crosses with the context."""
    if not len(ids):
        return online
    crossed_keys = online.names.filter(pc.field("crossed_value").isin(ids))["key"].to_numpy()
    is_cross_with_ad = np.array([family.crossed_name == AD_ID for family in online.families])
    dropped = np.append(own_keys(ids), crossed_keys[is_cross_with_ad[family_of(crossed_keys)]])
    offset = online.offset
    if offset:
        offset = replace(offset, weights=offset.weights.without(dropped))
    return replace(online, weights=online.weights.without(dropped), offset=offset)


def _without_pending(online: OnlineModel) -> OnlineModel:
    offset = replace(online.offset, pending=None) if online.offset else None
    return replace(online, pending=None, offset=offset)
