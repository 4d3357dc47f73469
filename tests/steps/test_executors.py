"""With `spark.driver_rows: 0`, the executors do what the driver does for a small night."""

import numpy as np
import pandas as pd
import pytest
from project import THIRD, UNRUN

from gme_pipeline.jobs.errors import GateFailed
from gme_pipeline.jobs.state import nightly, stored
from gme_pipeline.jobs.steps.score import spark_blocks, step

pytestmark = pytest.mark.slow
EVERYTHING = {"driver_rows": 0}


def assert_alike(one, other):
    """But for rounding, and the 0.005 within which a level is steered to."""
    pd.testing.assert_frame_equal(*(each.select_dtypes(exclude=[float]).map(repr_of) for each in (one, other)))
    for name in one:
        if one[name].dtype == float or isinstance(one[name].iloc[0], list | np.ndarray):
            np.testing.assert_allclose(np.stack(one[name]), np.stack(other[name]), atol=2e-3, err_msg=name)


def repr_of(cell):
    return len(cell) if isinstance(cell, list | np.ndarray) else repr(cell)


def table(project, name, ds):
    return pd.DataFrame(project.rows(name, ds))


def test_a_night_and_its_refresh_are_the_drivers(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "ADS_PER_FILE", 16)
    monkeypatch.setattr(spark_blocks, "BLOCK_ADS", 16)
    monkeypatch.setattr(nightly, "IDLE_HOURS", 2)  # so that there are ads of both kinds
    driver, executors = finished.copy(tmp_path / "driver"), finished.copy(tmp_path / "executors", spark=EVERYTHING)
    for project in (driver, executors):
        project.run(THIRD, "score", "publish", accept_unusual=True)
    for name in ("vectors", "warmed"):
        assert_alike(table(driver, name, THIRD), table(executors, name, THIRD))
    assert_alike(driver.current(), executors.current())
    for hour in ("01", "12"):
        for project in (driver, executors):
            project.gme("refresh", "--as-of", f"{UNRUN}T{hour}:00", "--accept-unusual")
        assert_alike(driver.current(), executors.current())


def test_a_lost_ad_fails_the_gate(copy, monkeypatch):
    whole = step.embed_locally
    monkeypatch.setattr(step, "embed_locally", lambda *arguments: (block[1:] for block in whole(*arguments)))
    count = len(copy.rows("ad_split", THIRD))
    with pytest.raises(GateFailed, match=rf"ads scored: exactly {count}\) saw {count - 1}"):
        copy.run(THIRD, "score")
