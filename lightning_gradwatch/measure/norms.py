"""``grad_norms``, ``GradNorms`` and ``find_nonfinite``: checks that need no Trainer."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_gradwatch.history.errors import warn
from lightning_gradwatch.history.options import Blocks, clean_patterns
from lightning_gradwatch.history.stats import shown_name
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.table import PEAK, Depth, merge
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.runtime.devices import to_device, wide_dtype
from lightning_gradwatch.runtime.distributed import Ranks, read
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import Shards, compute_device, is_sharded, layout_of
from lightning_gradwatch.runtime.modules import (
    clean_name,
    device_of,
    inner_modules,
    may_be_infinite,
    named_state,
    require_module,
)
from lightning_gradwatch.runtime.nested import find_tensors
from lightning_gradwatch.runtime.nonfinite import are_infinities_meant, count_nonfinite
from lightning_gradwatch.runtime.private import no_grad_no_autocast
from lightning_gradwatch.runtime.readable import local_part, packed_weights

_ABSENT = -1.0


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
    with no_grad_no_autocast():
        shards = layout_of(layers.root, ranks).gradients(layers.parameters)
        accumulator = Accumulator(layers.slots, Depth.NORM).add_all(shards, list(layers.owners.values()))
        moments = accumulator.merged(ranks.device).moments
        if ranks.size > 1:
            owners = torch.arange(layers.slots, device=ranks.device).repeat(ranks.size)
            moments = merge(ranks.gather(moments.flatten()).view(-1, Depth.NORM), owners, layers.slots)
    return [entry.name for entry in layers.entries], moments


def find_nonfinite(module: nn.Module | Mapping[str, Any]) -> list[str]:
    """The names of the parameters, gradients and buffers that hold a NaN or an infinity.

    Infinities in buffers are left out, since masks and observers hold them by design, except in a norm layer's running
    statistics. Of a sharded model it sees this rank's part.

    It also takes a ``state_dict``, of a module or an optimizer, or a whole checkpoint. There, masks and observers are
    told by their values and their names.

    Example::

        find_nonfinite(model)  # ["fc2.weight.grad", "bn.running_mean"]
    """
    if isinstance(module, Mapping):
        return list(_nonfinite_in_state(module))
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


def _nonfinite_in_state(state: Mapping[str, Any]) -> Iterator[str]:
    for path, tensor in find_tensors(state):
        name, (nan, infinite) = ".".join(map(str, path)), count_nonfinite(tensor)
        if infinite and not nan and not (values := local_part(tensor).to_dense()).is_complex():
            signs = bool(values.isposinf().any()), bool(values.nan_to_num(0, 0, 0).any())
            is_score = path[0] == "callbacks" and values.numel() == 1  # a best score begins as infinity
            infinite = not (is_score or are_infinities_meant(name, *signs, values.numel() - infinite))
        if nan or infinite:
            yield name


@pickled_by_name
class GradNorms(Metric):
    """The highest gradient norms of each layer since the last ``reset``, over all processes.

    ``compute`` gives ``grad_l2/<layer>`` and ``grad_inf/<layer>`` for each layer that had a gradient. A NaN stays.

    Args:
        blocks: Module classes, class names or regular expressions. A module that matches counts as one layer.
        kwargs: The arguments of ``torchmetrics.Metric``.

    Example::

        metric = GradNorms()
        loss.backward()
        metric.update(model)
        metric.compute()["grad_l2/encoder.0"]
    """

    is_differentiable = False
    higher_is_better = None
    full_state_update = False
    plot_lower_bound = 0.0

    names: Any
    norms: Any

    def __init__(self, blocks: Blocks = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.blocks = clean_patterns("blocks", blocks, classes=True)
        # Lists of layer names (a JSON line each, as bytes) and their norms. States can only be tensors, and with the
        # names among them, processes that saw different layers still merge by plain concatenation.
        self.add_state("names", [], dist_reduce_fx="cat")
        self.add_state("norms", [], dist_reduce_fx="cat")

    def update(self, module: nn.Module) -> None:
        """Take in the gradients that ``module`` holds now."""
        layers = Layers(require_module(module), blocks=self.blocks)
        for complaint in () if self.names else layers.complaints():
            warn(complaint)
        names, table = layer_norms(layers)
        count, rms, peak = to_device(table[:-1], self.device).unbind(1)
        norms = torch.where(count > 0, torch.stack([rms * count.sqrt(), peak]), _ABSENT).T
        self._keep_highest([*self._seen(), (names, norms)])

    def compute(self) -> dict[str, Tensor]:
        names, norms = _highest(self._seen())
        seen = [(shown_name(name), pair) for name, pair in zip(names, norms, strict=True) if pair[0] != _ABSENT]
        return {f"{stat}/{name}": pair[at] for at, stat in enumerate(("grad_l2", "grad_inf")) for name, pair in seen}

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Draw one result of ``compute``, or a list of them. Returns the figure and its axes."""
        return self._plot(val, ax)

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # torchmetrics gives a process without updates an empty state of the default dtype, which others cannot gather.
        if not self.names:
            self._keep_highest([([], torch.zeros(0, 2, dtype=wide_dtype(self.device), device=self.device))])
        super()._sync_dist(*args, **kwargs)

    def _seen(self) -> list[tuple[list[str], Tensor]]:
        if len(self.names) == 0:
            return []
        lines = bytes(dim_zero_cat(self.names).tolist()).splitlines()
        names = [json.loads(line) for line in lines]
        norms = dim_zero_cat(self.norms).view(-1, 2).split([len(group) for group in names])
        return list(zip(names, norms, strict=True))

    def _keep_highest(self, seen: list[tuple[list[str], Tensor]]) -> None:
        names, norms = _highest(seen)
        line = bytearray(json.dumps(names).encode() + b"\n")
        self.names = [torch.frombuffer(line, dtype=torch.uint8).to(self.device)]
        self.norms = [norms.flatten()]


def _highest(seen: list[tuple[list[str], Tensor]]) -> tuple[list[str], Tensor]:
    places = {name: at for at, name in enumerate(dict.fromkeys(name for names, _ in seen for name in names))}
    highest = (seen[-1][1] if seen else torch.zeros(0)).new_full((len(places), 2), _ABSENT)
    for names, norms in seen:
        rows = [places[name] for name in names]
        highest[rows] = torch.maximum(highest[rows], norms.to(highest))
    return list(places), highest
