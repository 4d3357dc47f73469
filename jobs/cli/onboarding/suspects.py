"""Columns that would harm a model as features."""

import pandas as pd

from gme_pipeline.jobs.cli.onboarding import guesses

FEWEST_ROWS = 100
FEWEST_OF_EACH_LABEL = 5
GIVEAWAY_AUC = 0.97
FEWEST_SET_ROWS = 10
SET_ROWS_CLICKED = 0.95  # below 1, since a label may have been lost


def catalog_suspicion(name: str) -> str | None:
    """A catalog is exported after the impressions that it describes, so a running total in it has counted them."""
    if guesses.first_named([name], [guesses.RESULTS]):
        return "seems to count the ad's results, which a replay of past days would know too early"
    return None


def suspicion(values: pd.Series, label: pd.Series | None, is_number: bool) -> str | None:
    """`values` are texts or numbers, with nulls for missing ones."""
    if not is_number and values.count() >= FEWEST_ROWS and values.nunique() > 0.98 * values.count() > len(values) / 2:
        return "is unique to nearly every row, so nothing can be learned from it"
    if label is None:
        return None
    if _gives_away(values.rank(pct=True, method="min").mul(50).round() if is_number else values, label):
        return "gives the label away; it is probably not known when the ad is ranked"
    if _is_set_by_clicks(values, label):
        return "is set only on clicked rows, so it is probably not known when the ad is ranked"
    return None


def _is_set_by_clicks(values: pd.Series, label: pd.Series) -> bool:
    """Tell whether rows without a click all have one value, as with a watch time, and enough clicked rows another."""
    codes = pd.Series(values.factorize(use_na_sentinel=False)[0], values.index)
    if label.all():
        return False
    clicks = label[codes != codes[label == 0].mode()[0]]
    is_beyond_chance = label.mean() ** clicks.sum() < 1e-4
    return bool(len(clicks) >= FEWEST_SET_ROWS and clicks.mean() >= SET_ROWS_CLICKED and is_beyond_chance)


def _gives_away(values: pd.Series, label: pd.Series) -> bool:
    """Whether each value's click rate on half of the rows all but predicts the other half."""
    from sklearn.metrics import roc_auc_score  # which loads while Spark starts

    codes = pd.Series(values.factorize(use_na_sentinel=False)[0], values.index)
    seen, judged = label.iloc[::2], label.iloc[1::2]
    if min(judged.sum(), (1 - judged).sum()) < FEWEST_OF_EACH_LABEL:
        return False
    predicted = codes.iloc[1::2].map(seen.groupby(codes.iloc[::2]).mean()).fillna(seen.mean())
    return bool(roc_auc_score(judged, predicted) > GIVEAWAY_AUC)
