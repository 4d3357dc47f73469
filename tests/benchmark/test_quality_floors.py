"""Floors for the model's quality on the three real logs, and the published counts of MovieLens-1M.

Each floor lies just under the measured figure, by about what another seed or processor moves it.
"""

import pandas as pd
import pytest
from quality import Backtest, MovieLens

from gme_core import RECIPES
from gme_pipeline.jobs.backtest.movielens.fold import fold_of
from gme_pipeline.jobs.backtest.movielens.source import PROTOCOLS
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.jobs.cli.flags.measuring import benchmark

pytestmark = pytest.mark.slow
SOURCES = {
    "kuairand": "https://kuairand.com",
    "upworthy": "https://upworthy.natematias.com",
    "ml-1m": "https://grouplens.org/datasets/movielens/1m/",
}
# By name: the log, the case, and for each method the lowest AUC and the highest log loss.
FLOORS = {
    "kuairand": ("kuairand", Backtest("kuairand", "2022-05-04", "2022-05-04"), {"gme": (0.740, 0.5915)}),
    "upworthy": (
        "upworthy",
        Backtest("upworthy", "2014-10-21", "2014-10-22", history_from="2014-10-07"),
        {"gme": (0.592, 0.0756)},
    ),
    "movielens": (
        "ml-1m",
        MovieLens("gme"),
        {"gme, 0 rows": (0.744, 0.596), "gme, 20 rows": (0.800, 0.540), "gme, 60 rows": (0.812, 0.525)},
    ),
}
DAMAGES = {
    "kuairand": {"all_rows": False},
    "upworthy": {"levels": False},
    "movielens": {"generator": "rnd-emb"},  # there the network alone reaches the floors, without the online model
}


@pytest.fixture
def data(public_data, request):
    """Returns a function that gives a log's folder. Spark compiles its queries meanwhile, as these logs are large."""
    conf = request.getfixturevalue("spark").conf
    interpreting = {key: conf.get(key) for key in ("spark.sql.codegen.wholeStage", "spark.sql.codegen.factoryMode")}
    for key in interpreting:
        conf.unset(key)
    yield lambda name: public_data(name, SOURCES[name])
    for key, value in interpreting.items():
        conf.set(key, value)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("quality")


def missed_floors(name, data, out, **model):
    log, case, floors = FLOORS[name]
    data(log)
    (folder := out / name).mkdir(exist_ok=True)
    found = {figures["method"]: figures for figures in case.figures(folder, {"seed": 0} | model, baselines=False)}
    print(name, model, found)
    return [
        found[method]
        for method, (auc, logloss) in floors.items()
        if found[method]["auc"] < auc or found[method]["logloss"] > logloss
    ]


@pytest.mark.parametrize("name", FLOORS)
def test_the_defaults_reach_their_floors(name, data, out):
    assert missed_floors(name, data, out) == []


@pytest.mark.long
@pytest.mark.parametrize("name", FLOORS)
def test_a_model_that_lacks_one_part_misses_them(name, data, out):
    assert missed_floors(name, data, out, **DAMAGES[name])


@pytest.mark.parametrize(
    ("protocol", "published"),
    [
        ("gme", (1058, 765_669, 1127, 123_787)),
        pytest.param("emerg", (1420, 854_530, 972, 58_409), marks=pytest.mark.long),
    ],
)
def test_the_published_counts(protocol, published, data, out):
    tables = Tables(data("ml-1m"), PROTOCOLS[protocol], out / "prepared")
    split = fold_of(tables, RECIPES["default"], 10, False, False)
    rows = sum(len(load()) for load in split.data.shards)
    assert (split.data.old_ads, rows, len(split.new), len(split.test)) == published


def mean_auc(data, out, by, **options):
    benchmark(data("ml-1m"), out=out, **options)
    return pd.read_parquet(out / "results.parquet").groupby(by)["auc"].mean()


@pytest.mark.long
def test_the_defaults_reach_their_floors_on_the_split_by_time(data, out):
    auc = mean_auc(data, out, "warm_rows", protocol="emerg")
    floors = {0: 0.758, 20: 0.81, 40: 0.818, 60: 0.822}
    assert {rows: auc[rows] for rows, floor in floors.items() if auc[rows] < floor} == {}


@pytest.mark.long
def test_the_papers_generator_beats_a_random_vector(data, out):
    auc = mean_auc(data, out, ["generator", "warm_rows"], recipe="paper", generator=["rnd-emb", "gme-a"], seeds=3)
    assert 0.700 <= auc["rnd-emb", 0] <= 0.716
    assert auc["gme-a", 0] >= max(0.712, auc["rnd-emb", 0] + 0.003)
