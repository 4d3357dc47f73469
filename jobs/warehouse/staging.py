"""Moving several files and folders into place so that a crash leaves all of them or none.

The journal is the point of no return: without one, staged work is dropped; with one, whoever
takes the same lock next finishes the moves.
"""

import json

from gme_pipeline.jobs.warehouse.files import Warehouse

STAGING = "_staging"


class Staging:
    def __init__(self, warehouse: Warehouse, name: str) -> None:
        """The caller holds a lock that makes `name` theirs alone."""
        self.warehouse, self.folder = warehouse, warehouse.path(STAGING, name)
        self._journal = f"{self.folder}/journal.json"
        self._targets: set[str] = set()

    def stage(self, target: str) -> str:
        """Where to write what will replace `target`."""
        relative = target.removeprefix(self.warehouse.path(""))
        self._targets.add(relative)
        return f"{self.folder}/new/{relative}"

    def scratch(self, name: str) -> str:
        """A place that is not committed."""
        return f"{self.folder}/scratch/{name}"

    def commit(self, mark: str) -> None:
        """`mark`, a staged file, is absent while the others move, and comes last."""
        last = mark.removeprefix(self.warehouse.path(""))
        self.warehouse.storage.sync(f"{self.folder}/new")
        self.warehouse.storage.write_text(self._journal, json.dumps([*sorted(self._targets - {last}), last]))
        self.settle()

    def settle(self) -> None:
        storage, path = self.warehouse.storage, self.warehouse.path
        targets = json.loads(storage.read_text(self._journal) or "[]")
        if pending := [each for each in targets if storage.exists(f"{self.folder}/new/{each}")]:
            storage.delete(path(targets[-1]))
        for each in pending:
            storage.install(f"{self.folder}/new/{each}", path(each))
        storage.delete(self._journal)
        storage.delete(self.folder)
