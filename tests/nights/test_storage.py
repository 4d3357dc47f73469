"""A commit needs nothing of its store that a bucket lacks."""

from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

import pytest
from pyarrow.fs import LocalFileSystem

from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.jobs.warehouse.storage import Storage


class Bucket(Storage):
    """Puts and deletes one object at a time, and dies after `calls` of them."""

    fs, calls = LocalFileSystem(), float("inf")

    def call(self):
        self.calls -= 1
        if self.calls < 0:
            raise InterruptedError

    def write_text(self, path, text):
        self.call()
        with self.create(path) as stream:
            stream.write(text.encode())

    def copy(self, source, target):
        self.write_text(target, self.read_text(source))

    def install(self, source, target):
        self.delete(target)
        for path in self.objects(source):
            self.copy(path, target + path.removeprefix(source))

    def delete(self, path):
        for each in self.objects(path):
            self.call()
            super().delete(each)

    def objects(self, path):
        return [path] if Path(path).is_file() else list(self.sizes(path))

    def exists(self, path):
        return bool(self.objects(path))

    def lease(self, path, wait):
        return nullcontext()


def visible(warehouse):
    paths = warehouse.storage.sizes(warehouse.root)
    return {path.removeprefix(warehouse.path("")): warehouse.storage.read_text(path) for path in paths}


@pytest.mark.parametrize("second_crash", [1, 3, 99])
def test_a_commit_to_a_bucket_that_dies_anywhere_is_finished_or_dropped(tmp_path, second_crash):
    old, new = {"t/a": "old", "t/b": "old", "mark": "old"}, {"t/b": "new", "t/c": "new", "mark": "new"}
    outcomes = []
    for calls in count():
        warehouse = Warehouse(tmp_path / str(calls))
        bucket = warehouse.storage = Bucket()
        staging = Staging(warehouse, "step")
        for name, text in old.items():
            bucket.write_text(warehouse.path(name), text)
        for name in "bc":
            bucket.write_text(f"{staging.stage(warehouse.path('t'))}/{name}", "new")
        bucket.write_text(staging.stage(warehouse.path("mark")), "new")

        bucket.calls = calls
        with suppress(InterruptedError):
            staging.commit(mark=warehouse.path("mark"))
            break
        stored = {name: text for name, text in visible(warehouse).items() if not name.startswith("_")}
        assert stored in (old, new) or "mark" not in stored
        for bucket.calls in (second_crash, float("inf")):
            with suppress(InterruptedError):
                Staging(warehouse, "step").settle()
        outcomes.append(visible(warehouse))
    assert outcomes == [old] + [new] * (len(outcomes) - 1) and len(outcomes) > 8
