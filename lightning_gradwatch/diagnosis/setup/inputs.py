"""What enters the model's first layers: how large it is, and whether it differs between samples."""

import math
import threading
from collections import Counter
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torchmetrics import Metric

from lightning_gradwatch.diagnosis.context import RuleContext
from lightning_gradwatch.diagnosis.rule import Detection, Needs, NoteRule, Rule, detected
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES, Batch, SetupCheck, excerpt
from lightning_gradwatch.history.row import Note
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.snapshots.values import is_plain, unexpanded

_BATCHES, _MOST_LAYERS, _MOST_TENSORS, _VALUES = 4, 6, 8, 4096
# Inputs that bypass the first layers join them early, so this many layers are followed in the first batch.
_MOST_FOLLOWED = 24
# Rounding can differ between the rows of one product, and a norm layer magnifies that.
_SAME_TO = 1e-3

# The usual initialisations expect an RMS near 1. Pixels of 0 to 255 have 100 or more.
LARGE, TINY = 10.0, 1e-3
_OF_LARGE = ("dead_units", "saturated_units", "exploding_gradients", "update_too_large", "loss_stalled")
_OF_TINY = ("vanishing_gradients", "update_too_small", "loss_stalled")


class _Input(NamedTuple):
    """What a layer was given in the first batch."""

    shape: torch.Size
    is_float: bool
    is_dropped: bool
    """Whether the layer is a dropout that is active."""
    is_same: Tensor


