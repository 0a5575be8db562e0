"""The change that an optimizer really makes, from samples of the weights before and after its step."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.stats import MOVED
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.kernels.spans import contiguous_parts, sample_stride
from lightning_gradwatch.measure.kernels.table import RMS, Depth
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.measure.totals import Totals
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.layout import Shards
from lightning_gradwatch.runtime.readable import PLAIN

# Samples are held in bundles of this many values, so that the temporaries of one are small.
_BUNDLE = 2**21
# All samples together stay within this many values, or within a twentieth of the weights if that is more.
_MOST_HELD = 2**22
# Thinning the sample of a tensor of this size would save nothing, and leave too few values.
_NEVER_THINNED = 2**11
_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


class _Bundle(NamedTuple):
    """The samples of several tensors, as views of them."""

    samples: list[Tensor]
    sizes: list[int]
    layers: list[int]
    can_round: list[bool]
    multiplicities: list[float]
    """How many of a tensor's values each value of its sample stands for."""


class Updates(Probe):
    """Gives ``weight_update_ratio``.

    Where steps can round away, it also gives the share of values that moved in each layer's stillest parameter.
    """

    stats, source = ("weight_update_ratio", MOVED), "weight"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.tables["change"] = Accumulator(run.layers.slots, Depth.NORM)
        self._stepped = np.zeros(run.layers.slots, bool)
        self._parameters: Sequence[Tensor] = ()
        self._slots = np.zeros(0, int)
        self._bundles: list[_Bundle] = []
        self._before: list[Tensor] = []
        self._addresses: list[int] | None = None
        self._can_round: list[bool] = []
        self._moved: list[tuple[list[int], Accumulator]] = []

    @override
    def before_update(self, optimizer: Any, parameters: Sequence[Tensor]) -> None:
        self._parameters = self.run.layers.measured(parameters)
        self._slots = self.run.layers.slots_of(self._parameters)
        self._stepped[self._slots[np.fromiter(map(attrgetter("requires_grad"), self._parameters), bool)]] = True
        # Other optimizers may keep float32 copies of the weights, or carry what was rounded off to the next step.
        is_plain = type(optimizer).__module__.startswith("torch.optim.")
        self._can_round = [is_plain and p.dtype in _SIXTEEN_BITS and p.grad is not None for p in self._parameters]
        weights = self.run.adapter.layout.weights(self._parameters)
        self._addresses = _addresses(weights)
        self._bundles = self._sampled(weights, are_dense=self._addresses is not None)
        self._before = [torch.cat(bundle.samples) for bundle in self._bundles]

    @override
    def after_update(self) -> None:
        bundles, copies, self._bundles, self._before = self._bundles, self._before, [], []
        weights = self.run.adapter.layout.weights(self._parameters)
        if bundles and (self._addresses is None or self._addresses != _addresses(weights)):
            bundles = self._sampled(weights, are_dense=False)  # an optimizer may swap a parameter's storage
        for bundle, before in zip(bundles, copies, strict=True):
            change = torch.cat(bundle.samples).to(torch.promote_types(before.dtype, torch.float32)).sub_(before)
            self.tables["change"].add_segments(change, bundle.sizes, bundle.layers, bundle.multiplicities)
            if layers := list(itertools.compress(bundle.layers, bundle.can_round)):
                signs = list(itertools.compress(change.sign().split(bundle.sizes), bundle.can_round))
                moved = Accumulator(len(signs), Depth.NORM).add_all(Shards.alike(signs), range(len(signs)))
                self._moved.append((layers, moved))

    @override
    def notes(self) -> Parts:
        layers, adapter = self.run.layers, self.run.adapter
        waiting = np.zeros(layers.slots, bool)
        # Another optimizer may move any trainable layer, also one that we were not shown, at a time that we do not see.
        waiting[layers.slots_of(list(filter(attrgetter("requires_grad"), layers.parameters)))] = True
        notes: dict[str, Any] = {"stepped": self._stepped, "waiting": waiting}
        if self._moved:
            notes["rounding"] = np.concatenate([slots for slots, _ in self._moved])
            notes["signs"] = torch.cat([moved.take(adapter.layout.ranks.device).moments for _, moved in self._moved])
        return notes

    @override
    def columns(self, totals: Mapping[str, Totals], notes: Sequence[Received]) -> dict[str, Column]:
        stepped, waiting = (np.any([rank[name] for rank in notes], axis=0) for name in ("stepped", "waiting"))
        size = totals["weight"].l2
        # A layer that waits for another optimizer's turn has no update to speak of. A frozen one has none at all.
        with np.errstate(all="ignore"):
            ratio = Column.where((stepped | ~waiting) & (size != 0), totals["change"].l2 / size)
        moved = np.full((len(notes), len(size)), np.nan)
        for own, rank in zip(moved, notes, strict=True):
            if "signs" in rank:
                np.fmin.at(own, rank["rounding"], rank["signs"][:, RMS] ** 2)
        most = np.fmax.reduce(moved)
        return {"weight_update_ratio": ratio, MOVED: Column(most, ~np.isnan(most))}

    def _sampled(self, shards: Shards, are_dense: bool) -> list[_Bundle]:
        parts, owners, multiplicities = _parts(shards, are_dense)
        if not parts:
            return []
        sizes, strides, counts = _sampling(tuple(map(Tensor.numel, parts)), _MOST_HELD)
        samples = [
            part if stride == 1 and part.ndim == 1 else part.as_strided((count,), (stride,))
            for part, count, stride in zip(parts, counts.tolist(), strides.tolist(), strict=True)
        ]
        columns = counts, self._slots[owners], np.array(self._can_round)[owners], multiplicities * sizes / counts
        groups: dict[Any, list[int]] = defaultdict(list)
        numbers = ((counts.cumsum() - counts) // _BUNDLE).tolist()
        for at, key in enumerate(zip(map(attrgetter("dtype", "device"), parts), numbers, strict=True)):
            groups[key].append(at)
        return [
            _Bundle([samples[at] for at in group], *(column[group].tolist() for column in columns))
            for group in groups.values()
        ]


def _parts(shards: Shards, are_dense: bool) -> tuple[Sequence[Tensor], np.ndarray, np.ndarray]:
    """The contiguous parts of the tensors, the place of each one's tensor, and each one's multiplicity."""
    tensors = shards.tensors
    is_plain = are_dense and PLAIN.issuperset(map(type, tensors))
    if is_plain and all(map(Tensor.is_floating_point, tensors)) and all(map(Tensor.numel, tensors)):
        return tensors, np.arange(len(tensors)), np.array(shards.multiplicities)
    found = [
        (part, at, part_multiplicity)
        for at, (tensor, multiplicity) in enumerate(zip(*shards, strict=True))
        if tensor is not None
        for part, part_multiplicity in contiguous_parts(tensor, multiplicity)
    ]
    return [part for part, _, _ in found], np.array([at for _, at, _ in found]), np.array([m for _, _, m in found])


def _addresses(shards: Shards) -> list[int] | None:
    """Where the tensors are, or ``None`` if the sample of one may be a copy and not a view."""
    tensors = [tensor for tensor in shards.tensors if tensor is not None]
    are_dense = {(torch.strided, False)}.issuperset(map(attrgetter("layout", "is_nested"), tensors))
    return list(map(Tensor.data_ptr, tensors)) if are_dense and all(map(Tensor.is_contiguous, tensors)) else None


@lru_cache(maxsize=8)
def _sampling(of_sizes: tuple[int, ...], most_held: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For tensors of these sizes: the sizes, the stride of each one's sample, and the number of values in it."""
    sizes = np.array(of_sizes)
    thinning = math.ceil(sum(size // sample_stride(size) for size in of_sizes) / max(most_held, sizes.sum() / 20))
    strides = np.array([_stride(size, thinning) for size in of_sizes])
    return sizes, strides, -(-sizes // strides)


def _stride(size: int, thinning: int) -> int:
    if thinning <= 1 or size <= _NEVER_THINNED:
        return sample_stride(size)
    return next(stride for stride in itertools.count(sample_stride(size) * thinning) if math.gcd(stride, size) == 1)
