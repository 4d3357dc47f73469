"""The Feast definitions of gme-pipeline's features.

The pipeline copies this file into your own Feast repository, and keeps it up to date there.
Without it, your `feast apply` would delete these views.
"""

from typing import Any

from feast import Entity, FeatureView, Field, FileSource, ValueType
from feast.data_format import ParquetFormat
from feast.types import Array, Float32, Float64, Int32, Int64, String

TAGS = {"made_by": "gme-pipeline"}
TYPES: dict[str, Any] = {
    "string": String,
    "int32": Int32,
    "int64": Int64,
    "double": Float64,
    "list<item: float>": Array(Float32),
}


def define(entity: str, views: dict[str, dict[str, Any]]) -> list[Any]:
    """Return the entity and the views. Each view has a `path`, a `time` column and typed, described `columns`."""
    ad = Entity(name=entity, join_keys=["ad_id"], value_type=ValueType.STRING)
    definitions: list[Any] = [ad]
    for name, view in views.items():
        source = FileSource(
            name=f"gme_{name}", path=view["path"], file_format=ParquetFormat(), timestamp_field=view["time"]
        )
        fields = [Field(name=column, dtype=TYPES[kind], description=text) for column, kind, text in view["columns"]]
        definitions.append(FeatureView(name=name, entities=[ad], schema=fields, source=source, tags=TAGS))
    return definitions
