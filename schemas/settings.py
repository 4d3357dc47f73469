"""The model of `gme.yml` as a whole: its sections, the rules that span several of them, and what follows from them.

The fields' docstrings become `docs/settings.md`.
"""

from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Any, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from gme_pipeline.schemas.addresses import address_in, is_address
from gme_pipeline.schemas.redis_address import options_of
from gme_pipeline.schemas.secrets import (
    MASK,
    SECRET_NAME,
    cloud_secrets,
    mask_passwords,
    passwords_in,
    register_secrets,
)
from gme_pipeline.schemas.sections import (
    Airflow,
    Feast,
    Gates,
    Graph,
    ModelSettings,
    Notify,
    Publish,
    Refresh,
    Spark,
    SplitSettings,
)
from gme_pipeline.schemas.sources import (
    RESERVED_NAMES,
    Catalog,
    Clicks,
    Feature,
    Features,
    Impressions,
    Users,
    source_column_of,
)
from gme_pipeline.schemas.strict import Section, settings_folder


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
            if label and source_column_of(name, feature) == label.column:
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
        day = instant.astimezone(ZoneInfo(self.timezone)).date().isoformat()
        return day, int((instant.timestamp() - self.start_of_day(day).timestamp()) // 3600)

    def start_of_day(self, ds: str) -> datetime:
        return datetime.combine(date.fromisoformat(ds), time(), ZoneInfo(self.timezone)).astimezone(UTC)

    def end_of_day(self, ds: str) -> datetime:
        next_day = date.fromisoformat(ds) + timedelta(days=1)
        return self.start_of_day(next_day.isoformat())
