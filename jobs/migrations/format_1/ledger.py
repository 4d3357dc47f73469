"""The ledger of format 1, which knew a source file by its path, size and time of modification."""

from pydantic import BaseModel

from gme_pipeline.jobs.sources.listing import SourceFile


class OldFile(BaseModel):
    bytes: int
    modified_ns: int
    ds: str | None
    days: list[str]
    read_through: str  # its rows of later days were not stored yet


class OldLedger(BaseModel):
    timezone: str
    mapping_key: str
    field_types: dict[str, str] = {}
    loads: int = 0
    loaded_after: dict[str, str] = {}
    files: dict[str, OldFile] = {}  # by path

    def path_of(self, file: SourceFile) -> str | None:
        """Return the path at which the file was read. It differs from today's if the log has moved."""
        if file.path in self.files:
            return file.path
        return next((path for path in self.files if path.endswith(f"/{file.name}")), None)
