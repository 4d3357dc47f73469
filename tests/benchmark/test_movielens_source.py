"""The download, from a server of the test's own, and the column mapping."""

import hashlib
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import pytest

from gme_pipeline.jobs.backtest.movielens import source as movielens
from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.schemas import load_settings


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A stand-in for GroupLens's file, which `located` is pointed at."""
    file = tmp_path / "ml-1m.zip"
    with zipfile.ZipFile(file, "w") as packed:
        for name in (*movielens.FILES, "README"):
            packed.writestr(f"ml-1m/{name}", f"synthetic {name}")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(movielens, "URL", f"http://127.0.0.1:{server.server_port}/ml-1m.zip")
        monkeypatch.setattr(movielens, "CHECKSUM", f"md5:{hashlib.md5(file.read_bytes()).hexdigest()}")
        monkeypatch.setattr(movielens.pooch, "os_cache", lambda name: tmp_path / "cache" / name)
        yield file
        server.shutdown()


def test_without_data_it_is_downloaded_once(archive):
    folder = movielens.locate_data(None)
    assert (folder / "ratings.dat").read_text() == "synthetic ratings.dat"
    archive.unlink()
    assert movielens.locate_data(None) == folder


def test_a_download_with_another_checksum_is_not_kept(archive):
    archive.write_bytes(archive.read_bytes() + b"x")
    with pytest.raises(PipelineError, match="does not have the checksum"):
        movielens.locate_data(None)
    assert not [path for path in (archive.parent / "cache").rglob("*") if path.is_file()]


def test_a_failed_download_says_what_to_do(archive):
    archive.unlink()
    with pytest.raises(PipelineError, match=r"404.*pass its folder as --data"):
        movielens.locate_data(None)


def test_the_benchmark_reads_the_files_as_the_example_settings_do(tmp_path, monkeypatch):
    monkeypatch.setenv("GME_DATA", str(tmp_path))
    example = load_settings(Path(__file__).parents[2] / "examples" / "movielens.yml")
    ours = movielens.settings_of(tmp_path / "ml-1m")
    for section in ("impressions", "ads", "users", "graph", "model"):
        assert getattr(ours, section) == getattr(example, section)
