"""The Compose file, the wheel and the report in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from project import ROOT, THIRD

pytestmark = pytest.mark.slow
SECRETS = ("AIRFLOW_FERNET_KEY", "AIRFLOW_SECRET", "AIRFLOW_ADMIN_PASSWORD", "POSTGRES_PASSWORD", "REDIS_PASSWORD")


def compose_config(*flags, secrets=SECRETS, project=ROOT):
    program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    env = os.environ | dict.fromkeys(secrets, "x") | {"GME_PROJECT": str(project)}
    command = [*program, "--env-file", os.devnull, *flags, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("flags", "trainer"),
    [([], "trainer"), (["--profile", "gpu"], "gpu-trainer"), (["--profile", "s3", "--profile", "cpu"], "trainer")],
)
def test_the_compose_file_is_valid_pinned_checked_and_on_loopback(flags, trainer):
    config = compose_config(*flags)
    assert config.returncode == 0, config.stderr
    services = json.loads(config.stdout)["services"]
    assert [name for name, service in services.items() if "gpu" in " ".join(service.get("command") or [])] == [trainer]
    for name, service in services.items():
        assert service["image"].partition(":")[2][:1].isdigit()
        assert name == "migrate" or "healthcheck" in service
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
    assert ("s3" in services) == ("s3" in flags)
    assert [name for name, service in services.items() if "build" in service] == ["migrate"]
    assert int(services[trainer]["shm_size"]) >= 2**30 and services["redis"]["volumes"]
    copied = [line.split()[1:-1] for line in (ROOT / "Dockerfile").read_text().splitlines() if line.startswith("COPY")]
    assert copied and all((ROOT / name).exists() for names in copied for name in names)


def test_the_projects_own_variables_reach_airflow(tmp_path):
    (tmp_path / "gme.env").write_text("ALERT_URL=http://127.0.0.1:9/hook\n")
    services = json.loads(compose_config(project=tmp_path).stdout)["services"]
    assert {services[name]["environment"]["ALERT_URL"] for name in ("dag-processor", "worker")} == {
        "http://127.0.0.1:9/hook"
    }


def test_the_gpu_trainer_does_not_start_without_a_gpu():
    command = json.loads(compose_config("--profile", "gpu").stdout)["services"]["gpu-trainer"]["command"]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    started = subprocess.run(command, env=env, capture_output=True, text=True, check=False, timeout=120)
    assert started.returncode and re.search("CUDA|NVIDIA", started.stderr)


def test_compose_has_no_default_secrets():
    assert "POSTGRES_PASSWORD" in compose_config(secrets={*SECRETS} - {"POSTGRES_PASSWORD"}).stderr


@pytest.mark.parametrize("width", [1280, 390])
def test_the_report_renders_offline_in_chromium(finished, width):
    address, requests, errors = (finished.warehouse / f"reports/ds={THIRD}/index.html").as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(address)

        assert (requests, errors) == ([address], [])
        assert page.inner_text("header .state") == "Healthy"
        assert page.locator("h2").first.inner_text() == "Do the vectors help?"
        assert f"{len(finished.published(THIRD))}\nvectors published" in page.inner_text(".tiles")
        charts = [chart.bounding_box() for chart in page.locator("svg").all()]
        assert len(charts) == 6 and all(box["width"] > 250 and box["height"] > 120 for box in charts)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.click("summary")
        assert page.get_by_text("expect_column_values_to_not_be_null(ad_id)").first.is_visible()
