"""Moving several files and folders into place so that a crash leaves all of them or none.

The journal is the point of no return: without one, staged work is dropped; with one, whoever
takes the same lock next finishes the moves.
"""

import json
import re

from gme_pipeline.jobs.warehouse.files import Warehouse

STAGING = "_staging"
# What a staged file moves as: with its correction, its partition or its model, or else alone.
TARGET = re.compile(r"(?!manifests/|reports/)(replaced/[^/]+/[^/]+|.*?/ds=[^/]+|models/[^/]+)|.*")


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
        targets = self._journaled()
        if pending := [each for each in targets if storage.exists(f"{self.folder}/new/{each}")]:
            storage.delete(path(targets[-1]))
        for each in pending:
            storage.install(f"{self.folder}/new/{each}", path(each))
        storage.delete(self._journal)
        storage.delete(self.folder)

    def _journaled(self) -> list[str]:
        """A damaged journal is rebuilt from what is still staged. The manifest, or else the ledger, moves last."""
        storage, staged = self.warehouse.storage, f"{self.folder}/new"
        try:
            text = storage.read_text(self._journal)
            return [] if text is None else json.loads(text)
        except ValueError:
            files = [file.removeprefix(f"{staged}/") for file in storage.sizes(staged)]
            # `install` leaves what it replaced under a hidden name.
            left = {found[0] for file in files if "/." not in f"/{file}" and (found := TARGET.match(file))}
            marks = {each for each in left if each.startswith("manifests/")} or left & {"ledger.json"}
            return [*sorted(left - marks), *marks] if marks else []
