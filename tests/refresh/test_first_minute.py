"""Vectors for ads that no refresh has seen, and swapping models under a server."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pytest
from processes import Servers, free_port, output_of, wait_for_port, wait_until
from project import ROOT, SECOND, THIRD, Project

from gme_pipeline.jobs.api import PipelineError, load_embedder
from gme_pipeline.jobs.features.catalog import ads_since
from gme_pipeline.jobs.models.loaded import load_model
from gme_pipeline.jobs.sources.listing import list_files
from gme_pipeline.jobs.state.serving import Served
from gme_pipeline.jobs.warehouse.feature_store import FeatureStore
from gme_pipeline.schemas import SettingsError

ADS = [
    {
        "brand": " brand-01 ",
        "category": "shoes",
        "title": "Cheap BOOTS, cheap étoile",
        "tags": "sale| gift|sale",
        "price": 30,
    },
    {"brand": "never seen", "title": "—", "tags": '["video", "app"]', "price": float("nan")},
    {},
]
ALONE = """
import sys
from gme_pipeline.jobs.api import load_embedder
from gme_pipeline.schemas import load_settings
print(len(load_embedder(load_settings()).vector({"brand": "brand-01"})), "pyspark" in sys.modules)
"""
NO_GRADIENTS = """
import torch, types
def load():
    return types.SimpleNamespace(
        ad_ids=["a"], ad_vectors=torch.ones(1, 2), vocabulary={}, embed_attributes=lambda codes: codes, state_dict=dict,
        logits=lambda vectors, *_: torch.tensor(vectors.detach().numpy().sum(1)),
    )
"""


def test_the_embedder_reads_attributes_as_spark_does(copy):
    rows = pd.DataFrame(ADS).assign(ad_id=[*"abc"], created_at=THIRD)
    copy.change(ads={"path": str(copy.write("new.csv", rows.to_csv(index=False)))})
    night, embedder = copy.night(THIRD), load_embedder(copy.settings)
    parsed = ads_since(night, list_files(night.settings.ads), THIRD).sort_by("ad_id")
    vectors, codes = Served.by_night(night).online.unknown_ads(parsed)
    assert np.stack([*map(embedder.vector, ADS)]) == pytest.approx(vectors.numpy(), abs=1e-5)
    assert [embedder.codes(ad).tolist() for ad in ADS] == codes.tolist() and len(vectors.unique(dim=0)) == 3
    assert (embedder.codes({"tags": ["video", "app"]}) == embedder.codes({"tags": "video|app"})).all()
    assert embedder.model_version == copy.manifest(THIRD, "train").model_version
    for ad, error in (({"colour": "red"}, "'colour' is not an attribute"), ({"price": "dear"}, "'price' is a number")):
        with pytest.raises(PipelineError, match=error):
            embedder.vector(ad)


@pytest.mark.slow
def test_the_embedder_needs_no_spark(finished):
    assert output_of(sys.executable, "-c", ALONE, GME_CONFIG=str(finished.config), JAVA_HOME="/none") == "10 False\n"


def test_a_ranker_without_gradients_is_pointed_to_the_plain_features(project):
    project.write(
        "logs/2024-03-04.csv", "ad,ts,click\n" + "".join(f"a,2024-03-04 0{n}:00:00,{n % 2}\n" for n in range(6))
    )
    project.change(model={"ranker": "tree_ranker:load"}).write("tree_ranker.py", NO_GRADIENTS)
    with pytest.raises(PipelineError, match=r"no gradient.*click_rate and click_rate_sd"):
        project.run("2024-03-04")
    with pytest.raises(SettingsError, match="no ranker to export"):
        Project(project.folder, project.given, publish={"export": True}).night(THIRD)


@pytest.mark.slow
def test_no_request_mixes_two_models(copy, tmp_path, monkeypatch):
    replace = FeatureStore.replace

    def checked(store, ds, files):
        assert (copy.warehouse / "exports" / copy.manifest(ds, "train").model_version / "ranker.onnx").exists()
        replace(store, ds, files)

    monkeypatch.setattr(FeatureStore, "replace", checked)
    copy.change(publish={"export": True})
    ads, context, expected = (
        ["ad-00001", "ad-00130", "ad-00145"],
        {"position": 2, "device": "phone", "user_id": "user-00003"},
        {},
    )
    for ds in (SECOND, THIRD):
        version = copy.run(ds, "publish").model_version
    for ds in (THIRD, SECOND):
        served = Served.by_current(copy.night(ds))
        [user] = (row for row in copy.rows("users", ds) if row["_id"] == context["user_id"])
        rows = pa.Table.from_pylist([{"ad_id": ad, **user, **context, "position": "2"} for ad in ads])
        expected[served.model.version] = served.probabilities(rows, rows).numpy()
        copy.gme("rollback", "--date", THIRD)
    assert len(expected) == 2 and np.abs(np.subtract(*expected.values())).max() > 1e-3

    def ask():
        with urlopen(f"http://127.0.0.1:{port}", json.dumps({"ads": ads, "context": context}).encode()) as answer:
            return json.load(answer)

    def load():
        while is_loaded:
            answers.append(ask())

    port, answers, is_loaded = free_port(), [], True
    with Servers(tmp_path) as servers, ThreadPoolExecutor() as pool:
        servers.start("server", sys.executable, ROOT / "examples/ranking_server.py", copy.warehouse, port)
        wait_for_port(port)
        clients = [pool.submit(load) for _ in range(3)]
        try:
            for undo in (True, False) * 2:
                copy.gme("rollback", "--date", THIRD, *["--undo"] * undo)
                wait_until(lambda undo=undo: (ask()["model_version"] == version) == undo, "the swap", 30)
        finally:
            is_loaded = False
    assert [each.result() for each in clients] and {each["model_version"] for each in answers} == expected.keys()
    assert all(np.allclose(each["probabilities"], expected[each["model_version"]], atol=1e-5) for each in answers)

    export, model = copy.warehouse / "exports" / version, load_model(copy.night(THIRD), version)
    vectors, codes = model.generated_alone(pa.table({"brand": ["brand-01", "brand-02", None]}))
    generator = onnxruntime.InferenceSession(export / "generator.onnx")
    assert generator.run(None, {"attributes": codes.numpy()})[0] == pytest.approx(vectors.numpy(), abs=1e-5)
    unknown = json.loads((export / "encoding.json").read_text())["unknown_ad"]
    assert unknown == {"embedding": pytest.approx(vectors[2].tolist(), abs=1e-6), "attributes": codes[2].tolist()}
