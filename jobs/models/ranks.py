"""Distributed training. Each process of torchrun is a rank, and runs this module with the warehouse's path."""

import json
import os
import subprocess
import sys
from pathlib import Path

from gme_pipeline.jobs.errors import PipelineError, one_line
from gme_pipeline.jobs.runtime.night import Night
from gme_pipeline.jobs.warehouse.files import MODELS, Warehouse
from gme_pipeline.jobs.warehouse.staging import STAGING
from gme_pipeline.schemas import Settings

JOB = f"{STAGING}/{MODELS}/job.json"
REFUSAL = f"{STAGING}/{MODELS}/refusal.txt"  # the message of a rank's `PipelineError`
FAULT = f"{STAGING}/{MODELS}/fault.txt"  # the first unexpected error of any rank


def fit_on_ranks(night: Night, folder: str) -> None:
    """Train under torchrun. Ranks find their job in the warehouse, so those on other hosts need only its path."""
    warehouse = night.warehouse
    settings = night.settings
    # The ranks need no Spark, and may run in another working directory.
    # Defaults stay unset, since writing out `whole_numbers` would change the digest of the settings.
    rank_settings = settings.without_secrets(exclude_unset=True) | {"spark": {}, "warehouse": warehouse.root}
    job = {"ds": night.ds, "settings": rank_settings, "settings_folder": str(settings.folder), "folder": folder}
    warehouse.storage.write_text(warehouse.path(JOB), json.dumps(job))
    torchrun = [sys.executable, "-m", "torch.distributed.run", *settings.model.torchrun]
    launcher = subprocess.run([*torchrun, "-m", __name__, warehouse.root], check=False)
    if refusal := warehouse.storage.read_text(warehouse.path(REFUSAL)):
        raise PipelineError(refusal)
    if launcher.returncode:
        cause = warehouse.storage.read_text(warehouse.path(FAULT)) or "The log has the cause."
        raise RuntimeError(f"torchrun exited with code {launcher.returncode}. {cause}")


def _run_rank(warehouse: Warehouse) -> None:
    import torch
    from torch import distributed

    from gme_pipeline.jobs.models.fitting import device_name, fit

    job = json.loads(warehouse.storage.read_text(warehouse.path(JOB)) or "")
    settings = Settings.model_validate(job["settings"], context={"folder": Path(job["settings_folder"])})
    on_gpu = device_name(settings.model.device).startswith("cuda")
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    try:
        folder = job["folder"] if distributed.get_rank() == 0 else None  # only the first rank writes the model
        fit(Night(settings, job["ds"]), folder, "cuda" if on_gpu else "cpu")
    except PipelineError as error:
        warehouse.storage.write_text(warehouse.path(REFUSAL), str(error))
    except Exception as error:
        if not warehouse.storage.exists(warehouse.path(FAULT)):  # once one rank has failed, the others fail too
            warehouse.storage.write_text(warehouse.path(FAULT), one_line(error))
        raise
    finally:
        distributed.destroy_process_group()


if __name__ == "__main__":
    _run_rank(Warehouse(sys.argv[1]))
