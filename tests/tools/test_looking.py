"""show and explain."""

import re

import pytest
from project import FIRST, SECOND, THIRD, Project

from gme_pipeline.jobs.errors import PipelineError


def test_show_lists_describes_and_queries(finished):
    assert re.search(rf"ad_embeddings +{len(finished.published())} ", finished.gme("show"))
    described = finished.gme("show", "neighbors", "--date", SECOND)
    assert (
        f"{len(finished.rows('neighbors', SECOND)):,} rows in 1 partitions" in described
        and "1 for the best" in described
    )
    query = "SELECT '[bold]' || count(*) FROM ad_embeddings JOIN ad_split USING (ad_id, ds) WHERE status = 'new'"
    new = sum(finished.manifest(ds, "split").counts["new_ads"] for ds in (FIRST, SECOND, THIRD))
    assert f"[bold]{new}" in finished.gme("show", "--sql", query)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "neighbours"], "did you mean 'neighbors'"),
        (["show", "metrics", "--date", "2020-01-01"], "no metrics table for 2020-01-01"),
        (["show", "--sql", "FROM nowhere"], "The query failed"),
        (["explain", "' OR 1=1"], "knows no ad"),
        (["run", "--date", THIRD, "--until", FIRST], "is before"),
    ],
)
def test_refusals(finished, arguments, message):
    with pytest.raises(PipelineError, match=message):
        finished.gme(*arguments)


def test_explain_needs_a_night(tmp_path):
    with pytest.raises(PipelineError, match="No night has been published"):
        Project(tmp_path).gme("explain", "a")


def test_explain_a_new_ad(finished):
    ad = next(row for row in finished.published(THIRD) if row["impressions"] and row["neighbor_count"] == 10)
    text = finished.gme("explain", ad["ad_id"])
    assert f"is new on night {THIRD}: it has {ad['impressions']} impressions" in text
    weights = [float(re.search(r"puts (\S+) of its attention", text)[1])]
    for edge in finished.rows("neighbors", THIRD):
        if edge["ad_id"] == ad["ad_id"]:
            line = re.search(
                rf"{edge['neighbor_id']} +{edge['score']:g} +(\S+) +{re.escape(', '.join(edge['shared']))}", text
            )
            weights.append(float(line[1]))
    assert sum(weights) == pytest.approx(1, abs=0.01)
    assert "new model" in text and f"{ad['embedding'][0]:.4g}" in text


def test_explain_an_old_ad(finished):
    ad = next(ad for ad, status in finished.rows("ad_split", FIRST, "ad_id", "status") if status == "old")
    assert "has a trained vector for it" in finished.gme("explain", ad, "--date", SECOND)
