"""The online model on top of the logged ranker, from which `logit_offset` comes.

    logit = the logit of `impressions.score` + the sum of the weights of the ad's keys

The score is the probability that the user's ranker logged. A key names one weight, such as that of the ad's ID or of
its brand, and a family is the keys of one field.
The user's ranker may be replaced at any time, so all of these weights fade within days.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

from gme_core.online.keys import AdKeys, KeyLists, hash_numbers, keys_of
from gme_core.online.weights import Weights
from gme_pipeline.jobs.state.pending import Pending, Totals
from gme_pipeline.schemas.sources import SCORE

# A score of exactly 0 or 1 has no logit.
LEAST_SCORE = 1e-6


@dataclass(frozen=True)
class OffsetModel:
    """The weights of the offset. They have the online model's key families, and one more with a single key.

    That key's weight says how much of the generator's opinion of an ad the user's ranker lacks.
    It is how an ad without impressions starts from its attributes and neighbors.
    """

    weights: Weights
    mean_prior_logit: float  # the mean of the ads' prior logits, which are those of their generated vectors
    pending: Pending | None = None  # the impressions that await clicks, if those come in files of their own

    def keys_for(self, ads: AdKeys) -> AdKeys:
        """Return the ads' keys in this model. They gain the generator's key, scaled by the centered prior logit."""
        count = len(ads.own)
        generator_family = len(self.weights.priors) - 1
        keys = keys_of(generator_family, hash_numbers(np.zeros(count)))  # the same key for every ad
        generator = KeyLists(starts=np.arange(count + 1), keys=keys, scales=ads.prior_logit - self.mean_prior_logit)
        return AdKeys.without_neighbors(ads.own, ads.shared.extended(generator), prior_logit=np.zeros(count))

    def advance(self, now: float, scored: Totals, clicked: Totals) -> tuple["OffsetModel", Totals]:
        """Let the waiting impressions age until `now`, and return each ad's new evidence too.

        `scored` are the new impressions that have a score, and `clicked` the new clicks on any impression with one.
        A click gets its ad's mean score, since its own tends to be higher and would raise the expected clicks.
        """
        assert self.pending
        by_ad = Totals.concatenate(self.pending.waiting, scored).merge(period=0, base=0)
        by_ad = by_ad.where(np.isin(by_ad.key, clicked.key))
        clicks = clicked.impressions_of(by_ad.key)
        pending, evidence = self.pending.advance(now, scored, by_ad._replace(impressions=clicks, clicks=clicks))
        return replace(self, pending=pending), evidence


def scores_in(rows: pa.Table) -> np.ndarray:
    """Return the probability that the user's ranker gave each row, or NaN where the log has none."""
    if SCORE not in rows.column_names:
        return np.full(len(rows), np.nan)
    return rows[SCORE].to_numpy().clip(LEAST_SCORE, 1 - LEAST_SCORE)


def apply_offset(scores: np.ndarray, logit_offset: np.ndarray) -> np.ndarray:
    """Return the probabilities of the user's ranker once the offset is added to its logit."""
    return expit(logit(scores) + logit_offset)


def scored_totals(rows: Totals, scores: np.ndarray, starts: np.ndarray) -> Totals:
    """Sum the rows that have a score within the groups that begin at `starts`."""
    has_score = ~np.isnan(scores)
    impressions = np.add.reduceat(rows.impressions * has_score, starts)
    clicks = np.add.reduceat(rows.clicks * has_score, starts)
    expected_clicks = np.add.reduceat(rows.impressions * np.nan_to_num(scores), starts)
    is_kept = impressions > 0
    first_rows = starts[is_kept]
    mean_score = expected_clicks[is_kept] / impressions[is_kept]
    return Totals(rows.key[first_rows], rows.hour[first_rows], impressions[is_kept], clicks[is_kept], logit(mean_score))
