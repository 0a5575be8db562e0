"""An accelerator on host memory, for running device code where there is none. See `device.cpp`.

It models neither streams nor vendor kernels. Once installed it is the process's accelerator for good, so its tests have
a run of pytest to themselves: `pytest --stand-in`.
"""

import contextlib
import ctypes
import subprocess
import types
import zlib
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

NAME = "standin"
SUITES = ("test_true_numbers.py", "test_bad_steps.py", "test_known_cases.py")
"""The tests of the numbers, the guard and the origins, which also run here."""
# Words in the names of those tests whose own code needs what the device lacks.
_NOT_HERE = (
    "numba",
    "lazy",
    "tuples_and_views",  # a GRU cell
    "reproduces[with-float64-batchnorm_poisoned",  # the line of `linear` under autocast is one of this file
)
_NEED_FLOAT64 = ("64-true",)
_AUTOCAST, _AUTOCAST_REST = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")


class State(ctypes.Structure):
    """Two switches, and then what has been counted. `like_mps` takes away float64, complex128 and `take`."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("like_mps", "is_broken", "launches", "reads", "live_bytes", "peak_bytes")
    )


class DeviceModule(types.ModuleType):
    """What `torch.standin` is. Its random numbers are the CPU's, and it counts how often its own state is set."""

    random_state_sets = 0
    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 2)
    manual_seed_all = staticmethod(lambda seed: None)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    device = staticmethod(lambda device: contextlib.nullcontext())

    def get_rng_state(self, device=None):
        return torch.zeros(16, dtype=torch.uint8)

    def set_rng_state(self, state, device=None):
        self.random_state_sets += 1


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def built():
    """The library, compiled once for each version of torch and of the source."""
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    library = (
        Path.home() / f".cache/lightning-gradwatch/stand-in-{torch.__version__}-{zlib.crc32(source.read_bytes())}.so"
    )
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            draft = library.with_suffix(".draft")
            flags = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"]
            torch_flags = [f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *flags, source, "-o", draft, *torch_flags], check=True)
            draft.rename(library)
    return library


@cache
def install():
    """Returns the device's `State`. It must come before the process's first backward pass."""
    torch.utils.rename_privateuse1_backend(NAME)
    library = ctypes.CDLL(built())
    torch._register_device_module(NAME, DeviceModule(NAME))
    _AUTOCAST_REST.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _AUTOCAST.impl("linear", _in_half_precision, "AutocastPrivateUse1")
    return State.in_dll(library, "stand_in_state")


def _in_half_precision(*tensors):
    """Autocast lowers only `linear` here."""
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return torch.nn.functional.linear(*(tensor if tensor is None else tensor.to(dtype) for tensor in tensors))


def can_run(test):
    return not any(word in test for word in _NOT_HERE + _NEED_FLOAT64 * ("without-float64" in test))


def device(index=0):
    return torch.device(NAME, index)


def strategy():
    return SingleDeviceStrategy(device(), accelerator=Accelerator())
