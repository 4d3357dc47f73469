"""The mapping from each source's columns to the pipeline's."""

from dataclasses import KW_ONLY, dataclass

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.forgotten import Forgotten
from gme_pipeline.schemas.settings import Settings
from gme_pipeline.schemas.sources import Features, Label, Source, Sql, Time, source_column_of

# The warehouse's folder for copies, in UTF-8 or plain parquet, of source files that Spark cannot read as they are.
TRANSCODED_FOLDER = "_stand_ins"


@dataclass(frozen=True)
class ColumnMapping:
    """Which columns of one source to read, and what each of them becomes."""

    name: str  # the settings section
    source: Source
    id: str | Sql  # the ad's or user's ID, or a click's event ID, which becomes `_id`
    features: Features
    time: Time | None = None  # becomes `event_time`
    label: Label | None = None
    event_id: str | Sql | None = None
    _: KW_ONLY
    time_is_optional: bool = False
    version: Time | None = None  # becomes `_version`, which says which row of an ad or a user is the newest
    where: str | None = None  # an SQL filter, whose result becomes `_passes`
    shared_folder: str | None = None  # for copies that remote executors must read
    forgotten: Forgotten | None = None  # erased users, whose rows are filtered out

    @property
    def columns(self) -> list[str]:
        """Return the source columns that are named as the ID, the time, the label, the version or a feature."""
        named = [setting.column for setting in (self.time, self.label, self.version) if setting and setting.column]
        features = (source_column_of(name, feature) for name, feature in self.features.items())
        return [name for name in (self.id, *named, *features) if name and isinstance(name, str)]

    @property
    def expressions(self) -> list[str]:
        """Return all of the user's SQL expressions for this source."""
        settings = self.id, self.event_id, self.time, self.version, self.label, *self.features.values()
        return [sql for sql in (self.where, *(getattr(setting, "sql", None) for setting in settings)) if sql]

    def may_read(self, column: str) -> bool:
        """Say whether any setting mentions this column. It errs toward yes, since a part of a longer name counts."""
        mentions = *self.columns, str(self.event_id or ""), *self.expressions
        return any(column.casefold() in mention.casefold() for mention in mentions)

    @property
    def has_totals(self) -> bool:
        """Return whether each row holds counts of impressions and clicks, rather than one impression."""
        return "_impressions" in self.features and not self.label

    @property
    def has_weights(self) -> bool:
        """Return whether each row is a sampled impression with a weight."""
        return "_impressions" in self.features and bool(self.label)

    @property
    def number_columns(self) -> list[str]:
        """Return the source columns that are parsed as numbers, and so can show a file's decimal mark."""
        columns = [feature.column or name for name, feature in self.features.items() if feature.type == "number"]
        if self.label and self.label.at_least is not None:  # the label is a number, such as a rating, with a threshold
            columns.append(self.label.column)
        return columns


def log_mapping(settings: Settings) -> ColumnMapping:
    log = settings.impressions
    return ColumnMapping(
        "impressions",
        log,
        id=log.ad_id,
        features=settings.log_fields,
        time=log.time,
        label=None if log.count else log.label,  # in rows of totals, the label's column is read as `_clicks`
        event_id=log.event_id,
        where=log.where,
        shared_folder=_shared_folder(settings),
        forgotten=Forgotten.read(Warehouse(settings.warehouse)).in_log(settings),
    )


def clicks_mapping(settings: Settings) -> ColumnMapping:
    clicks = settings.clicks
    assert clicks
    return ColumnMapping(
        "clicks",
        clicks,
        id=clicks.event_id,
        features=Features(),
        time=clicks.time,
        where=clicks.where,
        shared_folder=_shared_folder(settings),
        forgotten=Forgotten.read(Warehouse(settings.warehouse)).in_clicks(clicks.event_id),
    )


def catalog_mapping(settings: Settings) -> ColumnMapping:
    ads = settings.ads
    return ColumnMapping(
        "ads",
        ads,
        id=ads.id or settings.impressions.ad_id,
        features=ads.fields_to_parse,
        time=ads.created,
        time_is_optional=True,
        version=ads.version,
        where=ads.active,
        shared_folder=_shared_folder(settings),
    )


def users_mapping(settings: Settings) -> ColumnMapping:
    users = settings.users
    assert users
    forgotten = Forgotten.read(Warehouse(settings.warehouse)).in_users(settings, users.id_in_file)
    return ColumnMapping(
        "users",
        users,
        id=users.id_in_file,
        features=users.features,
        version=users.version,
        shared_folder=_shared_folder(settings),
        forgotten=forgotten,
    )


def _shared_folder(settings: Settings) -> str | None:
    """Return a folder for transcoded copies that remote executors can read, or None if Spark is local."""
    return None if settings.spark.master.startswith("local") else f"{settings.warehouse}/{TRANSCODED_FOLDER}"
