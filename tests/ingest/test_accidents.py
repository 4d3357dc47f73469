"""Accidents that must neither lose nor double a stored day."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from project import DAYS, Project, csv_of

from gme_pipeline.jobs.errors import GateFailed, PipelineError
from gme_pipeline.jobs.warehouse import storage

ONE, TWO, THREE, FOUR = DAYS[:4]
ROWS, HEADER = 400, "ad,ts,click,slot"
DATED, UNDATED = "logs/{ds}", "logs"
slow, long = pytest.mark.slow, pytest.mark.long


def rows_of(day, count=ROWS, start=0, clicks=True):
    numbers = range(start, start + count)
    return [f"a{n % 9},{day} 10:{n // 60:02}:{n % 60:02},{int(clicks and n % 4 == 0)},slot{n % 3}" for n in numbers]


def deliver(project, day, rows=None, name="log.csv"):
    return project.write(f"logs/{day}/{name}", csv_of(*(rows_of(day) if rows is None else rows), header=HEADER))


def stored(project, day):
    count = len(project.rows("impressions", day))
    assert count == sum(each for (each,) in project.rows("daily_counts", day, "_impressions"))
    return count


def next_night(project, day=THREE, **flags):
    deliver(project, day)
    return project.run(day, "ingest", **flags)


@pytest.fixture(scope="module")
def originals(spark, tmp_path_factory):
    made = {}

    def original(path):
        if path not in made:
            made[path] = project = Project(tmp_path_factory.mktemp("original"), impressions={"path": path})
            deliver(project, ONE)
            deliver(project, TWO, rows_of(ONE, 2, start=ROWS) + rows_of(TWO))
            project.run(TWO, "ingest")
        return made[path]

    return original


@pytest.fixture
def loaded(originals, tmp_path):
    """Two days, the second with two stragglers of the first. The project has been moved since."""

    def moved(path=DATED):
        return Project(shutil.copytree(originals(path).folder, tmp_path / "moved"), originals(path).given)

    return moved


def test_a_late_file_joins_an_archived_day(loaded):
    (project := loaded()).folder.joinpath(f"logs/{ONE}/log.csv").unlink()
    deliver(project, ONE, rows_of(ONE, 5, start=1000), "late.csv")
    project.run(ONE, "ingest", reload=True)
    assert stored(project, ONE) == ROWS + 7


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        pytest.param(rows_of(ONE, 3), f"impressions stored for {ONE}.* saw 5, usually 402", marks=slow),
        pytest.param(rows_of(ONE, clicks=False), f"clicks stored for {ONE}.* saw 1, usually 101", marks=slow),
        pytest.param(rows_of(ONE) * 2, f"impressions stored for {ONE}.* saw 802", marks=slow),
    ],
)
def test_a_drastic_edit_of_a_past_day_is_refused(loaded, rows, message):
    deliver(project := loaded(), ONE, rows)
    with pytest.raises(GateFailed, match=message):
        next_night(project)
    assert (stored(project, ONE), stored(project, THREE)) == (ROWS + 2, 0)


@slow
def test_a_day_emptied_by_a_header_is_gated_counted_and_can_be_restored(loaded):
    before = (project := loaded()).rows("impressions", ONE)
    deliver(project, ONE, [])
    with pytest.raises(GateFailed, match=f"impressions stored for {ONE}"):
        project.run(TWO, "ingest")
    manifest = project.run(TWO, "ingest", accept_unusual=True)
    assert (manifest.counts["removed"], stored(project, ONE)) == (ROWS, 2)
    assert any(f"gme restore --date {ONE}" in warning for warning in manifest.warnings)
    project.gme("restore", "--date", ONE)
    assert project.rows("impressions", ONE) == before and stored(project, ONE)
    with pytest.raises(PipelineError, match="No correction"):
        project.gme("restore", "--date", TWO)
    for record in project.folder.glob("warehouse/replaced/*/*/correction.json"):
        record.write_text("{")
    with pytest.raises(PipelineError, match=r"correction\.json is missing or damaged"):
        project.gme("restore", "--date", ONE)


@long
def test_a_restore_spares_later_rows_holds_and_is_undone_by_another(loaded):
    right = rows_of(ONE)
    deliver(project := loaded(), ONE, right[10:])
    project.run(TWO, "ingest")
    deliver(project, THREE, rows_of(ONE, 3, start=2000) + rows_of(THREE))
    project.run(THREE, "ingest")
    for expected in (ROWS + 5, ROWS - 5, ROWS + 5):
        project.gme("restore", "--date", ONE)
        assert stored(project, ONE) == expected
    next_night(project, FOUR)
    assert stored(project, ONE) == ROWS + 5
    deliver(project, ONE, right[1:])
    project.run(FOUR, "ingest")
    assert stored(project, ONE) == ROWS + 4
    with pytest.raises(PipelineError, match="mapping or the ledger has changed"):
        project.change(impressions={"features": {"slot": "category"}}).gme("restore", "--date", ONE)


@pytest.mark.parametrize("path", [DATED, pytest.param(UNDATED, marks=slow)])
def test_an_empty_ledger_is_rebuilt(loaded, path):
    (project := loaded(path)).write("warehouse/ledger.json", "")
    if path == DATED:  # had the settings changed, this day could not be read again, and a warning would say so
        shutil.rmtree(project.folder / "logs" / ONE)
    [warning] = next_night(project).warnings
    assert "rebuilt" in warning
    assert [stored(project, day) for day in (ONE, TWO, THREE)] == [ROWS + 2, ROWS, ROWS]


@slow
def test_a_reload_keeps_the_rows_of_a_deleted_file(loaded):
    (project := loaded(UNDATED)).folder.joinpath(f"logs/{ONE}/log.csv").unlink()
    project.run(TWO, "ingest", reload=True)
    assert stored(project, ONE) == ROWS + 2


@slow
@pytest.mark.parametrize(("path", "night_between"), [(UNDATED, False), pytest.param(DATED, True, marks=long)])
def test_a_moved_project_reads_a_new_feature_from_all_its_history(loaded, path, night_between):
    project = loaded(path)
    if night_between:
        next_night(project)
    assert not next_night(project.change(impressions={"features": {"slot": "category"}})).warnings
    assert [stored(project, day) for day in (ONE, TWO, THREE)] == [ROWS + 2, ROWS, ROWS]
    assert all(slot for (slot,) in project.rows("impressions", ONE, "slot"))


@slow
@pytest.mark.parametrize("path", [DATED, pytest.param(UNDATED, marks=long)])
def test_copied_compressed_merged_and_touched_files_add_nothing(loaded, path):
    project = loaded(path)
    project.write(f"logs/{TWO}/copy.csv.gz", gzip.compress((project.folder / f"logs/{ONE}/log.csv").read_bytes()))
    deliver(project, TWO, rows_of(TWO) + rows_of(ONE), "merged.csv")
    counts = project.run(TWO, "ingest").counts
    assert (counts["files_known"], counts["duplicate"], counts["kept"]) == (1, 2 * ROWS, 0)
    for file in project.folder.glob("logs/*/*"):
        os.utime(file)
    assert len(next_night(project).inputs) == 1
    assert [stored(project, day) for day in (ONE, TWO)] == [ROWS + 2, ROWS]


@slow
def test_a_day_that_comes_again_under_new_names_is_corrected_or_refused(loaded):
    (project := loaded()).folder.joinpath(f"logs/{ONE}/log.csv").unlink()
    unlike = deliver(project, ONE, rows_of(ONE, start=1000), "unlike.csv")
    with pytest.raises(GateFailed, match=f"impressions stored for {ONE}"):
        project.run(TWO, "ingest")
    unlike.unlink()
    deliver(project, ONE, rows_of(ONE, ROWS - 5, start=5) + rows_of(ONE, 5, start=500), "like.csv")
    assert (project.run(TWO, "ingest").counts["removed"], stored(project, ONE)) == (5, ROWS + 2)


@long
@pytest.mark.parametrize("table", ["impressions", "daily_counts", "origins"])
def test_a_deleted_partition_is_read_again(loaded, table):
    before = (project := loaded()).rows("impressions", ONE)
    shutil.rmtree(project.warehouse / f"{table}/ds={ONE}")
    project.run(ONE, "ingest", reload=table == "impressions")
    assert project.rows("impressions", ONE) == before and stored(project, ONE)


def test_a_damaged_file_is_named(loaded):
    file = min((project := loaded()).warehouse.glob("impressions/*/*"))
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(PipelineError, match=f"{file.name} is damaged. Delete it"):
        project.run(TWO, "ingest")
    file.unlink()
    project.write(f"logs/{TWO}/cut.csv.gz", gzip.compress(os.urandom(9999))[:500])
    with pytest.raises(PipelineError, match=r"cut\.csv\.gz cannot be read"):
        project.run(TWO, "ingest")


@long
def test_pruned_days_are_not_counted_again(copy):
    logs = shutil.copytree(Path(copy.given["impressions"]["path"]).parent, copy.folder / "logs")
    copy.change(split={"window_days": 2}, impressions={"lateness_days": 1, "path": f"{logs.name}/{{ds}}.csv"})
    copy.gme("prune", "--keep-days", 1)
    before = copy.rows("daily_counts", ONE)
    for _ in range(2):
        copy.run(DAYS[-1], "ingest")
        assert copy.rows("daily_counts", ONE) == before and not copy.rows("impressions", ONE)
        copy.write("warehouse/ledger.json", "")


@long
@pytest.mark.parametrize("path", [DATED, UNDATED])
def test_a_half_written_line_gives_way_to_the_whole_one(loaded, path):
    project = loaded(path).change(impressions={"features": {"slot": "category"}})
    whole = (file := deliver(project, THREE)).read_bytes()
    file.write_bytes(whole[:-3])
    project.run(THREE, "ingest")
    file.write_bytes(whole + (b"" if path == DATED else "\n".join(rows_of(FOUR)).encode()))
    project.run(THREE if path == DATED else FOUR, "ingest")
    assert stored(project, THREE) == ROWS and ("slo",) not in project.rows("impressions", THREE, "slot")


@slow
def test_a_file_that_is_overwritten_daily_loses_no_day(project):
    project.change(impressions={"path": "log.csv"})
    for day, rows in ((ONE, rows_of(ONE)), (TWO, rows_of(ONE, 2, start=ROWS) + rows_of(TWO))):
        project.write("log.csv", csv_of(*rows, header=HEADER))
        assert not project.run(day, "ingest").warnings
    project.write("log.csv", csv_of(*rows_of(ONE, 2, start=ROWS), header=HEADER))
    assert "no longer has some days" in project.run(TWO, "ingest").warnings[0]
    assert (stored(project, ONE), stored(project, TWO)) == (ROWS + 2, ROWS)


def test_equal_rows_of_a_coarse_log_are_separate_impressions(project):
    project.change(impressions={"path": DATED})
    for name, count in (("a.csv", 60), ("b.csv", 12)):
        deliver(project, ONE, [f"a{n % 2},{ONE},0,x" for n in range(count)], name)
        project.run(ONE, "ingest")
    assert stored(project, ONE) == len({*project.rows("impressions", ONE, "draw")}) == 72


def test_all_that_is_committed_is_synced_before_the_journal(loaded, monkeypatch):
    project, synced, fsync = loaded(), [], os.fsync
    monkeypatch.setattr(storage.os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or fsync(file))
    journals, install = [], storage.Disk.install

    def watched(self, source, target):
        journals.extend([len(synced)] * target.endswith("journal.json"))
        install(self, source, target)

    monkeypatch.setattr(storage.Disk, "install", watched)
    next_night(project)
    files = [project.warehouse / "ledger.json", *project.warehouse.glob(f"*/ds={THREE}/*")]
    assert len(files) > 5 and {file.stat().st_ino for file in files} <= {*synced[: journals[0]]}
    assert (project.warehouse / "impressions").stat().st_ino in synced[journals[0] :]
