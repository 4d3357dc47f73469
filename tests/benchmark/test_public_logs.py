"""The converters of the public logs, on synthetic files with the downloads' columns."""

import pandas as pd
import pytest
from public_logs import convert


def test_upworthy_gives_a_tenth_of_each_ads_impressions_within_six_hours(tmp_path):
    starts = ["2014-07-31 23:00", "2014-08-01 05:00", "2014-10-31 23:00"]
    tests = [f"{int(pd.Timestamp(start).timestamp()):08x}{'0' * 16}" for start in starts]
    packages = {"clickability_test_id": tests, "headline": "A, b", "eyecatcher_id": "1e5", "impressions": 50_009}
    pd.DataFrame(packages | {"clicks": [0, 5000, 0]}).to_csv(tmp_path / "packages.csv")
    convert("upworthy", tmp_path / "packages.csv", tmp_path)

    ads, log = (pd.read_parquet(tmp_path / f"upworthy/{name}.parquet") for name in ("ads", "log"))
    assert ads.created.tolist() == [*map(pd.Timestamp, starts[1:])] and {*ads.image_id} == {"1e5"}
    assert log.groupby("ad_id").size().to_dict() == {"1": 5000, "2": 5000}
    assert log.groupby("ad_id").click.mean().tolist() == pytest.approx([0.1, 0], abs=0.015)
    hours = (log.time - log.ad_id.map(ads.set_index("ad_id").created)) / pd.Timedelta(hours=1)
    assert hours.between(0, 6).all() and hours[log.click == 1].mean() == pytest.approx(3, abs=0.3)


def test_kuairand_keeps_the_last_two_weeks_in_order(tmp_path):
    times = pd.to_datetime(["2022-05-01", "2022-04-23", "2022-04-25"])
    log = {"user_id": 1, "video_id": [7, 8, 9], "time_ms": times.astype("int64") // 10**6, "is_click": 1, "tab": 0}
    pd.DataFrame(log).to_csv(tmp_path / "log_standard_4_22_to_5_08_pure.csv", index=False)
    (tmp_path / "video_features_basic_pure.csv").write_text("video_id,tag\n7,39\n9,\n")
    (tmp_path / "user_features_pure.csv").write_text("user_id\n1\n")
    convert("kuairand", tmp_path, tmp_path)

    log = pd.read_parquet(tmp_path / "kuairand/log.parquet")
    assert log.video_id.tolist() == [9, 7] and log.time.tolist() == [times[2], times[0]]
    assert pd.read_parquet(tmp_path / "kuairand/videos.parquet").tag.tolist() == ["39", None]
