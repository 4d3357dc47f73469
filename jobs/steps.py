"""The night's steps, in order. `gme run` and the DAG both follow this list."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Step:
    name: str
    module: str  # holds `run(night, draft)`; named, not imported, so that this list loads at once
    engine: Literal["spark", "gpu", "python"]
    summary: str


STEPS = (
    Step("ingest", "jobs.ingest.step", "spark", "Read the log, catalog and users into typed partitions."),
    Step("split", "jobs.split", "spark", "Sort the ads into old and new."),
    Step("graph", "jobs.graph.step", "spark", "Find each ad's nearest old ads by shared attributes."),
    Step("samples", "jobs.samples.step", "spark", "Keep warm-up rows and, if a model is due, its input."),
    Step("train", "jobs.train", "gpu", "Train a ranker and a generator, if a model is due."),
    Step("score", "jobs.score", "python", "Make a vector for every ad that the model has none for."),
    Step("publish", "jobs.publish", "python", "Commit the night's vectors to the feature store."),
    Step("report", "jobs.report.step", "python", "Measure last night's vectors and write the report."),
)
STEP_BY_NAME = {step.name: step for step in STEPS}
