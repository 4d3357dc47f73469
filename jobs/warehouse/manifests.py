"""What each step of each night did. A step is finished when its manifest exists; a damaged one counts as absent."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from gme_pipeline.jobs.console import say
from gme_pipeline.jobs.warehouse.files import FORMAT_VERSION, Warehouse
from gme_pipeline.schemas.secrets import mask_secrets

MANIFESTS = "manifests"


class InputFile(BaseModel):
    path: str
    bytes: int


class GateResult(BaseModel):
    """The result of one check. It is `accepted` if it failed, and an operator let it pass."""

    table: str
    expectation: str
    seen: str  # the observed value, as text
    outcome: Literal["passed", "failed", "accepted"]


class Choice(BaseModel):
    """The decision on which stored model serves a night, and on whether to train a new one."""

    serving: str | None  # the stored model that serves the night, unless it trains a better one
    due: str | None  # why a new model is called for
    damaged: list[str]  # the versions that were skipped as damaged
    among: str  # a digest of the models that there were to choose from


class SourceSnapshot(BaseModel):
    """The conditions under which a later night may reuse this night's copy of the catalog, or of the users."""

    key: str  # a digest of the source's files, and of how they were read
    digest: str  # of the stored rows
    expires: str  # the first night that may not reuse it


class Change(BaseModel):
    """A change in log loss, with its 95% interval."""

    value: float
    low: float | None
    high: float | None
    impressions: int


class Findings(BaseModel):
    """What a step has to tell the later steps, the report and the operator."""

    seconds: float = 0
    inputs: list[InputFile] = []
    rows: dict[str, int] = {}  # written, by table
    counts: dict[str, int] = {}
    shares: dict[str, float] = {}  # later nights compare their own shares with these
    popular_values: dict[str, int] = {}  # the most widely held attribute values, with their numbers of ads
    reliability: list[tuple[float, float]] = []  # predicted and seen click rates
    offset_change: Change | None = None  # what `logit_offset` did to the logged ranker on the day
    gates: list[GateResult] = []
    warnings: list[str] = []
    choice: Choice | None = None
    model_version: str | None = None  # the model that serves the night
    trained_version: str | None = None  # differs when the new model was rejected
    vector_length: int = 0
    snapshots: dict[str, SourceSnapshot] = {}  # by table
    history: str | None = None  # a digest of the impressions that the step could see

    def warn(self, message: str) -> None:
        self.warnings.append(mask_secrets(message))
        say(f"  WARNING: {message}")


class Manifest(Findings):
    """The runner's proof that a step finished: when, where, and from which input."""

    step: str
    ds: str
    format_version: int = FORMAT_VERSION
    code_version: str
    host: str
    started_at: datetime
    settings_key: str  # a digest of the settings that shape this step's output
    after: str | None = None  # the token of the step before
    token: str  # a digest of the step's input and output; when it changes, the later steps are stale
    settings: dict[str, Any]


class Failure(BaseModel):
    """The record of a step that failed, which stays until that step passes."""

    step: str
    ds: str
    at: datetime
    message: str
    gates: list[GateResult] = []


class Manifests:
    def __init__(self, warehouse: Warehouse) -> None:
        self.warehouse = warehouse

    def path(self, ds: str, name: str) -> str:
        return f"{self.warehouse.partition(MANIFESTS, ds)}/{name}.json"

    def nights(self) -> list[str]:
        return self.warehouse.days(MANIFESTS)

    def get(self, ds: str, step: str) -> Manifest | None:
        return self.warehouse.storage.read_json(self.path(ds, step), Manifest)

    def failure(self, ds: str) -> Failure | None:
        return self.warehouse.storage.read_json(self.path(ds, "failure"), Failure)

    def clear_failure(self, ds: str, step: str) -> None:
        """Delete the night's failure record if it is this step's. A damaged one goes when the last step passes."""
        failure = self.failure(ds)
        if step == (failure.step if failure else "report"):
            self.warehouse.storage.delete(self.path(ds, "failure"))

    def is_damaged(self, ds: str, name: str) -> bool:
        """Tell whether a file exists but cannot be parsed. `name` is that of a step, or "failure"."""
        parsed = self.failure(ds) if name == "failure" else self.get(ds, name)
        return not parsed and self.warehouse.storage.exists(self.path(ds, name))

    def before(self, ds: str, step: str, most: int) -> list[Manifest]:
        """Return the step's manifests from the last `most` nights before `ds`."""
        nights = [night for night in self.nights() if night < ds][-most:]
        manifests = (self.get(night, step) for night in nights)
        return [manifest for manifest in manifests if manifest]
