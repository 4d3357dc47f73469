"""Columns that would harm a model as features."""

import pandas as pd

from gme_pipeline.jobs.cli.onboarding import guesses

FEWEST_ROWS = 100
FEWEST_OF_EACH_LABEL = 5
GIVEAWAY_AUC = 0.97
FEWEST_SET_ROWS = 10
SET_ROWS_CLICKED = 0.95  # below 1, since a label may have been lost


def catalog_leak(name: str) -> str | None:
    """Return why a catalog column of this name would leak the label, or None.

    A catalog is exported after the impressions that it describes, so a running total in it has counted them.
    """
    if guesses.first_named([name], [guesses.RESULTS]):
        return "seems to count the ad's results, which a replay of past days would know too early"
    return None


def feature_flaw(values: pd.Series, label: pd.Series | None, is_number: bool) -> str | None:
    """Return why the column would harm a model, or None. `values` are texts or numbers, with nulls if missing."""
    present = values.count()
    if not is_number and present >= FEWEST_ROWS and values.nunique() > 0.98 * present > len(values) / 2:
        return "is unique to nearly every row, so nothing can be learned from it"
    if label is None:
        return None
    buckets = values.rank(pct=True, method="min").mul(50).round() if is_number else values
    if _leaks_label(buckets, label):
        return "gives the label away; it is probably not known when the ad is ranked"
    if _is_set_by_clicks(values, label):
        return "is set only on clicked rows, so it is probably not known when the ad is ranked"
    return None


def _is_set_by_clicks(values: pd.Series, label: pd.Series) -> bool:
    """Tell whether rows without a click all have one value, as with a watch time, and enough clicked rows another."""
    codes = pd.Series(values.factorize(use_na_sentinel=False)[0], values.index)
    if label.all():
        return False
    unset_code = codes[label == 0].mode()[0]
    clicks = label[codes != unset_code]
    is_beyond_chance = label.mean() ** clicks.sum() < 1e-4
    return bool(len(clicks) >= FEWEST_SET_ROWS and clicks.mean() >= SET_ROWS_CLICKED and is_beyond_chance)


def _leaks_label(values: pd.Series, label: pd.Series) -> bool:
    """Tell whether each value's click rate on half of the rows all but predicts the other half's labels."""
    from sklearn.metrics import roc_auc_score  # imported late, so that it loads while Spark starts

    codes = pd.Series(values.factorize(use_na_sentinel=False)[0], values.index)
    train_labels = label.iloc[::2]
    test_labels = label.iloc[1::2]
    if min(test_labels.sum(), (1 - test_labels).sum()) < FEWEST_OF_EACH_LABEL:
        return False
    click_rates = train_labels.groupby(codes.iloc[::2]).mean()
    predicted = codes.iloc[1::2].map(click_rates).fillna(train_labels.mean())
    return bool(roc_auc_score(test_labels, predicted) > GIVEAWAY_AUC)
