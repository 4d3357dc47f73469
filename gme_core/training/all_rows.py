"""Fits the ranker's linear half on the rows of old and small ads alike, and finds how much to heed it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from gme_core.content import standardized
from gme_core.data import PADDING, Field, Layout, Rows, TrainingData, column_offsets
from gme_core.effects import Counts, Design, learned_variances, most_probable
from gme_core.ranker import BackboneRanker
from gme_core.recipe import Recipe
from gme_core.training.popularity import popularity, trend
from gme_core.training.tasks import Holdout, Tasks
from gme_core.wide import Wide, pair_keys

MOST_ROWS = 2_000_000  # a log with far more has enough for the network alone
MOST_DISTINCT_ROWS_TO_LEARN_ON = 150_000
ENOUGH_UNSEEN_CLICKS = 1000  # to fit on, and again to judge; further small ads teach the ranker
FEWEST_CLICKS = 100
FEWEST_USERS, MOST_PAIRED_VALUES = 1000, 200
FIRST_VARIANCE, LEAST_PAIR_VARIANCE = 0.05, 0.02
SHARES = (0.3, 0.5, 0.7, 0.9)
LEAST_GAIN = 2.0  # in nats


def widen(
    ranker: BackboneRanker, data: TrainingData, recipe: Recipe, holdout: Holdout, progress: Callable[[str], None]
) -> Holdout:
    """Changes the `ranker` if unseen ads are then predicted better. Returns the ads that it still has not seen."""
    if holdout.fit.rarer_outcome() < FEWEST_CLICKS:
        return holdout
    fit, judge = _enough(holdout.fit, data), _enough(holdout.judge, data)
    teaches = ~torch.isin(torch.arange(len(data.ads)), torch.cat([fit.ads, judge.ads]))
    rows, is_sampled = _rows(data, teaches)
    progress(f"linear half: fitting on {len(rows):,} rows")
    wide, own, expected = _fitted(data, recipe, rows, is_sampled)

    known, vectors = holdout.known, ranker.ad_vectors.cpu()
    level = popularity(data, recipe)[: len(known)][known]
    center = (vectors[known] - level[:, None] * trend(vectors[known], level)).mean(0)
    deep = fit.logits(ranker, center.expand(len(fit), -1))
    linear = wide(torch.cat([fit.attributes[fit.rows.ad], fit.rows.context], 1)) + expected[fit.ads][fit.rows.ad]
    losses = {share: _calibrated_loss(deep.lerp(linear, share), fit.rows.label) for share in (0, *SHARES)}
    share = min(SHARES, key=losses.__getitem__)
    if not losses[share] < losses[0] - LEAST_GAIN:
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


def _rows(data: TrainingData, teaches: Tensor) -> tuple[Rows, Tensor]:
    """Also which are from the shards, whose non-clicks may be sampled."""
    small = data.tasks[data.tasks.ad >= data.old_ads]
    parts = [small]
    for shard in data.shards:
        if sum(map(len, parts[1:])) < MOST_ROWS:
            parts.append(shard())
    rows = Rows(*map(torch.cat, zip(*((each.ad, each.context, each.label) for each in parts), strict=True)))
    rows = rows[teaches[rows.ad]]
    return rows, rows.ad < data.old_ads


def _fitted(data: TrainingData, recipe: Recipe, rows: Rows, is_sampled: Tensor) -> tuple[Wide, Tensor, Tensor]:
    """Also what each ad adds to it: with its own clicks, and from its content alone."""
    layout, ads, random = data.layout, data.ads, np.random.default_rng(recipe.seed)
    # Equal rows count once. They come out in the order of their hashes, which is a random one.
    salts = random.integers(2**63, size=1 + rows.context.shape[1])
    hashes = rows.ad.numpy() * salts[0] + rows.context.numpy() @ salts[1:]
    _, first, place = np.unique(hashes, return_index=True, return_inverse=True)
    shown, clicks = np.bincount(place).astype(float), np.bincount(place, rows.label.numpy())
    rows, base = rows[torch.from_numpy(first)], float(np.log(clicks.sum() / (shown - clicks).sum()))
    counts = Counts(
        base - np.log(data.negative_rate) * (is_sampled.numpy()[first] - is_sampled.numpy().mean()), shown, clicks
    )
    base += float(np.log(data.negative_rate) * is_sampled.numpy().mean())

    codes = torch.cat([ads.attributes[rows.ad], rows.context], 1)
    fields = layout.attributes + layout.context
    user, columns = _user_and_partners(layout, codes)
    pairs = [_pairs(codes, column_offsets(fields), user, each) for each in columns]
    attributes, context = _values(ads.attributes, layout.attributes), _values(rows.context, layout.context)
    traits = np.stack([np.ones(len(ads)), popularity(data, recipe).numpy()], 1) * 3  # so hardly penalized
    content = [sparse.csr_array(each.numpy()) for each in standardized(ads.content, layout.content)[2]]
    of_ads = [sparse.eye_array(len(ads)), sparse.csr_array(traits), *content, *attributes]
    of_rows = [*context, *(matrix for matrix, _ in pairs)]
    nothing = sparse.csr_array((len(rows), 0))
    x = Design(rows.ad.numpy(), sparse.hstack(of_ads, format="csr"), sparse.hstack([nothing, *of_rows], format="csr"))
    sizes = [each.shape[1] for each in (*of_ads, *of_rows)]
    field, some = np.repeat(np.arange(len(sizes)), sizes), slice(MOST_DISTINCT_ROWS_TO_LEARN_ON)
    sample = Design(x.ad[some], x.of_ads, x.of_rows[some]), Counts(*(each[some] for each in counts))
    variances = learned_variances(*sample, field, np.full(len(sizes), FIRST_VARIANCE), recipe.seed)
    found = np.split(most_probable(x, counts, variances[field], np.zeros(len(field)))[0], np.cumsum(sizes)[:-1])

    first_value, first_pair = 2 + len(content), len(sizes) - len(pairs)
    expected = sum((matrix @ effect for matrix, effect in zip(content, found[2:], strict=False)), np.zeros(len(ads)))
    own = found[0] + traits[:, 1] * found[1][1] + expected
    values = torch.tensor(np.concatenate([np.zeros(0), *found[first_value:first_pair]]), dtype=torch.float32)
    kept = [at for at in range(len(pairs)) if variances[first_pair + at] >= LEAST_PAIR_VARIANCE]
    table = torch.zeros(8 * sum(len(pairs[at][1]) for at in kept) + 1)
    for at in kept:
        table.index_add_(0, pairs[at][1] % len(table), torch.from_numpy(found[first_pair + at]).float())
    paired = torch.cat([user[:0], *(columns[at] for at in kept)])
    wide = Wide(layout, values, table, user, paired, torch.zeros(()), torch.tensor(base + 3 * found[1][0]).float())
    return wide, torch.from_numpy(own).float(), torch.from_numpy(expected).float()


def _values(codes: Tensor, fields: tuple[Field, ...]) -> list[sparse.csr_array]:
    """For each field, [rows, its values]."""
    parts = zip(codes.split([field.width for field in fields], 1), fields, strict=True) if fields else ()
    return [_indicators(part[part != PADDING], part != PADDING, field.size) for part, field in parts]


def _pairs(codes: Tensor, offsets: Tensor, user: Tensor, columns: Tensor) -> tuple[sparse.csr_array, Tensor]:
    """[rows, pairs], and the pairs' keys."""
    keys, is_known = pair_keys(codes, offsets, user, columns)
    distinct, index = keys[is_known].unique(return_inverse=True)
    return _indicators(index, is_known, max(len(distinct), 1)), distinct if len(distinct) else keys[:1, 0]


