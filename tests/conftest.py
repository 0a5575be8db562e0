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

if not torch.cuda.is_available():  # Triton reads it when it is imported, which Lightning does
    os.environ["TRITON_INTERPRET"] = "1"

from lightning_gradwatch.runtime import patching
from lightning_gradwatch.runtime.devices import wide_dtype
from tests.support import stand_in
from tests.support.backends import use_backend

if find_spec("hypothesis"):  # `make gpu` goes without
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--stand-in", action="store_true", help="run the tests that need the stand-in device, and no others"
    )


def pytest_configure(config):
    if config.getoption("--stand-in"):
        stand_in.install()


def pytest_generate_tests(metafunc):
    if metafunc.config.getoption("--stand-in") and metafunc.definition.path.name in stand_in.SUITES:
        metafunc.parametrize("_place", ["with-float64", "without-float64"], indirect=True)


def pytest_collection_modifyitems(config, items):
    def needs_it(item):
        return "accelerator" in item.fixturenames or "-float64" in item.name

    if config.getoption("--stand-in"):
        items[:] = [item for item in items if needs_it(item) and stand_in.can_run(item.name)]
    else:
        items[:] = [item for item in items if not needs_it(item)]


@pytest.fixture
def accelerator():
    """The stand-in device's switches and counters."""
    yield (state := stand_in.install())
    state.like_mps = state.is_broken = False
    wide_dtype.cache_clear()


@pytest.fixture
def on_the_stand_in(accelerator, monkeypatch):
    """Makes `fit` train there."""
    monkeypatch.setattr("tests.support.runs.place", stand_in.device())


@pytest.fixture(autouse=True)
def _place(request, monkeypatch):
    if hasattr(request, "param"):
        request.getfixturevalue("on_the_stand_in")
        if request.param == "without-float64":
            request.getfixturevalue("accelerator").like_mps = True
            monkeypatch.setattr(torch.amp.GradScaler, "scale", lambda *_: pytest.skip("GradScaler needs float64"))


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logging.disable(logging.INFO)


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """The first `torch.compile` in a process turns this off for good."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(params=["numba", "reference"])
def either_backend(request, monkeypatch):
    use_backend(request.param, monkeypatch)


@pytest.fixture(autouse=True)
def _no_patch_outlasts_its_test():
    yield
    left = [patch.target for patch in patching.active]
    while patching.active:
        patching.active[-1].__exit__()
    assert left == []
