"""Guesses at what a sample's columns are, from their names and values. Values are texts, or arrays of texts."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from gme_pipeline.jobs.sources.times import COMPACT_DAY, HOUR, ISO_DAY
from gme_pipeline.jobs.sources.values import CLICKED, NOT_CLICKED

# Patterns for `first_named`, which matches them against names in lower case. In a tuple, the surest comes first.
AD_NAMES = (r"^ad_?id$", r"^(ad|adgroup|advert\w*|creative|banner|item|product|offer|listing)_?(id|key)?$", "ad_?id$")
TIME_NAMES = (r"^(ts|time|timestamp|time_stamp|event_time|datetime)$", r"time|date|hour|_at$|_ts$|^day$")
LABEL_NAMES = (r"^(is_|was_|has_)?(click|clicked|clk|label)$", r"^(?!no).*(click|clk|conver|label|target)")
EVENT_NAMES = (r"^(impression|event|imp|log|row)_?id$", r"^(id|uuid)$")
COUNT_NAMES = (r"^(n_|num_|total_)?(impressions|impr_?|imps|views|shown)$", r"^(count|n)$|impr.*(s|count)$")
WEIGHT_NAMES = (r"^(sample_?|sampling_?|row_?|instance_?|importance_?)?(weight|wt|wgt)$",)
SCORE_NAMES = (
    r"^(p|e|pred\w*|est\w*|expected)_?(ctr|cvr|click)$",
    r"^(ranker_|model_|ctr_|click_)?(score|prob\w*|pred\w*)$",
)
# In a log of totals, such columns follow from a row's impressions and clicks.
OUTCOMES = r"cost|spen[dt]|ctr|cp[acm]|revenue|conver|reach|click|impr|views"
# In a catalog, such columns are running totals of how the ad has done.
RESULTS = r"clicks|impressions|views|conversions|spen[dt]|revenue|(^|_)(ctr|cvr)(_|$)"
USER_NAMES = r"user|device|session|visitor|customer|^uid$"
CREATED_NAMES = (r"creat(ed|ion)|launch|start|upload",)
UPDATED_NAMES = (r"updat|modif|chang|edit", r"valid_from|effective|as_of|snapshot|export|synced")
VERSION_NAMES = (r"(^|_)(version|revision|rev|seq|sequence)(_(id|no|num|number))?$",)
# Whole numbers under such a name are amounts rather than codes. The last branch matches a plural, such as `likes`.
QUANTITY = r"price|cost|bid|budget|amount|count|score|rate|duration|weight|size$|(^|_)(n|num|cnt|total)(_|$)|[^su]s$"
MOST_LIST_VALUES = 8  # lists that are longer on average get this as their `max_values`
FEWEST_IN_VECTOR = 4
MOST_MATCHED_VALUES = 2000  # a pattern is tried on this many of a column's values
NUMBER = r"[-+]?\d[\d., ]*([eE][-+]?\d+)?"
# By the pattern of a column's values, the `format` that reads them. ISO times need none.
TIME_FORMATS = {
    rf"{ISO_DAY}(\D.*)?": None,
    COMPACT_DAY + HOUR: "yyyyMMddHH",
    COMPACT_DAY: "yyyyMMdd",
    r"[0-3]\d[01]\d[0-3]\d[0-2]\d": "yyMMddHH",
    r"(9|1\d)\d{8}(\.\d+)?": "epoch_seconds",
    r"(9|1\d)\d{11}": "epoch_millis",
}
# A date such as `5/3/2024 1:30:00 PM`, whose day and month may stand in either order.
DAY_AND_MONTH = r"(\d\d?)([./-])(\d\d?)\2\d{4}( \d\d?:\d\d)?(:\d\d)?( [AP]M)?"


def first_named(columns: Iterable[str], patterns: Iterable[str]) -> str | None:
    """Return the first column whose name matches a pattern, trying the patterns in order."""
    normalized = {name: re.sub(r"\W+", "_", name.strip().lower()) for name in columns}
    return next((name for pattern in patterns for name in normalized if re.search(pattern, normalized[name])), None)


def mostly(values: pd.Series, pattern: str, share: float = 0.95) -> bool:
    """Tell whether at least this share of the first non-null values match the pattern."""
    texts = values.dropna().head(MOST_MATCHED_VALUES).astype(str).str.strip()
    return len(texts) > 0 and texts.str.fullmatch(pattern, case=False).mean() >= share


def is_time(values: pd.Series) -> bool:
    return any(mostly(values, pattern) for pattern in (*TIME_FORMATS, DAY_AND_MONTH))


def time_formats(values: pd.Series) -> list[str | None]:
    """Return the time formats that fit the values. None stands for ISO, which needs no setting."""
    for pattern, format in TIME_FORMATS.items():
        if mostly(values, pattern):
            return [format]
    parts = values.dropna().astype(str).str.strip().str.extract(f"^{DAY_AND_MONTH}$").dropna(subset=[0])
    if parts.empty:
        return []
    _, mark, _, hours_and_minutes, seconds, am_pm = parts.iloc[0].fillna("")
    clock = ""
    if hours_and_minutes:
        clock += " h:mm" if am_pm else " H:mm"
    if seconds:
        clock += ":ss"
    if am_pm:
        clock += " a"
    # An order of day and month fits unless it would give a month above 12.
    months_by_order = {f"d{mark}M": parts[2], f"M{mark}d": parts[0]}
    return [f"{order}{mark}yyyy{clock}" for order, months in months_by_order.items() if months.astype(int).max() <= 12]


def is_binary(values: pd.Series) -> bool:
    return mostly(values, f"{CLICKED}|{NOT_CLICKED}")


def is_id(name: str) -> bool:
    """Tell whether a column is named like an ID, such as `id`, `ad_key` or `userId`, but not `paid`."""
    return bool(re.search(r"(?i:(^|[\W_])(id|key|uid))$|[a-z](ID|Id)$", name.strip()))


def are_totals(impressions: pd.Series, clicks: pd.Series) -> bool:
    """Tell whether the two columns could be aggregated counts of impressions and of their clicks."""
    shown = as_count(impressions)
    clicked = as_count(clicks)
    return bool(shown.max() > 1 and clicked.notna().any() and clicked.sum() < shown.sum())


def as_label(values: pd.Series) -> pd.Series:
    return values.fillna("").str.strip().str.fullmatch(CLICKED, case=False).astype(int)


def as_count(values: pd.Series) -> pd.Series:
    """Parse numbers in which a comma, a period or a space may separate the thousands."""
    return pd.to_numeric(values.str.replace(r"[,. ](?=\d{3})", "", regex=True), errors="coerce")


def as_number(values: pd.Series) -> pd.Series:
    """Parse numbers in which a comma is the decimal mark, if they have one."""
    return pd.to_numeric(values.str.replace(",", "."), errors="coerce")


def feature_type(name: str, values: pd.Series) -> str:
    """Return the `type` of feature that suits the column: vector, list, number, text or category.

    Whole numbers are taken for codes, and so for a category, unless they are many and look like amounts.
    """
    present = values.dropna()
    if lists_in(present) is not None:
        return "vector" if _is_vector(present) else "list"
    if mostly(present, f"{NUMBER}|null|na|nan") and not is_id(name):
        has_fractions = mostly(present, r".*[.,]\d*[1-9].*", share=0.02)
        is_quantity = first_named([name], [QUANTITY]) or _is_long_tailed(as_number(present))
        return "number" if has_fractions or (is_quantity and present.nunique() > 20) else "category"
    has_several_words = mostly(present, r".*\w\s+\w.*", share=0.5)
    return "text" if has_several_words and present.nunique() > 30 else "category"


def separator_in(values: pd.Series) -> str:
    """Return `|`, the default separator of lists, if some values hold one or are in brackets, and otherwise a comma."""
    return "|" if mostly(values, r".*\|.*|\[.*\]", share=0.05) else ","


def lists_in(values: pd.Series) -> pd.Series | None:
    """Return each row's items if the column holds lists, and otherwise None."""
    present = values.dropna().head(MOST_MATCHED_VALUES)
    if present.map(lambda cell: isinstance(cell, np.ndarray)).any():
        return present
    if separator_in(present) == "|" or _are_comma_lists(present):
        return present.str.findall(r"[^\s,|\[\]][^,|\[\]]*")  # what stands between commas, bars and brackets
    return None


