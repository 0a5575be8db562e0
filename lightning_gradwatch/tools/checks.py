"""One-line checks for notebooks and hand-written loops."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.kernels.table import PEAK, Depth, merge
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.exchange import read
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.model.buffers import may_be_infinite
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Shards, compute_device, is_sharded, layout_of
from lightning_gradwatch.model.modules import device_of, require_module
from lightning_gradwatch.model.names import clean_name, inner_modules, named_state
from lightning_gradwatch.model.private import plain_arithmetic
from lightning_gradwatch.model.ranks import Ranks
from lightning_gradwatch.model.readable import local_part, packed_weights
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.records.problems import warn
from lightning_gradwatch.records.selection import Blocks, clean_patterns


@pickled_by_name
class Norms(NamedTuple):
    """The L2 norm and the largest magnitude of a layer's gradients."""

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
    names, moments = layer_norms(layers)
    totals = Totals(read({"moments": moments})["moments"].astype(float))
    norms = zip(names, totals.l2.tolist(), totals.moments[:, PEAK].tolist(), totals.present, strict=False)
    return {name: Norms(l2, peak) for name, l2, peak, is_present in norms if is_present}


def layer_norms(layers: Layers) -> tuple[list[str], Tensor]:
    """The names of the layers, and the moments of their gradients over the whole model, left on the device."""
    ranks = (Ranks.of_process_group if is_sharded(layers.root) else Ranks)(compute_device(layers.root))
    with plain_arithmetic():
        shards = layout_of(layers.root, ranks).gradients(layers.parameters)
        accumulator = Accumulator(layers.slots, Depth.NORM).add_all(shards, list(layers.owners.values()))
        moments = accumulator.merged(ranks.device).moments
        if ranks.size > 1:
            owners = torch.arange(layers.slots, device=ranks.device).repeat(ranks.size)
            moments = merge(ranks.gather(moments.flatten()).view(-1, Depth.NORM), owners, layers.slots)
    return [entry.name for entry in layers.entries], moments


def find_nonfinite(module: nn.Module) -> list[str]:
    """The names of the parameters, gradients and buffers that hold a NaN or an infinity.

    Infinities in buffers are left out, since masks and observers hold them by design, except in a norm layer's running
    statistics. Of a sharded model it sees this rank's part.

    Example::

        find_nonfinite(model)  # ["fc2.weight.grad", "bn.running_mean"]
    """
    modules = inner_modules(require_module(module))
    packed = packed_weights(module.modules())
    named: list[tuple[str, Tensor, bool]] = []
    for name, tensor in named_state(module):
        is_parameter, (owner, _, own_name) = isinstance(tensor, nn.Parameter), name.rpartition(".")
        if id(tensor) not in packed:
            named.append((name, tensor, is_parameter or not may_be_infinite(modules[clean_name(owner)], own_name)))
        if is_parameter and tensor.grad is not None:
            named.append((f"{name}.grad", tensor.grad, True))
    shards = Shards.alike([local_part(tensor) for _, tensor, _ in named])
    table = Accumulator(len(named), Depth.NORM).add_all(shards, range(len(named))).merged(device_of(module))
    peaks = read({"peaks": table.moments[:, PEAK]})["peaks"]
    states = zip(named, np.isnan(peaks), np.isinf(peaks), strict=True)
    return [name for (name, _, strict), is_nan, is_infinite in states if is_nan or (strict and is_infinite)]
