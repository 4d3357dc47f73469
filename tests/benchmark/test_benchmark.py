"""`gme benchmark` and `gme study` on small synthetic files in MovieLens's layout."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from gme_core import RECIPES, train
from gme_pipeline.jobs.backtest.movielens.experiment import Experiment
from gme_pipeline.jobs.backtest.movielens.fold import fold_of
from gme_pipeline.jobs.backtest.movielens.online import OnlineTrial
from gme_pipeline.jobs.backtest.movielens.runs import benchmark_trials, study_trials
from gme_pipeline.jobs.backtest.movielens.source import PROTOCOLS
from gme_pipeline.jobs.backtest.movielens.studies import STUDIES
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.jobs.cli.flags.measuring import benchmark, study
from gme_pipeline.jobs.errors import PipelineError

pytestmark = pytest.mark.usefixtures("spark")

# Ratings per movie. The last eight stand on both sides of each protocol's bounds.
COUNTS = [310] * 14 + [100] * 8 + [30] * 10 + [300, 299, 201, 200, 80, 79, 60, 59]
GENRES = ("Drama", "Comedy", "Horror")
KEY = ["protocol", "recipe", "backbone", "generator", "seed", "warm_rows"]


def synthetic_ratings():
    random = np.random.default_rng(0)
    movie = np.repeat(np.arange(len(COUNTS)), COUNTS)
    user = np.concatenate([random.permutation(320)[:count] for count in COUNTS])
    liked = random.logistic(size=len(movie)) < movie % 3 - 1 + random.normal(size=len(COUNTS))[movie] / 2
    time = 10**9 + random.integers(40, size=len(movie))
    ratings = pd.DataFrame({"user": user, "movie": movie, "rating": np.where(liked, 4, 3), "time": time})
    return ratings.sample(frac=1, random_state=0, ignore_index=True)


RATINGS = synthetic_ratings()


def written(folder, ratings):
    folder.mkdir(exist_ok=True)
    lines = {
        "ratings": ["::".join(map(str, row)) for row in ratings.itertuples(index=False)],
        "movies": [f"{m}::Café {m % 5} ({1990 + m % 4})::{GENRES[m % 3]}|War" for m in range(len(COUNTS))],
        "users": [f"{u}::{'FM'[u % 2]}::{u % 7}::{u % 5}::00000" for u in range(320)],
    }
    for name, rows in lines.items():
        (folder / f"{name}.dat").write_text("\n".join(rows) + "\n", "latin-1")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return written(tmp_path_factory.mktemp("movies") / "ml-1m", RATINGS)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out")


@pytest.mark.parametrize(
    ("protocol", "old", "new", "order"), [("gme", 300, 80, []), ("emerg", 201, 60, ["time", "user"])]
)
def test_splits_are_those_of_plain_pandas(data, out, protocol, old, new, order):
    ratings = RATINGS.sort_values(order, kind="stable")
    total, position = ratings.groupby("movie")["user"].transform("size"), ratings.groupby("movie").cumcount()
    is_new, tables = total.between(new, old - 1), Tables(data, PROTOCOLS[protocol], out / "prepared")
    for validate, first, is_test in ((False, 60, position >= 60), (True, 40, position.between(40, 59))):
        split, test = fold_of(tables, RECIPES["default"], 10, False, validate), ratings[is_new & is_test]
        assert split.test_ids.to_pandas().astype(int).to_numpy().tolist() == test[["user", "movie"]].to_numpy().tolist()
        assert split.test.label.tolist() == (test["rating"] == 4).tolist()
        assert split.warm_up.label.tolist() == (ratings[is_new & (position < first)]["rating"] == 4).tolist()
    assert sum(len(load()) for load in split.data.shards) == len(split.data.tasks) == (total >= old).sum()
    assert len(fold_of(tables, RECIPES["default"], 10, True, False).data.tasks) == (~is_new).sum()
    assert 0 <= split.data.ads.neighbors.min() <= split.data.ads.neighbors.max() < split.data.old_ads


@pytest.mark.long
def test_results_are_the_scores_of_the_saved_predictions(data, out, capsys):
    benchmark(data.parent, out=out, seeds=2, save_predictions=True, logistic_regression=True, extra_data=True)
    results, predictions = (pd.read_parquet(out / f"{name}.parquet") for name in ("results", "predictions"))
    assert list(results) == [*KEY, "auc", "logloss", "calibration"]
    assert list(predictions) == [*KEY, "user_id", "ad_id", "label", "probability"]
    assert results.groupby("recipe").size().to_dict() == {
        "default": 8,
        "default+extra-data": 8,
        "logistic-regression": 1,
    }
    assert "auto" not in set(results["generator"])
    for key, rows in predictions.groupby(KEY):
        label, probability = rows["label"], rows["probability"]
        expected = roc_auc_score(label, probability), log_loss(label, probability), probability.mean() / label.mean()
        assert results.set_index(KEY).sort_index().loc[key].tolist() == pytest.approx(expected)
    cold = results.query("warm_rows == 0").groupby("recipe")["auc"].agg(["mean", "std"])
    assert cold["mean"].min() > 0.6
    assert "{:.4f} ± {:.4f}".format(*cold.loc["default"]) in capsys.readouterr().out

    benchmark(data, out=out)
    assert pd.read_parquet(out / "results.parquet").equals(
        results.query("recipe == 'default' and seed == 0").reset_index(drop=True)
    )
    assert not (out / "predictions.parquet").exists()


def test_the_default_recipe_is_one_call_of_the_pipelines_training_plus_the_online_model(data, out, monkeypatch):
    monkeypatch.setattr(OnlineTrial, "added_logits", lambda *_: 0.5)
    tables = Tables(data, PROTOCOLS["gme"], out / "prepared")
    cold = next(Experiment(tables, 1).outcomes(benchmark_trials("default", [], [], False)))
    split, rows = cold.fold, cold.fold.test
    model, ads = train(split.data, RECIPES["default"]), split.new[rows.ad]
    logits = model.logits(model.generate(split.data.ads, ads), split.data.ads.attributes[ads], rows.context)
    np.testing.assert_allclose(cold.probability, (logits + 0.5).sigmoid(), atol=1e-6)


def predictions_of(data, cache):
    experiment = Experiment(Tables(data, PROTOCOLS["gme"], cache), 1)
    trials = benchmark_trials("default", [], [], True) + benchmark_trials("paper", [], [], False)
    outcomes = [experiment.logistic_regression(), *experiment.outcomes(trials)]
    return {(each.key["recipe"], each.key["warm_rows"]): each.probability for each in outcomes}


@pytest.fixture(scope="module")
def untouched(data, out):
    return predictions_of(data, out / "prepared")


@pytest.mark.slow
@pytest.mark.parametrize("k", [0, 20])
def test_new_movies_labels_beyond_the_first_k_change_no_prediction_made_with_k_rows_or_fewer(k, untouched, tmp_path):
    by_movie, ratings = RATINGS.groupby("movie"), RATINGS.copy()
    later = by_movie["user"].transform("size").between(80, 299) & (by_movie.cumcount() >= k)
    # Shuffled across movies, so that each movie's total changes too.
    ratings.loc[later, "rating"] = np.random.default_rng(1).permutation(ratings.loc[later, "rating"])
    for (recipe, rows), probability in predictions_of(written(tmp_path / "data", ratings), tmp_path).items():
        assert np.array_equal(probability, untouched[recipe, rows]) == (rows <= k)


def test_a_study_prints_a_table_and_writes_a_plot(data, out, capsys):
    study("attention", data, seeds=1, out=out)
    results = pd.read_parquet(out / "attention.parquet").set_index(["generator", "attention"])["auc"]
    assert results.nunique() == len(results) == 6
    row = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("| gme-a"))
    assert [cell.strip() for cell in row.split("|")[2:4]] == [f"{results['gme-a', on]:.4f}" for on in (False, True)]
    assert (out / "attention.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "shape"),
    [("table", (6, 5)), ("warm-up", (6, 4)), ("gamma", (3, 5)), ("neighbors", (3, 5)), ("ablation", (8, 4))],
)
def test_each_other_study_fills_its_table(name, shape, data, out, monkeypatch):
    monkeypatch.setitem(RECIPES, "paper", replace(RECIPES["paper"], meta_steps=10))
    study(name, data, seeds=1, out=out)
    table = pd.read_parquet(out / f"{name}.parquet").pivot(
        index=STUDIES[name].series, columns=STUDIES[name].across, values="logloss"
    )
    assert table.dropna().shape == shape
    assert (table.nunique(axis=1) > 2).all()


def test_all_and_repeated_names_make_each_pair_once():
    trials = benchmark_trials("paper", ["all"], ["gme-a", "gme-p", "gme-a"], False)
    assert len({(trial.base.backbone, trial.recipe.generator) for trial in trials}) == len(trials) == 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"protocol": "mwuf"}, "--protocol must be one of gme, emerg, not 'mwuf'"),
        ({"recipe": "best"}, "--recipe must be one of"),
        ({"backbone": ["dcn"]}, "--backbone must be one of"),
        ({"generator": ["gme"]}, "--generator must be one of"),
        ({"generator": ["auto", "gme-a"]}, "must be the only one"),
        ({"recipe": "paper", "extra_data": True}, "would change nothing"),
    ],
)
def test_a_wrong_option_is_named(options, message, data, out):
    with pytest.raises(PipelineError, match=message):
        benchmark(data, out=out, **options)


def test_an_unknown_study_is_named():
    with pytest.raises(PipelineError, match="one of table, warm-up"):
        study_trials("beta", "paper")


@pytest.mark.parametrize(
    ("ratings", "message"),
    [
        (None, "has no ratings.dat"),
        ("\n", "is empty"),
        ("1::1::good::978300760\n", "holds 'good'"),
        ("1::1::5::978300760\n", "finds 0 old and 0 new movies"),
    ],
)
def test_unusable_files_are_named(ratings, message, data, tmp_path):
    file = shutil.copytree(data, tmp_path / "data") / "ratings.dat"
    file.unlink() if ratings is None else file.write_text(ratings)
    with pytest.raises(PipelineError, match=message):
        benchmark(file.parent, out=tmp_path)


def test_ratings_without_a_click_are_named(tmp_path):
    with pytest.raises(PipelineError, match="hold no clicks"):
        benchmark(written(tmp_path / "data", RATINGS.assign(rating=1)), out=tmp_path)
