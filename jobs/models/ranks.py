"""Training under torchrun. Each rank runs `python -m jobs.models.ranks WAREHOUSE`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from jobs.errors import PipelineError
from jobs.models.records import MODELS
from jobs.night import Night
from jobs.warehouse.files import Warehouse
from jobs.warehouse.staging import Staging
from schemas import Settings


def fit_on_ranks(night: Night, folder: str) -> None:
    """Ranks find their job in the warehouse, so that those on other hosts need only its path."""
    warehouse, settings = night.warehouse, night.settings
    job_file, refusal_file = _files(warehouse)
    given = settings.model_dump(mode="json", exclude={"spark", "notify", "feast"})
    job = {"ds": night.ds, "settings": given, "settings_folder": str(settings.folder), "folder": folder}
    warehouse.write_text(job_file, json.dumps(job))
    torchrun = [sys.executable, "-m", "torch.distributed.run", *settings.model.torchrun]
    launcher = subprocess.run([*torchrun, "-m", __name__, warehouse.root], check=False)
    if refusal := warehouse.read_text(refusal_file):
        raise PipelineError(refusal)
    launcher.check_returncode()


def _files(warehouse: Warehouse) -> tuple[str, str]:
    folder = Staging(warehouse, MODELS).folder
    return f"{folder}/job.json", f"{folder}/refusal.txt"


def _run_rank(warehouse: Warehouse) -> None:
    import torch
    from torch import distributed

    from jobs.models.fitting import fit

    job_file, refusal_file = _files(warehouse)
    job = json.loads(warehouse.read_text(job_file) or "")
    settings = Settings.model_validate(job["settings"], context={"folder": Path(job["settings_folder"])})
    on_gpu = torch.cuda.is_available() and settings.model.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        fit(Night(settings, job["ds"]), None if distributed.get_rank() else job["folder"], "cuda" if on_gpu else "cpu")
    except PipelineError as error:
        warehouse.write_text(refusal_file, str(error))
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Warehouse(Path(sys.argv[1])))
