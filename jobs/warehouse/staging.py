"""Moving several files and folders into place so that a crash leaves all of them or none.

The journal is the point of no return: without one, staged work is dropped; with one, whoever
takes the same lock next finishes the moves. In a bucket each process stages in a folder of its own,
and the next holder writes an empty journal there before it drops the work, so a late commit fails.
"""

import json
import re

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.ledger import CLICK_LEDGER, LEDGER

STAGING, JOURNAL = "_staging", "journal.json"
# What a staged file moves as: with its correction, its partition or its model, or else alone.
TARGET = re.compile(r"(?!manifests/|reports/)(replaced/[^/]+/[^/]+|.*?/ds=[^/]+|models/[^/]+)|.*")


class Staging:
    def __init__(self, warehouse: Warehouse, name: str) -> None:
        """The caller holds a lock that makes `name` theirs alone."""
        self.warehouse, self.name = warehouse, name
        self.folder = warehouse.path(STAGING, name + warehouse.storage.holder)
        self._targets: set[str] = set()

    def stage(self, target: str) -> str:
        """Where to write what will replace `target`."""
        self._targets.add(target.removeprefix(self.warehouse.path("")))
        return self.staged(target)

    def staged(self, path: str) -> str:
        """Where to find what has been staged for `path`, or below it."""
        return f"{self.folder}/new/{path.removeprefix(self.warehouse.path(''))}"

    def scratch(self, name: str) -> str:
        """A place that is not committed."""
        return f"{self.folder}/scratch/{name}"

    def spill_folder(self) -> str | None:
        """For DuckDB, if the warehouse is a disk."""
        return None if self.warehouse.storage.prefix else self.scratch("spill")

    def commit(self, mark: str) -> None:
        """`mark`, a staged file, is absent while the others move, and comes last."""
        last = mark.removeprefix(self.warehouse.path(""))
        self.warehouse.storage.sync(f"{self.folder}/new")
        self.warehouse.storage.write_first(
            f"{self.folder}/{JOURNAL}", json.dumps([*sorted(self._targets - {last}), last])
        )
        self.recover()

    def folders(self) -> list[str]:
        """Of every holder that has left one."""
        names = self.warehouse.storage.names(self.warehouse.path(STAGING))
        return [self.warehouse.path(STAGING, each) for each in names if each.partition("~")[0] == self.name]

    def recover(self) -> None:
        storage, path = self.warehouse.storage, self.warehouse.path
        for folder in filter(storage.exists, self.folders()):
            storage.fence(journal := f"{folder}/{JOURNAL}", "[]")
            targets = self._journaled(folder)
            if pending := [each for each in targets if storage.exists(f"{folder}/new/{each}")]:
                storage.delete(path(targets[-1]))
            for each in pending:
                storage.install(f"{folder}/new/{each}", path(each))
            storage.delete(journal if targets else f"{folder}/new")  # no journal may meet half of its files
            storage.delete(folder)

    def _journaled(self, folder: str) -> list[str]:
        """A damaged journal is rebuilt from what is still staged. The manifest, or else the ledger, moves last."""
        storage, staged = self.warehouse.storage, f"{folder}/new"
        try:
            text = storage.read_text(f"{folder}/{JOURNAL}")
            return [] if text is None else json.loads(text)
        except ValueError:
            files = [file.removeprefix(f"{staged}/") for file in storage.sizes(staged)]
            # `install` leaves what it replaced under a hidden name.
            left = {found[0] for file in files if "/." not in f"/{file}" and (found := TARGET.match(file))}
            marks = {each for each in left if each.startswith("manifests/")} or left & {LEDGER} or left & {CLICK_LEDGER}
            return [*sorted(left - marks), *marks] if marks else []
