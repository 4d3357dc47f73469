"""predict, export and the live metrics, which must all agree on what a night's model says."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest
from project import SECOND, THIRD, UNRUN
from scipy.special import expit, logit
from sklearn.metrics import log_loss, roc_auc_score

from gme_pipeline.jobs.api import load_embedder
from gme_pipeline.jobs.cli.output_file import convert_output, text_format
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.state import priors


@pytest.fixture(scope="module")
def predicted(finished, tmp_path_factory):
    """The third day's log without its labels, and one row of an unknown ad, as the second night scores them."""
    folder = tmp_path_factory.mktemp("predict")
    log = pd.read_csv(finished.given["impressions"]["path"].format(ds=THIRD), dtype=str)
    given = pd.concat([log.drop(columns="click"), pd.DataFrame({"ad_id": ["007"], "user_id": ["nobody"]})])
    given.to_csv(folder / "in.csv", index=False)
    finished.gme("predict", "--date", SECOND, "--input", folder / "in.csv", "--output", folder / "out.parquet")
    return log, pd.read_parquet(folder / "out.parquet")


def test_predict_returns_the_rows_in_order(predicted):
    log, scored = predicted
    pd.testing.assert_frame_equal(scored[:-1].drop(columns="probability"), log.drop(columns="click"))
    assert scored.ad_id.iloc[-1] == "007" and scored.probability.between(0, 1, "neither").all()
    assert roc_auc_score(log.click == "1", scored.probability[:-1]) > 0.6


def test_live_metrics_are_those_of_last_nights_predictions(finished, predicted):
    log, scored = predicted
    had = log.ad_id.map({row["ad_id"]: row["impressions"] for row in finished.published(SECOND)})
    metrics = pd.DataFrame(finished.rows("metrics", THIRD)).set_index(["bucket", "vectors", "metric"]).sort_index()
    for bucket, chosen in {"all": had >= 0, "0": had == 0, "20-99": had.between(20, 99)}.items():
        label, probability, found = log.click[chosen] == "1", scored.probability[:-1][chosen], metrics.loc[bucket]
        assert set(found.impressions) == {chosen.sum()} and set(found.ads) == {log.ad_id[chosen].nunique()}
        assert found.value["published"].to_dict() == pytest.approx(
            {
                "auc": roc_auc_score(label, probability),
                "logloss": log_loss(label, probability),
                "calibration": probability.mean() / label.mean(),
            },
            abs=1e-4,
        )
        for baseline in ("random", "mean-vector"):
            gain = found.value[baseline, "logloss"] - found.value["published", "logloss"]
            assert found.value[baseline, "logloss_gain"] == pytest.approx(gain) != 0
    overall = metrics.loc["all"]
    assert ((overall.low < overall.value) & (overall.value < overall.high)).all()


def added_by_the_readme(export, rows, context_fields):
    """Return the sum of the matching weights for each row, by a naive loop."""
    weights = {tuple(row.values())[:4]: row["weight"] for row in pq.read_table(export / "weights.parquet").to_pylist()}
    labels = pd.read_parquet(export / "vocabulary.parquet").query("role == 'attribute' and code > 2")
    labels = labels.set_index(["field", "code"]).value.to_dict()
    fields = json.loads((export / "encoding.json").read_text())["attributes"]
    columns = [field["field"] for field in fields for _ in range(field["width"])]
    sums = []
    for row in rows.to_dict("records"):
        values = {name: [row[name]] for name in ("ad_id", *context_fields)}
        for column in zip(columns, row["attributes"], strict=True):
            if column in labels:
                values.setdefault(f"ad.{column[0]}", []).append(labels[column])
        total = weights[None, None, None, None]
        for name in context_fields:
            total += weights.get((name, row[name], None, None), 0)
            for other, crossed in values.items():
                total += sum(weights.get((name, row[name], other, value), 0) for value in crossed) / len(crossed) ** 0.5
        sums.append(total)
    return np.array(sums)


