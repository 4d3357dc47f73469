"""No secret is stored, printed or sent."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from project import THIRD, Project

from gme_pipeline.jobs.cli.app import main
from gme_pipeline.jobs.models.ranks import FAULT, JOB, fit_on_ranks
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas import SettingsError, load_settings
from gme_pipeline.schemas.secrets import masked

CONF = {
    "spark.harmless": "-Dlogin=${PW}",
    "spark.cores": "${CORES}",
    "spark.hadoop.fs.s3a.secret.key": "s3cr3t-by-name",
    "spark.proxy": "http://me:s3cr3t-in-url@proxy",
    "spark.jdbc": "jdbc:x://db?user=me&password=s3cr3t-in-query",
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr("gme_pipeline.schemas.secrets._known", set())
    monkeypatch.setenv("PW", "s3cr3t from env")
    monkeypatch.setenv("CORES", "2")


def test_stored_settings_hide_every_kind_and_keep_the_rest(tmp_path):
    spark = {"master": "k8s://https://me:s3cr3t@host", "conf": CONF | {"spark.driver.memory": "4g"}}
    stored = Project(tmp_path, spark=spark, feast={"redis": "host,password=${PW}"}).settings.without_secrets()
    conf = dict.fromkeys(CONF, "***") | {"spark.driver.memory": "4g"}
    assert stored["spark"].items() >= {
        "master": "k8s://https://me:***@host",
        "conf": conf,
    }.items() and "s3cr3t" not in str(stored)
    assert masked("2 rows on 2024-03-02, s3cr3t%20from%20env") == "2 rows on 2024-03-02, ***"


def test_a_night_that_meets_every_secret_in_an_error_shows_none(copy, webhook, monkeypatch, capsys):
    url = f"{webhook.url}/hooks/s3cr3t path"
    copy.change(spark={"conf": CONF}, notify={"webhook": url})
    copy.run(THIRD, "publish")

    def fail(*_):
        raise ValueError(f"refused {url} {' '.join(map(str, copy.settings.spark.conf.values()))}")

    monkeypatch.setattr(FeatureStore, "replace", fail)
    monkeypatch.setenv("GME_TRACEBACK", "1")
    monkeypatch.setattr(sys, "argv", ["gme", "publish", "--date", THIRD, "-c", str(copy.config)])
    with pytest.raises(SystemExit):
        main()
    printed = capsys.readouterr().err
    assert "Traceback" in printed and "ValueError: refused ***" in webhook.received[0]["message"]
    assert "s3cr3t" not in f"{printed}{webhook.received}{copy.gme('status')}"
    assert [file for file in copy.warehouse.rglob("*") if file.is_file() and b"s3cr3t" in file.read_bytes()] == []


def test_the_ranks_job_holds_none_and_their_fault_is_named(tmp_path, monkeypatch):
    torchrun = ["--rdzv-endpoint=etcd://me:s3cr3t@host"]
    project = Project(tmp_path, spark={"conf": CONF}, model={"torchrun": torchrun})
    project.write(f"warehouse/{FAULT}", "OutOfMemoryError: CUDA")
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=1))
    with pytest.raises(RuntimeError, match=r"^torchrun exited with code 1. OutOfMemoryError: CUDA$"):
        fit_on_ranks(project.night(THIRD), "folder")
    job = (project.warehouse / JOB).read_text()
    assert "s3cr3t" not in job and json.loads(job)["settings"]["split"]["threshold"] == 3


@pytest.mark.parametrize(
    "text",
    [
        "notify:\n  webhook: https://host/s3cr3t\n  webhook: https://host/s3cr3t-2",
        "notify: {webhook: 'https://host/s3cr3t}",
        "notify: {webhook: host/s3cr3t}",
        "notify: https://host/s3cr3t",
    ],
)
def test_a_mistake_in_the_settings_quotes_none(tmp_path, text):
    (tmp_path / "gme.yml").write_text(text)
    with pytest.raises(SettingsError) as raised:
        load_settings(tmp_path / "gme.yml")
    assert "s3cr3t" not in str(raised.value)
