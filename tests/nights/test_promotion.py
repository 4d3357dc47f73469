"""Which model serves."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from project import FIRST, SECOND, THIRD, UNRUN

import gme_core
from gme_pipeline.jobs.errors import GateFailed, PipelineError
from gme_pipeline.jobs.models import fitting
from gme_pipeline.jobs.models.choice import choose_model


@pytest.fixture
def diverging(monkeypatch):
    """Real training, at a learning rate that wrecks it. Holds one entry for each time it ran."""
    runs = []

    def train(data, recipe, *arguments):
        runs.append(recipe)
        return gme_core.train(data, replace(recipe, learning_rate=1e30, passes=1), *arguments)

    monkeypatch.setattr(fitting, "train", train)
    return runs


def version(project, ds):
    return project.manifest(ds, "train").model_version


def test_a_rejected_model_leaves_the_last_one_serving_and_is_retried_the_next_night(copy, diverging, webhook):
    copy.change(notify={"webhook": webhook.url})
    shutil.rmtree(copy.warehouse / "models" / version(copy, THIRD))
    for _ in range(2):
        copy.run(THIRD, "train")
    copy.run(THIRD, "score", "publish", "report")

    assert len(diverging) == 1
    assert {row["model_version"] for row in copy.published(THIRD)} == {version(copy, FIRST)}
    assert [(each["event"], each["ds"]) for each in webhook.received] == [("model_rejected", THIRD)]
    assert "REJECTED" in copy.gme("status")
    assert "REJECTED" in (copy.warehouse / f"reports/ds={THIRD}/index.html").read_text()
    assert "3 days old" in choose_model(copy.night(UNRUN)).due


def test_with_no_model_to_fall_back_on_the_night_fails_and_notifies(copy, diverging, webhook):
    copy.change(notify={"webhook": webhook.url, "function": "no_such_module:send"})
    shutil.rmtree(copy.warehouse / "models" / version(copy, FIRST))  # the later model is from the night's future
    with pytest.raises(PipelineError, match=r"REJECTED.*no earlier model"):
        copy.gme("train", "--date", FIRST)
    [record] = webhook.received
    assert (record["event"], record["step"]) == ("failed", "train") and "no earlier model" in record["text"]


def test_a_notifier_function_beside_the_settings(copy):
    copy.write("pager.py", "import pathlib\ndef send(record): pathlib.Path(__file__ + '.out').write_text(record['ds'])")
    with pytest.raises(PipelineError):
        copy.change(notify={"function": "pager:send"}).gme("score", "--date", UNRUN)
    assert (copy.folder / "pager.py.out").read_text() == UNRUN


@pytest.mark.parametrize("name", ["weights.safetensors", "record.json"])
def test_a_damaged_model_is_never_used_and_training_restores_it(finished, copy, name):
    file = copy.warehouse / "models" / version(copy, THIRD) / name
    file.write_bytes(file.read_bytes()[:-4] + b"\0\0\x80\x3f")
    with pytest.raises(PipelineError, match="missing or damaged"):
        copy.run(THIRD, "score")
    copy.run(THIRD, "train", "score", "publish")
    assert copy.published() == finished.published()


def test_vectors_that_are_not_finite_are_not_published(finished, copy, monkeypatch):
    generate = gme_core.Model.generate
    monkeypatch.setattr(gme_core.Model, "generate", lambda *arguments: generate(*arguments) / 0)
    monkeypatch.setattr(gme_core.Model, "warm_up", lambda _, prior, *rest: prior)
    with pytest.raises(GateFailed, match="not finite"):
        copy.run(SECOND, "score", "publish")
    assert copy.rows("vectors", SECOND) == finished.rows("vectors", SECOND)
    assert copy.published() == finished.published()


def test_warm_up_rows_that_do_not_cover_the_ads_are_refused(copy):
    warmup = copy.warehouse / "samples/warmup"
    shutil.copytree(warmup / f"ds={FIRST}", warmup / f"ds={SECOND}", dirs_exist_ok=True)
    with pytest.raises(PipelineError, match="warm-up rows do not cover"):
        copy.run(SECOND, "score")


@pytest.mark.parametrize(
    ("device", "torchrun", "cause"),
    [("abacus", [], "abacus"), ("mps", [], "float64"), ("cuda", [], "no CUDA"), ("cuda", ["--standalone"], "no CUDA")],
)
def test_a_device_that_cannot_train_is_refused(copy, monkeypatch, device, torchrun, cause):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(PipelineError, match=rf"model\.device.*{cause}"):
        copy.change(model={"device": device, "torchrun": torchrun}).run(THIRD, "train", retrain=True)


def test_the_device_that_trained_is_recorded(finished):
    record = json.loads((finished.warehouse / f"models/{version(finished, FIRST)}/record.json").read_text())
    assert record["device"].split()[0] == ("cuda" if torch.cuda.is_available() else "cpu")


def test_retrain_applies_to_every_night_of_a_range(copy, monkeypatch):
    due = []
    monkeypatch.setattr(
        "gme_pipeline.jobs.runtime.runner.run_step",
        lambda night, _, flags: due.append((night.ds, choose_model(night, flags.retrain).due)),
    )
    copy.gme("run", "--date", FIRST, "--until", THIRD, "--retrain")
    assert set(due) == {(ds, "retraining was asked for") for ds in (FIRST, SECOND, THIRD)}


def test_what_makes_a_model_due(copy):
    assert choose_model(copy.night(UNRUN)).due is None
    assert "asked for" in choose_model(copy.night(UNRUN), retrain=True).due
    assert choose_model(copy.night("2024-03-03")).serving is None
    assert choose_model(copy.change(model={"retrain_every_days": 1}).night(SECOND)).due is None  # a rerun keeps its own
    assert "settings have changed" in choose_model(copy.change(model={"backbone": "pnn"}).night(SECOND)).due


def test_the_choice_of_samples_stands_until_the_models_change(copy):
    recorded = choose_model(copy.night(UNRUN)).model_copy(update={"due": "as recorded"})
    assert choose_model(copy.night(UNRUN), recorded=recorded) == recorded
    copy.gme("rollback", "--model", recorded.serving)
    assert choose_model(copy.night(UNRUN), recorded=recorded).serving == version(copy, FIRST)