@pytest.mark.slow
def test_onnxruntime_agrees_with_predict_from_the_exported_files_alone(copy, tmp_path, monkeypatch):
    # Every cross gets weights, although on this log none would pay.
    monkeypatch.setattr(priors, "tune_priors", lambda _, __, search: np.tile([0.1, 0.01, 18], (len(search.start), 1)))
    copy.run(THIRD, "score", "publish", accept_unusual=True)
    log, scored = copy.given["impressions"]["path"].format(ds=UNRUN), tmp_path / "scored.parquet"
    copy.gme("predict", "--date", THIRD, "--input", log, "--output", scored)
    copy.gme("export", "--date", THIRD, "--out", export := tmp_path / "export")
    ads, users, vocabulary = (pd.read_parquet(export / f"{name}.parquet") for name in ("ads", "users", "vocabulary"))
    rows = pd.read_parquet(scored).merge(ads, on="ad_id").merge(users, on="user_id")
    code = vocabulary.query("role == 'context'").set_index(["field", "value"]).code.to_dict()
    fields = [each["field"] for each in json.loads((export / "encoding.json").read_text())["context"]]
    inputs = {
        "ad_vector": np.stack(rows.embedding),
        "attributes": np.stack(rows.attributes),
        "context": np.array([[code.get((name, value), 2) for value in rows[name]] for name in fields], np.int32).T,
    }
    [probability] = onnxruntime.InferenceSession(export / "ranker.onnx").run(None, inputs)
    assert len(rows) == 4000 and set(rows.source) == {"trained", "generated", "warmed"}
    added = added_by_the_readme(export, rows, fields)
    assert {*pd.read_parquet(export / "weights.parquet").crossed_field} >= {"ad_id", "ad.tags", "ad.price", "device"}
    np.testing.assert_allclose(expit(logit(probability) + added), rows.probability, atol=1e-5, rtol=0)
    with pytest.raises(PipelineError, match="not empty"):
        copy.gme("export", "--out", export)

    embedder = load_embedder(copy.settings)
    catalog = pd.read_csv(copy.given["ads"]["path"], index_col="ad_id")[[*copy.settings.ads.attributes]]
    for row, expected in zip(rows[:20].to_dict("records"), added, strict=False):
        context, attributes = {name: row[name] for name in fields}, catalog.loc[row["ad_id"]].to_dict()
        assert embedder.added_logit(context, attributes, row["ad_id"]) == pytest.approx(expected, abs=1e-5)


def test_predict_refusals(finished, tmp_path):
    def predict(text, ds=SECOND, output="out.parquet"):
        Path(tmp_path / "in.csv").write_text(text)
        finished.gme("predict", "--date", ds, "--input", tmp_path / "in.csv", "--output", tmp_path / output)

    with pytest.raises(PipelineError, match="not published"):
        predict("ad_id\na\n", ds=UNRUN)
    with pytest.raises(PipelineError, match="is the input file"):
        predict("ad_id\na\n", output="in.csv")
    with pytest.raises(PipelineError, match="has no column 'user_id'"):
        predict("ad_id\na\n")
    with pytest.raises(PipelineError, match="named probability already"):
        predict("ad_id,user_id,position,device,probability\na,u,1,phone,1\n")
    with pytest.raises(PipelineError, match="does not read like the log: in 2 of 3 rows"):
        predict("ad_id,user_id,position,device\na,u,1,phone\n,u,1,phone\n,u,2,phone\n")
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_predict_writes_what_the_name_says_in_batches_of_any_size(finished, predicted, tmp_path, monkeypatch):
    monkeypatch.setattr("gme_pipeline.jobs.cli.predict.BATCH_ROWS", 7)
    expected = predicted[1][-20:].reset_index(drop=True)
    expected.drop(columns="probability").to_csv(tmp_path / "in.csv", index=False)
    finished.gme("predict", "--date", SECOND, "--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv")
    scored = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert [*scored.columns] == [*expected.columns] and [*scored.ad_id] == [*expected.ad_id]
    np.testing.assert_allclose(scored.probability.astype(float), expected.probability, atol=1e-6)


def test_the_other_formats_of_output(tmp_path):
    rows = pd.DataFrame({"ad": ['a,"b"', "é\tx"], "probability": [0.5, 0.25]})
    rows.to_parquet(parquet := tmp_path / "rows[1]")
    for name, read in {
        "x.TSV": lambda file: pd.read_csv(file, sep="\t"),
        "x.csv.gz": lambda file: pd.read_csv(file, compression="gzip"),
        "x.jsonl": lambda file: pd.read_json(file, lines=True),
    }.items():
        pd.testing.assert_frame_equal(read(convert_output(parquet, text_format(Path(name)))), rows)
    assert text_format(Path("x.parquet")) is text_format(Path("scored")) is None
    with pytest.raises(PipelineError, match=r"\.xlsx file cannot be written"):
        text_format(Path("x.xlsx"))


def test_a_header_wins_over_the_logs_own_columns(copy, predicted):
    copy.change(impressions={"delimiter": "::", "columns": ["user_id", "ad_id", "position", "device"]})
    expected = predicted[1][:5]
    given = copy.write("in.csv", expected.drop(columns="probability").to_csv(index=False))
    copy.gme("predict", "--date", SECOND, "--input", given, "--output", copy.folder / "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(copy.folder / "out.parquet"), expected)
