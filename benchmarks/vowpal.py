"""Vowpal Wabbit's FTRL as a baseline, on the same fields as the pipeline. `quality.py` runs it.

Like every method, it predicts an hour before it sees that hour's labels.
Its learning rate and its crosses are chosen on the five days before the judged ones.
"""

import itertools
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
from scipy.special import expit

from gme_core.metrics import row_losses
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.sources import Features

LEARNING_RATES = (0.01, 0.03, 0.1, 0.3)
# The namespaces are i for the ad's ID, a for its attributes, u for the user's ID and c for the rest of the context.
CROSSES = ((), ("ua",), ("ua", "uc"), ("ua", "uc", "ic"))
VALIDATION = pd.Timedelta(days=5)
NUMBER_BUCKETS = 10


def vowpal_predictions(settings: Settings, first: str, hourly: bool, folder: Path) -> pd.DataFrame:
    """Return the log's rows from the day `first` on, with their probabilities. Unless `hourly`, it learns none."""
    log = pd.read_parquet(settings.impressions.path).sort_values("time", kind="stable", ignore_index=True)
    label = log[settings.impressions.label.column].to_numpy().astype(int)
    features = _features_of(settings, log)
    start = pd.Timestamp(first, tz=log.time.dt.tz)
    is_predicted = (log.time >= start - VALIDATION).to_numpy()
    is_learned = (log.time < start).to_numpy() | hourly
    hour = log.time.dt.floor("h")
    # A line without a label is only predicted. An hour's such lines come before its labelled ones.
    questions = pd.DataFrame({"hour": hour, "is_label": False, "line": features})[is_predicted]
    lessons = pd.DataFrame({"hour": hour, "is_label": True, "line": np.where(label, "1 ", "-1 ") + features})
    lines = pd.concat([questions, lessons[is_learned]]).sort_values(["hour", "is_label"], kind="stable")
    data = folder / "rows.vw"
    data.write_text("\n".join(lines.line) + "\n")

    def predict(rate: float, crosses: tuple[str, ...]) -> np.ndarray:
        output = folder / "logits.txt"
        options = f"--quiet -c --ftrl --ftrl_alpha {rate} --loss_function logistic -b 24".split()
        options += [f"--quadratic={cross}" for cross in crosses]
        subprocess.run([sys.executable, "-m", "vowpalwabbit", "-d", data, "-p", output, *options], check=True)
        return expit(pd.read_csv(output, header=None)[0].to_numpy()[~lines.is_label])

    is_judged = (log.time >= start).to_numpy()[is_predicted]
    runs = (predict(*choice) for choice in itertools.product(LEARNING_RATES, CROSSES if settings.users else [()]))
    best = min(runs, key=lambda found: row_losses(label[is_predicted][~is_judged], found[~is_judged]).mean())
    ad_id = log[settings.impressions.ad_id].astype(str)
    rows = pd.DataFrame({"ad_id": ad_id, "event_time": pd.to_datetime(log.time, utc=True), "label": label})
    return rows[log.time >= start].assign(**{"vowpal-wabbit": best[is_judged]})


def _features_of(settings: Settings, log: pd.DataFrame) -> pd.Series:
    """Return each row's line of features."""
    ad_id = settings.impressions.ad_id
    ads = pd.read_parquet(settings.ads.path).set_index(ad_id)
    line = "|i " + log[ad_id].astype(str) + " |a " + log[ad_id].map(_tokens(ads, settings.ads.attributes)).fillna("")
    context = dict(settings.impressions.features)
    if users := settings.users:
        del context[users.id]
        described = _tokens(pd.read_parquet(users.path).set_index(users.id), users.features)
        line += " |u " + log[users.id].astype(str) + " |c " + log[users.id].map(described).fillna("")
    return line + " |c " + _tokens(log, context) if context else line


def _tokens(rows: pd.DataFrame, features: Features) -> pd.Series:
    tokens = pd.Series("", rows.index)
    for name, feature in features.items():
        cells = rows[name]
        if feature.type == "number":
            cells = pd.qcut(cells, NUMBER_BUCKETS, labels=False, duplicates="drop")
        texts = cells.astype("string").fillna("")
        if feature.type == "text":
            values = [re.findall(r"\w+", text.lower()) for text in texts]
        else:
            values = [text.split(feature.separator) if feature.type == "list" else [text] for text in texts]
        tokens += ["".join(f" {name}={quote(value)}:{len(row) ** -0.5:.3g}" for value in row) for row in values]
        if feature.type in ("text", "list"):
            tokens += [f" whole_{name}={quote(text)}" for text in texts]
    return tokens
