"""The model of `gme.yml`. The sections that describe the user's files are in `sources.py`.

The fields' docstrings become `docs/settings.md`. `docs/method.md` explains the terms of `graph` and `model`, and
`docs/operate.md` those of `gates`.
"""

from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Any, Literal, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from gme_pipeline.schemas.addresses import address_in, is_address
from gme_pipeline.schemas.redis_address import connection_string, options_of
from gme_pipeline.schemas.secrets import (
    MASK,
    SECRET_NAME,
    cloud_secrets,
    mask_passwords,
    passwords_in,
    register_secrets,
)
from gme_pipeline.schemas.sources import RESERVED_NAMES, Catalog, Clicks, Feature, Features, Impressions, Users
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


class Settings(Section):
    warehouse: Path | str = Field(default=Path("warehouse"), validate_default=True)
    """The folder of everything that the pipeline writes, or an `s3://`, `gs://` or `az://` address."""
    timezone: str = "UTC"
    """Of the day boundary, and of times written without an offset."""
    impressions: Impressions
    clicks: Clicks | None = None
    ads: Catalog = Catalog()
    users: Users | None = None
    split: SplitSettings = SplitSettings()
    graph: Graph = Graph()
    model: ModelSettings = ModelSettings()
    gates: Gates = Gates()
    refresh: Refresh = Refresh()
    publish: Publish = Publish()
    spark: Spark = Spark()
    airflow: Airflow = Airflow()
    notify: Notify = Notify()
    feast: Feast | None = None
    """`feast: {}` keeps a Feast repository in `feature_store/feast/`, with the latest vectors online."""
    _folder: Path = PrivateAttr()
    _from_environment: list[str] = PrivateAttr()  # what `${NAME}` put into spark.conf, notify and feast

    def model_post_init(self, context: Any) -> None:
        self._folder = settings_folder(context)
        self._from_environment = (context or {}).get("secrets", [])
        register_secrets(self.secrets())

    @property
    def folder(self) -> Path:
        """Return the folder of the settings file."""
        return self._folder

    @field_validator("warehouse")
    @classmethod
    def _resolve_path(cls, path: Path | str, info: ValidationInfo) -> Path | str:
        return address_in(str(path)) or settings_folder(info.context) / Path(path).expanduser()

    @field_validator("timezone")
    @classmethod
    def _require_known_zone(cls, name: str) -> str:
        try:
            ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"'{name}' is not a time zone such as UTC or Europe/Berlin") from None
        return name

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        log = self.impressions
        if bool(log.label) == bool(self.clicks):
            raise ValueError("give either impressions.label or, for labels in files of their own, `clicks`")
        if self.clicks and not log.event_id:
            raise ValueError("`clicks` are joined by impressions.event_id, which is not set")
        if log.count and (not log.label or log.label.at_least is not None):
            raise ValueError("with impressions.count, impressions.label is the number of clicks, without `at_least`")
        if log.weight and (log.count or self.clicks):
            raise ValueError("impressions.weight is for single impressions with their labels, not `count` or `clicks`")
        return self

    @model_validator(mode="after")
    def _keep_names_apart(self) -> Self:
        """Refuse features whose names or columns clash, and a few other settings that cannot go together."""
        label = self.impressions.label
        # The features of an impression share one set of names, and the catalog's attributes another.
        row_names = [*(self.logged_attributes | self.row_fields), *self.user_features]
        for names in (row_names, list(self.ads.attributes)):
            folded = [name.casefold() for name in names]
            for name in names:
                if name.casefold() in RESERVED_NAMES or name.startswith("_"):
                    problem = "is a name that the warehouse uses"
                elif folded.count(name.casefold()) > 1:
                    problem = "names two features"
                else:
                    continue
                raise ValueError(f"'{name}' {problem}; write `other_name: {{type: ..., column: {name}}}`")
        for name, feature in (self.impressions.features | self.logged_attributes).items():
            if label and not feature.sql and (feature.column or name) == label.column:
                raise ValueError(f"the feature '{name}' is the label's own column")
        if label and self.impressions.score == label.column:
            raise ValueError("impressions.score is the label's own column")
        for name, feature in (self.log_fields | self.user_features).items():
            if feature.is_content:
                raise ValueError(f"'{name}' has a vector or an encoder, as only an attribute read from ads.path may")
        if repeated_names := self.impressions.features.keys() & self.logged_attributes.keys():
            raise ValueError(f"'{min(repeated_names)}' is both a feature of the log and an attribute; keep one")
        if self.users and self.users.id_sql and self.users.id in self.impressions.features:
            raise ValueError(f"users.id is stored as '{self.users.id}', so that feature needs another name")
        if self.users and self.log_fields[self.users.id].type != "category":
            raise ValueError(f"'{self.users.id}' joins the users, so it must be a category")
        if self.publish.export and self.model.ranker:
            raise ValueError("publish.export has no ranker to export, since model.ranker is your own")
        return self

    @property
    def logged_attributes(self) -> Features:
        """Return the ad attributes that are read from the log, as they are when there is no catalog."""
        return {} if self.ads.path else self.ads.attributes

    @property
    def user_features(self) -> Features:
        return self.users.features if self.users else {}

    @property
    def row_fields(self) -> Features:
        """Return what a row of the log gives the ranker: its features, and the key that joins it to its user."""
        user_key = {self.users.id: Feature(type="category", sql=self.users.id_sql)} if self.users else {}
        return user_key | self.impressions.features

    @property
    def log_fields(self) -> Features:
        """Return all the fields that are read from the log.

        Those are attributes, features, an aggregated row's counts, and the score that the user's ranker logged.
        """
        return self.logged_attributes | self.row_fields | self.impressions.measures

    @property
    def ads_end(self) -> bool:
        """Return whether ads can end, by a condition on the catalog or by going unshown."""
        return bool(self.ads.active or self.split.retire_after_days)

    @property
    def context_features(self) -> Features:
        return self.impressions.features | self.user_features

    @property
    def addresses(self) -> list[str]:
        """Return the addresses of the warehouse and the sources, for those that are in buckets."""
        sources = filter(None, (self.impressions, self.clicks, self.ads, self.users))
        paths = [self.warehouse, *(source.path for source in sources)]
        return [str(path) for path in paths if is_address(path)]

    def on_this_host(self) -> Self:
        """Return the settings for a command that writes its own files to this host's disk.

        If the warehouse is in a bucket, Spark's master becomes local, since a cluster's executors could not see those
        files.
        """
        local_spark = self.spark.model_copy(update={"master": Spark().master})
        return self.model_copy(update={"spark": local_spark}) if is_address(self.warehouse) else self

    def secrets(self) -> list[str]:
        """Return every value in the settings or the environment that must not appear in output."""
        conf = {key: value for key, value in self.spark.conf.items() if isinstance(value, str)}
        webhook = self.notify.webhook or ""
        redis = (self.feast and self.feast.redis) or ""
        found = [
            *self._from_environment,
            *(value for key, value in conf.items() if SECRET_NAME.search(key)),
            *(password for text in (*conf.values(), self.spark.master, webhook) for password in passwords_in(text)),
            *(value for name, value in options_of(redis).items() if "password" in name),
            webhook,
            *(cloud_secrets() if self.addresses else ()),
        ]
        return list(filter(None, found))

    def without_secrets(self, exclude_unset: bool = False) -> dict[str, Any]:
        """Return the settings as JSON data, with secrets masked and without the sections `notify` and `feast`."""

        def masked(node: Any) -> Any:
            if isinstance(node, dict):
                return {key: masked(value) for key, value in node.items()}
            if isinstance(node, list):
                return list(map(masked, node))
            return mask_passwords(node) if isinstance(node, str) else node

        resolved = masked(self.model_dump(mode="json", exclude={"notify", "feast"}, exclude_unset=exclude_unset))
        secrets = self.secrets()
        for key, value in self.spark.conf.items():
            if SECRET_NAME.search(key) or any(secret in str(value) for secret in secrets):
                resolved["spark"]["conf"][key] = MASK
        return resolved

    def today(self) -> date:
        return datetime.now(ZoneInfo(self.timezone)).date()

    def day_and_hour(self, instant: datetime) -> tuple[str, int]:
        """Return the instant's day in the pipeline's time zone, and the whole hours since that day began."""
        zone = ZoneInfo(self.timezone)
        day = instant.astimezone(zone).date()
        midnight = datetime.combine(day, time(), zone)
        return day.isoformat(), int((instant.timestamp() - midnight.timestamp()) // 3600)

    def end_of_day(self, ds: str) -> datetime:
        next_day = date.fromisoformat(ds) + timedelta(days=1)
        return datetime.combine(next_day, time(), ZoneInfo(self.timezone)).astimezone(UTC)
