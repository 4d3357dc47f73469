"""Gives the ranker a linear half that old and small ads alike have taught, and finds how much to heed it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from gme_core.data import Rows, TrainingData
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe
from gme_core.training.calibration import SPREAD_OF_ADS
from gme_core.training.linear_half import fit_linear_half
from gme_core.training.popularity import popularity, trend
from gme_core.training.ranks import gathered, rank_count
from gme_core.training.shards import Shards
from gme_core.training.tasks import Holdout, Tasks

MOST_ROWS = 2_000_000  # a log with far more has enough for the network alone
ENOUGH_UNSEEN_CLICKS = 1000  # to fit on, and again to judge; further small ads teach the ranker
FEWEST_CLICKS = 100
SHARES, USUAL_SHARE = (0.0, 0.3, 0.5, 0.7, 0.9), 0.7
NEAR_TIE = 0.95
DOUBT = 4.0  # in nats: what unseen ads must gain for the linear half to be dropped, since a few clicks mislead


def widen(
    ranker: BackboneRanker, data: TrainingData, recipe: Recipe, holdout: Holdout, progress: Callable[[str], None]
) -> Holdout:
    """Changes the `ranker` unless unseen ads are then predicted worse. Returns the ads that it still has not seen."""
    if holdout.fit.rarer_outcome() < FEWEST_CLICKS:
        return holdout
    fit, judge = _enough(holdout.fit, data), _enough(holdout.judge, data)
    teaches = ~torch.isin(torch.arange(len(data.ads)), torch.cat([fit.ads, judge.ads]))
    rows = _rows(data, holdout.known, teaches, ranker.ad_vectors.device)
    progress(f"linear half: fitting on {len(rows):,} rows")
    wide, own, expected = fit_linear_half(data, recipe, rows)

    known, vectors = holdout.known, ranker.ad_vectors.cpu()
    level = popularity(data, recipe)[: len(known)][known]
    center = (vectors[known] - level[:, None] * trend(vectors[known], level)).mean(0)
    deep = fit.logits(ranker, center.expand(len(fit), -1))
    linear = wide(torch.cat([fit.attributes[fit.rows.ad], fit.rows.context], 1)) + expected[fit.ads][fit.rows.ad]

    @cache
    def loss(share: float) -> float:
        return _calibrated_loss(deep.lerp(linear, share), fit.rows) + DOUBT * (share / USUAL_SHARE - 1) ** 2

    # A warmed vector speaks through the network, which cold ads cannot show. So the network wins a near tie.
    gains = {share: loss(0) - loss(share) for share in SHARES}
    good = (share for share, gain in gains.items() if gain >= NEAR_TIE * max(gains.values()))
    if not (share := min(good, default=0)):  # none is, if the network has diverged
        return holdout
    progress(f"linear half: {share:.0%} of the logit")
    wide.share.fill_(share)
    ranker.wide = wide.to(ranker.ad_vectors.device)
    ranker.ad_vectors[:, 0].lerp_(own[: len(known)].to(ranker.ad_vectors), share)
    return replace(holdout, fit=fit, judge=judge)


def _enough(tasks: Tasks, data: TrainingData) -> Tasks:
    """Withheld old ads all stay, since the network has no vector for them."""
    share = ENOUGH_UNSEEN_CLICKS / max(tasks.rarer_outcome(), 1)
    return tasks.only((torch.arange(len(tasks)) < share * len(tasks)) | (tasks.ads < data.old_ads))


def _rows(data: TrainingData, known: Tensor, teaches: Tensor, device: torch.device) -> Rows:
    """Each rank reads its own shards, and all get the same rows."""
    parts = [data.tasks[:0]]
    for load in Shards(data, known).loaders():
        if sum(map(len, parts)) * rank_count() < MOST_ROWS:
            parts.append(load())
    own = torch.cat([torch.column_stack([each.ad.int(), each.label.int(), each.context]) for each in parts])
    longest = int(gathered(torch.tensor([len(own)]), device).max())
    old = gathered(pad(own, (0, 0, 0, longest - len(own)), value=-1), device).cpu()
    old, small = old[old[:, 0] >= 0], data.tasks[(data.tasks.ad >= data.old_ads) & teaches[data.tasks.ad]]
    columns = (small.ad, old[:, 0].long()), (small.context, old[:, 2:]), (small.label, old[:, 1].float())
    return Rows(*map(torch.cat, columns))


def _calibrated_loss(logits: Tensor, rows: Rows) -> float:
    """With a Gaussian effect of each ad integrated out, so that the luck of a few large ads does not decide."""
    for _ in range(3):
        logits = logits + rows.label.mean().logit() - logits.sigmoid().mean().logit()
    own = torch.zeros(int(rows.ad.max()) + 1)
    for _ in range(4):
        p = (logits + own[rows.ad]).sigmoid()
        descent, information = (rows.ad.bincount(each) for each in (rows.label - p, p * (1 - p)))
        own += ((descent - own / SPREAD_OF_ADS**2) / (information + SPREAD_OF_ADS**-2)).clamp(-1, 1)
    loss = binary_cross_entropy_with_logits(logits + own[rows.ad], rows.label, reduction="sum")
    return float(loss + (own / SPREAD_OF_ADS).square().sum() / 2)
