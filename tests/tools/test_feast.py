"""Real Feast, over SQLite and a real Redis."""

import shutil
from datetime import timedelta

import pandas as pd
import pytest
from processes import Servers, free_port, wait_for_port
from project import FIRST, SECOND, THIRD

FEATURES = [f"ad_embeddings:{name}" for name in ("embedding", "source", "model_version")]


@pytest.fixture
def fed(request, copy, tmp_path, monkeypatch):
    if request.param == "sqlite":
        yield copy.change(feast={})
        return
    monkeypatch.setenv("REDIS_PASSWORD", "hunter2")
    with Servers(tmp_path) as servers:
        port = free_port()
        servers.start("redis", "redis-server", "--bind", "127.0.0.1", "--port", port, "--requirepass", "hunter2")
        wait_for_port(port)
        yield copy.change(feast={"redis": f"redis://:${{REDIS_PASSWORD}}@127.0.0.1:{port}"})
    assert not any(b"hunter2" in path.read_bytes() for path in copy.warehouse.rglob("*") if path.is_file())


@pytest.mark.parametrize("fed", ["sqlite", pytest.param("redis", marks=pytest.mark.long)], indirect=True)
def test_feast_serves_what_is_published_and_nothing_stale(finished, fed):
    from feast import FeatureStore

    ads = sorted({row["ad_id"] for row in finished.published()})

    def feast():
        return FeatureStore(repo_path=str(fed.warehouse / "feature_store/feast"))

    def vectors(rows):
        current = rows[rows.source.isin(["generated", "warmed"])]
        assert all(not hasattr(each, "__len__") or not len(each) for each in rows.embedding.drop(current.index))
        return {row.ad_id: (list(row.embedding), row.model_version) for row in current.itertuples()}

    def online():
        return vectors(pd.DataFrame(feast().get_online_features(FEATURES, [{"ad_id": ad} for ad in ads]).to_dict()))

    def offline(ds, seconds):
        asked = pd.DataFrame(
            {"ad_id": ads, "event_timestamp": fed.settings.end_of_day(ds) + timedelta(seconds=seconds)}
        )
        return vectors(feast().get_historical_features(asked, FEATURES).to_arrow().to_pandas())

    def published(ds):
        return {row["ad_id"]: (row["embedding"], row["model_version"]) for row in finished.published(ds)}

    assert published(SECOND).keys() - published(THIRD).keys()  # some ads graduate
    fed.gme("rollback", "--date", THIRD)
    assert online() == offline(THIRD, 60) == published(SECOND)
    fed.gme("rollback", "--date", THIRD, "--undo")
    fed.run(FIRST, "publish")  # a backfill
    assert online() == offline(THIRD, 0) == published(THIRD)
    assert (offline(THIRD, -1), offline(FIRST, -1)) == (published(SECOND), {})
    fed.gme("rollback", "--model", fed.manifest(THIRD, "train").model_version)
    assert online() == published(SECOND)
    fed.gme("rollback", "--model", fed.manifest(FIRST, "train").model_version)
    assert online() == offline(THIRD, 60) == {}


def online_vectors(feast, ads):
    found = feast.get_online_features(FEATURES, [{"ad_id": ad} for ad in ads]).to_dict()
    return {ad: vector for ad, vector in zip(found["ad_id"], found["embedding"], strict=True) if vector}


def test_a_damaged_repository_is_rebuilt_and_opens_from_another_path(finished, copy, tmp_path, monkeypatch):
    from feast import FeatureStore

    monkeypatch.setattr("gme_pipeline.jobs.warehouse.feast_repo.ONLINE_BATCH_ROWS", 50)
    repo, ads = copy.warehouse / "feature_store/feast", sorted({row["ad_id"] for row in finished.published()})
    expected = {row["ad_id"]: row["embedding"] for row in finished.published(SECOND)}
    assert len(expected) > 50

    def cut(*names):
        for name in names:
            (repo / name).write_bytes((repo / name).read_bytes()[:40])

    copy.change(feast={}).run(THIRD, "publish")
    cut("exported.json", "online_ads.parquet")
    copy.gme("rollback", "--date", THIRD)
    assert online_vectors(FeatureStore(repo_path=str(repo)), ads) == expected
    cut("registry.db", "online.db")
    (repo / f"offline/{SECOND}.parquet").unlink()
    (repo / "exported.json").write_text("[1]")
    copy.run(SECOND, "publish")

    mount = shutil.move(repo, tmp_path / "mount")
    assert online_vectors(FeatureStore(repo_path=str(mount)), ads) == expected
    asked = pd.DataFrame({"ad_id": [*expected], "event_timestamp": copy.settings.end_of_day(SECOND)})
    feast = FeatureStore(repo_path=str(mount), fs_yaml_file=mount / "mounted.yaml")
    rows = feast.get_historical_features(asked, FEATURES).to_arrow().to_pylist()
    assert {row["ad_id"]: row["embedding"] for row in rows} == expected
    assert not repo.exists()


@pytest.mark.slow
@pytest.mark.parametrize("fed", ["redis"], indirect=True)
def test_the_view_current_follows_refreshes_and_rollbacks_and_keeps_their_history(fed):
    from feast import FeatureStore

    def check_online():
        rows = feast.get_online_features(["current:click_rate"], [{"ad_id": ad} for ad in ads]).to_df()
        assert rows.dropna().set_index("ad_id").click_rate.to_dict() == fed.current().click_rate.to_dict()

    fed.run(THIRD, "publish")
    states, midnight = {0: fed.current()}, fed.settings.end_of_day(THIRD)
    feast = FeatureStore(repo_path=str(fed.warehouse / "feature_store/feast"))
    for hour in (6, 12):
        fed.gme("refresh", "--as-of", (midnight + timedelta(hours=hour)).isoformat())
        states[hour], ads = fed.current(), fed.current().index
        check_online()
    for hour, state in states.items():
        asked = pd.DataFrame({"ad_id": ads, "event_timestamp": midnight + timedelta(hours=hour + 5)})
        rows = feast.get_historical_features(asked, ["current:click_rate"]).to_df().dropna()
        assert rows.set_index("ad_id").click_rate.to_dict() == state.click_rate.to_dict()
    fed.gme("rollback", "--date", THIRD)
    assert len(fed.current()) < len(ads)
    check_online()
