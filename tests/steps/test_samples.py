from collections import Counter, defaultdict

import pyarrow as pa
import pytest
from project import DAYS, FIRST, SECOND, THIRD, csv_of

import gme_core
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features import vocabulary as codes
from gme_pipeline.jobs.features.fit_vocabulary import fit_vocabularies
from gme_pipeline.jobs.features.vocabulary import Vocabulary
from gme_pipeline.schemas.sources import Feature

FEATURES = {"brand": Feature(type="category"), "price": Feature(type="number"), "tags": Feature(type="list")}


def test_the_reserved_codes_are_the_librarys():
    assert (codes.PADDING, codes.MISSING, codes.UNSEEN) == (gme_core.PADDING, gme_core.MISSING, gme_core.UNSEEN)


def test_missing_unseen_and_padding_stay_apart(spark):
    trained = {
        "ad_id": list("abcd"),
        "brand": list("1235"),
        "price": [1.0, 1.0, 9.0, 9.0],
        "tags": [["x", "y"], ["y"], None, ["x"]],
    }
    fitted = Vocabulary(fit_vocabularies(spark.createDataFrame(pa.table(trained)), "attribute", FEATURES, 1, 100))
    vocabulary = Vocabulary.from_table(fitted.to_table())
    new = pa.table({"brand": ["4", None, "5"], "price": [-5.0, None, 99.0], "tags": [["y"], None, ["z", "x", "y"]]})
    assert vocabulary.encode("attribute", new).tolist() == [[2, 3, 4, 0], [1, 1, 1, 0], [6, 4, 2, 3]]
    assert vocabulary.encode("attribute", new.drop_columns("brand"))[:, 0].tolist() == [1, 1, 1]
    assert vocabulary.encode("context", new).shape == (3, 0)


def test_the_vocabulary_keeps_the_commonest_values(spark):
    rows = spark.createDataFrame(pa.table({"brand": list("zzzzbbbccd")}))

    def kept(fewest_rows, most_values):
        [coding] = fit_vocabularies(rows, "context", {"brand": FEATURES["brand"]}, fewest_rows, most_values)
        return coding.values.to_pylist()

    assert (kept(2, 10), kept(1, 2)) == (["b", "c", "z"], ["b", "z"])


def test_a_row_that_stands_for_several_counts_as_those(spark):
    users = {"brand": list("aabc"), "tags": [["x"], None, ["x", "y"], ["z"]], "_rows": [1, 1, 3, 2]}
    fields = {name: FEATURES[name] for name in ("brand", "tags")}
    codings = fit_vocabularies(spark.createDataFrame(pa.table(users)), "context", fields, 3, 10)
    assert [(each.values.to_pylist(), each.width) for each in codings] == [(["b"], 1), (["x", "y"], 2)]


def impressions_by_ad(project, ds):
    found = defaultdict(list)
    for day in DAYS[: DAYS.index(ds) + 1]:
        for row in project.rows("impressions", day):
            found[row["ad_id"]].append(row)
    return found


def test_shards_hold_each_old_ads_impression_once_and_decode_to_it(finished):
    users = {row["_id"]: row for row in finished.rows("users", FIRST)}
    vocabulary = finished.rows("samples/vocabulary", FIRST)
    code = {(row["field"], row["value"]): row["code"] for row in vocabulary if row["role"] == "context"}
    fields = ["age", "device", "interest", "position", "user_id"]
    expected = [
        (ad, row["label"], [code.get((name, (row | users[row["user_id"]])[name]), 2) for name in fields])
        for ad, rows in impressions_by_ad(finished, FIRST).items()
        for row in rows
        if len(rows) > 120
    ]
    assert finished.rows("samples/shards", FIRST, "ad_id", "label", "context") == sorted(expected, key=repr)
    assert finished.rows("samples/shards", SECOND) == []


def test_warm_up_rows_added_night_by_night_are_the_sample_of_all_history(finished):
    assert finished.manifest(THIRD, "samples").counts["warmup_rows_from_history"] == 0
    kept = defaultdict(list)
    for ad, draw in finished.rows("samples/warmup", THIRD, "ad_id", "draw"):
        kept[ad].append(draw)
    history = impressions_by_ad(finished, THIRD)
    assert {ad for ad, rows in history.items() if len(rows) <= 120} <= kept.keys() < history.keys()
    for ad, draws in kept.items():
        assert sorted(draws) == sorted(row["draw"] for row in history[ad])[:100]


def test_downsampling_keeps_every_click_and_spares_the_tasks(finished, copy):
    copy.change(model={"negative_rate": 0.25}).run(FIRST, "samples")
    whole, thinned = (Counter(each.rows("samples/shards", FIRST, "label")) for each in (finished, copy))
    assert thinned[(1,)] == whole[(1,)]
    assert thinned[(0,)] / whole[(0,)] == pytest.approx(0.25, abs=0.02)
    assert copy.rows("samples/tasks", FIRST, "draw") == finished.rows("samples/tasks", FIRST, "draw")


@pytest.mark.slow
def test_too_little_data_is_said_plainly(project):
    project.write(f"logs/{FIRST}.csv", csv_of(*[f"a,{FIRST},0"] * 3))
    with pytest.raises(PipelineError, match=r"No ad has more than split.threshold \(3\).*any has is 3"):
        project.run(FIRST)
    with pytest.raises(PipelineError, match=r"Too little data.*no clicks"):
        project.change(split={"threshold": 2}).run(FIRST, "split", "graph", "samples", "train")
