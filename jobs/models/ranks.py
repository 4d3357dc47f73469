"""Training under torchrun. Each rank runs `python -m gme_pipeline.jobs.models.ranks WAREHOUSE`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from gme_pipeline.jobs.errors import PipelineError
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import MODELS, Warehouse
from gme_pipeline.jobs.warehouse.staging import STAGING
from gme_pipeline.schemas import Settings

JOB, REFUSAL = (f"{STAGING}/{MODELS}/{name}" for name in ("job.json", "refusal.txt"))


def fit_on_ranks(night: Night, folder: str) -> None:
    """Ranks find their job in the warehouse, so that those on other hosts need only its path."""
    warehouse, settings = night.warehouse, night.settings
    given = settings.model_dump(mode="json", exclude={"spark", "notify", "feast"})
    job = {"ds": night.ds, "settings": given, "settings_folder": str(settings.folder), "folder": folder}
    warehouse.storage.write_text(warehouse.path(JOB), json.dumps(job))
    torchrun = [sys.executable, "-m", "torch.distributed.run", *settings.model.torchrun]
    launcher = subprocess.run([*torchrun, "-m", __name__, warehouse.root], check=False)
    if refusal := warehouse.storage.read_text(warehouse.path(REFUSAL)):
        raise PipelineError(refusal)
    launcher.check_returncode()


def _run_rank(warehouse: Warehouse) -> None:
    import torch
    from torch import distributed

    from gme_pipeline.jobs.models.fitting import fit

    job = json.loads(warehouse.storage.read_text(warehouse.path(JOB)) or "")
    settings = Settings.model_validate(job["settings"], context={"folder": Path(job["settings_folder"])})
    on_gpu = torch.cuda.is_available() and settings.model.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        fit(Night(settings, job["ds"]), None if distributed.get_rank() else job["folder"], "cuda" if on_gpu else "cpu")
    except PipelineError as error:
        warehouse.storage.write_text(warehouse.path(REFUSAL), str(error))
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Warehouse(Path(sys.argv[1])))
