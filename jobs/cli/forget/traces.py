"""Taking users out of files that are not the stored days. Each file is replaced in one step."""

import json
import re
from collections.abc import Iterable, Set
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.forgotten import BETWEEN_CELLS
from gme_pipeline.schemas.tables import WEIGHTS

ERASED = "(forgotten)"


@dataclass(frozen=True)
class Traces:
    warehouse: Warehouse
    users: Set[str]
    fields: Set[str]  # that hold their IDs
    columns: Set[str]  # the same, as the sources name them

    def erase_below(self, folder: str) -> int:
        """From every parquet file. Returns how many had a trace."""
        return sum(self._rewrite(path) for path in self.warehouse.parquet_files(folder))

    def _without_users(self, rows: pa.Table) -> pa.Table:
        users = pa.array(self.users, pa.string())
        if rows.column_names[:2] == ["role", "field"]:  # a vocabulary keeps its codes, for the weights that follow them
            is_user = pc.and_(pc.is_in(rows["field"], pa.array(self.fields)), pc.is_in(rows["value"], users))
            unnamed = pc.binary_join_element_wise(f"{ERASED} ", rows["code"].cast(pa.string()), "")
            return rows.set_column(
                rows.column_names.index("value"), "value", pc.if_else(is_user, unnamed, rows["value"])
            )
        if {"field", "crossed_field", "weight"} <= {*rows.column_names}:  # the online model's weights
            for field, value in (("field", "value"), ("crossed_field", "crossed_value")):
                is_user = pc.and_(pc.is_in(rows[field], pa.array(self.fields)), pc.is_in(rows[value], users))
                rows = rows.filter(pc.invert(is_user))
            return rows
        if rows.column_names == ["source_file", "reason", "raw"]:
            return rows.filter(pa.array([not self._names_one(raw) for raw in rows["raw"].to_pylist()], pa.bool_()))
        for name in (self.fields | {"_id"}) & {*rows.column_names}:
            if pa.types.is_string(rows[name].type):
                rows = rows.filter(pc.invert(pc.is_in(rows[name], users)))
        return rows

    def erase_from_messages(self, path: str) -> bool:
        """Of a manifest, whose warnings quote faulty cells."""
        try:
            record = json.loads(self.warehouse.storage.read_text(path) or "")
        except ValueError:
            self.warehouse.storage.delete(path)  # it counts as absent anyway
            return True
        cleaned: dict[str, object] = {"warnings": [*map(self.unquoted, record.get("warnings", []))]}
        if "message" in record:  # of a failure
            cleaned = {"message": self.unquoted(record["message"])}
        if changed := record | cleaned != record:
            self.warehouse.storage.write_text(path, json.dumps(record | cleaned, indent=2))
        return changed

    def unquoted(self, said: str) -> str:
        return re.sub(r"'([^']*)'", lambda quote: ERASED if self._holds_one(quote[1]) else quote[0], said)

    def _names_one(self, raw: str) -> bool:
        try:
            cells = json.loads(raw)
            named = [value for key, value in cells.items() if key in self.fields | self.columns]
        except (ValueError, AttributeError):
            named = []
        return any(str(value).strip() in self.users for value in named) if named else self._holds_one(raw)

    def _holds_one(self, text: str) -> bool:
        return not self.users.isdisjoint([text, *re.split(BETWEEN_CELLS, text)])

    def _rewrite(self, path: str) -> bool:
        storage, change = self.warehouse.storage, self._without_users
        with self.warehouse.parquet(path) as file:
            if all(change(rows).equals(rows) for rows in map(pa.table, _searchable(file, self.fields))):
                return False
            with (
                storage.create(draft := f"{path}.new") as stream,
                pq.ParquetWriter(stream, file.schema_arrow) as writer,
            ):
                for batch in file.iter_batches():
                    writer.write_table(change(pa.table(batch)).cast(file.schema_arrow))
        storage.move(draft, path)
        return True


def _searchable(file: pq.ParquetFile, fields: Set[str]) -> Iterable[pa.RecordBatch]:
    wanted = fields | {"_id", "role", "code", "source_file", "reason", "raw", *WEIGHTS.arrow_schema.names}
    names = [name for name in file.schema_arrow.names if name in wanted]
    return file.iter_batches(columns=names) if names else []
