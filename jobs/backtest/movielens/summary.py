"""Results as a Markdown table and as a plot: the mean over seeds, and their standard deviation."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gme_core.metrics import METRIC_NAMES
from gme_pipeline.jobs.backtest.movielens.studies import Study


def by_phase(results: pd.DataFrame) -> str:
    """Return a table with a row for each trial and round of warm-up.

    A recipe that chose different generators for different seeds is one row, which names them all.
    """
    run_columns = ["recipe", "backbone", "warm_rows"]
    has_one_generator = results.groupby([*run_columns, "seed"])["generator"].transform("size") == 1
    generator_names = results.groupby(run_columns)["generator"].transform(lambda names: " / ".join(names.unique()))
    named = results.assign(generator=generator_names.where(has_one_generator, results["generator"]))
    groups = named.groupby(["recipe", "backbone", "generator", "warm_rows"], sort=False)
    return _markdown(groups[list(METRIC_NAMES)].agg(_mean_and_spread).reset_index())


def by_setting(results: pd.DataFrame, study: Study) -> str:
    """Return a study's table of AUCs, with a row for each series and a column for each setting."""
    aucs = results.pivot_table("auc", index=study.series, columns=study.across, aggfunc=_mean_and_spread, sort=False)
    return _markdown(aucs.reset_index().rename(columns={study.series: f"{study.series} \\ {study.across}"}))


def plot(results: pd.DataFrame, study: Study, path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel=study.across.replace("_", " "), ylabel="AUC", title=study.title)
    settings = results[study.across].unique()
    series = results.groupby(study.series, sort=False)
    is_numeric = settings.dtype.kind in ("i", "f")
    style = "o-" if is_numeric else "o"  # only numbers are joined by a line
    shifts = np.linspace(-0.02, 0.02, len(series)) * len(series)  # so that the error bars do not overlap
    for shift, (name, rows) in zip(shifts, series, strict=True):
        auc = rows.groupby(study.across)["auc"].agg(["mean", "std"]).reindex(settings)
        axes.errorbar(np.arange(len(settings)) + shift, auc["mean"], auc["std"], fmt=style, markersize=4, label=name)
    axes.set_xticks(range(len(settings)), map(str, settings))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path)


def _mean_and_spread(values: pd.Series) -> str:
    return f"{values.mean():.4f}" + (f" ± {values.std():.4f}" if len(values) > 1 else "")


def _markdown(table: pd.DataFrame) -> str:
    return table.to_markdown(index=False, tablefmt="github", disable_numparse=True)
