"""No secret is stored, printed or sent."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from project import THIRD, Project

from gme_pipeline.jobs.cli.app import main
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.models.ranks import FAULT, JOB, fit_on_ranks
from gme_pipeline.jobs.runtime.spark import SQL_REDACTION, spark_session
from gme_pipeline.jobs.runtime.spark_conf import REDACTION, launch_conf
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas import SettingsError, load_settings
from gme_pipeline.schemas.secrets import mask_secrets, register_secrets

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
    stored = Project(tmp_path, spark=spark, feast={"redis": "host:1,password=${PW}"}).settings.without_secrets()
    conf = dict.fromkeys(CONF, "***") | {"spark.driver.memory": "4g"}
    assert stored["spark"].items() >= {
        "master": "k8s://https://me:***@host",
        "conf": conf,
    }.items() and "s3cr3t" not in str(stored)
    assert mask_secrets("2 rows on 2024-03-02, s3cr3t%20from%20env") == "2 rows on 2024-03-02, ***"


def test_a_key_with_a_slash_is_masked_in_a_query():
    register_secrets(["wJal/rX+Ut nFE"])
    assert mask_secrets("?a=wJal%2FrX%2BUt%20nFE&b=wJal%2FrX%2BUt+nFE") == "?a=***&b=***"


def test_spark_hides_every_secret_that_it_is_given(spark, tmp_path, monkeypatch):
    conf = CONF | {"spark.mine": "s3cr3t-by-own-pattern", REDACTION: "mine"}
    settings = Project(tmp_path, spark={"conf": conf}).settings
    launched = launch_conf(settings.spark) | {"fs.azure.account.key.a.dfs.core.windows.net": "s3cr3t"}
    jvm = spark._jvm
    own_pattern = jvm.org.apache.spark.SparkConf(False).set(REDACTION, launched[REDACTION])
    shown = jvm.org.apache.spark.util.Utils.redact(own_pattern, jvm.PythonUtils.toScalaMap(launched).toSeq()).toString()
    assert "s3cr3t" not in shown and "(spark.driver.memory,2g)" in shown

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "a")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "s3cr3t")
    theirs = spark.newSession()
    monkeypatch.setattr("gme_pipeline.jobs.runtime.spark._running", lambda: theirs)
    spark_session(settings.spark, addresses=["az://container/logs"])
    assert theirs.conf.get(SQL_REDACTION) == f"(?i)url|{launched[REDACTION]}"


@pytest.mark.parametrize(
    ("given", "connection"),
    [
        ("redis://host", "host:6379"),
        ("redis://:s3cr3t@host\n", "host:6379,password=s3cr3t"),
        ("redis://:a/b@s3cr3t;=@host:1/2", "host:1,db=2,password=a/b@s3cr3t;="),
        (
            "rediss://me:%23s3cr3t@host?socket_timeout=3",
            "host:6379,username=me,password=#s3cr3t,ssl=true,socket_timeout=3",
        ),
        ("host:1,ssl=true,password=a;s3cr3t", "host:1,ssl=true,password=a;s3cr3t"),
    ],
)
def test_a_redis_url_becomes_what_feast_reads(tmp_path, given, connection):
    settings = Project(tmp_path, feast={"redis": given}).settings
    assert settings.feast.redis == connection and "s3cr3t" not in mask_secrets(connection) + repr(settings)


@pytest.mark.parametrize(
    "given", ["redis://s3cr3t@host", "redis://:a%2Cs3cr3t=b@host", "host:1,password=a,s3cr3t", ":s3cr3t@host:1", "host"]
)
def test_a_redis_address_that_feast_would_misread_is_refused_unquoted(tmp_path, given):
    with pytest.raises(SettingsError, match=r"feast\.redis") as raised:
        load_settings(Project(tmp_path, feast={"redis": given}).config)
    assert "s3cr3t" not in str(raised.value)


@pytest.mark.parametrize("options", ["pass=s3cr3t", "password=a,s3cr3t=b"])
def test_an_unknown_redis_option_is_refused_before_it_is_stored(tmp_path, options):
    night = Project(tmp_path, feast={"redis": f"127.0.0.1:1,{options}"}).night(THIRD)
    with pytest.raises(PipelineError, match="option that Redis does not know"):
        FeatureStore(night.warehouse).sync_tables(night.settings, [])
    assert not (tmp_path / "warehouse/feature_store/feast").exists()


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
