"""Ads' vectors and encoded texts."""

import numpy as np
import pandas as pd
import pytest
from project import DAYS, Project, csv_of

from gme_pipeline.jobs.errors import PipelineError

ONE, TWO = DAYS[:2]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def with_ads(project, attributes, *rows):
    for day in (ONE, TWO):
        project.write(f"logs/{day}.csv", csv_of(*(f"a{n % 2},{day} 10:0{n}:00,{n // 6}" for n in range(8))))
    project.write("ads.csv", csv_of(*rows, header="ad,x"))
    return project.change(ads={"path": "ads.csv", "attributes": attributes})


@pytest.mark.slow
def test_a_vector_reads_however_it_is_written_and_close_ones_are_neighbors(project):
    rows = [
        'a0,"[1.0, 2e0, -3]"',
        "a1,[-1.  -2.   3.]",
        'a2,"{1,2,-2.5}"',
        "a3,-1|-2|2.5",
        "a4,",
        "a5,1 nan 2",
        "a6,red",
    ]
    manifest = with_ads(project, {"x": "vector"}, *rows).run(ONE, "ingest")
    vectors = [[1, 2, -3], [-1, -2, 3], [1, 2, -2.5], [-1, -2, 2.5], None, None, None]
    assert [x for _, x in project.rows("ads", ONE, "ad_id", "x")] == vectors
    assert manifest.counts["ads_quarantined"] == 2 and "not a list of finite numbers" in manifest.warnings[0]
    project.run(ONE, "split", "graph")
    assert project.rows("neighbors", ONE, "ad_id", "neighbor_id") == [("a2", "a0"), ("a3", "a1")]


def test_vectors_of_two_lengths_are_refused(project):
    with pytest.raises(PipelineError, match="ad a2 has 1 numbers where most have 2"):
        with_ads(project, {"x": "vector"}, "a0,1 2", "a1,3 4", "a2,5").run(ONE, "ingest")


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"impressions": {"features": {"x": "vector"}}}, "only an attribute read from ads.path"),
        ({"ads": {"attributes": {"x": {"type": "text", "encoder": "e"}}}}, "only an attribute read from ads.path"),
        ({"ads": {"path": "a", "attributes": {"x": {"type": "list", "encoder": "e"}}}}, "reads only the type `text`"),
    ],
)
def test_content_is_for_the_catalog(tmp_path, changes, error):
    with pytest.raises(Exception, match=error):
        Project(tmp_path, **changes).night(ONE)


@pytest.mark.slow
def test_each_text_is_encoded_once_as_it_is_written(project):
    from sentence_transformers import SentenceTransformer

    rows, attributes = ["a0,Red shoes!", "a1,Red shoes!", "a2,"], {"x": {"type": "text", "encoder": ENCODER}}
    assert with_ads(project, attributes, *rows).run(ONE, "ingest").counts["x_encoded"] == 1
    assert with_ads(project, attributes, *rows, "a3,Cheap flights").run(TWO, "ingest").counts["x_encoded"] == 1
    stored = [each[1:] for each in project.rows("ads", TWO, "ad_id", "x", "_x_vector")]
    expected = SentenceTransformer(ENCODER).encode(["Red shoes!", "Cheap flights"])
    assert stored[1][0] == ["red", "shoes"] and stored[2] == (None, None)
    assert np.array([stored[1][1], stored[3][1]]) == pytest.approx(expected, abs=1e-5)

    project.write("broken/config.json", "{}")
    with pytest.raises(PipelineError, match="cannot be loaded"):
        project.change(ads={"attributes": {"x": {"encoder": "broken"}}}).run(TWO, "ingest")


@pytest.mark.slow
def test_a_never_shown_ads_vector_follows_its_content(project):
    random = np.random.default_rng(0)
    image, ad = random.normal(size=(400, 8)), random.integers(300, size=30_000)
    click = random.random(len(ad)) < 1 / (1 + np.exp(1 - image[ad, 0]))
    project.write(f"logs/{ONE}.csv", csv_of(*(f"{a},{ONE} 10:00:00,{c}" for a, c in zip(ad, click, strict=True))))
    pd.DataFrame({"ad": range(400), "image": [*image]}).to_parquet(catalog := project.folder / "ads.parquet")
    project.change(ads={"path": "ads.parquet", "attributes": {"image": "vector"}}, split={"threshold": 90}).run(ONE)
    rows, scored = project.write("rows.csv", csv_of(*map(str, range(300, 401)), header="ad")), project.folder / "p.csv"
    project.gme("predict", "--date", ONE, "--input", rows, "--output", scored)
    assert np.corrcoef(pd.read_csv(scored).probability[:100], image[300:, 0])[0, 1] > 0.9

    pd.DataFrame({"ad": range(400), "image": [*image[:, :4]]}).to_parquet(catalog)
    with pytest.raises(PipelineError, match="as 8 numbers, but it has 4 now"):
        project.run(ONE)
