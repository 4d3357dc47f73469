"""A catalog or users' file that has not changed is not read again, and gives what reading it would."""

import pytest
from project import DAYS, csv_of

from gme_pipeline.jobs.errors import GateFailed
from gme_pipeline.jobs.steps.ingest import snapshots

ADS = ["a,acme,2024-01-01", "a,older,2023-01-01", "b,zed,"]


@pytest.fixture
def read(project, monkeypatch):
    """Runs `ingest`, and tells which of the two it parsed."""
    parse, parsed = snapshots.parse_snapshot, []
    monkeypatch.setattr(snapshots, "parse_snapshot", lambda *given: parsed.append(given[1].name) or parse(*given))
    project.change(
        ads={"path": "ads.csv", "created": "since", "attributes": {"brand": "category"}},
        users={"path": "users.csv", "id": "user", "features": {"age": "category"}},
    )
    project.write("ads.csv", csv_of(*ADS, header="ad,brand,since"))
    project.write("users.csv", csv_of("u,young", "v,old", header="user,age"))
    for ds in DAYS:
        project.write(f"logs/{ds}.csv", csv_of(f"a,{ds},0,u", header="ad,ts,click,user"))

    def run(ds, **flags):
        parsed.clear()
        project.run(ds, "ingest", **flags)
        return [*parsed]

    return run


@pytest.mark.slow
def test_a_copy_holds_until_an_ad_begins_or_the_file_changes(project, read):
    project.write("ads.csv", csv_of(*ADS, f"c,acme,{DAYS[2]}", header="ad,brand,since"))
    assert read(DAYS[0]) == ["ads", "users"] and read(DAYS[1]) == []
    assert project.rows("ads", DAYS[1], "ad_id", "brand") == [("a", "acme"), ("b", "zed")]
    taken_over = project.manifest(DAYS[1], "ingest")
    assert taken_over.counts["ads_repeated"] == 1 and taken_over.rows["users"] == 2

    project.write("users.csv", csv_of("u,adult", "v,old", header="user,age"))
    assert read(DAYS[2]) == ["ads", "users"]
    assert project.rows("ads", DAYS[2], "ad_id") == [("a",), ("b",), ("c",)]
    assert project.rows("users", DAYS[2], "age") == [("adult",), ("old",)]
    token = project.manifest(DAYS[2], "ingest").token
    assert read(DAYS[2]) == [] and project.manifest(DAYS[2], "ingest").token == token
    assert read(DAYS[2], reload=True) == ["ads", "users"]


@pytest.mark.long
def test_damage_new_settings_and_an_erased_user_call_for_a_new_read(project, read):
    read(DAYS[0])
    next((project.warehouse / f"ads/ds={DAYS[0]}").glob("*.parquet")).write_bytes(b"torn")
    assert read(DAYS[1]) == ["ads"]
    project.change(ads={"attributes": {"brand": {"type": "category", "sql": "upper(brand)"}}})
    assert read(DAYS[2]) == ["ads"] and project.rows("ads", DAYS[2], "brand") == [("ACME",), ("ZED",)]
    project.gme("forget", "--user", "v")
    assert read(DAYS[3]) == ["users"] and project.rows("users", DAYS[3], "_id") == [("u",)]


@pytest.mark.long
def test_faulty_rows_and_sql_that_asks_the_clock_are_read_each_night(project, read):
    project.change(ads={"active": "since IS NULL OR since < current_date()"})
    project.write("users.csv", csv_of("u,young", ",nameless", header="user,age"))
    assert read(DAYS[0]) == read(DAYS[1]) == ["ads", "users"]
    assert len(project.rows("quarantine", DAYS[1])) == 1


@pytest.mark.long
def test_a_copy_expires(read, monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_NIGHTS", 2)
    assert [len(read(ds)) for ds in DAYS[:3]] == [2, 0, 2]


@pytest.mark.long
def test_a_dated_snapshot_far_older_than_usual_fails_a_gate(project):
    project.change(ads={"path": "ads/{ds}.csv", "attributes": {"brand": "category"}})
    project.write(f"logs/{DAYS[0]}.csv", csv_of(f"a,{DAYS[0]},0"))

    def ingest_after(*days, **flags):
        for day in days:
            project.write(f"ads/{day}.csv", csv_of("a,acme", header="ad,brand"))
        return project.run(DAYS[0], "ingest", **flags)

    with pytest.raises(GateFailed, match=r"newest snapshot of ads\.path.* saw 425, usually 31.*--accept-unusual"):
        ingest_after("2023-01-01")
    with pytest.raises(GateFailed, match="saw 10, usually 1"):
        ingest_after("2024-02-18", "2024-02-19", "2024-02-20")
    assert any("accepted the unusual age" in warning for warning in ingest_after(accept_unusual=True).warnings)
