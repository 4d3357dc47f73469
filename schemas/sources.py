"""Settings that map the user's files and columns onto ours.

The log is the files of impressions. A stored column is one of the warehouse's, whose name starts with `_` if the
pipeline added it. The fields' docstrings become `docs/settings.md`, and `docs/connect.md` has examples.
"""

import codecs
import glob
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationInfo, field_validator, model_validator

from gme_pipeline.schemas.addresses import address_in
from gme_pipeline.schemas.strict import Section, settings_folder

FeatureType = Literal["category", "text", "list", "number", "vector"]
# How the rows of two files that cover the same time combine: see `Impressions.overlap`.
Overlap = Literal["add", "merge", "replace"]
LONGEST_VALUE = 1_000  # in characters; a longer one is cut
COMPUTED_USER_ID = "user_key"  # the name under which a `users.id` by SQL is stored
SCORE = "_score"  # the name under which `impressions.score` is stored
LOGGED = "logged"  # the method, in the report and the backtest, whose predictions are those scores
# The warehouse has columns of these names, so no feature may take one.
RESERVED_NAMES = frozenset({"ad_id", "arrived_ds", "draw", "ds", "event_id", "event_time", "label", "probability"})


class Feature(Section):
    shorthand = "type"

    type: FeatureType
    """`category`, `text` (lower-cased words), `list`, `number` (bucketed by quantile) or an ad's `vector`."""
    column: str | None = None
    """The source column, if it is not the feature's name. `a.b` reaches into a nested column."""
    sql: str | None = None
    """A Spark SQL expression over the source's columns, in place of a column."""
    separator: str = Field(default="|", min_length=1)
    """What separates the values of a `list` that is written as text."""
    max_values: int = Field(default=64, ge=1, le=1024)
    """How many distinct values of a `list` or `text` are kept. Longer ones are cut and counted."""
    encoder: str | None = Field(default=None, min_length=1)
    """For an ad's `text`: a Sentence Transformers model, as a hub name or a folder. Needs the `encoder` extra."""

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.column and self.sql:
            raise ValueError("give `column` or `sql`, not both")
        if self.encoder and self.type != "text":
            raise ValueError("an `encoder` reads only the type `text`")
        return self

    @property
    def is_content(self) -> bool:
        """Return whether the feature is a dense vector, either given or encoded from text."""
        return self.type == "vector" or bool(self.encoder)

    @property
    def is_multivalued(self) -> bool:
        return self.type in ("text", "list")


Features = dict[str, Feature]


class Sql(Section):
    """An ID that is computed, as one that spans two columns is."""

    sql: str = Field(min_length=1)
    """A Spark SQL expression over the source's columns."""

    def __str__(self) -> str:
        return self.sql


def _name_or_sql(given: Any) -> str | Sql:
    """Validate a column's name or an SQL expression.

    Left to itself, pydantic would try both types of the union, and report one mistake twice.
    """
    if isinstance(given, dict | Sql):
        return Sql.model_validate(given)
    return TypeAdapter(str, config={"coerce_numbers_to_str": True}).validate_python(given)


# Where a value comes from: the name of a column, or an expression.
Origin = Annotated[str | Sql, BeforeValidator(_name_or_sql)]


class ColumnOrSql(Section):
    shorthand = "column"

    column: str = ""
    sql: str | None = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if bool(self.column) == bool(self.sql):
            raise ValueError("give either `column` or `sql`")
        return self

    @property
    def origin(self) -> str | Sql:
        return Sql(sql=self.sql) if self.sql else self.column


class Time(ColumnOrSql):
    column: str = ""
    """The source column."""
    sql: str | None = None
    """A Spark SQL expression in place of a column, such as `concat(date, ' ', hour, ':00')`."""
    format: str | None = None
    """`epoch_seconds` (or `_millis`, `_micros`), or a Spark pattern such as `dd/MM/yyyy HH:mm`. Unset: ISO or epoch."""


class Label(ColumnOrSql):
    column: str = ""
    """The source column: 0/1, true/false, t/f or yes/no."""
    sql: str | None = None
    """A Spark SQL expression in place of a column, such as `event = 'click'`."""
    at_least: float | None = None
    """Makes a number a label: 1 from this value up."""