def _are_comma_lists(present: pd.Series) -> bool:
    """Tell whether the commas separate items, rather than decimals or thousands.

    `20,43` is a list if it stands beside `12,54,60`, or if its parts also occur alone, as decimals do not.
    """
    are_joined_words = mostly(present, r"\w[\w-]*(,\w[\w-]*)*")
    if not are_joined_words or not mostly(present, ".*,.*", share=0.02):
        return False
    could_be_numbers = mostly(present, r"\d+(,\d+)?|\d{1,3}(,\d{3})+")
    has_longer_lists = mostly(present, r"\d+(,\d\d?){2,}", share=0.001)
    if not could_be_numbers or has_longer_lists:
        return True
    pieces = present.str.partition(",")
    before_comma = pieces[0]
    after_comma = pieces[2]
    tails = after_comma[after_comma != ""]
    alone = before_comma[after_comma == ""]
    # A tail with a leading zero, as in `3,05`, is a decimal.
    return bool(len(alone) > len(tails) and tails.isin(alone).mean() > 0.8 and not tails.str.startswith("0").any())


def _is_vector(present: pd.Series) -> bool:
    """Tell whether the lists all have one length and hold only numbers, a good part of them with decimals."""

    def items_of(value: str | np.ndarray) -> list[str]:
        return re.findall(r"[^\s,;|\[\]']+", " ".join(map(str, np.atleast_1d(value))))

    items = present.head(200).map(items_of)
    numbers = items.explode()
    has_one_length = items.map(len).nunique() == 1 and len(items.iloc[0]) >= FEWEST_IN_VECTOR
    return (
        has_one_length
        and mostly(numbers, r"[-+]?[\d.]+(e[-+]?\d+)?", share=1)
        and mostly(numbers, r".*\..*", share=0.2)
    )


