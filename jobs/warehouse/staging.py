"""Atomic commits: several files and folders move into place so that a crash leaves all of them or none.

The journal is the point of no return: without one, staged work is dropped; with one, whoever
takes the same lock next finishes the moves. In a bucket each process stages in a folder of its own,
and the lock's next owner writes an empty journal there before it drops the work, so a late commit fails.
"""

import json
import re

from pydantic import TypeAdapter

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.ledger import CLICK_LEDGER, LEDGER

STAGING = "_staging"
JOURNAL = "journal.json"
# Matches the unit in which a staged file moves: the folder of its correction, partition or model, or else itself.
# Manifests and reports lie in partitions too, but move one file at a time.
TARGET = re.compile(r"(?!manifests/|reports/)(replaced/[^/]+/[^/]+|.*?/ds=[^/]+|models/[^/]+)|.*")


class Staging:
    """A folder in which output waits, below `new/` and under its path in the warehouse, until it is committed."""

    def __init__(self, warehouse: Warehouse, name: str) -> None:
        """Open the staging area `name`. The caller must hold a lock that keeps others from using that name."""
        self.warehouse = warehouse
        self.name = name
        self.folder = warehouse.path(STAGING, name + warehouse.storage.process_suffix)
        self._targets: set[str] = set()

    def stage(self, target: str) -> str:
        """Add `target` to the commit, and return the path at which to write its replacement."""
        self._targets.add(self._relative(target))
        return self.staged(target)

    def staged(self, path: str) -> str:
        """Return the path of what has been staged for `path`, or below it."""
        return f"{self.folder}/new/{self._relative(path)}"

    def scratch(self, name: str) -> str:
        """Return a path for temporary files, which are not committed."""
        return f"{self.folder}/scratch/{name}"

    def spill_folder(self) -> str | None:
        """Return a folder that DuckDB can spill to, or None if the warehouse is in a bucket."""
        return None if self.warehouse.storage.prefix else self.scratch("spill")

    def commit(self, mark: str) -> None:
        """Move all targets into place.

        `mark` is the staged file, such as a manifest, whose presence tells readers that the others are complete. It is
        absent while they move, and comes last.
        """
        last = self._relative(mark)
        self.warehouse.storage.sync(f"{self.folder}/new")
        targets = [*sorted(self._targets - {last}), last]
        self.warehouse.storage.write_first(f"{self.folder}/{JOURNAL}", json.dumps(targets))
        self.recover()  # which makes the moves, just as it would after a crash

    def folders(self) -> list[str]:
        """Return the staging folders that any process has left under this name."""
        names = self.warehouse.storage.names(self.warehouse.path(STAGING))
        # In a bucket, a name ends in `~` and the ID of its process.
        return [self.warehouse.path(STAGING, name) for name in names if name.partition("~")[0] == self.name]

    def recover(self) -> None:
        """Finish every commit that has a journal, and drop staged work that has none."""
        storage = self.warehouse.storage
        for folder in filter(storage.exists, self.folders()):
            journal = f"{folder}/{JOURNAL}"
            storage.fence(journal, "[]")  # a stalled process that has written no journal yet now never can
            targets = self._journal_targets(folder)
            pending = [target for target in targets if storage.exists(f"{folder}/new/{target}")]
            if pending:
                storage.delete(self.warehouse.path(targets[-1]))  # the mark is absent while the others move
            for target in pending:
                storage.install(f"{folder}/new/{target}", self.warehouse.path(target))
            # A crash while the folder is deleted must not leave a journal with half of its files.
            storage.delete(journal if targets else f"{folder}/new")
            storage.delete(folder)

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.warehouse.root}/")

    def _journal_targets(self, folder: str) -> list[str]:
        """Return the targets that the folder's journal lists, in the order in which they move.

        A damaged journal is rebuilt from what is still staged. The manifest, or else the ledger, moves last.
        """
        storage = self.warehouse.storage
        staged = f"{folder}/new"
        try:
            text = storage.read_text(f"{folder}/{JOURNAL}")
            return [] if text is None else TypeAdapter(list[str]).validate_json(text)
        except ValueError:
            files = [file.removeprefix(f"{staged}/") for file in storage.sizes(staged)]
            # `install` leaves what it replaced under a hidden name.
            visible_files = [file for file in files if "/." not in f"/{file}"]
            targets = {match[0] for match in map(TARGET.match, visible_files) if match}
            manifests = {target for target in targets if target.startswith("manifests/")}
            marks = manifests or targets & {LEDGER} or targets & {CLICK_LEDGER}
            return [*sorted(targets - marks), *marks] if marks else []