class Source(Section):
    path: str | None = None
    """A file, folder or glob of parquet, ORC, Avro, CSV or JSON, or a Delta or Iceberg table. May hold `{ds}`."""
    delimiter: str | None = Field(default=None, min_length=1)
    """Of a CSV file. Unset: a comma, semicolon, tab or bar is detected."""
    encoding: str = "utf-8"
    """Of a text file."""
    columns: list[str] | None = None
    """Column names for a CSV file without a header."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Needed only when the file's numbers leave it open, as `1,234` does."""
    quoted: bool | None = None
    """Of a CSV file. False: `"` is a character like any other. True: a quoted cell may hold what looks like rows."""
    nulls: list[str] = ["\\N"]
    """The texts that stand for a missing value."""
    whole_numbers: bool = True
    """Reads the text `101.0` as `101`, since pandas writes the former in a column with gaps."""

    @field_validator("path")
    @classmethod
    def _resolve_path(cls, path: str | None, info: ValidationInfo) -> str | None:
        """Return the path as an absolute glob. Characters in the name of an existing file are never wildcards."""
        if path is None:
            return None
        if address := address_in(path):
            return address
        folder = settings_folder(info.context)
        given = Path(path).expanduser()
        if (folder / given).exists():
            return glob.escape(str(folder / given))
        return str(Path(glob.escape(str(folder))) / given)

    @field_validator("encoding")
    @classmethod
    def _canonical_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")  # `utf-8-sig` is UTF-8 with a byte order mark
        except LookupError:
            raise ValueError(f"'{encoding}' is not a known encoding") from None

    @property
    def is_dated(self) -> bool:
        """Return whether the path names each day's files by their date."""
        return "{ds}" in (self.path or "")


class Impressions(Source):
    path: str
    """A file, folder or glob of parquet, ORC, Avro, CSV or JSON, or a Delta or Iceberg table. May hold `{ds}`."""
    ad_id: Origin
    """The column with the ad's ID, or `{sql: ...}`."""
    time: Time
    """When the ad was shown."""
    label: Label | None = None
    """Whether it was clicked, or converted. Needed unless `clicks` is set."""
    count: str | None = None
    """For rows that are totals: the column of their impressions. The label's column then counts the clicks."""
    weight: str | None = None
    """For a sampled log: the column with the number of impressions that a row stands for, which may be a fraction."""
    score: Origin | None = None
    """The column with your own ranker's probability, before any offset of ours, or `{sql: ...}`."""
    event_id: Origin | None = None
    """The column that identifies an event, or `{sql: ...}`; redelivered events are then dropped."""
    where: str | None = None
    """A Spark SQL condition over the source's columns. Other rows are counted as `filtered`."""
    features: Features = {}
    """The log's columns that the ranker sees, by name."""
    overlap: Overlap | None = None
    """How files of the same time combine where no key says: `add`, `merge` or `replace`. Unset: inferred."""
    lateness_days: int = Field(default=3, ge=0)
    """How many nights after its own an event is still taken in."""
    allow_empty_days: bool = False
    """Whether a night may run although its day has no impressions."""

    @property
    def totals(self) -> Features:
        """Return the stored columns `_impressions` and `_clicks`, if the rows are aggregated or weighted."""
        if self.weight:  # both are read from the weight, and `_clicks` is then multiplied by the label
            return dict.fromkeys(("_impressions", "_clicks"), Feature(type="number", column=self.weight))
        if not self.count or not self.label:
            return {}
        clicks = Feature(type="number", column=self.label.column or None, sql=self.label.sql)
        return {"_impressions": Feature(type="number", column=self.count), "_clicks": clicks}

    @property
    def measures(self) -> Features:
        """Return the stored columns that are not features: any `totals`, and any score of the user's ranker."""
        if isinstance(self.score, Sql):
            return self.totals | {SCORE: Feature(type="number", sql=self.score.sql)}
        if self.score:
            return self.totals | {SCORE: Feature(type="number", column=self.score)}
        return self.totals


class Clicks(Source):
    path: str
    """A file, folder or glob, as for the log. Each row is a click, or a conversion."""
    event_id: Origin
    """The column with the `impressions.event_id` of the impression that it belongs to, or `{sql: ...}`."""
    time: Time
    """When it happened."""
    window_days: int = Field(default=7, ge=1, le=365)
    """How long after its impression it still counts."""
    where: str | None = None
    """A Spark SQL condition over the source's columns. Other rows are passed over."""


