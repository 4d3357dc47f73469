"""Moving several files and folders into place so that a crash leaves all of them or none.

The journal is the point of no return: without one, staged work is dropped; with one, whoever
takes the same lock next finishes the moves.
"""

import json

from jobs.warehouse.files import Warehouse


class Staging:
    def __init__(self, warehouse: Warehouse, name: str) -> None:
        """The caller holds a lock that makes `name` theirs alone."""
        self.warehouse, self.folder = warehouse, warehouse.path("_staging", name)
        self._journal = f"{self.folder}/journal.json"
        self._targets: set[str] = set()

    def stage(self, target: str) -> str:
        """Where to write what will replace `target`."""
        relative = target.removeprefix(self.warehouse.path(""))
        self._targets.add(relative)
        return f"{self.folder}/new/{relative}"

    def commit(self, mark: str) -> None:
        """`mark`, a staged file, is absent while the others move, and comes last."""
        last = mark.removeprefix(self.warehouse.path(""))
        self.warehouse.write_text(self._journal, json.dumps([*sorted(self._targets - {last}), last]))
        self.settle()

    def settle(self) -> None:
        warehouse = self.warehouse
        targets = json.loads(warehouse.read_text(self._journal) or "[]")
        pending = [each for each in targets if warehouse.exists(f"{self.folder}/new/{each}")]
        if pending:
            warehouse.delete(warehouse.path(targets[-1]))
        for relative in pending:
            staged, target = f"{self.folder}/new/{relative}", warehouse.path(relative)
            if warehouse.exists(target) and not warehouse.is_file(target):  # a file is replaced in one move
                warehouse.move(target, f"{self.folder}/old/{relative}")
            warehouse.move(staged, target)
        warehouse.delete(self._journal)
        warehouse.delete(self.folder)
