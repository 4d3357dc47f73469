"""What a sample's columns probably are, going by their names and values. Cells are texts, or arrays of them."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd

from gme_pipeline.jobs.sources.values import CLICKED, COMPACT_DAY, HOUR, ISO_DAY, NOT_CLICKED

AD_NAMES = (r"^ad_?id$", r"^(ad|adgroup|advert\w*|creative|banner|item|product|offer|listing)_?(id|key)?$", "ad_?id$")
TIME_NAMES = (r"^(ts|time|timestamp|time_stamp|event_time|datetime)$", r"time|date|hour|_at$|_ts$|^day$")
LABEL_NAMES = (r"^(is_|was_|has_)?(click|clicked|clk|label)$", r"^(?!no).*(click|clk|conver|label|target)")
EVENT_NAMES = (r"^(impression|event|imp|log|row)_?id$", r"^(id|uuid)$")
CREATED_NAMES = (r"creat(ed|ion)|launch|start",)
QUANTITY = r"price|cost|bid|budget|amount|count|score|rate|duration|weight|size$"
NUMBER = r"[-+]?\d[\d., ]*([eE][-+]?\d+)?"
TIME_FORMATS = {
    rf"{ISO_DAY}(\D.*)?": None,
    COMPACT_DAY + HOUR: "yyyyMMddHH",
    COMPACT_DAY: "yyyyMMdd",
    r"[0-3]\d[01]\d[0-3]\d[0-2]\d": "yyMMddHH",
    r"(9|1\d)\d{8}(\.\d+)?": "epoch_seconds",
    r"(9|1\d)\d{11}": "epoch_millis",
}
DAY_AND_MONTH = r"(\d\d?)([./-])(\d\d?)\2\d{4}( \d\d?:\d\d)?(:\d\d)?( [AP]M)?"


def first_named(columns: Iterable[str], patterns: Iterable[str]) -> str | None:
    plain = {name: re.sub(r"\W+", "_", name.strip().lower()) for name in columns}
    return next((name for pattern in patterns for name in plain if re.search(pattern, plain[name])), None)


def mostly(values: pd.Series, pattern: str, share: float = 0.95) -> bool:
    texts = values.dropna().head(2000).astype(str).str.strip()
    return len(texts) > 0 and texts.str.fullmatch(pattern, case=False).mean() >= share


def is_time(values: pd.Series) -> bool:
    return any(mostly(values, pattern) for pattern in (*TIME_FORMATS, DAY_AND_MONTH))


def time_formats(values: pd.Series) -> list[str | None]:
    """The formats that fit. None stands for ISO, which needs no setting."""
    for pattern, format in TIME_FORMATS.items():
        if mostly(values, pattern):
            return [format]
    parts = values.dropna().astype(str).str.strip().str.extract(f"^{DAY_AND_MONTH}$").dropna(subset=[0])
    if parts.empty:
        return []
    _, mark, _, minutes, seconds, half = parts.iloc[0].fillna("")
    clock = (" h:mm" if half else " H:mm") * bool(minutes) + ":ss" * bool(seconds) + " a" * bool(half)
    orders = {f"d{mark}M": parts[2], f"M{mark}d": parts[0]}
    return [f"{order}{mark}yyyy{clock}" for order, month in orders.items() if month.astype(int).max() <= 12]


def is_binary(values: pd.Series) -> bool:
    return mostly(values, f"{CLICKED}|{NOT_CLICKED}")


def as_label(values: pd.Series) -> pd.Series:
    return values.fillna("").str.strip().str.fullmatch(CLICKED, case=False).astype(int)


def as_number(values: pd.Series) -> pd.Series:
    return pd.to_numeric(values.str.replace(",", "."), errors="coerce")


def feature_type(name: str, values: pd.Series) -> str:
    present = values.dropna()
    if present.map(lambda cell: isinstance(cell, np.ndarray)).any() or mostly(present, r".*\|.*|\[.*\]", 0.05):
        return "list"
    if mostly(present, f"{NUMBER}|null|na|nan") and not first_named([name], [r"(^|_)id$"]):
        has_fractions = mostly(present, r".*[.,]\d*[1-9].*", 0.02)
        return "number" if has_fractions or (first_named([name], [QUANTITY]) and present.nunique() > 20) else "category"
    return "text" if mostly(present, r".*\w\s+\w.*", 0.5) and present.nunique() > 30 else "category"


def joining_column(table: pd.DataFrame, ids: pd.Series) -> str | None:
    """The column of a catalog that holds the most of these IDs; of equals, the one named like them."""
    wanted = {*ids.dropna()}
    keys = [name for name in table if table[name].astype(str).nunique() > len(table) / 2]
    shares = {name: len(wanted & {*table[name].astype(str)}) / max(len(wanted), 1) for name in keys}
    best = max(keys, key=lambda name: shares[name] + (name.casefold() == ids.name.casefold()), default=None)
    return best if best and (shares[best] or best.casefold() == ids.name.casefold()) else None


def describes_ad(values: pd.Series, ad: pd.Series) -> bool:
    """Whether ads keep their value, and not merely because nearly all rows have the same one."""
    texts = values.astype(str)
    usual = texts.groupby([ad, texts]).size().groupby(level=0).max()
    repeats = len(texts) - len(usual)
    deviating, by_chance = len(texts) - usual.sum(), repeats * (1 - texts.value_counts(normalize=True).iloc[0])
    return bool(repeats > len(usual) and deviating < 0.02 * by_chance)


def threshold_for(impressions: np.ndarray) -> int:
    """A round number that leaves the most shown third of the ads old, within what an ID vector needs."""
    third = int(np.quantile(impressions, 2 / 3))
    lowest = min(50, int(np.quantile(impressions, 0.95)) - 1)
    value = int(np.clip(third, max(lowest, 0), 1000))
    unit = 10 ** (len(str(value)) - 1)
    return min(value // unit * unit, int(impressions.max()) - 1)
