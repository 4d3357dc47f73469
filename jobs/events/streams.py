"""The two streams of events, impressions and clicks, and the key of each of their rows."""

from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from gme_pipeline.jobs.fingerprint import clicks_key, mapping_key
from gme_pipeline.jobs.frames import day_of
from gme_pipeline.jobs.sources.mapping import ColumnMapping, clicks_mapping, log_mapping
from gme_pipeline.jobs.sources.reading import content_hash
from gme_pipeline.jobs.warehouse.ledger import CLICK_LEDGER, LEDGER
from gme_pipeline.schemas import Settings
from gme_pipeline.schemas.declaration import FEATURE_TYPES, Table
from gme_pipeline.schemas.sources import Features, Source
from gme_pipeline.schemas.tables import CLICK_ORIGINS, CLICKS, IMPRESSIONS, ORIGINS

NO_DAY = ""  # the `ds` of rows whose time cannot be read
# The only columns that deduplication reads, besides `ds`.
KEY_COLUMNS = (
    "_key",  # a hash that all versions of one event share; for a row without a key, its `_content`
    "_value",  # a hash that tells the versions of one event ID apart; 0 for other rows, and for clicks
    "_content",  # a hash of the whole parsed row
    "_has_key",  # whether the row has an event ID, or is a row of totals that a later file may restate
    "_has_id",  # whether it has an event ID
    "_time",  # in microseconds since 1970
    "_day",  # in days since 1970
    "_label",
)


@dataclass(frozen=True)
class Stream:
    """The stream of impressions. `ClickStream` overrides what differs for clicks."""

    settings: Settings

    name = "impressions"
    bare_table = IMPRESSIONS  # the declaration without the user's own fields
    origins = ORIGINS
    ledger_file = LEDGER
    time_column = "event_time"

    @property
    def source(self) -> Source:
        return self.settings.impressions

    @property
    def fields(self) -> Features:
        return self.settings.log_fields

    @property
    def table(self) -> Table:
        return self.bare_table.with_fields(self.fields)

    @property
    def field_types(self) -> dict[str, str]:
        return {name: str(FEATURE_TYPES[field.type]) for name, field in self.fields.items()}

    @property
    def lateness_days(self) -> int | None:
        return self.settings.impressions.lateness_days

    @property
    def reach_days(self) -> int:
        """Return how many days apart two rows with one key may be, and still be versions of one event."""
        log = self.settings.impressions
        return log.lateness_days if log.event_id else 0

    def mapping(self) -> ColumnMapping:
        return log_mapping(self.settings)

    def mapping_key(self) -> str:
        """Return a digest of the settings by which the files are parsed. If it changes, they are all read again."""
        return mapping_key(self.settings)

    def name_columns(self, parsed: DataFrame) -> DataFrame:
        """Give the reader's columns the names that they have in the stream's table."""
        if "event_id" not in parsed.columns:
            parsed = parsed.withColumn("event_id", F.lit(None).cast("string"))
        return parsed.withColumnRenamed("_id", "ad_id")

    def with_keys(self, rows: DataFrame) -> DataFrame:
        """Add `ds` and the `KEY_COLUMNS`."""
        log = self.settings.impressions
        fields = sorted(self.fields)
        content = content_hash(["ad_id", "event_time", "label", "event_id", *fields])
        has_id = F.col("event_id").isNotNull()
        # Rows of totals are keyed by their ad, time and features, unless the settings say that such rows add up.
        are_keyed_totals = bool(log.count) and log.overlap != "add"
        dimensions = [name for name in fields if name not in log.measures | self.settings.logged_attributes]
        key_without_id = content_hash(["ad_id", "event_time", *dimensions]) if are_keyed_totals else F.col("_content")
        columns = {
            "_key": F.when(has_id, F.xxhash64("event_id", "ad_id")).otherwise(key_without_id),
            # A retry may have a new time, so the time is no part of an event's value.
            "_value": F.when(has_id, content_hash(["label", *fields])).otherwise(0),
            "_has_key": has_id | are_keyed_totals,
            "_has_id": has_id,
            "_label": F.col("label"),
        }
        return self._with_times(rows.withColumn("_content", content).withColumns(columns))

    def _with_times(self, rows: DataFrame) -> DataFrame:
        time = F.col(self.time_column)
        day = F.coalesce(day_of(time), F.lit(NO_DAY))
        return rows.withColumns({"ds": day, "_time": F.unix_micros(time), "_day": F.unix_date(F.to_date(time))})


class ClickStream(Stream):
    """The stream of clicks that come in files of their own. A click's key is its event ID and its time."""

    name = "clicks"
    bare_table = CLICKS
    origins = CLICK_ORIGINS
    ledger_file = CLICK_LEDGER
    time_column = "click_time"

    @property
    def source(self) -> Source:
        assert self.settings.clicks
        return self.settings.clicks

    @property
    def fields(self) -> Features:
        return {}

    @property
    def lateness_days(self) -> int | None:
        """Return None, since a click is stored whenever it comes. The join decides whether it came in time."""
        return None

    @property
    def reach_days(self) -> int:
        return 0

    def mapping(self) -> ColumnMapping:
        return clicks_mapping(self.settings)

    def mapping_key(self) -> str:
        return clicks_key(self.settings)

    def name_columns(self, parsed: DataFrame) -> DataFrame:
        return parsed.withColumnsRenamed({"_id": "event_id", "event_time": "click_time"})

    def with_keys(self, rows: DataFrame) -> DataFrame:
        key = F.xxhash64("event_id", "click_time")
        always = F.lit(True)
        columns = {"_key": key, "_value": F.lit(0).cast("long"), "_content": key, "_label": F.lit(1)}
        return self._with_times(rows.withColumns(columns | {"_has_key": always, "_has_id": always}))


def streams_of(settings: Settings) -> list[Stream]:
    return [Stream(settings), ClickStream(settings)] if settings.clicks else [Stream(settings)]
