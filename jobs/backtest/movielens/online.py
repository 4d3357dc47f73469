"""The pipeline's online model under a MovieLens protocol, which has no time: nothing fades, and no movie ages.

The model has a weight for each key, which is a hashed feature value. A family is the keys of one field or one cross,
and they share their priors. An ad's typical logit is its mean logit over a fixed sample of contexts. The seen movies
are those that are trained on.
"""

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from gme_core import Model
from gme_core.online.keys import AGE, BIAS
from gme_core.online.tuning import tune_priors
from gme_core.online.weights import FADING_PRIOR, LASTING_PRIOR, Weights
from gme_core.projection import typical_logits
from gme_pipeline.jobs.backtest.movielens.fold import Fold
from gme_pipeline.jobs.models.fitting import sample_contexts
from gme_pipeline.jobs.models.loaded import LoadedModel
from gme_pipeline.jobs.state.families import Family, families_for
from gme_pipeline.jobs.state.learning import OnlineTrainer, online_batch
from gme_pipeline.jobs.state.online import OnlineModel, ad_keys_in
from gme_pipeline.jobs.state.priors import priors_beside_ranker, search_for, tuning_events
from gme_pipeline.jobs.state.tuning_samples import TUNING_ROWS
from gme_pipeline.jobs.state.values import hash_texts

USER = "user_id"
TUNING_PERIODS = 100  # tuning predicts each period from the earlier ones, so the ratings are cut into this many


def tune(fold: Fold, has_context: bool) -> tuple[list[Family], np.ndarray]:
    """Return the families and their priors, which are tuned on the seen movies' ratings by a sample of the users.

    `has_context` adds the families of the user, the other context fields and the crosses.
    """
    user_features = {field.name for field in fold.vocabulary.fields("context")} - {USER}
    families = families_for(fold.vocabulary, USER, user_features, has_context)
    rows = fold.seen_ratings
    user_draw = hash_texts(rows[USER].combine_chunks()) / 2**64  # uniform from 0 to 1, and the same for a user's rows
    rows = rows.filter(user_draw < TUNING_ROWS / len(rows))
    period = np.arange(len(rows)) * TUNING_PERIODS // len(rows)
    impressions = np.ones(len(rows))
    clicks = rows["label"].to_numpy()
    hour = np.zeros(len(rows))
    events = tuning_events(fold.vocabulary, families, fold.movies, rows, hour, impressions, clicks)
    priors = priors_beside_ranker(tune_priors(events, period, search_for(families)), families, fold.vocabulary, rows)
    # Old movies are liked more than new ones, so a global bias that was learned on them would overrate the new ones.
    # Its prior therefore goes to the family that marks trained movies, and the bias and the age are switched off.
    priors[families.index(Family("trained")), LASTING_PRIOR] = priors[BIAS, LASTING_PRIOR]
    priors[np.ix_([BIAS, AGE], [LASTING_PRIOR, FADING_PRIOR])] = 0
    return families, priors


class OnlineTrial:
    """The online model of one trained model, after it has learned the seen movies' ratings."""

    def __init__(self, fold: Fold, model: Model, families: list[Family], priors: np.ndarray) -> None:
        self.fold = fold
        ids = fold.movies["ad_id"].combine_chunks()
        old_ids = ids[: fold.data.old_ads]
        contexts = sample_contexts(fold.data)
        loaded = LoadedModel(version="", core=model, vocabulary=fold.vocabulary, ad_ids=old_ids, contexts=contexts)
        online = OnlineModel(loaded, contexts, families, Weights.untrained(priors), period_hours=0)
        codes = fold.data.ads.attributes
        generated = model.generate(fold.data.ads, torch.arange(len(ids)))
        prior_logit = typical_logits(model, generated, codes, contexts)
        self.ads = online.batch_ads(fold.movies, codes.numpy(), generated.numpy(), prior_logit.numpy())
        self.online = self._learn(online, fold.seen_ratings)

    def added_logits(self, vectors: Tensor, is_warm: Tensor) -> Tensor:
        """Return what the online model adds to each test row's logit.

        `is_warm` marks the warm-up rows that have led to the `vectors`.
        """
        fold = self.fold
        online = self.after(is_warm)
        codes = fold.data.ads.attributes[fold.new]
        added = torch.from_numpy(online.added_logits(fold.test_ratings, codes[fold.test.ad]))
        if online.model.core.recipe.levels:  # each movie's typical logit becomes the one that the online model gives it
            shift = self.new_logits(online) - typical_logits(online.model.core, vectors, codes, online.contexts)
            added += shift[fold.test.ad]
        return added

    def after(self, is_warm: Tensor) -> OnlineModel:
        """Return the online model once it has learned these warm-up rows too."""
        return self._learn(self.online, self.fold.warm_up_ratings.filter(is_warm.numpy()))

    def new_logits(self, online: OnlineModel) -> Tensor:
        """Return the typical logit that each new movie's vector should have."""
        logits, _ = online.ad_logits(ad_keys_in(self.ads.take(self.fold.new.numpy())))
        return torch.from_numpy(logits)

    def _learn(self, online: OnlineModel, ratings: pa.Table) -> OnlineModel:
        if not len(ratings):
            return online
        # All the ratings get the same time, so that nothing fades between them.
        rows = ratings.drop_columns("event_time").append_column("event_time", pa.repeat(0, len(ratings)))
        impressions = np.ones(len(rows))
        clicks = rows["label"].to_numpy()
        trainer = OnlineTrainer(online)
        trainer.learn(online_batch(online, rows, impressions, clicks, self.ads))
        return trainer.online_model(hour=0, period_hours=0)
