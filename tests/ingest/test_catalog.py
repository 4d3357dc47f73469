import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import csv_of

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.features.reused_ids import reused_ids
from gme_pipeline.jobs.sources.listing import snapshot_files
from gme_pipeline.jobs.sources.mapping import catalog_mapping
from gme_pipeline.jobs.sources.snapshots import parse_snapshot

MONDAY, TUESDAY = "2024-03-04", "2024-03-05"


def test_the_catalog_joins_the_log_without_losing_or_multiplying_ads(project):
    project.change(
        impressions={"path": "log.parquet"},
        ads={"path": "ads/{ds}.csv", "created": "since", "attributes": {"brand": "category"}},
    )
    shown = [7] * 4 + [8] * 3 + [9]
    pq.write_table(pa.table({"ad": shown, "ts": [MONDAY] * 8, "click": [0] * 8}), project.write("log.parquet", b""))
    rows = ["7,old name,2024-01-01", "7,acme,2024-02-01", "007,zed,", "8,acme,", f"unborn,acme,{TUESDAY}"]
    project.write("ads/2024-03-01.csv", csv_of("7,outdated,", header="ad,brand,since"))
    project.write("ads/2024-03-03.csv", csv_of(*rows, header="ad,brand,since"))
    project.write(f"ads/{TUESDAY}.csv", csv_of("7,future,", header="ad,brand,since"))
    split = project.run(MONDAY, "ingest", "split")

    assert project.rows("ads", MONDAY, "ad_id", "brand") == [("007", "zed"), ("7", "acme"), ("8", "acme")]
    assert project.rows("ad_split", MONDAY, "ad_id", "impressions", "status") == [
        ("007", 0, "new"),
        ("7", 4, "old"),
        ("8", 3, "new"),
        ("9", 1, "new"),
    ]
    assert (split.counts["not_in_catalog"], project.manifest(MONDAY, "ingest").counts["ads_repeated"]) == (1, 1)


def catalog_rows(project):
    mapping = catalog_mapping(project.settings)
    files = snapshot_files(mapping.source, "ads", MONDAY)
    snapshot = parse_snapshot(project.night(MONDAY).spark, mapping, files, MONDAY)
    return sorted(map(tuple, snapshot.rows.where("_chosen").select("_id", "brand", "_passes").collect()))


def test_the_highest_version_of_an_ad_wins(project):
    project.change(ads={"path": "ads.csv", "version": "v", "active": "live", "attributes": {"brand": "category"}})
    rows = ["a,10,new,true", "a,9,old,true", "b,2024-03-01,x,true", "b,2024-03-02,,false", "c,,old,true"]
    project.write("ads.csv", csv_of(*rows, "c,1,new,true", "c,1,new,true", header="ad,v,brand,live"))
    assert catalog_rows(project) == [("a", "new", True), ("b", None, False), ("c", "new", True)]


@pytest.mark.parametrize(
    ("version", "later", "message"),
    [
        (None, "a,2,y,true", r"01.csv and .*02.csv: the ID 'a' .* Set ads\.version .* put \{ds\}"),
        ("v", "a,1,x,false", r"the same ads\.version"),
        ("v", "a,03/04/2024,x,false", "give `version` a `format`"),
    ],
)
def test_rows_of_one_ad_that_nothing_orders_are_refused(project, version, later, message):
    project.change(ads={"path": "ads", "version": version, "active": "live", "attributes": {"brand": "category"}})
    project.write("ads/2024-03-01.csv", csv_of("a,1,x,true", header="ad,v,brand,live"))
    project.write("ads/2024-03-02.csv", csv_of(later, header="ad,v,brand,live"))
    with pytest.raises(PipelineError, match=message):
        catalog_rows(project)


def test_init_finds_the_version_of_a_catalog_with_its_history(project):
    project.write("log.csv", csv_of(*(f"a{row % 5},{MONDAY},{row % 2}" for row in range(20))))
    rows = (f"a{ad},2024-02-01,2024-03-0{day},b{day}" for ad in range(5) for day in (1, 2, 3))
    project.write("ads.csv", csv_of(*rows, header="ad,created_time,updated_time,brand"))
    project.config.unlink()
    project.gme("init", project.folder / "log.csv", "--ads", project.folder / "ads.csv")
    assert (project.settings.ads.id, project.settings.ads.version.column) == ("ad", "updated_time")


def test_a_window_forgets_impressions_but_not_ads(project):
    project.change(split={"window_days": 1}, impressions={"path": "log.csv"})
    project.write("log.csv", csv_of(*[f"a,{MONDAY},0"] * 4, *[f"b,{TUESDAY},1"] * 4))
    project.run(TUESDAY, "ingest", "split")
    found = project.rows("ad_split", TUESDAY, "ad_id", "impressions", "clicks", "status")
    assert found == [("a", 0, 0, "new"), ("b", 4, 4, "old")]


def test_a_catalog_from_the_future_only(project):
    project.change(ads={"path": "ads/{ds}.csv"}).write(f"ads/{TUESDAY}.csv", "ad\na\n")
    project.write(f"logs/{MONDAY}.csv", csv_of(f"a,{MONDAY},0"))
    with pytest.raises(PipelineError, match=f"ads.path matches no file with content for {MONDAY} or an earlier day"):
        project.run(MONDAY, "ingest")
    assert not (project.warehouse / "impressions").exists()


@pytest.mark.slow
def test_an_edited_ad_is_told_from_a_reused_id(project):
    project.change(ads={"path": "ads/{ds}.csv", "attributes": {"title": "text", "price": "number"}})
    titles = {
        "2024-03-01": ["red winter boots", "red winter boots", "red winter boots"],
        "2024-03-03": ["Red Winter Boots!", "red winter bots", "cheap flights"],
    }
    for price, (day, texts) in enumerate(titles.items()):
        project.write(f"logs/{day}.csv", csv_of(f"a,{day},0"))
        rows = (f"{ad},{title},{price}" for ad, title in zip("abc", texts, strict=True))
        project.write(f"ads/{day}.csv", csv_of(*rows, header="ad,title,price"))
        project.run(day, "ingest", accept_unusual=True)
    assert reused_ids(project.night("2024-03-03"), since="") == {"c": "2024-03-02"}
