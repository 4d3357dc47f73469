"""A reader of Avro container files into Arrow batches. Spark's own reader is a jar that PySpark does not ship."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import fastavro
import pyarrow as pa

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.sources.compression import decompress

BATCH_ROWS = 50_000
MOST_DECIMAL_DIGITS = 38  # of Arrow's `decimal128`
PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
}
LOGICAL_TYPES = {
    "date": pa.date32(),
    "timestamp-millis": pa.timestamp("us", "UTC"),
    "timestamp-micros": pa.timestamp("us", "UTC"),
    "local-timestamp-millis": pa.timestamp("us"),
    "local-timestamp-micros": pa.timestamp("us"),
    "time-millis": pa.string(),
    "time-micros": pa.string(),
    "uuid": pa.string(),
}


def avro_schema(path: str) -> pa.Schema:
    with _open_records(path) as records:
        kind = _arrow_type(records.writer_schema, named_types={})
    if not pa.types.is_struct(kind):
        raise PipelineError(f"{path} is Avro, but its rows are not records.")
    return pa.schema(kind)


def read_avro(path: str) -> pa.RecordBatchReader:
    schema = avro_schema(path)
    row_type = pa.struct(schema)

    def batches() -> Iterator[pa.RecordBatch]:
        with _open_records(path) as records:
            while rows := [_convert_value(row, row_type) for row in islice(records, BATCH_ROWS)]:
                yield pa.RecordBatch.from_pylist(rows, schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


@contextmanager
def _open_records(path: str) -> Iterator[Any]:
    with decompress(path) as stream:
        try:
            yield fastavro.reader(stream)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each codec has an error of its own for damaged bytes
            raise PipelineError(f"{path} cannot be read as Avro: {one_line(error)}") from None


def _arrow_type(schema: Any, named_types: dict[str, pa.DataType]) -> pa.DataType:
    """Return the Arrow type for an Avro schema, and record it in `named_types` if it has a name.

    What Arrow has no type for becomes text: a union of different types, or a record that contains itself.
    """
    if isinstance(schema, str):  # a primitive, or the name of an earlier type, perhaps after a namespace and a dot
        return PRIMITIVES.get(schema) or named_types.get(schema.rpartition(".")[2], pa.string())
    if isinstance(schema, list):  # a union
        kinds = {_arrow_type(branch, named_types) for branch in schema if branch != "null"}
        return kinds.pop() if len(kinds) == 1 else pa.string()
    if schema.get("logicalType") == "decimal":
        digits = schema["precision"]
        kind = pa.decimal128(digits, schema.get("scale", 0)) if digits <= MOST_DECIMAL_DIGITS else pa.string()
    elif schema.get("logicalType") in LOGICAL_TYPES:
        kind = LOGICAL_TYPES[schema["logicalType"]]
    elif schema["type"] == "record":
        fields = [(field["name"], _arrow_type(field["type"], named_types)) for field in schema["fields"]]
        kind = pa.struct(fields) if fields else pa.string()
    elif schema["type"] == "array":
        kind = pa.list_(_arrow_type(schema["items"], named_types))
    elif schema["type"] == "map":
        kind = pa.map_(pa.string(), _arrow_type(schema["values"], named_types))
    else:
        kind = _arrow_type(schema["type"], named_types)
    if "name" in schema:
        named_types[schema["name"].rpartition(".")[2]] = kind
    return kind


def _convert_value(value: Any, kind: pa.DataType) -> Any:
    """Convert a value to the Arrow type `kind`, which means to text wherever `_arrow_type` chose text."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(kind, pa.StructType):
        return {field.name: _convert_value(value[field.name], field.type) for field in kind}
    if isinstance(kind, pa.MapType):
        return [(key, _convert_value(item, kind.item_type)) for key, item in value.items()]
    if isinstance(kind, pa.ListType):
        return [_convert_value(item, kind.value_type) for item in value]
    if not pa.types.is_string(kind):
        return value
    if isinstance(value, dict | list | bool):
        return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)
