"""Two CPU processes under `torchrun` against one. Run as a script, this file is one of the two."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from synthetic_log import make_log

from gme_core import Model, Recipe, train

RECIPE = Recipe(generator="gme-r", passes=2, meta_steps=10)
CUTS = {"uneven": [0, 5000, 6000, 12_000], "single": [0, 12_000]}


def shard(rows, number, reads):
    reads.add(number)
    return rows


def train_as_a_rank(folder):
    torch.distributed.init_process_group("gloo")
    rank, data = torch.distributed.get_rank(), make_log(young=120).data
    rows = data.tasks[torch.randperm(12_000, generator=torch.Generator().manual_seed(0))]
    for name, cuts in CUTS.items():
        reads = set()
        shards = [partial(shard, rows[cuts[i] : cuts[i + 1]], i, reads) for i in range(len(cuts) - 1)]
        train(replace(data, shards=shards), RECIPE, "cpu").save(folder / f"{name}{rank}")
        (folder / f"{name}{rank}" / "reads").write_text(str(sorted(reads)))
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_read_their_own_shards_and_match_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*launch, *rendezvous, __file__, tmp_path], check=True, timeout=240)
    assert [(tmp_path / f"uneven{rank}" / "reads").read_text() for rank in (0, 1)] == ["[0, 2]", "[1]"]

    log = make_log(young=120)
    alone = log.score(train(log.data, RECIPE, "cpu"))
    for name in CUTS:
        first, second = (Model.load(tmp_path / f"{name}{rank}", "cpu") for rank in (0, 1))
        torch.testing.assert_close(first.weights(), second.weights(), rtol=0, atol=0)
        assert log.score(first).auc == pytest.approx(alone.auc, abs=0.01)
        assert log.score(first).logloss == pytest.approx(alone.logloss, abs=0.01)


if __name__ == "__main__":
    train_as_a_rank(Path(sys.argv[1]))
