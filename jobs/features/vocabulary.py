"""Turning feature values into a model's codes. Spark's executors run this too, so it needs no torch.

A code is the integer that selects a value's embedding within its field.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gme_pipeline.jobs.columns import indices_in, positions_in_groups, rows_and_values
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas.declaration import FEATURE_TYPES
from gme_pipeline.schemas.tables import VOCABULARY

Role = Literal["attribute", "context"]
# Three codes are reserved, in gme_core too: for a list's unused places, no value, and a value outside the vocabulary.
PADDING, MISSING, UNSEEN, FIRST_KNOWN_CODE = range(4)
BUCKETS = 10  # a number is encoded as its decile


@dataclass(frozen=True)
class FieldVocabulary:
    """The vocabulary of one field. Its `values` have the codes from 3 on; a number's are its buckets' lower ends."""

    role: Role
    name: str
    type: str
    width: int  # how many codes a row has: more than one only for a text or a list
    values: pa.Array

    def encode(self, rows: pa.Table) -> NDArray[np.int32]:
        """Return the field's codes for each row, in the shape [rows, width]. A longer list is cut short."""
        codes = np.full((len(rows), self.width), PADDING, np.int32)
        codes[:, 0] = MISSING
        # A column is absent for an ad outside the catalog. It cannot be a feature that the settings have dropped,
        # since a model with such a feature is never loaded.
        if self.name not in rows.column_names or not len(rows):
            return codes
        column = rows[self.name].combine_chunks()
        if column.type.id != FEATURE_TYPES[self.type].id:
            raise PipelineError(f"The model reads '{self.name}' as a {self.type}, but it is stored as {column.type}.")
        row, values = rows_and_values(column)
        # This is each value's position within its list.
        position = positions_in_groups(row) if pa.types.is_list(column.type) else np.zeros(len(row), np.int64)
        if self.type == "number":
            index = np.searchsorted(self.values.to_numpy(), values.to_numpy(), side="right") - 1
        elif len(rows) == 1:  # Arrow would scan the whole vocabulary on every call
            index = np.array([self._index_by_value.get(value, -1) for value in values.to_pylist()], np.int64)
        else:
            index = indices_in(values, self.values)
        fits = position < self.width
        codes[row[fits], position[fits]] = index[fits] + FIRST_KNOWN_CODE  # not found is -1, which gives UNSEEN
        return codes

    @cached_property
    def _index_by_value(self) -> dict[str, int]:
        return {value: index for index, value in enumerate(self.values.to_pylist())}

    def to_table(self) -> pa.Table:
        """Return the field's rows of the table `vocabulary`, one for each code. The reserved codes have no value."""
        size = FIRST_KNOWN_CODE + len(self.values)
        is_number = self.type == "number"
        texts = pa.array(bucket_labels(self.values.to_pylist()), pa.string()) if is_number else self.values
        lower_ends = self.values if is_number else pa.nulls(len(self.values), pa.float64())
        return pa.table(
            [
                *(pa.repeat(constant, size) for constant in (self.role, self.name, self.type, self.width)),
                np.arange(size),
                *(pa.concat_arrays([pa.nulls(FIRST_KNOWN_CODE, array.type), array]) for array in (texts, lower_ends)),
            ],
            schema=VOCABULARY.arrow_schema,
        )


class Vocabulary:
    """The vocabularies of all of a model's fields: the ads' attributes and the context's features."""

    def __init__(self, fields: Sequence[FieldVocabulary]) -> None:
        self.all_fields = sorted(fields, key=lambda field: (field.role, field.name))

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        fields = []
        for field in table.filter(pc.field("code") == 0).to_pylist():  # one row of each field
            is_field = (pc.field("role") == field["role"]) & (pc.field("field") == field["field"])
            rows = table.filter(is_field).sort_by("code").slice(FIRST_KNOWN_CODE)
            values = rows["lower" if field["type"] == "number" else "value"].combine_chunks()
            fields.append(FieldVocabulary(field["role"], field["field"], field["type"], field["width"], values))
        return cls(fields)

    def to_table(self) -> pa.Table:
        return pa.concat_tables(
            [VOCABULARY.arrow_schema.empty_table(), *map(FieldVocabulary.to_table, self.all_fields)]
        )

    def fields(self, role: Role) -> list[FieldVocabulary]:
        """Return the role's fields in the order of their code columns, which is by name."""
        return [field for field in self.all_fields if field.role == role]

    def encode(self, role: Role, rows: pa.Table) -> NDArray[np.int32]:
        """Return the codes of the role's fields side by side, in the shape [rows, the sum of their widths]."""
        no_columns = np.empty((len(rows), 0), np.int32)  # the result if the role has no field
        return np.hstack([no_columns, *(field.encode(rows) for field in self.fields(role))])

    def codes_by_field(self, role: Role, codes: NDArray) -> dict[str, NDArray]:
        """Split a matrix of codes into each field's columns. A text or a list has several, and any other field one."""
        fields = self.fields(role)
        ends = accumulate(field.width for field in fields)
        return {field.name: codes[:, end - field.width : end] for field, end in zip(fields, ends, strict=True)}


def quantile_edges(values: np.ndarray) -> list[float]:
    """Return each bucket's lower end, the first being minus infinity. Without values there are no buckets."""
    if not len(values):
        return []
    edges = np.quantile(values, np.arange(1, BUCKETS) / BUCKETS, method="higher")
    if (edges == values.min()).any():
        larger = values[values > values.min()]
        if larger.size:
            edges = np.append(edges, larger.min())  # a mostly zero column still tells zero from the rest
    return [-np.inf, *np.unique(edges[edges > values.min()]).tolist()]


def bucket_labels(edges: list[float]) -> list[str]:
    return [f"[{lower:.15g}, {upper:.15g})" for lower, upper in pairwise([*edges, math.inf])]