class Catalog(Source):
    id: Origin | None = None
    """The catalog's column with the ad's ID, or `{sql: ...}`. Unset: the same as in the log."""
    created: Time | None = None
    """When the ad was created; it does not exist on earlier nights."""
    version: Time | None = None
    """A time or a number, such as `updated_time`. Of several rows for one ad, the highest wins."""
    active: str | None = None
    """A Spark SQL condition over the catalog's columns. Other ads have ended, and get no vector."""
    attributes: Features = {}
    """What describes an ad, by name. Without `path` they are read from the log."""

    @model_validator(mode="after")
    def _catalog_keys_need_path(self) -> Self:
        if self.created and not self.path:
            raise ValueError("`created` is a column of the catalog, so it needs `path`")
        if self.version and not self.path:
            raise ValueError("`version` is a column of the catalog, so it needs `path`")
        if self.active and not self.path:
            raise ValueError("`active` is a condition on the catalog, so it needs `path`")
        return self

    @property
    def embedded_attributes(self) -> Features:
        """Return the attributes whose values get embeddings."""
        return {name: feature for name, feature in self.attributes.items() if feature.type != "vector"}

    @property
    def contents(self) -> Features:
        """Return the stored vector columns: the user's own vectors, and those of the encoded texts."""
        names = (
            vector_column_of(name) if feature.encoder else name
            for name, feature in self.attributes.items()
            if feature.is_content
        )
        return dict.fromkeys(names, Feature(type="vector"))

    @property
    def model_inputs(self) -> Features:
        """Return the stored columns that the generator and the graph read."""
        return self.embedded_attributes | self.contents

    @property
    def fields_to_parse(self) -> Features:
        """Return the columns to parse: the attributes, and the untokenized text of each one that has an encoder."""
        texts = {}
        for name, feature in self.attributes.items():
            if feature.encoder:
                column = source_column_of(name, feature)
                # The type `category` keeps the text in one piece.
                texts[text_column_of(name)] = Feature(type="category", column=column, sql=feature.sql)
        return self.attributes | texts

    @property
    def stored(self) -> Features:
        """Return all of the catalog's stored attribute columns."""
        return self.fields_to_parse | self.contents


class Users(Source):
    path: str
    """A file, folder or glob, as for the log."""
    id: str
    """The column with the user's ID, here and in the log. Or `{sql: ...}`, whose value is stored as `user_key`."""
    id_sql: str | None = None  # where `id: {sql: ...}` is kept, so that `id` always names the stored column
    column: Origin | None = None
    """That column's name here, or `{sql: ...}`, if the log's is another."""
    version: Time | None = None
    """A time or a number. Of several rows for one user, the highest wins."""
    features: Features = {}
    """What describes a user, by name."""

    @model_validator(mode="before")
    @classmethod
    def _name_computed_id(cls, given: Any) -> Any:
        """Move the expression of `id: {sql: ...}` to `id_sql`, and set `id` to the name of its stored column."""
        if isinstance(given, dict) and isinstance(given.get("id"), dict):
            return given | {"id": COMPUTED_USER_ID, "id_sql": Sql.model_validate(given["id"]).sql}
        return given

    @property
    def id_in_log(self) -> str | Sql:
        """Return the column or the expression that gives the user's ID in the log."""
        return Sql(sql=self.id_sql) if self.id_sql else self.id

    @property
    def id_in_file(self) -> str | Sql:
        """Return the column or the expression that gives the user's ID in the users' file."""
        return self.column or self.id_in_log


def origin_of(name: str, feature: Feature) -> str | Sql:
    """Return the source's column or the expression that a feature is read from."""
    return Sql(sql=feature.sql) if feature.sql else feature.column or name


def source_column_of(name: str, feature: Feature) -> str | None:
    """Return the source's column that a feature is read from, or None if SQL computes it."""
    origin = origin_of(name, feature)
    return None if isinstance(origin, Sql) else origin


def text_column_of(attribute: str) -> str:
    """Return the stored column with the untokenized text of an attribute that has an encoder."""
    return f"_{attribute}_text"


def is_text_column(name: str) -> bool:
    """Tell whether `name` is one that `text_column_of` gives."""
    return name.startswith("_") and name.endswith("_text")


def vector_column_of(attribute: str) -> str:
    """Return the stored column with the vector that an attribute's encoder makes of its text."""
    return f"_{attribute}_vector"
