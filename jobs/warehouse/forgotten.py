"""The users whom `gme forget` has erased. They are known by salted digests, so that no ID is kept."""

import hashlib
import secrets

from pydantic import BaseModel, Field

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.warehouse.files import Warehouse

FORGOTTEN = "forgotten.json"
DIGITS = 24
BETWEEN_CELLS = r"""[\s,;|"':{}\[\]]+"""  # in a row that could not be parsed


class Forgotten(BaseModel):
    salt: str = Field(default_factory=secrets.token_hex, pattern="^[0-9a-f]+$")
    digests: dict[str, list[str]] = {}  # by the field that names the user
    models: list[str] = []  # that learned from them, and so must be replaced

    def digest(self, user: str) -> str:
        return hashlib.sha256((self.salt + user).encode()).hexdigest()[:DIGITS]

    def write(self, warehouse: Warehouse) -> None:
        warehouse.storage.write_text(warehouse.path(FORGOTTEN), self.model_dump_json())

    @classmethod
    def read(cls, warehouse: Warehouse) -> "Forgotten":
        try:
            text = warehouse.storage.read_text(warehouse.path(FORGOTTEN))
            return cls() if text is None else cls.model_validate_json(text)
        except ValueError:
            raise PipelineError(
                f"{warehouse.path(FORGOTTEN)} is damaged, so erased users could come back. "
                "Restore it, or delete it and run `gme forget` for all of them again."
            ) from None