def _indicators(index: Tensor, is_held: Tensor, size: int) -> sparse.csr_array:
    cells = is_held.nonzero()[:, 0].int().numpy(), index.int().numpy()
    return sparse.csr_array((np.ones(len(index)), cells), shape=(len(is_held), size))


def _user_and_partners(layout: Layout, codes: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The column of the largest context field, and those of each coarse field that varies within its values."""
    fields = layout.attributes + layout.context
    columns = torch.arange(codes.shape[1]).split([field.width for field in fields]) if fields else ()
    singles = [at for at in range(len(layout.attributes), len(fields)) if fields[at].width == 1]
    largest = max(singles, key=lambda at: fields[at].size, default=None)
    if largest is None or fields[largest].size < FEWEST_USERS:
        return torch.zeros(1, dtype=torch.int64), []
    users = codes[:, columns[largest][0]].long()
    least = 1.1 * len(users.unique())
    return columns[largest], [
        own
        for own, field in zip(columns, fields, strict=True)
        if field.size <= MOST_PAIRED_VALUES and len((users * field.size + codes[:, own[0]]).unique()) > least
    ]


def _calibrated_loss(logits: Tensor, label: Tensor) -> float:
    for _ in range(3):
        logits = logits + label.mean().logit() - logits.sigmoid().mean().logit()
    return float(binary_cross_entropy_with_logits(logits, label, reduction="sum"))
