"""Which of a source's columns become which of ours."""

from dataclasses import dataclass, field

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Features, Label, Source, Sql, Time

STAND_INS = "_stand_ins"


@dataclass(frozen=True)
class Mapping:
    name: str  # the settings section
    source: Source
    id: str | Sql  # the ad's or user's ID, which becomes `_id`
    features: Features
    time: Time | None = None  # becomes `event_time`
    label: Label | None = None
    event_id: str | Sql | None = None
    time_is_optional: bool = field(default=False, kw_only=True)
    version: Time | None = field(default=None, kw_only=True)  # becomes `_version`
    where: str | None = field(default=None, kw_only=True)  # becomes `_passes`
    shared_folder: str | None = field(default=None, kw_only=True)  # with the executors, unless they are local
    forgotten: Forgotten | None = field(default=None, kw_only=True)  # whose rows do not pass

    @property
    def columns(self) -> list[str]:
        named = [each.column for each in (self.time, self.label, self.version) if each and each.column]
        features = (each.column or name for name, each in self.features.items() if not each.sql)
        return [name for name in (self.id, *named, *features) if name and isinstance(name, str)]

    @property
    def expressions(self) -> list[str]:
        """All of the user's SQL."""
        settings = self.id, self.event_id, self.time, self.version, self.label, *self.features.values()
        return [sql for sql in (self.where, *(getattr(setting, "sql", None) for setting in settings)) if sql]

    def may_read(self, column: str) -> bool:
        """Say whether any setting mentions this column."""
        mentions = *self.columns, str(self.event_id or ""), *self.expressions
        return any(column.casefold() in mention.casefold() for mention in mentions)

    @property
    def has_totals(self) -> bool:
        return "_impressions" in self.features and not self.label

    @property
    def has_weights(self) -> bool:
        return "_impressions" in self.features and bool(self.label)

    @property
    def number_columns(self) -> list[str]:
        columns = [each.column or name for name, each in self.features.items() if each.type == "number"]
        return columns + ([self.label.column] if self.label and self.label.at_least is not None else [])


def log_mapping(settings: Settings) -> Mapping:
    log, shared = settings.impressions, _shared(settings)
    columns = log.ad_id, settings.log_fields, log.time, None if log.count else log.label, log.event_id
    forgotten = Forgotten.read(Warehouse(settings.warehouse)).in_log(settings)
    return Mapping("impressions", log, *columns, where=log.where, shared_folder=shared, forgotten=forgotten)


def clicks_mapping(settings: Settings) -> Mapping:
    clicks, shared = settings.clicks, _shared(settings)
    assert clicks
    forgotten = Forgotten.read(Warehouse(settings.warehouse)).in_clicks(clicks.event_id)
    columns = clicks.event_id, Features(), clicks.time
    return Mapping("clicks", clicks, *columns, where=clicks.where, shared_folder=shared, forgotten=forgotten)


def catalog_mapping(settings: Settings) -> Mapping:
    ads, shared = settings.ads, _shared(settings)
    columns = ads.id or settings.impressions.ad_id, ads.parsed, ads.created
    return Mapping(
        "ads", ads, *columns, time_is_optional=True, version=ads.version, where=ads.active, shared_folder=shared
    )


def users_mapping(settings: Settings) -> Mapping:
    users = settings.users
    assert users
    column = users.column or users.id_in_log
    forgotten = Forgotten.read(Warehouse(settings.warehouse)).in_users(settings, column)
    return Mapping(
        "users",
        users,
        column,
        users.features,
        version=users.version,
        shared_folder=_shared(settings),
        forgotten=forgotten,
    )


def _shared(settings: Settings) -> str | None:
    return None if settings.spark.master.startswith("local") else f"{settings.warehouse}/{STAND_INS}"
