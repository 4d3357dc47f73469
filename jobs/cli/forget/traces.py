"""Erasing users from every file but the stored days. Each file is replaced atomically."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.forgotten import TOKEN, spellings, token_counts
from gme_pipeline.schemas.tables import WEIGHTS

ERASED = "(forgotten)"
USER_ID = "_id"  # the ID's column in the table `users`
# A text in single quotes. A quote mark that touches a word on its outer side is an apostrophe, and does not count.
QUOTATION = re.compile(r"(?s)(?<!\w)'(.*?)'(?!\w)")


class TextSearch:
    """A search for values in text that is not split into fields, whatever separators the values hold.

    The text is cut into tokens, which are words and single other characters. A value is found if one of its spellings,
    such as its escaped form in CSV or JSON, equals a run of whole tokens. So the ID `12` is not found in `123`.
    """

    def __init__(self, values: Iterable[str]) -> None:
        self.by_spelling = defaultdict[str, set[str]](set)
        for value in values:
            for spelled in spellings([value]):
                self.by_spelling[spelled].add(value)
        self.lengths = token_counts(self.by_spelling)  # in tokens

    def find(self, text: str) -> set[str]:
        tokens = TOKEN.findall(text)
        runs = ("".join(tokens[start : start + length]) for length in self.lengths for start in range(len(tokens)))
        return {value for run in runs for value in self.by_spelling.get(run, ())}


@dataclass(frozen=True)
class Traces:
    """The users to erase, the fields that may hold their IDs, and the means to erase them from a file."""

    warehouse: Warehouse
    users: Set[str]
    fields: Set[str]  # the fields that hold their IDs in the stored days
    id_fields: Set[str]  # those that hold them in any file, since an older file may use a former name
    columns: Set[str]  # those fields' names in the source files
    private: dict[str, set[str]] = field(default_factory=dict)  # by feature, the values that nobody else has
    found: set[str] = field(default_factory=set)  # the IDs that some file has held so far

    def erase_below(self, folder: str) -> int:
        """Erase the users from every parquet file below the folder, and return how many files had a trace."""
        return sum(self._rewrite(path) for path in self.warehouse.parquet_files(folder))

    def is_theirs(self, rows: pa.Table) -> pa.ChunkedArray:
        """Return which rows have one of the users' IDs, and add those IDs to `found`."""
        is_theirs = pa.chunked_array([pa.repeat(False, len(rows))])
        for name in self.id_fields & {*rows.column_names}:
            if pa.types.is_string(rows[name].type):
                is_theirs = pc.or_(is_theirs, pc.is_in(rows[name], self._ids))
                self._record_found(rows[name].filter(is_theirs))
        return is_theirs

    def erase_from_messages(self, path: str) -> bool:
        """Erase the users from a manifest, whose warnings quote faulty values, and return whether it changed."""
        record = self.warehouse.storage.read_json(path, dict[str, Any])
        if record is None:
            self.warehouse.storage.delete(path)  # it counts as absent anyway
            return True
        cleaned: dict[str, object] = {"warnings": [*map(self.redact, record.get("warnings", []))]}
        if "message" in record:  # the record of a failure has this in place of warnings
            cleaned = {"message": self.redact(record["message"])}
        changed = (record | cleaned) != record
        if changed:
            self.warehouse.storage.write_text(path, json.dumps(record | cleaned, indent=2))
        return changed

    def redact(self, message: str) -> str:
        """Return the message with `ERASED` in place of each quotation that holds an ID or a private value."""
        return QUOTATION.sub(lambda quote: ERASED if self._any_value.find(quote[1]) else quote[0], message)

    @cached_property
    def _ids(self) -> pa.Array:
        return pa.array(self.users, pa.string())

    @cached_property
    def _any_id(self) -> TextSearch:
        return TextSearch(self.users)

    @cached_property
    def _any_value(self) -> TextSearch:
        return TextSearch({*self.users}.union(*self.private.values()))

    @cached_property
    def _values_by_feature(self) -> dict[str, pa.Array]:
        """The values to erase: the IDs and the private values."""
        values = self.private | {name: {*self.users, *self.private.get(name, ())} for name in self.id_fields}
        return {name: pa.array(theirs, pa.string()) for name, theirs in values.items()}

    def _record_found(self, values: pa.ChunkedArray) -> None:
        self.found.update(self.users & {*values.unique().to_pylist()})

    def _without_users(self, rows: pa.Table) -> pa.Table:
        """Return the rows without the users. Their columns tell which kind of table they are from."""
        if rows.column_names[:2] == ["role", "field"]:
            # A vocabulary's rows stay, since their codes index the model's embeddings. Only the values are replaced.
            is_theirs = pc.and_(pc.equal(rows["role"], "context"), self._is_their_value(rows["field"], rows["value"]))
            placeholders = pc.binary_join_element_wise(f"{ERASED} ", rows["code"].cast(pa.string()), "")
            values = pc.if_else(is_theirs, placeholders, rows["value"])
            return rows.set_column(rows.column_names.index("value"), "value", values)
        if {"field", "crossed_field", "weight"} <= {*rows.column_names}:  # the online model's weights
            for field_column, value_column in (("field", "value"), ("crossed_field", "crossed_value")):
                rows = rows.filter(pc.invert(self._is_their_value(rows[field_column], rows[value_column])))
            return rows
        if rows.column_names == ["source_file", "reason", "raw"]:  # quarantined rows
            ids_by_row = [self._ids_in(raw) for raw in rows["raw"].to_pylist()]
            self.found.update(*ids_by_row)
            return rows.filter(pa.array([not ids for ids in ids_by_row], pa.bool_()))
        return rows.filter(pc.invert(self.is_theirs(rows)))

    def _is_their_value(self, fields: pa.ChunkedArray, values: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return which pairs of a field's name and a value are an ID or a private value of the users."""
        is_theirs = pa.chunked_array([pa.repeat(False, len(fields))])
        for name, theirs in self._values_by_feature.items():
            is_field = pc.equal(fields, name).fill_null(False)
            is_theirs = pc.or_(is_theirs, pc.and_(is_field, pc.is_in(values, theirs)))
        self._record_found(values.filter(is_theirs))
        return is_theirs

    def _ids_in(self, raw: str) -> Set[str]:
        """Return their IDs in a quarantined row, which is JSON of its fields unless it could not be parsed."""
        try:
            id_values = [value for key, value in json.loads(raw).items() if key in self.id_fields | self.columns]
        except (ValueError, AttributeError):
            id_values = []
        if not id_values:
            return self._any_id.find(raw)
        return self.users & {str(value).strip() for value in id_values}

    def _rewrite(self, path: str) -> bool:
        """Rewrite a parquet file without the users, if it has a trace of them, and return whether it had."""
        storage = self.warehouse.storage
        new_path = f"{path}.new"
        with self.warehouse.parquet(path) as file:
            batches = map(pa.table, _batches_to_search(file, self.id_fields))
            if all(self._without_users(rows).equals(rows) for rows in batches):
                return False
            with storage.create(new_path) as stream, pq.ParquetWriter(stream, file.schema_arrow) as writer:
                for batch in file.iter_batches():
                    writer.write_table(self._without_users(pa.table(batch)).cast(file.schema_arrow))
        storage.move(new_path, path)
        return True


def _batches_to_search(file: pq.ParquetFile, fields: Set[str]) -> Iterable[pa.RecordBatch]:
    """Return the file's batches, with only the columns that are needed to find a user."""
    # Beside the ID fields, these are the columns that `_without_users` reads in vocabularies, quarantine and weights.
    wanted = fields | {"role", "code", "source_file", "reason", "raw", *WEIGHTS.arrow_schema.names}
    names = [name for name in file.schema_arrow.names if name in wanted]
    return file.iter_batches(columns=names) if names else []
