"""What `gme rollback` has withdrawn. It changes only under the feature store's lock."""

from pydantic import BaseModel

from gme_pipeline.jobs.warehouse.files import Warehouse

FILE = "withdrawn.json"


class Withdrawals(BaseModel):
    models: list[str] = []
    nights: dict[str, str] = {}  # with the token of the vectors; other vectors for the night may be published

    @classmethod
    def read(cls, warehouse: Warehouse) -> "Withdrawals":
        return cls.model_validate_json(warehouse.storage.read_text(warehouse.path(FILE)) or "{}")

    def write(self, warehouse: Warehouse) -> None:
        warehouse.storage.write_text(warehouse.path(FILE), self.model_dump_json(indent=2))
