"""One-line checks for notebooks and hand-written loops."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from lightning_gradwatch.measure import arrays, moments
from lightning_gradwatch.measure.arrays import Array
from lightning_gradwatch.measure.gradients import look_at
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.model.buffers import may_be_infinite
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Shards, is_sharded, layout_of, local_part
from lightning_gradwatch.model.names import called_modules, clean_name, device_of, named_state, require_module
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.model.ranks import Ranks
from lightning_gradwatch.records.problems import warn
from lightning_gradwatch.records.selection import Blocks, clean_patterns


class Norms(NamedTuple):
    l2: float
    inf: float


def grad_norms(module: nn.Module, blocks: Blocks = None) -> dict[str, Norms]:
    """The norms of each layer's gradients as they are now. A layer without a gradient is left out.

    On a sharded model it is a collective, which every rank must call.

    Args:
        module: The model, after a backward pass.
        blocks: Module classes, class names or regular expressions. A module that matches counts as one layer.

    Example::

        loss.backward()
        grad_norms(model)["encoder.0"].l2
    """
    layers = Layers(require_module(module), blocks=clean_patterns("blocks", blocks, classes=True))
    for complaint in layers.complaints():
        warn(complaint)
    names, table = layer_norms(layers)
    values = arrays.on_host(table)
    norms = zip(names, moments.l2_norms(values).tolist(), values.tolist(), strict=False)
    return {name: Norms(l2, row[moments.PEAK]) for name, l2, row in norms if row[moments.COUNT]}


def layer_norms(layers: Layers) -> tuple[list[str], Array]:
    """The names of the layers, and the partial sums of their gradients over the whole model, left on the device."""
    sharded = is_sharded(layers.root)
    ranks = (Ranks.of_process_group if sharded else Ranks)(device_of(layers.root))
    table = look_at(layers, layout_of(layers.root, ranks), layers.parameters, None, Depth.PEAK).table
    if ranks.size > 1:
        stack = ranks.gather(arrays.to_device(table, ranks.device).flatten()).unflatten(1, table.shape)
        table = moments.merge_tables(stack.unbind())
    return [entry.name for entry in layers.entries], table


def find_nonfinite(module: nn.Module) -> list[str]:
    """The names of the parameters, gradients and buffers that hold a NaN or an infinity.

    Infinities in buffers are left out, since masks and observers hold them by design, except in a norm layer's running
    statistics. Of a sharded model it sees this rank's part.

    Example::

        find_nonfinite(model)  # ["fc2.weight.grad", "bn.running_mean"]
    """
    modules = called_modules(require_module(module))
    named: list[tuple[str, Tensor, bool]] = []
    for name, tensor in named_state(module):
        is_parameter, (owner, _, own_name) = isinstance(tensor, nn.Parameter), name.rpartition(".")
        named.append((name, tensor, is_parameter or not may_be_infinite(modules[clean_name(owner)][-1], own_name)))
        if is_parameter and tensor.grad is not None:
            named.append((f"{name}.grad", tensor.grad, True))
    with plain_arithmetic():
        shards = Shards.alike([local_part(tensor) for _, tensor, _ in named])
        table = reduce(range(len(named)), shards, Depth.NORM, device_of(module)).merged(len(named))
    rms = arrays.on_host(table[:, moments.RMS])
    states = zip(named, np.isnan(rms), np.isinf(rms), strict=True)
    return [name for (name, _, strict), is_nan, is_infinite in states if is_nan or (strict and is_infinite)]
