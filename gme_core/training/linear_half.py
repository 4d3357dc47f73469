"""Fits a `Wide` on given rows, with a variance for each field that is learned from them."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from gme_core.content import standardized
from gme_core.data import PADDING, Field, Layout, Rows, TrainingData, column_offsets
from gme_core.effects import Counts, Design, learned_variances, most_probable
from gme_core.recipe import Recipe
from gme_core.training.popularity import popularity
from gme_core.wide import Wide, pair_keys

MOST_DISTINCT_ROWS_TO_LEARN_ON = 150_000
FEWEST_USERS, MOST_PAIRED_VALUES = 1000, 200
FIRST_VARIANCE, LEAST_PAIR_VARIANCE = 0.05, 0.02
UNPENALIZED = 3.0  # the size of the intercept's and popularity's columns, which makes their prior wide


class LinearHalf(NamedTuple):
    wide: Wide
    own: Tensor  # [ads]: what each adds to it
    from_content: Tensor  # the part of that which its clicks have no say in


def fit_linear_half(data: TrainingData, recipe: Recipe, rows: Rows) -> LinearHalf:
    layout, ads = data.layout, data.ads
    base = float((data.clicks.sum() / data.impressions.sum()).logit())
    rows, shown, clicks = _distinct(rows, recipe.seed)
    user, columns = _user_and_partners(layout, torch.cat([ads.attributes[rows.ad], rows.context], 1))
    # With each user's rows and pairs side by side, a product reads its memory in order.
    users = rows.context[:, int(user) - ads.attributes.shape[1]] if columns else rows.ad
    order = users.argsort(stable=True)
    rows, sample = rows[order], order.argsort()[:MOST_DISTINCT_ROWS_TO_LEARN_ON].numpy()
    logit = base - np.log(data.negative_rate) * (rows.ad < data.old_ads).numpy()
    counts = Counts(logit, shown[order.numpy()], clicks[order.numpy()])

    codes = torch.cat([ads.attributes[rows.ad], rows.context], 1)
    pairs = [_pairs(codes, column_offsets(layout.attributes + layout.context), user, each) for each in columns]
    keys = [each for _, each in pairs]
    traits = UNPENALIZED * np.stack([np.ones(len(ads)), popularity(data, recipe).numpy()], 1)
    content = [sparse.csr_array(each.numpy()) for each in standardized(ads.content, layout.content)[2]]
    of_ads = [
        sparse.eye_array(len(ads)),
        sparse.csr_array(traits),
        *content,
        *_values(ads.attributes, layout.attributes),
    ]
    of_rows = [*_values(rows.context, layout.context), *(matrix for matrix, _ in pairs)]
    sizes = [each.shape[1] for each in (*of_ads, *of_rows)]
    nothing = sparse.csr_array((len(rows), 0))
    x = Design(rows.ad.numpy(), sparse.hstack(of_ads, format="csr"), sparse.hstack([nothing, *of_rows], format="csr"))
    del codes, pairs, of_rows
    variances, (own, (intercept, slope), *effects) = _solved(x, sizes, counts, sample, recipe.seed)

    from_content = sum((matrix @ effects.pop(0) for matrix in content), np.zeros(len(ads)))
    values = np.concatenate([np.zeros(0), *effects[: len(effects) - len(keys)]])
    kept = [at for at in range(-len(keys), 0) if variances[at] >= LEAST_PAIR_VARIANCE]
    table = torch.zeros(8 * sum(len(keys[at]) for at in kept) + 1)
    for at in kept:
        table.index_add_(0, keys[at] % len(table), _floats(effects[at]))
    paired = torch.cat([user[:0], *(columns[at] for at in kept)])
    wide = Wide(layout, _floats(values), table, user, paired, torch.zeros(()), _floats(base + UNPENALIZED * intercept))
    return LinearHalf(wide, _floats(own + traits[:, 1] * slope + from_content), _floats(from_content))


def _distinct(rows: Rows, seed: int) -> tuple[Rows, np.ndarray, np.ndarray]:
    """In the random order of their hashes, with the impressions and clicks of each."""
    salts = np.random.default_rng(seed).integers(2**63, size=1 + rows.context.shape[1])
    hashes = rows.ad.numpy() * salts[0] + rows.context.numpy() @ salts[1:]
    _, first, place = np.unique(hashes, return_index=True, return_inverse=True)
    return rows[torch.from_numpy(first)], np.bincount(place).astype(float), np.bincount(place, rows.label.numpy())


def _solved(
    x: Design, sizes: list[int], counts: Counts, sample: np.ndarray, seed: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The variance of each field, as the rows `sample` tell it, and its effects."""
    field, of_rows, described = np.repeat(np.arange(len(sizes)), sizes), x.of_rows[sample], x.of_ads.shape[1]
    held = np.unique(of_rows.indices)
    some = Design(x.ad[sample], x.of_ads, of_rows[:, held]), Counts(*(each[sample] for each in counts))
    their_field = np.concatenate([field[:described], field[described + held]])
    variances = learned_variances(*some, their_field, np.full(len(sizes), FIRST_VARIANCE), seed)
    effects, _ = most_probable(x, counts, variances[field], np.zeros(len(field)))
    return variances, np.split(effects, np.cumsum(sizes)[:-1])


def _floats(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _values(codes: Tensor, fields: tuple[Field, ...]) -> list[sparse.csr_array]:
    """For each field, [rows, its values]."""
    parts = zip(codes.split([field.width for field in fields], 1), fields, strict=True) if fields else ()
    return [_indicators(part[part != PADDING], part != PADDING, field.size) for part, field in parts]


def _pairs(codes: Tensor, offsets: Tensor, user: Tensor, columns: Tensor) -> tuple[sparse.csr_array, Tensor]:
    """[rows, pairs], and the pairs' keys."""
    keys, is_known = pair_keys(codes, offsets, user, columns)
    by_user = (codes[:, user].long() * MOST_PAIRED_VALUES + codes[:, columns])[is_known]
    distinct, index = by_user.unique(return_inverse=True)
    own = keys[:1, 0].repeat(max(len(distinct), 1)).scatter_(0, index, keys[is_known])
    return _indicators(index, is_known, len(own)), own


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
