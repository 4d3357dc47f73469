"""The published counts and our floors, on the real MovieLens-1M."""

import pandas as pd
import pytest

from gme_core import RECIPES
from gme_pipeline.jobs.backtest.movielens.fold import fold_of
from gme_pipeline.jobs.backtest.movielens.source import PROTOCOLS
from gme_pipeline.jobs.backtest.movielens.tables import Tables
from gme_pipeline.jobs.cli.flags.measuring import benchmark

pytestmark = pytest.mark.slow


@pytest.fixture
def data(public_data, request):
    folder = public_data("ml-1m", "https://grouplens.org/datasets/movielens/1m/")
    conf = request.getfixturevalue("spark").conf
    interpreting = {key: conf.get(key) for key in ("spark.sql.codegen.wholeStage", "spark.sql.codegen.factoryMode")}
    for key in interpreting:  # a million rows are worth compiling for
        conf.unset(key)
    yield folder
    for key, value in interpreting.items():
        conf.set(key, value)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("movielens")


def mean_auc(data, out, by, **options):
    benchmark(data, out=out, **options)
    return pd.read_parquet(out / "results.parquet").groupby(by)["auc"].mean()


@pytest.mark.parametrize(
    ("protocol", "published"), [("gme", (1058, 765_669, 1127, 123_787)), ("emerg", (1420, 854_530, 972, 58_409))]
)
def test_the_published_counts(protocol, published, data, out):
    split = fold_of(Tables(data, PROTOCOLS[protocol], out / "prepared"), RECIPES["default"], 10, False, False)
    rows = sum(len(load()) for load in split.data.shards)
    assert (split.data.old_ads, rows, len(split.new), len(split.test)) == published


@pytest.mark.parametrize(
    ("protocol", "floors"),
    [
        ("gme", {0: 0.738, 20: 0.797, 40: 0.805}),
        pytest.param("emerg", {0: 0.758, 20: 0.81, 40: 0.818, 60: 0.822}, marks=pytest.mark.figures),
    ],
)
def test_the_defaults_reach_their_floors(protocol, floors, data, out):
    auc = mean_auc(data, out, "warm_rows", protocol=protocol)
    assert {rows: auc[rows] for rows, floor in floors.items() if auc[rows] < floor} == {}


@pytest.mark.figures
def test_the_papers_generator_beats_a_random_vector(data, out):
    auc = mean_auc(data, out, ["generator", "warm_rows"], recipe="paper", generator=["rnd-emb", "gme-a"], seeds=3)
    assert 0.700 <= auc["rnd-emb", 0] <= 0.716
    assert auc["gme-a", 0] >= max(0.712, auc["rnd-emb", 0] + 0.003)
