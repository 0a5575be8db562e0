"""Gradient norms as a torchmetrics Metric."""

import json
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from lightning_gradwatch.kernels.devices import to_device, wide_dtype
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.modules import require_module
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.records.problems import warn
from lightning_gradwatch.records.selection import Blocks, clean_patterns
from lightning_gradwatch.records.stats import shown_name
from lightning_gradwatch.tools.checks import layer_norms

_ABSENT = -1.0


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
