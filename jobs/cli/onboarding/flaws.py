"""Columns that would harm a model as features."""

import pandas as pd

from gme_pipeline.jobs.cli.onboarding import guesses

# A column counts as unique if it has at least so many values, and more than this share of them are distinct.
FEWEST_ROWS = 100
UNIQUE_SHARE = 0.98
# A column leaks the label if it alone has a higher AUC, on a test set with at least so many clicks and non-clicks.
GIVEAWAY_AUC = 0.97
FEWEST_OF_EACH_LABEL = 5
NUMBER_BUCKETS = 50  # for that test, numbers are put in quantile buckets
# A row is "set" if its value is not the commonest among the non-clicks. A column is set by clicks if it has at least
# so many set rows, and this share of them is clicked.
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
    is_mostly_present = UNIQUE_SHARE * present > len(values) / 2
    if not is_number and present >= FEWEST_ROWS and is_mostly_present and values.nunique() > UNIQUE_SHARE * present:
        return "is unique to nearly every row, so nothing can be learned from it"
    if label is None:
        return None
    buckets = values.rank(pct=True, method="min").mul(NUMBER_BUCKETS).round() if is_number else values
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
    set_labels = label[codes != unset_code]
    chance = label.mean() ** set_labels.sum()  # that so many random rows would all be clicked
    return bool(len(set_labels) >= FEWEST_SET_ROWS and set_labels.mean() >= SET_ROWS_CLICKED and chance < 1e-4)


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
