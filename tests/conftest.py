import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_SILENT="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_ALLOW_FILE_STORE="true",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_DISABLE_AUTO_LOGGING="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    DO_NOT_TRACK="1",
    OMP_NUM_THREADS="1",
)

import logging
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

if find_spec("hypothesis"):  # `make gpu` goes without
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.disable(logging.INFO)


@pytest.fixture(params=["cpu path", "accelerator path"])
def either_path(request, monkeypatch):
    if request.param == "accelerator path":
        monkeypatch.setattr("lightning_gradwatch.measure.arrays.takes_cpu_path", lambda device: False)
