"""Chooses a device's fused kernel, and checks it against the reference before it is trusted."""

import itertools
import math
import threading
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol

import numpy as np
import torch

from lightning_gradwatch.history.errors import describe_error, pass_on_if_not_ours, warn
from lightning_gradwatch.measure.kernels import reference
from lightning_gradwatch.measure.kernels.spans import Span, spans_of
from lightning_gradwatch.measure.kernels.table import Depth, Table
from lightning_gradwatch.runtime.private import no_grad_no_autocast, outside_modes


class Kernel(Protocol):
    """A fused back end, which is a module with these two functions."""

    def add_one(self, span: Span, table: Table) -> None: ...

    def add_many(self, spans: np.ndarray, table: Table) -> None: ...


FUSED = {"cpu": ("numba", "cpu"), "cuda": ("triton", "cuda")}
"""For a type of device, the package that its kernel needs, and the kernel's module."""

_CPU = torch.device("cpu")
_chosen: dict[torch.device, Kernel | None] = {}
_choosing = threading.Lock()


def kernel_for(device: torch.device) -> Kernel | None:
    """The fused kernel of a device, or ``None`` where the reference serves it."""
    if device not in _chosen:
        with _choosing:
            if device not in _chosen:
                _choose(device)
    return _chosen[device]


def _choose(device: torch.device) -> None:
    package, module = FUSED.get(device.type, (None, None))
    kernel: Any = None
    cause = None
    if package is not None and find_spec(package) is not None:
        try:
            kernel = import_module(f"lightning_gradwatch.measure.kernels.{module}")
            with outside_modes(), no_grad_no_autocast():
                _check(kernel, device)
        except Exception as error:  # a compiler can fail in any way, and the reference is always there
            pass_on_if_not_ours(error)
            kernel, cause = None, describe_error(error)
    _chosen[device] = kernel
    if cause is not None:
        warn(f"GradWatch could not use its {package} kernel ({cause}). It measures in plain torch, which is slower.")


def _check(kernel: Kernel, device: torch.device) -> None:
    """Add each dtype, alone and in a list, in several chunks from a misaligned start, and with a NaN."""
    values = torch.arange(60_002, dtype=torch.float32, device=_CPU).sin_().add_(0.25)
    sources = [values, (values[:5000] * 300).bfloat16(), values[:300].half(), values[:9].clone()]
    sources[-1][4] = math.nan
    rows, tensors = (0, 0, 1, 2), [source.to(device)[1:] for source in sources]
    spans, _ = spans_of(tensors, rows, range(4), [0.5] * 4)
    items = [reference.Item(source[1:], rows[at], at, 0.5) for at, source in enumerate(sources)]
    scale, limits = torch.tensor(4.0, device=_CPU), torch.tensor([[-0.1, 0.2]] * 3, device=_CPU)
    for depth, in_a_list in itertools.product(Depth, (True, False)):
        found, expected = (Table(3, depth, where, depth is Depth.FULL, scale, limits, 4) for where in (device, _CPU))
        if in_a_list:
            kernel.add_many(spans, found)
        else:
            for span in spans.tolist():
                kernel.add_one(span, found)
        reference.add(items, expected)
        assert found.found_inf is not None and expected.found_inf is not None
        pairs = [(found.moments[:2], expected.moments[:2], 1e-5), (found.moments[2, :3], expected.moments[2, :3], 0)]
        pairs.append((found.found_inf.sign(), expected.found_inf.sign(), 0))
        for ours, theirs in ((found.window, expected.window), (found.histograms, expected.histograms)):
            if ours is not None and theirs is not None:
                pairs.append((ours[:2] + 1, theirs[:2] + 1, 1e-2))  # a kernel may round the positions in a bin
        if not all(torch.allclose(ours.cpu(), theirs, rtol, 0, equal_nan=True) for ours, theirs, rtol in pairs):
            raise ArithmeticError("its results differ from those of plain torch")