def _is_long_tailed(numbers: pd.Series) -> bool:
    """Tell whether small values are far commoner than large ones, as with counts and unlike codes."""
    has_far_outlier = numbers.max() > 10 * (numbers.median() + 1)
    if not has_far_outlier:
        return False
    values_and_counts = numbers.value_counts().sort_index().reset_index()
    rank_correlation = values_and_counts.corr("spearman").iloc[0, 1]
    return bool(rank_correlation < -0.6)


def version_column(table: pd.DataFrame, key: str) -> str | None:
    """Return the column that orders the rows of one ID. Where no ID repeats, a number is left to be a feature."""
    others = [name for name in table if name != key]
    if updated := first_named((name for name in others if is_time(table[name])), UPDATED_NAMES):
        return updated
    if table[key].dropna().is_unique:
        return None
    return first_named((name for name in others if mostly(table[name], r"\d+")), VERSION_NAMES + UPDATED_NAMES)


def joining_column(table: pd.DataFrame, ids: pd.Series, may_repeat: bool = False) -> str | None:
    """Return the table's column that holds most of these IDs, with a preference for one that is named like theirs.

    Its values must be mostly distinct. With `may_repeat`, a column that is named like an ID is exempt from that, since
    a catalog may have a row for each version of an ad.
    """
    wanted = {*ids.dropna()}
    candidates = [name for name in table if table[name].astype(str).nunique() > len(table) / 2]
    candidates += [name for name in table if may_repeat and (is_id(name) or name.casefold() == ids.name.casefold())]
    shares = {name: len(wanted & {*table[name].astype(str)}) / max(len(wanted), 1) for name in candidates}
    # The same name counts as much as holding half of the IDs, since the table may be only a sample.
    scores = {name: share + 0.5 * (name.casefold() == ids.name.casefold()) for name, share in shares.items()}
    best = max(scores, key=scores.__getitem__, default=None)
    return best if best and scores[best] else None


def describes_ad(values: pd.Series, ad: pd.Series) -> bool:
    """Tell whether each ad keeps its value, and not merely because nearly all rows have the same one."""
    texts = values.astype(str)
    commonest_counts = texts.groupby([ad, texts]).size().groupby(level=0).max()  # one for each ad
    repeats = len(texts) - len(commonest_counts)  # the rows beyond each ad's first
    deviating = len(texts) - commonest_counts.sum()  # the rows without their ad's commonest value
    # If the values had nothing to do with the ad, about as many would deviate as lack the commonest value of all.
    deviating_by_chance = repeats * (1 - texts.value_counts(normalize=True).iloc[0])
    return bool(repeats > len(commonest_counts) and deviating < 0.02 * deviating_by_chance)


def threshold_for(impressions: np.ndarray) -> int:
    """Return a round `split.threshold` that makes about the most shown third of the ads old.

    It is from 50 to 1,000 impressions, but lower if under a twentieth of the ads would be old. At least one ad is.
    """
    top_third_from = int(np.quantile(impressions, 2 / 3))
    lowest = min(50, int(np.quantile(impressions, 0.95)) - 1)
    threshold = int(np.clip(top_third_from, max(lowest, 0), 1000))
    unit = 10 ** (len(str(threshold)) - 1)
    rounded = threshold // unit * unit  # down to one significant digit
    return min(rounded, int(impressions.max()) - 1)
