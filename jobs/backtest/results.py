"""Each method's metrics, overall and by slice, and how they differ from the pipeline's on the same ads.

A slice is here a subset of the impressions, such as those of ads that are under two hours old.
"""

from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gme_core.metrics import METRIC_NAMES, bootstrap, resample_scorer, scores
from gme_pipeline.jobs.backtest.baselines.keys import flatten_lists
from gme_pipeline.jobs.backtest.baselines.suite import TREES, WITH_FEATURES
from gme_pipeline.jobs.backtest.comparison import WITH_OFFSET, Period
from gme_pipeline.jobs.backtest.replay import OURS
from gme_pipeline.schemas.sources import LOGGED

# For each method that uses the pipeline's help, the same method without it.
BASELINE_OF = {WITH_OFFSET: LOGGED, WITH_FEATURES: TREES}
MOST_ROWS = 2_000_000  # beyond this, a uniform sample is measured
# A metric, its `difference` from the pipeline's, and its `change` from that of the same method without the pipeline's
# help. Each is followed by the ends of its 95% interval.
COLUMNS = (
    *("value", "low", "high"),
    *("difference", "difference_low", "difference_high"),
    *("change", "change_low", "change_high"),
)
MOST_VALUES = 8  # a feature is sliced by this many of its commonest values
AGE = "ad's age"
IMPRESSIONS = "ad's impressions"
# The slices by those two, each with the most hours or impressions that it includes.
AGES = {
    "not shown yet": 0,
    "under 2 hours": 2,
    "2 to 6 hours": 6,
    "6 to 24 hours": 24,
    "1 to 7 days": 168,
    "older": np.inf,
}
COUNTS = {"0": 0, "1-19": 19, "20-50": 50, "51-99": 99, "100-999": 999, "1000+": np.inf}


class Sample:
    """The evaluated rows with every method's predictions. The sample is halved whenever it grows too large."""

    def __init__(self, features: list[str]) -> None:
        self.features = features  # those to slice by
        self.share = 1.0  # the share of the rows that is kept
        self.count = 0
        self.unscored = 0  # the rows that are left out because they lack the logged score of the user's ranker
        self.parts: list[pa.Table] = []

    def add(self, period: Period) -> None:
        rows = period.rows.select(["ad_id", "label", "draw"])
        columns = {AGE: period.age_hours, IMPRESSIONS: period.impressions}
        # The prefixes tell a feature's column from a method's, whatever their names are.
        columns |= {f"by {name}": period.rows[name] for name in self.features}
        columns |= {f"of {method}": probability for method, probability in period.probabilities.items()}
        for name, values in columns.items():
            rows = rows.append_column(name, [values] if isinstance(values, np.ndarray) else values)
        if LOGGED in period.probabilities:  # every method is evaluated on the same rows
            has_score = ~np.isnan(period.probabilities[LOGGED])
            self.unscored += int((~has_score).sum())
            rows = rows.filter(has_score)
        self.parts.append(self._downsample(rows))
        self.count += len(self.parts[-1])
        while self.count > MOST_ROWS:
            self.share /= 2
            self.parts = [self._downsample(part) for part in self.parts]
            self.count = sum(map(len, self.parts))

    def results(self) -> pd.DataFrame:
        """Return one row for each slice, method and metric."""
        rows = pa.concat_tables(self.parts)
        methods = {
            name.removeprefix("of "): rows[name].to_numpy() for name in rows.column_names if name.startswith("of ")
        }
        ad = rows["ad_id"].combine_chunks().dictionary_encode().indices.to_numpy()
        label = rows["label"].to_numpy()
        records = []
        for by, name, in_slice in self._slices(rows):
            if not in_slice.any():
                continue
            probabilities = {method: probability[in_slice] for method, probability in methods.items()}
            for record in _metric_records(label[in_slice], ad[in_slice], probabilities):
                records.append({"by": by, "slice": name, **record})
        return pd.DataFrame(records)

    def _downsample(self, rows: pa.Table) -> pa.Table:
        """Keep `share` of the rows, by the low 32 bits of their draws. A smaller share keeps a subset of them."""
        return rows.filter(pc.bit_wise_and(pc.field("draw"), 2**32 - 1) < int(self.share * 2**32))

    def _slices(self, rows: pa.Table) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield what each slice is cut by, its name, and the mask of its rows."""
        yield "all", "all", np.ones(len(rows), bool)
        for by, upper_bounds in ((AGE, AGES), (IMPRESSIONS, COUNTS)):
            bucket = np.searchsorted([*upper_bounds.values()], rows[by].to_numpy())
            for index, name in enumerate(upper_bounds):
                yield by, name, bucket == index
        for name in self.features:
            row_of_value, column = flatten_lists(rows[f"by {name}"])
            values = column.to_pandas()
            if values.dtype.kind == "f" and values.nunique() > MOST_VALUES:  # a number is sliced by its quartiles
                values = pd.qcut(values, 4, duplicates="drop")
            for value in values.value_counts().index[:MOST_VALUES]:
                rows_with_value = row_of_value[(values == value).to_numpy()]
                yield name, str(value), np.bincount(rows_with_value, minlength=len(rows)) > 0


def _metric_records(label: np.ndarray, ad: np.ndarray, methods: dict[str, np.ndarray]) -> Iterator[dict]:
    """Yield the `COLUMNS` for each method and metric, given each method's probabilities.

    The same bootstrap resamples of ads serve every method, so differences are paired.
    """
    ads, ad = np.unique(ad, return_inverse=True)
    method_names = [*methods]
    ours = method_names.index(OURS)
    without_us = [method_names.index(BASELINE_OF.get(name, name)) for name in method_names]
    scorers = [resample_scorer(label, probability, ad) for probability in methods.values()]

    def with_differences(metrics: np.ndarray) -> np.ndarray:
        """Turn [method, metric] into [method, metric, 3], with the value, the difference and the change."""
        return np.stack([metrics, metrics - metrics[ours], metrics - metrics[without_us]], axis=2)

    def resampled_values(times_sampled: np.ndarray) -> tuple:
        metrics = np.array([scorer(times_sampled) for scorer in scorers])
        return tuple(with_differences(metrics).flat)

    measured = [asdict(scores(label, probability)) for probability in methods.values()]
    values = with_differences(
        np.array([[by_metric[metric] for metric in METRIC_NAMES] for by_metric in measured], float)
    )
    intervals = [ends or (np.nan, np.nan) for ends in bootstrap(resampled_values, len(ads))]
    bounds = np.reshape(intervals, (*values.shape, 2))
    size = {"ads": len(ads), "impressions": len(label), "clicks": int(label.sum())}
    for method, metric in np.ndindex(len(method_names), len(METRIC_NAMES)):
        estimates = np.column_stack([values[method, metric], bounds[method, metric]])  # 3 by 3, as `COLUMNS` is written
        if method_names[method] not in BASELINE_OF:
            estimates[-1] = np.nan  # a method that takes no help has no change
        yield {
            "method": method_names[method],
            "metric": METRIC_NAMES[metric],
            **dict(zip(COLUMNS, estimates.flat, strict=True)),
            **size,
        }
