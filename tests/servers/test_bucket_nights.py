"""The commands on a real S3 server, against the same ones on a disk."""

import gzip
import json
import os
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from processes import output_of
from project import FIRST, SECOND, THIRD, UNRUN, Project
from s3_server import KEY, SECRET
from typer.testing import CliRunner

from gme_pipeline.jobs.api import PipelineError, read_current, read_vectors
from gme_pipeline.jobs.cli.app import app
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas import load_settings

pytestmark = pytest.mark.slow
# One process, since Spark gets its connector when it starts.
COMMANDS = """
import json, sys
from gme_pipeline.jobs.cli.app import app
for command in json.loads(sys.argv[1]):
    assert not app(command, standalone_mode=False), command
"""
TABLES = "impressions", "daily_counts", "ads", "users", "ad_split", "neighbors", "samples/warmup", "vectors", "metrics"


def in_bucket(s3, project, folder):
    """A copy of its warehouse and its sources."""
    sources = Path(project.given["ads"]["path"]).parent
    root, given = s3.folder(like=sources), project.given
    paths = {x: {"path": given[x]["path"].replace(str(sources), root)} for x in ("impressions", "ads", "users")}
    return Project(folder, given, warehouse=s3.folder(like=project.warehouse), **paths)


@pytest.mark.long
def test_a_refresh_a_night_and_the_other_commands_give_what_they_do_on_a_disk(s3, finished, copy, tmp_path):
    project = in_bucket(s3, finished, tmp_path / "bucket").change(feast={}, publish={"export": True})
    root, log = project.given["warehouse"], Path(finished.given["impressions"]["path"].format(ds=UNRUN))
    # Spark reads this through a stand-in, since its name hides that it is compressed.
    s3.write(project.given["impressions"]["path"].format(ds=UNRUN), gzip.compress(log.read_bytes()))
    [(user,), *_] = finished.rows("impressions", FIRST, "user_id")

    def commands(folder):
        return [
            ["refresh", "--as-of", f"{UNRUN}T12:00"],
            ["predict", "--current", "--input", str(log), "--output", str(folder / "noon.parquet")],
            ["run", "--date", UNRUN],
            ["forget", "--user", user],
        ]

    for command in commands(copy.folder):
        copy.gme(*command)
    guessing = ["init", project.given["impressions"]["path"].replace("{ds}", "*"), "-c", "guessed.yml"]
    run = json.dumps([*commands(project.folder), guessing])
    output_of(sys.executable, "-c", COMMANDS, run, cwd=project.folder, GME_CONFIG=str(project.config))
    assert project.given["impressions"]["path"] in (project.folder / "guessed.yml").read_text()

    noon = (pd.read_parquet(each.folder / "noon.parquet") for each in (project, copy))
    pd.testing.assert_frame_equal(*noon)
    s3.download(root, project)
    assert project.published() == copy.published()
    pd.testing.assert_frame_equal(project.current(), copy.current())
    for table in TABLES:
        assert project.rows(table, UNRUN) == copy.rows(table, UNRUN), table
    assert project.rows("impressions", FIRST) == copy.rows("impressions", FIRST) != finished.rows("impressions", FIRST)
    assert {*project.rows("origins", UNRUN, "source_file")} == {
        (project.given["impressions"]["path"].format(ds=UNRUN),)
    }
    stored = s3.files(root)
    assert not [name for name, content in stored.items() if KEY.encode() in content or SECRET.encode() in content]
    assert not [name for name in stored if name.startswith(("_staging", "_stand_ins"))]
    assert f"exports/{project.manifest(UNRUN, 'score').model_version}/ranker.onnx" in stored

    from feast import FeatureStore as Feast

    ad, folder = copy.published(UNRUN)[0], project.warehouse / "feature_store/feast"
    feast = Feast(folder, fs_yaml_file=folder / "mounted.yaml")
    online = feast.get_online_features(["ad_embeddings:embedding"], [{"ad_id": ad["ad_id"]}]).to_dict()
    assert online["embedding"] == [ad["embedding"]]
    for command in (["explain", ad["ad_id"]], ["show", "--sql", "SELECT ds, count(*) FROM ads GROUP BY 1 ORDER BY 1"]):
        assert project.gme(*command) == copy.gme(*command)
    for command in (
        ["rollback", "--date", UNRUN],
        ["prune", "--keep-days", 1],
        ["rollback", "--date", UNRUN, "--undo"],
    ):
        for each in (project, copy):
            each.gme(*command)
        assert read_vectors(root).sort_by("ad_id") == read_vectors(copy.warehouse).sort_by("ad_id")
        assert read_current(root).sort_by("ad_id") == read_current(copy.warehouse).sort_by("ad_id")
    assert not [name for name in s3.files(root) if name.startswith(f"vectors/ds={FIRST}")]


@pytest.mark.long
def test_a_publish_that_is_killed_or_stalls_in_its_delta_commit_harms_nothing(s3, proxy, finished, tmp_path):
    project = Project(tmp_path, finished.given, warehouse=s3.folder(like=finished.warehouse))
    root, has_stalled, woken = project.given["warehouse"], threading.Event(), threading.Event()

    def freeze(method, path):
        if method == "PUT" and "ad_embeddings/_delta_log/" in path:
            has_stalled.set()
        if has_stalled.is_set():
            woken.wait(120)

    # With its night out already, withdrawing the model leaves nothing to delete, and must still stop the publish.
    proxy.fault, version = freeze, finished.published(THIRD)[0]["model_version"]
    FeatureStore(project.night(THIRD).warehouse).remove([THIRD])
    with project.spawn("publish", "--date", THIRD, env=os.environ | proxy.env) as late:
        assert has_stalled.wait(120)
        assert "no night" in project.gme("rollback", "--model", version)
        woken.set()
        assert "Error" in late.stdout.read() and late.wait() == 1
    assert {*read_vectors(root)["ds"].to_pylist()} == {SECOND}
    project.gme("rollback", "--model", version, "--undo")

    def kill(method, path):
        if method == "PUT" and f"x%29/manifests/ds%3D{THIRD}/publish.json" in path.replace(")", "%29").replace(
            "=", "%3D"
        ):
            killed.kill()
            return "before"
        return None

    proxy.fault = kill
    with project.spawn("publish", "--date", THIRD, env=os.environ | proxy.env) as killed:
        assert killed.wait() == -9, killed.stdout.read()
    assert not project.manifest(THIRD, "publish")
    project.run(THIRD, "publish", "report")
    assert s3.download(root, project).published() == finished.published()


def test_the_demo_uploads_its_log_to_a_folder_of_its_own(s3, tmp_path):
    def demo(bucket):
        CliRunner().invoke(
            app, ["demo", "--nights", "0", "--dir", str(tmp_path), "--bucket", bucket], catch_exceptions=False
        )

    s3.write(f"{(taken := s3.folder())}/ads.csv", b"theirs")
    with pytest.raises(PipelineError, match="holds other files"):
        demo(taken)
    s3.write(f"{(begun := s3.folder())}/ads.csv", (tmp_path / "ads.csv").read_bytes())
    demo(begun)
    settings = load_settings(tmp_path / "gme.yml")
    assert settings.warehouse == f"{begun}/warehouse" and len(settings.addresses) == 4
    assert len(list_files(settings.impressions)) == 15 and s3.files(taken) == {"ads.csv": b"theirs"}
