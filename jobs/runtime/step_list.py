"""The night's steps, in order. `gme run` and the DAG both follow this list."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal


@dataclass(frozen=True)
class Step:
    name: str
    module: str  # in `steps/`, with `run(night, draft)`. It is named, not imported, so that this list loads fast.
    engine: Literal["spark", "gpu", "python"]  # what the step's worker needs; "gpu" falls back on the CPU
    summary: str

    def staging_name(self, ds: str) -> str:
        """Return the name under which the step stages its output of night `ds`, unless it takes a shared lock."""
        return f"{ds}-{self.name}"


@dataclass(frozen=True)
class Flags:
    """The options that an operator may pass to any step."""

    retrain: bool = False  # train a model even if none is due
    reload: bool = False  # replace the night's stored rows by what its files hold now
    accept_unusual: bool = False  # let output pass that the gates find unlike earlier nights'


STEPS = (
    Step("ingest", "ingest.step", "spark", "Read the log, catalog and users into typed partitions."),
    Step("split", "split", "spark", "Sort the ads into old and new."),
    Step("graph", "graph", "spark", "Find the earlier ads that are most like each ad."),
    Step("samples", "samples.step", "spark", "Keep warm-up rows and, if a model is due, its input."),
    Step("train", "train", "gpu", "Train a ranker and a generator, if a model is due."),
    Step("score", "score", "python", "Make a vector for every ad that the model has none for."),
    Step("publish", "publish", "python", "Commit the night's vectors to the feature store."),
    Step("report", "report.step", "python", "Measure last night's vectors and write the report."),
)
STEP_BEFORE = {step.name: before.name for before, step in pairwise(STEPS)}
