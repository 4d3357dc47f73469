"""Commits and leases on a real S3 server."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
from project import FIRST, SECOND, Project
from s3_server import KEY, SECRET

from gme_pipeline.jobs.sources.landing import awaited_sources
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.warehouse.bucket import Bucket
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.sources import Source

pytestmark = pytest.mark.slow
HOLDER = """
import sys
from gme_pipeline.jobs.warehouse.files import Warehouse
from gme_pipeline.jobs.warehouse.staging import Staging

warehouse, text = Warehouse(sys.argv[1]), sys.argv[2]
with warehouse.lock("step"):
    (staging := Staging(warehouse, "step")).recover()
    for name in ("first", text):
        warehouse.storage.write_text(f"{staging.stage(warehouse.path('t'))}/{name}", text)
    warehouse.storage.write_text(staging.stage(warehouse.path("mark")), text)
    staging.commit(mark=warehouse.path("mark"))
    warehouse.storage.write_text(warehouse.path("record"), text)
"""


def commit(root, text, env=None):
    command = [sys.executable, "-c", HOLDER, root, text]
    return subprocess.Popen(command, env=os.environ | (env or {}), stderr=subprocess.PIPE, text=True)


def committed(text):
    return dict.fromkeys(["t/first", f"t/{text}", "mark", "record"], text.encode())


def visible(s3, root):
    return {name: content for name, content in s3.files(root).items() if not name.startswith("_locks")}


@pytest.mark.parametrize("second_crash", [3, 99])
def test_a_commit_that_dies_before_any_change_is_finished_or_dropped(s3, second_crash):
    old, new = {"t/a": b"old", "t/b": b"old", "mark": b"old"}, {"t/b": b"new", "t/c": b"new", "mark": b"new"}

    def staging_of(root, changes):
        """Of a process that dies after so many."""
        warehouse, left = Warehouse(root), iter(range(changes))

        def die():
            if next(left, None) is None:
                raise InterruptedError

        warehouse.storage = Bucket("s3", "gme")
        warehouse.storage.require_leases = die
        return Staging(warehouse, "step")

    outcomes = []
    for changes in count():
        staging = staging_of(root := s3.folder(), changes)
        for name, content in old.items():
            s3.write(f"{root}/{name}", content)
        for name in "bc":
            s3.write(f"{staging.stage(f'{root}/t')}/{name}", b"new")
        s3.write(staging.stage(f"{root}/mark"), b"new")
        with suppress(InterruptedError):
            staging.commit(mark=f"{root}/mark")
            break
        stored = {name: content for name, content in s3.files(root).items() if not name.startswith("_")}
        assert stored in (old, new) or "mark" not in stored
        for later in (second_crash, 99):
            with suppress(InterruptedError):
                staging_of(root, later).recover()
        outcomes.append(s3.files(root))
    assert outcomes == [old] + [new] * (len(outcomes) - 1) and len(outcomes) > 8


@pytest.mark.parametrize("stalled", ["/new/mark", "/journal.json", "x%29/t/first", "x%29/record"])
def test_a_holder_whose_write_arrives_after_its_lease_has_passed_on_changes_nothing(s3, proxy, stalled):
    root, has_stalled, woken = s3.folder(), threading.Event(), threading.Event()

    def freeze(method, path):
        if method == "PUT" and path.partition("?")[0].replace(")", "%29").endswith(stalled):
            has_stalled.set()
        if has_stalled.is_set():
            woken.wait(60)

    proxy.fault = freeze
    with commit(root, "late", proxy.env) as late:
        assert has_stalled.wait(60)
        with commit(root, "next") as successor:
            assert "waiting for another run" in successor.stderr.read() and successor.wait() == 0
        woken.set()
        assert late.stderr.read() and late.wait() == 1
    warehouse = Warehouse(root)
    with warehouse.lock("step", wait=False):
        Staging(warehouse, "step").recover()
    assert visible(s3, root) == committed("next")


@pytest.mark.parametrize("fault", ["before", "after", "slow"])
def test_a_commit_outlasts_a_server_that_fails_each_change_once_or_is_slower_than_the_lease(s3, proxy, fault):
    root, met = s3.folder(), set()

    def fail_once(method, path):
        if method in ("PUT", "DELETE", "POST") and (method, path) not in met:
            met.add((method, path))
            return time.sleep(5 * path.endswith("x%29/t/first")) if fault == "slow" else fault
        return None

    s3.write(f"{root}/t/stale", b"old")
    proxy.fault = fail_once
    with commit(root, "one", proxy.env) as holder:
        assert holder.wait() == 0, holder.stderr.read()
    assert visible(s3, root) == committed("one") and len(met) > 10


def test_a_lease_that_is_kept_up_excludes_others_for_longer_than_its_term(s3, monkeypatch):
    monkeypatch.setenv("GME_LEASE_SECONDS", "1")
    warehouse, spans = Warehouse(s3.folder()), []

    def hold(seconds):
        with warehouse.lock("one"), warehouse.lock("one", wait=False):
            began = time.monotonic()
            with ThreadPoolExecutor() as other, pytest.raises(TimeoutError):
                other.submit(warehouse.lock, "one", wait=False).result()
            time.sleep(seconds)
            spans.append((began, time.monotonic()))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(hold, [2.5, 0.2, 0.2, 0.2]))
    times = [moment for span in sorted(spans) for moment in span]
    assert len(times) == 8 and times == sorted(times)


@pytest.mark.parametrize(
    ("address", "env", "message"),
    [
        ("s3://no-such-bucket/x", {}, "There is no bucket s3://no-such-bucket at http://127.0.0.1"),
        ("s3://gme/x", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}!"}, "is refused (403). Check AWS_ACCESS_KEY_ID"),
        (f"s3://{KEY}:{SECRET}@gme/x", {}, "credentials come from the environment"),
        ("hdfs://gme/x", {}, "hdfs:// is not supported"),
    ],
)
def test_a_wrong_bucket_or_key_gets_one_message_without_secrets(s3, tmp_path, address, env, message):
    with Project(tmp_path, warehouse=address).spawn("status", env=os.environ | env) as status:
        [line] = status.stdout
    assert message in line and KEY not in line and SECRET not in line and status.returncode == 65


def test_a_pattern_finds_the_same_files_as_on_a_disk(s3, tmp_path):
    project = Project(tmp_path / "files")
    names = "2024-03-01.csv 20240302.csv a/2024-03-03.csv a/b/c.csv a/_SUCCESS a/.hidden/d.csv a/e.tmp dt=2024-03-04/f"
    for name in names.split():
        project.write(f"logs/{name}", name)
    project.write("logs/empty.csv", "")
    project.write("logs-old/g.csv", "g")
    root = s3.folder(like=project.folder)
    dated = ["logs/{ds}.csv", "logs/**/{ds}.csv", "logs/dt={ds}"]
    for pattern in ["logs", "logs/", "logs/*.csv", "logs/a/b/c.csv", "l*/**/*.csv", *dated]:
        here, there = (list_files(Source(path=f"{top}/{pattern}")) for top in (project.folder, root))
        assert here and [(x.name, x.ds, x.bytes) for x in here] == [(x.name, x.ds, x.bytes) for x in there], pattern
    [before] = list_files(source := Source(path=f"{root}/logs/a/b/c.csv"))
    s3.write(before.path, b"x" * before.bytes)
    assert list_files(source)[0].stat != before.stat


def test_the_sensor_sees_the_markers_in_a_bucket(s3, tmp_path):
    logs = s3.folder()
    settings = Project(tmp_path, impressions={"path": f"{logs}/dt={{ds}}/*.csv"}).settings
    for name in (f"{FIRST}/a.csv", f"{FIRST}/_SUCCESS", f"{SECOND}/a.csv"):
        s3.write(f"{logs}/dt={name}", b"" if name.endswith("_SUCCESS") else b"x")
    assert "no _SUCCESS" in awaited_sources(settings, SECOND)[0]
    s3.write(f"{logs}/dt={SECOND}/_SUCCESS", b"")
    assert not awaited_sources(settings, SECOND)
