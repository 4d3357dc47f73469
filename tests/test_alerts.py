"""Failures are recorded, named and delivered."""

import errno
import json
import re
import sys

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from project import FIRST, THIRD, Project, csv_of

from gme_pipeline.jobs.cli.app import main
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime import webhook as delivery
from gme_pipeline.jobs.runtime.notify import notify
from gme_pipeline.jobs.sources.dialect import dialect_of
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas.sections import Notify

RECORD = {
    "event": "failed",
    "ds": FIRST,
    "step": "ingest",
    "message": "No log.",
    "text": f"gme night {FIRST}, step ingest, failed: No log.",
}


@pytest.fixture
def send(tmp_path, monkeypatch):
    def to(url, **more):
        """Returns the pauses between attempts."""
        pauses = []
        monkeypatch.setattr(delivery._send.retry, "sleep", pauses.append)
        notify(Project(tmp_path, notify={"webhook": url, **more}).settings, "failed", FIRST, "ingest", "No log.")
        return pauses

    return to


def test_a_busy_webhook_is_tried_again_when_it_asks(send, webhook):
    webhook.answers = [(429, {"Retry-After": "7"}), (503, {}), (429, {"Retry-After": "3600"})]
    assert send(webhook.url) == [7, 2, 30] and webhook.received == [RECORD]


@pytest.mark.parametrize(("status", "attempts"), [(404, 1), (500, 5)])
def test_an_alert_that_is_not_delivered_is_warned_of(send, webhook, capsys, status, attempts):
    webhook.answers = [(status, {})] * 9
    send(webhook.url)
    assert (
        len(webhook.requests) == attempts
        and f"not delivered: HTTPError: HTTP Error {status}" in capsys.readouterr().err
    )


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_gets_the_whole_message(send, webhook, status):
    webhook.answers = [(status, {"Location": "/moved"})]
    send(webhook.url)
    assert webhook.received == [RECORD] and webhook.requests[-1][0] == "/moved"


def test_a_url_may_hold_a_space_a_line_break_and_a_login_that_no_other_host_gets(send, webhook):
    webhook.answers = [(307, {"Location": "/same"}), (307, {"Location": webhook.url.replace("127.0.0.1", "localhost")})]
    send(webhook.url.replace("//", "//me:p%40ss@") + "/a b?c=%20d\n")
    login = "Basic bWU6cEBzcw=="
    assert webhook.requests == [("/a%20b?c=%20d", login), ("/same", login), ("/", None)]


def test_each_chat_tool_gets_its_own_shape(send, webhook):
    def shape(host):
        return delivery.payload(Notify(webhook=f"https://{host}/x"), RECORD)

    assert shape("hooks.slack.com") == shape("notlogic.azure.com") == RECORD
    assert shape("chat.googleapis.com") == {"text": RECORD["text"]}
    send(webhook.url, format="teams")
    [teams] = webhook.received
    assert teams == shape("prod-1.westus.logic.azure.com:443") == shape("x.environment.api.powerplatform.com")
    [attachment] = teams["attachments"]
    assert (teams["type"], attachment["contentType"]) == ("message", "application/vnd.microsoft.card.adaptive")
    assert attachment["content"]["body"][0]["text"] == RECORD["text"] and RECORD.items() <= teams.items()
    assert len(delivery.payload(Notify(format="google-chat"), RECORD | {"text": "x" * 9000})["text"]) == 4000


@pytest.mark.parametrize("shape", ["plain", "teams", "google-chat"])
def test_a_quoted_cell_becomes_no_link_or_mention(tmp_path, webhook, shape):
    cell = "<!channel> <users/all> <at>Al</at> @here [pay](//a) https://10.0.0.1 pay.example h&#116;tp al@example.org"
    message = f"s3://logs/a.csv.gz has 1.5 faulty rows, such as '{cell}'"
    settings = Project(tmp_path, notify={"webhook": webhook.url, "format": shape}).settings
    notify(settings, "failed", FIRST, "ingest", message)
    [sent] = webhook.received
    assert sent.pop("message", message) == message
    assert not re.search(r"<|@\w|\]\(|https://|\.example|\.org|&#", json.dumps(sent))
    assert "s3://logs/a.csv.gz has 1.5 faulty rows" in sent["text"]
    assert cell.partition("</at>")[2] in sent["text"].replace("\u200b", "")


def test_a_panic_in_rust_is_recorded_notified_and_exits_with_1(copy, webhook, monkeypatch, capsys):
    monkeypatch.setattr(FeatureStore, "replace", lambda *_: write_deltalake(copy.folder / "[", pa.table({"x": [1]})))
    copy.change(notify={"webhook": webhook.url})
    monkeypatch.setattr(sys, "argv", ["gme", "publish", "--date", THIRD, "-c", str(copy.config)])
    with pytest.raises(SystemExit, match=r"^1$"):
        main()
    message = copy.night(THIRD).manifests.failure(THIRD).message
    assert message.startswith("PanicException") and [each["message"] for each in webhook.received] == [message]
    assert f"Error: {message}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a[1]", "a|b", "a%20b", "a\\b"])
def test_a_path_that_delta_cannot_open_is_refused_before_any_work(tmp_path, webhook, name):
    project = Project(tmp_path / name, notify={"webhook": webhook.url})
    with pytest.raises(PipelineError, match="Delta Lake cannot open"):
        project.gme("ingest", "--date", FIRST)
    assert not project.warehouse.exists() and len(webhook.received) == 1


def test_a_misspelled_backbone_is_notified(tmp_path, webhook):
    with pytest.raises(PipelineError, match="backbone"):
        Project(tmp_path, notify={"webhook": webhook.url}, model={"backbone": "dnnn"}).gme("run", "--date", FIRST)
    assert [each["step"] for each in webhook.received] == ["train"]


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.ENOENT])
def test_a_passing_fault_in_reading_a_file_is_left_to_be_retried(tmp_path, monkeypatch, number):
    def fail(*_, **__):
        raise OSError(number, "Error reading bytes from file")

    project = Project(tmp_path)
    file = project.write(f"logs/{FIRST}.csv", csv_of(f"a,{FIRST},0"))
    monkeypatch.setattr(pa, "input_stream", fail)
    with pytest.raises(OSError, match=file.name):
        dialect_of(str(file), project.settings.impressions, "ad")
