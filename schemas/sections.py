"""The sections of `gme.yml` that say how the pipeline runs. Those that describe the user's files are in `sources.py`.

The fields' docstrings become `docs/settings.md`. `docs/method.md` explains the terms of `graph` and `model`, and
`docs/operate.md` those of `gates`.
"""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gme_pipeline.schemas.redis_address import connection_string
from gme_pipeline.schemas.strict import Section, settings_folder

IMPORT_PATH = r"^[\w.]+:\w+$"  # `package.module:function`


class SplitSettings(Section):
    threshold: int = Field(default=300, ge=0)
    """An ad is old once it has more impressions than this."""
    window_days: int | None = Field(default=None, ge=1)
    """Count and train on this many days, the night's own included. Unset: all history."""
    retire_after_days: int | None = Field(default=None, ge=1)
    """An ad has ended once it has not been shown, or since its creation never, for this many days. Unset: never."""


class Graph(Section):
    neighbors: int = Field(default=10, ge=0, le=100)
    """Neighbors kept for each ad. With 0 the graph has no edges."""
    max_holders: int = Field(default=2000, ge=1)
    """A value that more ads hold is popular: only this many of them, the best known, are candidates by that value."""
    block_size: int = Field(default=250_000, ge=1)
    """The most earlier ads in one index. More are searched in several. Unset: four times this, without vectors."""


class ModelSettings(Section):
    recipe: Literal["default", "paper"] = "default"
    """The training method, and the values of the unset keys below."""
    backbone: str = "dnn"
    """`dnn`, `pnn`, `wide-deep`, `deepfm` or `autoint`."""
    generator: str | None = None
    """A generator's name, or `auto` to fit all and serve the best. Unset: `gme-r`, or the paper's `gme-a`."""
    embedding_dim: int = Field(default=10, ge=1, le=1024)
    """The length of a vector."""
    retrain_every_days: int = Field(default=7, ge=1)
    """A model this many days old is replaced."""
    seed: int = Field(default=0, ge=0, lt=2**31)
    """Fixes every random choice, the graph's tie-breaks included."""
    gamma: float | None = Field(default=None, gt=0, le=1)
    """Bounds the output of the paper's generators."""
    beta: float | None = Field(default=None, ge=0, le=1)
    """The weight of the cold loss in the meta-objective."""
    eta: float | None = Field(default=None, ge=0)
    """The step size of the meta-objective's inner update."""
    task_size: int | None = Field(default=None, ge=1)
    """Rows in each of a task's two batches."""
    attention: bool | None = None
    """False pools neighbors by their average."""
    all_rows: bool | None = None
    """False leaves out the online weights of the context, the user and the crosses."""
    levels: bool | None = None
    """False publishes each vector as the warm-up leaves it, without the online weights of the ad and its attributes."""
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of non-clicks kept for training. Predictions are corrected for it."""
    rows_per_ad: int = Field(default=1000, ge=1)
    """The most rows of one ad kept for its warm-up and its task."""
    max_vocabulary: int = Field(default=1_000_000, ge=1)
    """The most values of one field that get an embedding. The rarer ones share one."""
    device: str | None = None
    """The PyTorch device that trains. Unset: CUDA when present, else the CPU. Scoring is on the CPU."""
    torchrun: list[str] = []
    """Arguments such as `[--standalone, --nproc-per-node=2]`, to train on several devices or hosts."""
    ranker: str | None = Field(default=None, pattern=IMPORT_PATH)
    """`module:function` that returns a frozen ranker of your own. No backbone is then trained."""

    @property
    def uses_paper_recipe(self) -> bool:
        """Return whether the model is trained as in the GME paper."""
        return self.recipe == "paper"


class Gates(Section):
    min_volume_ratio: float = Field(default=0.1, ge=0)
    """The day's impressions over the usual number. Once set, it is the only floor. Unset, bursts may lower it."""
    min_click_rate_ratio: float = Field(default=0.25, ge=0)
    """The day's click rate, and that of its new ads, over the usual one. Once set, it is the only floor."""
    max_removed_share: float = Field(default=0.1, ge=0)
    """The share of a stored day's impressions, or of its clicks, that a correction may take away."""
    max_quarantined_jump: float = Field(default=0.1, ge=0)
    """How far the share of quarantined rows may rise above the usual share."""
    max_missing_attribute_jump: float = Field(default=0.25, ge=0)
    """The same for the share of ads that lack an attribute."""
    max_no_neighbor_jump: float = Field(default=0.25, ge=0)
    """The same for the share of ads without neighbors."""
    max_unseen_jump: float = Field(default=0.25, ge=0)
    """The same for the share of a feature's values that the serving model cannot read."""
    max_deviations: float = Field(default=4.5, gt=0, le=50)
    """How many of the log's own standard deviations a figure may be from its usual value."""
    max_volume_ratio: float = Field(default=4, ge=1)
    """However steady the log, a day's impressions may be this many times more, or fewer, than usual."""
    max_click_odds_ratio: float = Field(default=1.5, ge=1)
    """The same for the odds of a click."""
    min_catalog_ratio: float = Field(default=0.8, ge=0)
    """However steady the catalog, it may shrink to this share of last night's size."""
    max_catalog_ratio: float = Field(default=3, ge=1)
    """It may also grow to this many times that size."""
    max_ad_odds_ratio: float = Field(default=10, gt=1)
    """An ad's day is a click spike when its odds of a click are surely this many times the other ads'."""
    max_prediction_ratio: float = Field(default=2, gt=1)
    """By what factor the new ads' mean predicted odds of a click may differ from the last published night's."""
    max_loss_increase: float = Field(default=0.005, ge=0)
    """A new model is rejected when its log loss is surely above the serving model's by this share."""
    max_refresh_odds_ratio: float = Field(default=4, gt=1)
    """However steady the log, the odds of a click in one hour may be this many times more, or fewer, than usual."""


