import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from project import Project, csv_of

from gme_pipeline.jobs.errors import GateFailed
from gme_pipeline.jobs.gates.traffic import Traffic, traffic_limits
from gme_pipeline.jobs.gates.vectors import vector_limits
from gme_pipeline.jobs.runtime.runner import new_draft
from gme_pipeline.jobs.runtime.step_list import Flags
from gme_pipeline.jobs.warehouse.staging import Staging
from gme_pipeline.schemas.sections import Gates
from gme_pipeline.schemas.tables import AD_SPLIT, VECTORS

DAYS = [f"2024-03-0{day}" for day in range(1, 6)]
GOOD = {"ad_id": ["a", "b"], "impressions": [5, 0], "clicks": [1, 0], "status": ["old", "new"]}


def draft_of(folder, ds=DAYS[0], **flags):
    night = Project(folder).night(ds)
    return new_draft(night, "split", Staging(night.warehouse, "test"), Flags(**flags))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ad_id": ["a", None]}, r"not_be_null\(ad_id\) saw 1 unexpected"),
        ({"ad_id": ["a", "a"]}, r"repeats of the key \(ad_id\): exactly 0\) saw 1"),
        ({"impressions": [5, -2]}, r"to_be_between\(impressions\) saw 1 unexpected, such as \[-2\]"),
        ({"status": ["old", "odd"]}, r"to_be_in_set\(status\) saw 1 unexpected, such as \['odd'\]"),
    ],
)
@pytest.mark.parametrize("size", ["small", "large", "on executors"])
def test_a_failed_gate_names_the_expectation_and_the_value(spark, tmp_path, monkeypatch, change, message, size):
    draft = draft_of(tmp_path)
    draft.gate.executors = lambda _: spark if size == "on executors" else None
    if size == "large":
        monkeypatch.setattr("gme_pipeline.jobs.gates.staged.MOST_ROWS", 1)
    with pytest.raises(GateFailed, match=message):
        draft.write_batches(AD_SPLIT, [pa.table(GOOD | change)])
    assert not (tmp_path / "warehouse/ad_split").exists()


def test_a_file_with_other_types_fails(tmp_path):
    pq.write_table(pa.table(GOOD | {"ad_id": [1, 2]}), tmp_path / "part.parquet")
    with pytest.raises(GateFailed, match="other column types"):
        draft_of(tmp_path).gate.audit(AD_SPLIT, [str(tmp_path / "part.parquet")])


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        ([[1, 2], [3, float("nan")]], "not finite"),
        ([[1, 2], [3, float("inf")]], "not finite"),
        ([[1, 2], [3]], "length is not 2"),
        ([[1, 2]], r"vectors: exactly 2\) saw 1"),
    ],
)
def test_faulty_vectors_fail(tmp_path, vectors, message):
    draft, file = draft_of(tmp_path), str(tmp_path / "part.parquet")
    pq.write_table(pa.table({"embedding": pa.array(vectors, pa.list_(pa.float32()))}), file)
    with pytest.raises(GateFailed, match=message):
        draft.gate.require(VECTORS, *vector_limits(draft.staging.warehouse, [file], count=2, length=2))


def test_a_share_may_not_jump_above_its_usual_value(tmp_path):
    def judge(ds, cases):
        draft = draft_of(tmp_path, ds)
        draft.gate.earlier = judged
        draft.gate.require_usual_share(AD_SPLIT, "share of odd ads", cases, 1000, jump=0.25)
        judged.append(draft.findings)

    judged = []
    judge(DAYS[0], 100)
    with pytest.raises(GateFailed, match=r"share of odd ads: at most 0.35\) saw 0.4, usually 0.1"):
        judge(DAYS[1], 400)
    judge(DAYS[1], 340)


def test_no_clicks_is_a_collapse_only_where_chance_cannot_explain_it():
    def passes(today, usual):
        return [limit.observed >= limit.minimum for limit in traffic_limits(today, [usual] * 3, Gates())]

    assert passes(Traffic(1000, 0), Traffic(1000, 30)) == [True, False]
    assert passes(Traffic(1000, 0), Traffic(1000, 3)) == [True, True]


def test_a_collapse_in_volume_fails_until_an_operator_accepts_it(project):
    for ds, rows in zip(DAYS, (400, 400, 400, 20), strict=False):
        project.write(f"logs/{ds}.csv", csv_of(*(f"a{row % 7},{ds},{int(row % 10 == 0)}" for row in range(rows))))
    with pytest.raises(GateFailed, match=r"saw 20, usually 400.*--accept-unusual"):
        project.run(DAYS[3], "ingest")
    assert not (project.warehouse / "impressions").exists()
    assert "usually 400" in (project.warehouse / f"reports/ds={DAYS[3]}/index.html").read_text()

    project.run(DAYS[3], "ingest", accept_unusual=True)
    rerun = project.run(DAYS[3], "ingest")
    assert [gate.seen for gate in rerun.gates if gate.outcome == "accepted"] == ["20, usually 400"]


def test_a_first_log_that_is_mostly_unreadable_fails(project):
    project.write(f"logs/{DAYS[0]}.csv", csv_of(*(f"a,{DAYS[0]},{row}" for row in range(60))))
    with pytest.raises(GateFailed, match="share of rows quarantined"):
        project.run(DAYS[0], "ingest")


@pytest.mark.long
def test_attributes_that_vanish_fail_and_so_does_the_graph_without_them(project):
    project.change(ads={"path": "ads/{ds}.csv", "attributes": {"brand": "category"}})
    for ds, brand in zip(DAYS, ("acme", ""), strict=False):
        project.write(f"logs/{ds}.csv", csv_of(*[f"a0,{ds},0"] * 4))
        project.write(f"ads/{ds}.csv", csv_of(*(f"a{ad},{brand}" for ad in range(50)), header="ad,brand"))
    project.run(DAYS[0], "ingest", "split", "graph")
    with pytest.raises(GateFailed, match="share of ads without brand"):
        project.run(DAYS[1], "ingest")
    project.run(DAYS[1], "ingest", accept_unusual=True)
    with pytest.raises(GateFailed, match="share of ads without neighbors"):
        project.run(DAYS[1], "split", "graph")
