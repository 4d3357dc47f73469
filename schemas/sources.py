"""Settings that map the user's files and columns onto ours."""

import codecs
import glob
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from gme_pipeline.schemas.strict import Section

FeatureType = Literal["category", "text", "list", "number", "vector"]
LONGEST_VALUE = 1_000  # in characters; a longer one is cut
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
        return self.type == "vector" or bool(self.encoder)

    @property
    def is_multivalued(self) -> bool:
        return self.type in ("text", "list")


Features = dict[str, Feature]


class Time(Section):
    shorthand = "column"

    column: str
    """The source column."""
    format: str | None = None
    """`epoch_seconds`, `epoch_millis` or a Spark pattern such as `dd/MM/yyyy HH:mm`. Unset: ISO or epoch."""


class Label(Section):
    shorthand = "column"

    column: str
    """The source column: 0/1, true/false or yes/no."""
    at_least: float | None = None
    """Makes a number a label: 1 from this value up."""


class Source(Section):
    path: str | None = None
    """A file, folder or glob of parquet, CSV or JSON Lines, gzipped or not. May hold `{ds}`."""
    delimiter: str | None = Field(default=None, min_length=1)
    """Of a CSV file. Unset: a comma, semicolon, tab or bar is detected."""
    encoding: str = "utf-8"
    """Of a text file."""
    columns: list[str] | None = None
    """Column names for a CSV file without a header."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Needed only when the file's numbers leave it open, as `1,234` does."""

    @field_validator("path")
    @classmethod
    def _anchor(cls, path: str | None, info: ValidationInfo) -> str | None:
        """Returns an absolute glob, in which what names an existing file is never a wildcard."""
        if path is None:
            return None
        folder, given = (info.context or {}).get("folder", Path.cwd()), Path(path).expanduser()
        if (folder / given).exists():
            return glob.escape(str(folder / given))
        return str(Path(glob.escape(str(folder))) / given)

    @field_validator("encoding")
    @classmethod
    def _name_codec(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"'{encoding}' is not a known encoding") from None

    @property
    def is_dated(self) -> bool:
        return "{ds}" in (self.path or "")


class Impressions(Source):
    path: str
    """A file, folder or glob of parquet, CSV or JSON Lines, gzipped or not. May hold `{ds}`."""
    ad_id: str
    """The column with the ad's ID."""
    time: Time
    """When the ad was shown."""
    label: Label
    """Whether it was clicked, or converted."""
    event_id: str | None = None
    """The column that identifies an event; redelivered events are then dropped."""
    features: Features = {}
    """The log's columns that the ranker sees, by name."""
    lateness_days: int = Field(default=3, ge=0)
    """How many nights after its own an event is still taken in."""
    allow_empty_days: bool = False
    """Whether a night may run although its day has no impressions."""


class Catalog(Source):
    id: str | None = None
    """The catalog's column with the ad's ID. Unset: the same name as in the log."""
    created: Time | None = None
    """When the ad was created; it does not exist on earlier nights."""
    attributes: Features = {}
    """What describes an ad, by name. Without `path` they are read from the log."""

    @model_validator(mode="after")
    def _created_needs_catalog(self) -> Self:
        if self.created and not self.path:
            raise ValueError("`created` is a column of the catalog, so it needs `path`")
        return self

    @property
    def coded(self) -> Features:
        """The attributes whose values get embeddings."""
        return {name: each for name, each in self.attributes.items() if each.type != "vector"}

    @property
    def contents(self) -> Features:
        """The stored columns of vectors: the user's own, and the encoded texts'."""
        named = (
            f"_{name}_vector" if each.encoder else name for name, each in self.attributes.items() if each.is_content
        )
        return dict.fromkeys(named, Feature(type="vector"))

    @property
    def parsed(self) -> Features:
        """The attributes, and the texts to encode as they are written."""
        return self.attributes | {
            f"_{name}_text": Feature(type="category", column=None if each.sql else each.column or name, sql=each.sql)
            for name, each in self.attributes.items()
            if each.encoder
        }

    @property
    def stored(self) -> Features:
        return self.parsed | self.contents


class Users(Source):
    path: str
    """A file, folder or glob, as for the log."""
    id: str
    """The column with the user's ID, here and in the log."""
    column: str | None = None
    """That column's name here, if the log's is another."""
    features: Features = {}
    """What describes a user, by name."""
