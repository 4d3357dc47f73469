"""`run_night` in a program that has a Spark session, and a ranker, of its own."""

import pytest
from project import FIRST, csv_of

from gme_pipeline.jobs import api
from gme_pipeline.jobs.models.own_ranker import own_ranker_digest
from gme_pipeline.jobs.runtime import runner
from gme_pipeline.jobs.runtime.step_list import STEPS

THEIRS = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.parquet.outputTimestampType": "INT96",
    "spark.sql.caseSensitive": "true",
    "spark.sql.session.timeZone": "Asia/Tokyo",
}
RANKER = """
import pathlib, torch, types
def load():
    vectors = torch.full((1, 2), float(pathlib.Path(__file__).with_name("weight").read_text()))
    return types.SimpleNamespace(
        ad_ids=["a"], ad_vectors=vectors, vocabulary={}, embed_attributes=None, logits=None, state_dict=dict
    )
"""


@pytest.fixture
def their_session(spark):
    ours = {key: spark.conf.get(key) for key in THEIRS}
    for key, value in THEIRS.items():
        spark.conf.set(key, value)
    yield spark
    for key, value in ours.items():
        spark.conf.set(key, value)


def test_a_session_that_exists_reads_as_ours_would_and_gets_its_properties_back(project, their_session, monkeypatch):
    monkeypatch.setattr(runner, "STEPS", STEPS[:1])
    project.write(f"logs/{FIRST}.csv", csv_of(*(f"a,{FIRST} 23:0{n}:00,0" for n in range(3)), "b,never,1"))
    before = their_session.conf.getAll
    api.run_night(project.settings, FIRST)
    assert project.rows("impressions", FIRST, "ad_id") == [("a",)] * 3 and len(project.rows("quarantine", FIRST)) == 1
    assert their_session.conf.getAll == before


def test_each_call_loads_the_rankers_weights_anew(project, monkeypatch):
    digests = []
    monkeypatch.setattr(api, "_run_night", lambda night, _: digests.append(own_ranker_digest(night.settings)))
    project.change(model={"ranker": "reloaded_ranker:load"}).write("reloaded_ranker.py", RANKER)
    for weight in "112":
        project.write("weight", weight)
        api.run_night(project.settings, FIRST)
    assert digests[0] == digests[1] != digests[2]
