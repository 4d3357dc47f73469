"""The paper's five studies and our ablation, each a list of trials and the two columns to lay them out by."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gme_core import BACKBONES, RECIPES
from gme_pipeline.jobs.backtest.movielens.experiment import Trial

# The paper's three generators that use the graph, and with them its three baselines. `gme-r` is our own.
GRAPH_GENERATORS = ("gme-p", "gme-g", "gme-a")
PAPER_GENERATORS = ("rnd-emb", "meta-emb", "ngb-emb", *GRAPH_GENERATORS)


@dataclass(frozen=True)
class Study:
    """A set of trials, and how to lay out their results.

    `trials` takes the recipe's name. Each value of `series` is a row of the table and a line of the plot, and each
    value of `across` is a column.
    """

    title: str
    trials: Callable[[str], list[Trial]]
    across: str
    series: str = "generator"


def trial(name: str, backbone: str, generator: str, extra_data: bool = False) -> Trial:
    """Return the trial of the recipe `name` with this backbone and generator."""
    base = replace(RECIPES[name], backbone=backbone)
    recipe = replace(base, generator=generator)
    return Trial(f"{name}+extra-data" if extra_data else name, base, recipe, extra_data=extra_data)


def _cold_trial(recipe_name: str, generator: str, **columns: Any) -> Trial:
    """Return a trial without warm-up. The `columns` override its settings, and are added to its results."""
    plain = trial(recipe_name, "dnn", generator)
    settings = dict(columns)
    neighbors = settings.pop("neighbors", plain.neighbors)
    return replace(plain, recipe=replace(plain.recipe, **settings), neighbors=neighbors, warm=False, columns=columns)


def _table_trials(recipe_name: str) -> list[Trial]:
    return [
        replace(trial(recipe_name, backbone, generator), warm=False)
        for backbone in BACKBONES
        for generator in PAPER_GENERATORS
    ]


def _warm_up_trials(recipe_name: str) -> list[Trial]:
    return [trial(recipe_name, "dnn", generator) for generator in PAPER_GENERATORS]


def _sweep(setting: str, values: tuple[float, ...]) -> Callable[[str], list[Trial]]:
    """Return a study's `trials`, which try each value of one setting with each of the paper's graph generators."""

    def trials(recipe_name: str) -> list[Trial]:
        return [
            _cold_trial(recipe_name, generator, **{setting: value})
            for generator in GRAPH_GENERATORS
            for value in values
        ]

    return trials


def _ablation_trials(_: str) -> list[Trial]:
    """Return the steps from the paper's recipe to ours. It covers both, so the recipe's name is ignored."""
    paper = RECIPES["paper"]
    # `all_rows` and `levels` switch the online model off. The network must then learn every user, however rare.
    ours = replace(RECIPES["default"], all_rows=False, levels=False, min_rows_per_value=1)
    gme_r = replace(ours, generator="gme-r")
    variants = {
        "paper backbone, random vector": Trial("paper", paper, replace(paper, generator="rnd-emb")),
        "paper backbone, gme-a": Trial("paper", paper, paper),
        "paper backbone, gme-r, Bayesian warm-up": Trial("ablation", paper, gme_r),
        "our backbone, random vector": Trial("ablation", ours, replace(ours, generator="rnd-emb")),
        "our backbone, gme-a": Trial("ablation", ours, replace(ours, generator="gme-a")),
        "our backbone, gme-r without the graph": Trial("ablation", ours, gme_r, neighbors=0),
        "our backbone, gme-r, the paper's warm-up": Trial("ablation", ours, replace(gme_r, warm_up="gradient")),
        "our backbone, gme-r": Trial("ablation", ours, gme_r),
    }
    return [replace(variant_trial, columns={"variant": variant}) for variant, variant_trial in variants.items()]


STUDIES = {
    "table": Study("Cold AUC by backbone and generator", _table_trials, across="backbone"),
    "warm-up": Study("AUC after each round of warm-up", _warm_up_trials, across="warm_rows"),
    "gamma": Study("Cold AUC against gamma", _sweep("gamma", (0.05, 0.1, 0.25, 0.5, 1.0)), across="gamma"),
    "neighbors": Study("Cold AUC against neighbors", _sweep("neighbors", (0, 2, 5, 10, 20)), across="neighbors"),
    "attention": Study("Cold AUC with and without attention", _sweep("attention", (False, True)), across="attention"),
    "ablation": Study("Where the AUC comes from", _ablation_trials, across="warm_rows", series="variant"),
}