class Refresh(Section):
    every_minutes: int | None = Field(default=None, ge=1)
    """The schedule of the DAG `gme_refresh`. Unset: there is no such DAG, and `gme status` expects no refresh."""
    quiet_minutes: int = Field(default=180, ge=1)
    """A source of events has gone quiet once its newest row is this old."""


class Publish(Section):
    export: bool = False
    """Writes each model to `exports/VERSION/` before any vector of it is visible. Needs the `onnx` extra."""


class Spark(Section):
    master: str = "local[*]"
    """Any Spark master URL."""
    conf: dict[str, str | bool] = {}
    """Spark properties."""
    own_connectors: bool = False
    """True for a cluster that reads your buckets already, as EMR and Dataproc do: no jar or property is added."""
    driver_rows: int = Field(default=2_000_000, ge=0)
    """Past so many rows, executors run `score` (an ad counts as ten) and the gates (if `local`, only when set)."""

    @property
    def is_in_process(self) -> bool:
        """Return whether Spark runs its tasks in the driver's JVM, as with `local` or `local[4]`."""
        return self.master.partition("[")[0] == "local"


class Airflow(Section):
    python: str | None = None
    """The interpreter of an environment that holds this package, to run the steps in. Unset: Airflow's own."""
    gpu_queue: str = "gpu"
    """The queue of the `train` task."""
    refresh_queue: str | None = None
    """The queue of the DAG `gme_refresh`, so that a backfill cannot take all its slots. Unset: the default one."""
    retries: int = Field(default=2, ge=0)
    """Retries after a passing fault. Failed gates and bad input are not retried."""
    retry_minutes: float = Field(default=5, ge=0)
    """The pause before a retry."""
    timeout_hours: float = Field(default=6, gt=0)
    """The limit for one task."""
    keep_days: int | None = Field(default=None, ge=1)
    """The task `prune` deletes older nights. Unset: it deletes only the files that refreshes and reruns replaced."""
    wait_hours: float = Field(default=6, ge=0)
    """How long after the day's end a run still waits for the day's files. It then notifies, and goes on."""
    poll_minutes: float = Field(default=5, gt=0)
    """How often it looks for them meanwhile."""


class Notify(Section):
    webhook: str | None = Field(default=None, pattern=r"^https?://", repr=False)
    """A URL that gets each failure, rejected model and quiet source as a JSON POST, with `text` for chat tools."""
    format: Literal["plain", "teams", "google-chat"] | None = None
    """The shape of that JSON; Slack takes `plain`. Unset: by the URL's host."""
    function: str | None = Field(default=None, pattern=IMPORT_PATH)
    """`module:function`, called with the same record as a dict."""

    @field_validator("webhook")
    @classmethod
    def _trim(cls, url: str | None) -> str | None:
        return url and url.strip()  # a secret read from a file tends to end in a line break


class Feast(Section):
    redis: str | None = Field(default=None, repr=False)
    """A Redis online store, as a `redis://` URL or `host:port` with options such as `,password=...`. Unset: SQLite."""
    project: str = Field(default="gme", pattern=r"^[A-Za-z0-9]\w*$")
    """The Feast project. Pipelines that share one Redis each need their own."""
    repo: Path | None = None
    """The folder of your own Feast repository. The views then go into its project, registry and online store."""

    @field_validator("repo")
    @classmethod
    def _resolve_path(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        return settings_folder(info.context) / path.expanduser() if path else None

    @model_validator(mode="after")
    def _has_one_online_store(self) -> Self:
        if self.repo and self.redis:
            raise ValueError("`repo` has an online store of its own, so leave out `redis`")
        return self

    @field_validator("redis")
    @classmethod
    def _as_connection_string(cls, address: str | None) -> str | None:
        return address and connection_string(address)
