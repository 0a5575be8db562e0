"""``observe``, and the tensors that the user's code gives to it in one measured step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gradwatch.history.bins import ZERO_BIN
from lightning_gradwatch.history.row import Layer
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.table import COUNT, MAGNITUDE, MEAN, PEAK, RMS, STD, Depth, Table
from lightning_gradwatch.measure.probes.moments import Moments, NearZero
from lightning_gradwatch.measure.probes.probe import Run
from lightning_gradwatch.measure.pseudo_layers import PseudoLayer
from lightning_gradwatch.measure.totals import Merger, Totals
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.hooks import OBSERVE, tell_observers

_TYPE = "Observed"


class Observations:
    """Keeps tables of one row for each name, since a name is known only once the step is under way.

    Args:
        run: The run's shared state.
        sources: Those of ``act`` and ``act_grad`` that are wanted.
        histograms: Whether they are wanted.
        scale: Gives what the gradients are multiplied by.
    """

    def __init__(self, run: Run, sources: Sequence[str], histograms: bool, scale: Callable[[], Tensor | None]) -> None:
        self._run, self._histograms = run, histograms
        self._tables: dict[str, dict[str, Accumulator]] = {source: {} for source in sources}
        self._settings: dict[str, Any] = {"act": {}, "act_grad": {"scale": scale}}
        self._merger = Merger(run.adapter.layout.ranks, 0, ("act", "act_grad"))
        self._behind: dict[str, int] = {}
        self._masked: dict[str, list[Tensor]] = defaultdict(list)

    def add_values(self, name: str, values: Tensor, behind: int) -> None:
        """``behind`` is the layer that ran last. Masked values are added as zeros, and taken out on the host."""
        self._behind.setdefault(name, behind)
        if "act" in self._tables:
            values = values.detach() if values.is_floating_point() or values.is_complex() else values.float()
            if values.is_floating_point() and values.layout is torch.strided and not values.is_nested:
                is_masked = values <= torch.finfo(values.dtype).min
                self._masked[name].append(is_masked.sum())
                values = values.masked_fill(is_masked, 0)
            self._add("act", name, values)

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        self._add("act_grad", name, gradient)

    def close_gradients(self) -> None:
        """The loss scale is about to change."""
        for accumulator in self._tables.get("act_grad", {}).values():
            accumulator.close_tables()

    def notes(self, overflowed: bool) -> Parts:
        """What this rank has to send. A part is named ``<what> <name>``."""
        notes: dict[str, Any] = {f"behind {name}": np.array(layer) for name, layer in self._behind.items()}
        notes |= {f"masked {name}": torch.stack(counts) for name, counts in self._masked.items()}
        for source in (source for source in self._tables if not overflowed or source != "act_grad"):
            for name, accumulator in self._tables[source].items():
                parts = self._merger.parts({source: accumulator.take(self._run.adapter.layout.ranks.device)})
                notes |= {f"{what} {name}": part for what, part in parts.items()}
        return notes

    def pseudo_layers(self, notes: Sequence[Received]) -> list[PseudoLayer]:
        if not any(notes):
            return []
        blank = dict.fromkeys(self._tables, Table(1, Depth.FULL, torch.device("cpu"), self._histograms))
        nothing = {what: part.numpy() for what, part in self._merger.parts(blank).items()}
        by_name: dict[str, list[Received]] = defaultdict(lambda: [dict(nothing) for _ in notes])
        for rank, parts in enumerate(notes):
            for key, part in parts.items():
                what, name = key.split(" ", 1)
                by_name[name][rank][what] = part
        return [
            self._pseudo_layer(name, self._merger.totals(blank, list(map(_unmasked, by_rank))), by_rank)
            for name, by_rank in by_name.items()
        ]

    def _add(self, source: str, name: str, tensor: Tensor) -> None:
        if name not in self._tables[source]:
            self._tables[source][name] = Accumulator(1, Depth.FULL, self._histograms, **self._settings[source])
        self._tables[source][name].add(tensor, 0)

    def _pseudo_layer(self, name: str, totals: dict[str, Totals], by_rank: list[Received]) -> PseudoLayer:
        columns = Moments(self._run).columns(totals, ()) | NearZero(self._run).columns(totals, ())
        stats = {stat: column.values[0] for stat, column in columns.items() if column.present[0]}
        histograms = {source: counts[0] for source, own in totals.items() if (counts := own.counts()) is not None}
        behind = max(int(parts.get("behind", -1)) for parts in by_rank)
        before = None if behind < 0 else self._run.layers.entries[behind].name
        return PseudoLayer(Layer(name, _TYPE, "nothing"), stats, histograms, before)


def _unmasked(parts: Received) -> Received:
    """One rank's parts, without the zeros that stand in for masked values."""
    if not (masked := int(np.sum(parts.get("masked", 0)))):
        return parts
    row = parts["act.moments"][0].astype(float)
    if (kept := row[COUNT] - masked) < 1:  # with nothing else beside it, -inf is no mask
        row[[RMS, PEAK, MEAN, STD, MAGNITUDE]] = np.inf, np.inf, -np.inf, np.nan, np.inf
    else:
        ratio, row[COUNT] = row[COUNT] / kept, kept
        row[[RMS, MEAN, MAGNITUDE]] *= ratio**0.5, ratio, ratio
        row[STD] = np.sqrt(np.maximum(ratio * row[STD] ** 2 - (1 - 1 / ratio) * row[MEAN] ** 2, 0))
    unmasked = parts | {"act.moments": row[None]}
    if "act.histograms" in parts:
        unmasked["act.histograms"] = counts = parts["act.histograms"].copy()
        counts[0, ZERO_BIN] = max(counts[0, ZERO_BIN] - masked, 0)
    return unmasked


def observe(name: str, tensor: Tensor) -> Tensor:
    """Measure a tensor and its gradient as the layer ``"<calling module>.<name>"``, and return it as it is.

    Call it in a ``forward`` or in ``training_step``, where the layer is plain ``"<name>"``. If a module has that name,
    ``"_observed"`` is added. Values of ``-inf``, and the lowest value of the dtype, count as masked and are left out.
    It does nothing outside a measured step, or in compiled code unless the extra pass runs that eagerly.

    Example::

        def forward(self, x):
            logits = observe("logits", self.router(x) + self.mask)
    """
    if not torch.jit.is_scripting():  # TorchScript compiles no branch that this test rules out
        _observe(name, tensor)
    return tensor


def _observe(name: object, tensor: object) -> None:
    if not isinstance(name, str) or not isinstance(tensor, (Tensor, torch.fx.Proxy)):  # torch 2.6 compiles no `|`
        raise TypeError(
            f"`observe` takes a name and then a tensor, but got a {type(name).__name__} and a {type(tensor).__name__}."
        )
    if not name:
        raise ValueError("`observe` needs a name that is not empty.")
    if not torch.compiler.is_compiling() and isinstance(tensor, Tensor):
        tell_observers(OBSERVE, name, tensor)
