"""The report's charts, as inline SVG. They hold no text from the user's data."""

import io
from typing import Any, cast

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator, PercentFormatter

OURS = "#2456d6"  # the color of the pipeline's own vectors, and of new ads
MUTED = "#9aa3b2"
INK = "#475064"
SERIES = {"published": OURS, "mean-vector": "#d9822b", "counters": "#1f9d74", "random": MUTED}
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gme",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": "#c9cfda",
    "grid.color": "#e9ecf2",
    "xtick.color": INK,
    "ytick.color": INK,
    "ytick.left": False,
    "axes.labelcolor": INK,
    "text.color": INK,
}


@rc_context(STYLE)
def over_nights(rows: list[dict[str, Any]], metric: str) -> Markup:
    """Return a chart of one metric by day and method. `rows` are those of the `metrics` table, with their `ds`."""
    nights = sorted({row["ds"] for row in rows})
    axes = _new_axes("day")
    # Each method is shifted sideways a little, so that the intervals of one day do not hide each other.
    for shift, (name, color) in zip((0, 0.12, -0.12, 0.24), SERIES.items(), strict=True):
        series = [row for row in rows if (row["vectors"], row["metric"]) == (name, metric)]
        x = [nights.index(row["ds"]) + shift for row in series]
        value, low, high = (np.array([row[key] for row in series], float) for key in ("value", "low", "high"))
        axes.vlines(x, low, high, color=color, alpha=0.35, linewidth=2)
        axes.plot(x, value, "o-", color=color, markersize=4, linewidth=1.6, zorder=4 if color == OURS else 3)
    label_every = 1 + len(nights) // 7  # which gives at most seven labels, counted back from the last night
    labelled = range(len(nights) - 1, -1, -label_every)
    axes.set_xticks(labelled, [nights[index][len("YYYY-") :] for index in labelled])
    axes.set_xlim(-0.5, len(nights) - 0.5)
    return _to_svg(axes)


@rc_context(STYLE)
def impressions_per_ad(impressions: np.ndarray, threshold: int) -> Markup:
    """Return a histogram of the ads' impressions, with bins that grow by a factor of 1.6 and end between integers."""
    # One edge falls on the threshold, so that no bar mixes old and new ads. The first bar is never-shown ads.
    edges = (threshold + 0.5) * 1.6 ** np.arange(-40, 60.0)
    upper_bound = 1.6 * max(impressions.max(), threshold + 1) + 2
    edges = np.unique(np.floor(edges[edges < upper_bound]) + 0.5)
    edges = np.concatenate([[-0.5], edges])
    counts = np.histogram(impressions, edges)[0]
    axes = _new_axes("impressions so far")
    colors = [OURS if edge < threshold else MUTED for edge in edges[:-1]]
    axes.bar(edges[:-1], counts, np.diff(edges), align="edge", color=colors, edgecolor="white")
    axes.axvline(threshold + 0.5, color=INK, linestyle="--", linewidth=1)
    top = (threshold + 0.5, counts.max() * 1.1)
    axes.annotate(f"threshold {threshold:,}", top, (-5, 0), textcoords="offset points", ha="right")
    axes.set_xscale("symlog", linthresh=2, linscale=0.5)
    axes.set(xlim=(-0.5, edges[-1]), ylim=(0, counts.max() * 1.18))
    ticks = [0, *(10**power for power in range(1, 13) if 10**power < edges[-1])]
    axes.set_xticks(ticks, map(EngFormatter(sep=""), ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    _format_count_axis(axes)
    return _to_svg(axes)


@rc_context(STYLE)
def neighbors_per_ad(ads_by_count: np.ndarray) -> Markup:
    """Return a bar chart of how many ads have 0, 1, 2 or more neighbors. The bar of those with none stands out."""
    colors = [SERIES["mean-vector"], *[OURS] * (len(ads_by_count) - 1)]
    axes = _new_axes("neighbors")
    axes.bar(range(len(ads_by_count)), ads_by_count, color=colors)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _format_count_axis(axes)
    return _to_svg(axes)


@rc_context(STYLE)
def warm_up_curve(auc_by_rows: dict[int, float]) -> Markup:
    """Return a chart of the AUC by the number of impressions that each ad was warmed up on."""
    axes = _new_axes("the ad's own impressions")
    axes.plot(list(auc_by_rows), list(auc_by_rows.values()), "o-", color=OURS)
    axes.set_xticks(list(auc_by_rows))
    return _to_svg(axes)


@rc_context(STYLE)
def reliability_curve(points: list[tuple[float, float]]) -> Markup:
    """Return a chart of `points`, which are pairs of a predicted and an observed click rate."""
    axes = _new_axes("predicted click rate")
    axes.axline((0, 0), slope=1, color=MUTED, linestyle="--", linewidth=1)
    axes.plot(*zip(*points, strict=True), "o-", color=OURS)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    return _to_svg(axes)


def _new_axes(x_label: str) -> Axes:
    figure = Figure(figsize=(5.2, 2.7))
    figure.subplots_adjust(left=0.12, right=0.97, top=0.95, bottom=0.19)
    return figure.add_subplot(xlabel=x_label)


def _to_svg(axes: Axes) -> Markup:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))  # None leaves out each of these defaults
    cast(Figure, axes.figure).savefig(text, format="svg", metadata=no_metadata)
    document = text.getvalue()
    return Markup(document[document.index("<svg") :])


def _format_count_axis(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