class InputCheck(SetupCheck):
    """Looks for inputs that are constant or unscaled.

    Looks at the layers whose input needs no gradient, so that the model's own scaling of its batch counts. Data may
    also join later, as a series does that is concatenated to an embedding. So the input is constant only if the samples
    are still the same in the layers that follow.
    """

    kinds = ("inputs_constant", "inputs_not_scaled")

    def begin(self) -> None:
        self._names: dict[int, str] = {}
        self._first_layers: dict[int, nn.Module] = {}
        self._squares: dict[str, list[Tensor]] = {}
        """The mean square of each batch, for the layers that no norm layer protects."""
        self._previous = ""
        self._calls = Counter[str]()
        self._batch: dict[int, Tensor] = {}
        """By their number of values: whether a tensor of the present batch is the same for every sample."""
        self._same: list[Tensor] = []
        self._varies: list[Tensor] = []
        self._from_batch: list[Tensor] = []
        self._sizes: list[int] = []
        """The number of values in the tensor of each entry of ``_varies``."""
        self._first_input: _Input | None = None
        self._followed: list[_Input] = []
        """The inputs of the layers that ran after it, in the first batch."""
        self._batches = self._first_step = 0
        self._lock = threading.Lock()

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        if batch.number + 1 >= FIRST_BATCHES:
            return self.on_run_end()
        if self._batches == _BATCHES:
            return
        self._batches, self._batch = self._batches + 1, {}
        flags = [(tensor.numel(), _is_same(tensor)) for tensor in batch.tensors[:_MOST_TENSORS]]
        for count, flag in flags:
            self._batch[count] = self._batch.get(count, False) | flag.to(self.ranks.device)
        self._varies += [~flag for _, flag in flags]
        self._sizes += [count for count, _ in flags]
        if self._batches == 1:
            targets = {
                name: t.usual for name, t in self.layers.targets.items() if t.usual is not None and _is_layer(t.usual)
            }
            self._names, self._first_step = {id(module): name for name, module in targets.items()}, self.step
            modules = list(targets.values())
        else:
            modules = list(self._first_layers.values())
        hooks.before(modules, self._on_call)

    def on_run_end(self) -> None:
        self.is_done = True
        if not self._first_layers:
            hidden = "the first layers are compiled" if self.layers.opaque else "no layer was seen to take the batch"
            for kind in self.kinds if self._batches else ():
                self.cannot_judge(kind, hidden)
            return
        followed = [each.is_same for each in self._followed]
        lists = [self._same, self._varies, self._from_batch, followed, *self._squares.values()]
        values = iter(torch.stack([v.float().to(self.ranks.device) for each in lists for v in each]).tolist())
        same, varies, from_batch, stays_same, *squares = ([next(values) for _ in each] for each in lists)
        is_looped = max(self._calls.values()) > self._batches  # a decoder's first token is always the same
        if all(same) and any(varies) and any(from_batch) and not is_looped:
            self._judge_constant_start(max(compress(self._sizes, varies)), stays_same)
        else:
            self.note("inputs_constant")
        sizes = {name: math.sqrt(sum(each) / len(each)) for name, each in zip(self._squares, squares, strict=True)}
        self.note("inputs_not_scaled", self._first_step, rms={n: rms for n, rms in sizes.items() if math.isfinite(rms)})

    def _judge_constant_start(self, largest_varying: int, stays_same: list[float]) -> None:
        """The first layers get the same for every sample. That may be a side input, such as a single category."""
        assert self._first_input is not None
        is_largest = self._first_input.shape.numel() >= largest_varying
        if all(stays_same):
            is_the_input = is_largest or self._first_input.is_float
        else:
            at = stays_same.index(0)
            before, after = self._followed[max(at - 1, 0)], self._followed[at]
            is_the_input = is_largest and at > 0 and before.is_dropped and before.shape == after.shape
        if is_the_input:
            first = self._names[next(iter(self._first_layers))]
            self.note("inputs_constant", self._first_step, layers=[first], batches=self._batches)
        elif is_largest:
            reason = "the first layers get the same for every sample, and later ones get either other data or noise"
            self.cannot_judge("inputs_constant", reason)
        else:
            self.note("inputs_constant")

    def _on_call(self, *call: Any) -> None:
        if not private.in_function_transform():  # whose tensors must not leave it
            with self._lock:  # a forward may run on several threads
                self.attempt(self._before_layer, *call)

    def _before_layer(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        name, is_norm = self._names[id(module)], "Norm" in type(module).__name__
        if self._batches == 1:
            if is_norm:
                self._squares.pop(self._previous, None)
            self._previous = name
        found = tensors_in((args, kwargs))
        if self._batches == 1 and self._first_input is not None:
            self._follow(module, found, self._first_input.shape[:1])
        if not found or found[0].requires_grad or not is_plain(values := found[0]) or values.is_meta:
            return
        if id(module) not in self._first_layers:
            parameters = list(module.parameters())
            if not parameters or len(self._first_layers) == _MOST_LAYERS:
                return
            self._first_layers[id(module)] = module
            if values.is_floating_point() and not is_norm and any(p.requires_grad for p in parameters):
                self._squares[name] = []
        self._calls[name] += 1
        if self._calls[name] > self._batches:
            return
        self._same.append(_is_same(values))
        if self._first_input is None:
            self._first_input = _Input(values.shape, values.is_floating_point(), False, self._same[-1])
        if (in_batch := self._batch.get(values.numel())) is not None:  # positions are the same for every sample too
            self._from_batch.append(in_batch | values.is_floating_point())
        if name in self._squares:
            self._squares[name].append(excerpt(values, _VALUES).square().mean())

    def _follow(self, module: nn.Module, inputs: list[Tensor], samples: torch.Size) -> None:
        """A loss module gets the labels, which differ anyway."""
        name = type(module).__name__
        if name.endswith("Loss") or isinstance(module, Metric):
            return
        for values in inputs:
            has_samples = is_plain(values) and values.ndim and values.numel() and values.shape[:1] == samples
            if has_samples and len(self._followed) < _MOST_FOLLOWED:
                first, last = (excerpt(values.detach()[at], _VALUES) for at in (0, -1))
                is_same = (first - last).abs().max() <= _SAME_TO * first.abs().max().clamp(min=1)
                is_dropped = "Dropout" in name and module.training
                self._followed.append(_Input(values.shape, values.is_floating_point(), is_dropped, is_same))


def _is_layer(module: nn.Module) -> bool:
    """A module that has parts may scale its input before any of them gets it."""
    return next(module.children(), None) is None or parametrize.is_parametrized(module)


def _is_same(tensor: Tensor) -> Tensor:
    tensor = unexpanded(tensor)
    return (tensor == tensor[:1]).all() if tensor.ndim else torch.ones((), dtype=torch.bool, device=tensor.device)


class InputsConstant(NoteRule):
    kind = "inputs_constant"
    setup_check = InputCheck
    title = "Constant inputs"
    remedy = "look at one batch. An integer division, a cast, or an index that is ignored may have wiped it out."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        batches = "the first batch" if facts["batches"] == 1 else f"each of the first {facts['batches']} batches"
        return detected(step, facts, f"In {batches}, the model got the same input for every sample.")


class InputsNotScaled(Rule):
    """Inputs far from a size of 1. Many models cope with them, so it waits for a symptom."""

    kind = "inputs_not_scaled"
    title = "Inputs that are not scaled"
    remedy = "scale each input to a mean of about 0 and a deviation of about 1, as by dividing pixels by 255."
    needs = Needs(topics=(kind,))

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._step, self._sizes = 0, dict[str, float]()

    def on_note(self, note: Note) -> None:
        self._step, self._sizes = note.step, note.facts.get("rms", {})

    def check(self) -> Detection | None:
        found = self.seen.found.keys()
        sizes = {
            name: rms
            for name, rms in self._sizes.items()
            if (rms >= LARGE and found & set(_OF_LARGE)) or (0 < rms <= TINY and found & set(_OF_TINY))
        }
        if not sizes or "inputs_constant" in found:
            return None
        evidence = f"The values that enter have an RMS of {max(sizes.values()):.3g}, where about 1 is expected."
        return Detection(tuple(sizes), self._step, evidence)

    def why_unchecked(self) -> str | None:
        is_usual = all(TINY < rms < LARGE for rms in self._sizes.values())
        if not is_usual and self.seen.step - self.seen.first_step < self.needs.steps:
            return "the inputs are far from a size of 1, and too few steps were measured to show any harm"
        return super().why_unchecked()
