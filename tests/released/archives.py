"""Unpacks the warehouses that `record.py` made, each with its release's own code."""

import json
import os
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from project import Project
from record import FOLDER

from gme_core.warmup import bayesian
from gme_pipeline.schemas.tables import AD_EMBEDDINGS, TABLES

HERE = Path(__file__).parent


def unpack(version, name, folder, moved=False):
    """Unless it is `moved`, a warehouse of format 1 finds its log where it was, with the same times."""
    with tarfile.open(HERE / f"format-{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    project = Project(folder, json.loads((folder / f"{name}.yml").read_text()))
    project.warehouse = folder / name
    if version == 1 and not moved:
        ledger = project.warehouse / "ledger.json"
        ledger.write_text(ledger.read_text().replace(str(FOLDER), str(folder)))
        for path, file in json.loads(ledger.read_text())["files"].items():
            os.utime(path, ns=(file["modified_ns"],) * 2)
    return project


def assert_every_table_opens(project):
    for table in (table for table in TABLES if table != AD_EMBEDDINGS):  # whose folder holds replaced files too
        files = (project.warehouse / table.name).glob("*/*.parquet")
        if stored := sum(len(pd.read_parquet(file)) for file in files):
            shown = project.gme("show", "--sql", f"SELECT count(*) FROM {table.name.split('/')[-1]}")
            assert str(stored) in shown, table.name


def assert_same_predictions(project, expected, *flags):
    rows, scored = project.folder / "logs/2024-03-07.csv", project.folder / "scored.parquet"
    project.gme("predict", *flags, "--input", rows, "--output", scored)
    pd.testing.assert_frame_equal(pd.read_parquet(scored), pd.read_parquet(project.folder / expected), atol=1e-5)


def assert_same_vectors(rows, expected, atol=1e-3):
    expected = expected.sort_values("ad_id")
    assert [row["ad_id"] for row in rows] == list(expected.ad_id)
    np.testing.assert_allclose([row["embedding"] for row in rows], np.stack(expected.embedding), atol=atol)


def assert_scores_as_it_did(project, ds, moved_numbers):
    """Score a stored night again, with its stored graph. Another learner now moves the first `moved_numbers`."""
    # The releases' warm-up checked every step. With that rule, any difference comes from the stored model.
    with patch.object(bayesian, "UNCHECKED_GAIN", bayesian.SMALLEST_GAIN):
        project.gme("score", "--date", ds)
    ours, theirs = (
        sorted(rows, key=lambda row: row["ad_id"]) for rows in (project.rows("vectors", ds), project.published(ds))
    )
    vectors = (np.array([row["embedding"][moved_numbers:] for row in rows]) for rows in (ours, theirs))
    np.testing.assert_allclose(*vectors, atol=0.02 if moved_numbers else 1e-3)


def assert_has_retrained(project, ds):
    """The stored generator knows another graph, so the first night after the upgrade replaces it."""
    assert "trained by an earlier release" in project.manifest(ds, "samples").choice.due
    assert {row["model_version"][:10] for row in project.published(ds)} == {ds}


def impressions_by_day(project):
    return pd.read_parquet(project.warehouse / "impressions").groupby("ds", observed=True).size().tolist()
