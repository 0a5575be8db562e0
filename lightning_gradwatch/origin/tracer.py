"""Watches every operator of a replay, until a non-finite value reaches the loss or a gradient."""

import linecache
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.model import private
from lightning_gradwatch.model.names import named_state
from lightning_gradwatch.model.nested import find_tensors, map_tensors, spell_path
from lightning_gradwatch.origin import reasons
from lightning_gradwatch.origin.calls import Call
from lightning_gradwatch.origin.provenance import Birth, Newborn, Provenance, bad_places, dense
from lightning_gradwatch.origin.sites import Site, Sites, spelling
from lightning_gradwatch.records.events import Origin, Phase

_aten = torch.ops.aten
_UNINITIALISED = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")
# Forward inputs are kept so that a failing derivative can quote them. Beyond this, it goes without.
_MOST_KEPT_BYTES = 2**30


class Trace(NamedTuple):
    """An origin, with what else its message shows."""

    origin: Origin
    gave: str
    source: str
    layer_type: str
    only_in_gradient: bool
    """Born in the forward, kept out of the loss, and brought back by the backward."""


class Found(BaseException):
    """Ends the replay. It is no ``Exception``, so that the user's own handlers let it pass."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace


class NeedsOtherRanks(BaseException):
    """The step called a collective, which would hang, since only this rank is replaying."""


class Tracer(private.TorchDispatchMode):
    """A dispatch mode that feeds each operator to the provenance.

    Args:
        root: The model.
        strangers_are_inputs: Whether a tensor that is neither the model's nor made in the replay counts as input.
    """

    def __init__(self, root: nn.Module, strangers_are_inputs: bool) -> None:
        super().__init__()
        self._root, self._strangers_are_inputs = root, strangers_are_inputs
        self._sites = Sites(root)
        self._provenance = Provenance(self._stranger)
        self._undo = ExitStack()
        self._made: Any = WeakIdKeyDictionary()
        self._leaves: dict[int, Tensor] = {id(parameter): parameter for parameter in root.parameters()}
        self._site: Site | None = None
        self._unmarked: tuple[list[Tensor], Site, Call] | None = None
        self._kept_bytes = 0

    @contextmanager
    def tracing(self, boundary: FrameType) -> Iterator[None]:
        """Whatever the replay writes into tensors that were there before is undone at the end."""
        with self._undo, self._sites.following(boundary), self:
            yield

    def note_batch(self, batch: Any) -> None:
        with private.outside_modes():
            for path, tensor in find_tensors(batch, objects=True):
                if (values := dense(tensor)) is not None and (bad := bad_places(values)) is not None:
                    gave = reasons.kind_of(values, bad)
                    reason = f"{spell_path('batch', path)} held {gave}{reasons.place_of(bad)}"
                    self._provenance.adopt(values, Birth("input", None, gave, reason))

    def backward(self, loss: Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
        """Stands in for ``loss.backward``. Raises ``Found`` as soon as the loss or a gradient is spoiled."""
        self._blame([loss], in_loss=True)
        if loss.requires_grad:
            self._hide_other_leaves(loss)
            # A part of the graph may be the caller's, and must outlive this.
            loss.backward(gradient, True, kwargs.get("create_graph", False), kwargs.get("inputs"))
            self.check_gradients()

    def check_gradients(self) -> None:
        self._blame([leaf.grad for leaf in self._leaves.values() if leaf.grad is not None], in_loss=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass takes itself apart into plain operators, which come back here
        if func.namespace in _COLLECTIVES:
            raise NeedsOtherRanks
        is_literal = func is _aten.lift_fresh.default
        if (func.is_view and not is_literal) or torch.Tag.inplace_view in func.tags or func.namespace == "profiler":
            return func(*args, **kwargs)
        self._mark_nodes()
        self._site = site = self._sites.here(func, private.in_backward())
        call = Call.of(func, args, kwargs)
        before = call.as_it_was()
        self._undo_later(call.targets(), before.targets())
        pairs = () if is_literal else zip(call.tensors(), before.tensors(), strict=True)
        taints = {id(old): labels for live, old in pairs if (labels := self._provenance.labels(live)) is not None}
        result = func(*args, **kwargs)
        outputs = call.outputs(result)
        for output in outputs:
            if func.overloadpacket in _UNINITIALISED and dense(output) is not None:
                output.zero_()  # what happened to be in that memory is never to blame
            if not call.written and output.layout is torch.strided and not output.is_nested and not is_literal:
                self._made[output.untyped_storage()] = True
        self._provenance.follow(before, taints, outputs, lambda newborn: self._birth(site, before, newborn))
        self._unmarked = outputs, site, before
        return result

    def _undo_later(self, targets: list[Tensor], old_values: list[Tensor]) -> None:
        for target, old in zip(targets, old_values, strict=True):
            if target.layout is torch.strided and target.untyped_storage() not in self._made:
                self._undo.callback(_write_back, target, old)

    def _mark_nodes(self) -> None:
        """Tell the previous operator's autograd node where it was called. It had none yet when we saw it."""
        if self._unmarked is None:
            return
        (outputs, site, call), self._unmarked = self._unmarked, None
        for output in outputs:
            base = private.view_base(output)
            node: Any = (output if base is None else base).grad_fn
            if node is not None and "gradwatch" not in node.metadata:
                self._kept_bytes += sum(t.numel() * t.element_size() for t in call.tensors() if not t.is_leaf)
                kept = call._replace(arguments=map_tensors(Tensor.detach, call.arguments))
                node.metadata["gradwatch"] = site, kept if self._kept_bytes <= _MOST_KEPT_BYTES else None

    def _birth(self, site: Site, call: Call, newborn: Newborn) -> Birth:
        details = (call, newborn.place, newborn.output, newborn.bad, newborn.from_mask)
        gave = reasons.kind_of(newborn.output, newborn.bad)
        node: Any = private.current_node()
        if node is None or not site.in_derivative:
            values = newborn.output[newborn.bad]
            constant = call.fills_with_constant() or (bool(call.constants()) and gave == "-inf")
            mask = (
                float(gave)
                if constant and gave != "NaN" and not values.is_complex() and values.eq(values[0]).all()
                else None
            )
            return Birth("forward", site, gave, reasons.why_forward(*details), mask)
        op = spelling(node.name().rpartition("::")[2].partition("Backward")[0])
        forward_site, forward = node.metadata.get("gradwatch", (site._replace(op=op), None))
        if site.line is None:
            return Birth("backward", forward_site, gave, reasons.why_backward(forward, *details))
        # The user's own code is running: the backward of a custom Function, or a hook.
        inside = f"{site.op} at {site.line.file}:{site.line.number}"
        reason = f"in its {inside}, {reasons.why_forward(*details)}"
        if hasattr(node, "saved_tensors"):
            return Birth("backward", forward_site._replace(op=op, line=forward_site.outer_line), gave, reason)
        return Birth("backward", site._replace(layer=forward_site.layer), gave, reasons.why_forward(*details))

    def _stranger(self, values: Tensor, bad: Tensor) -> Birth:
        storage = values.untyped_storage()
        own = ((n, t) for n, t in named_state(self._root) if dense(t) is t and t.untyped_storage() is storage)
        name, tensor = next(own, (None, None))
        gave = reasons.kind_of(values, bad)
        holder = "a tensor from outside the model" if name is None else repr(name)
        reason = f"{holder} held {gave}{reasons.place_of(bad)} before the step began"
        if name is None and self._strangers_are_inputs and gave != "-inf":
            return Birth(
                "input", None, gave, f"a tensor of shape {list(values.shape)} held {gave}{reasons.place_of(bad)}"
            )
        is_mask = gave in ("inf", "-inf") and not isinstance(tensor, nn.Parameter)
        return Birth("forward", self._site, gave, reason, math.copysign(math.inf, float(gave)) if is_mask else None)

    def _hide_other_leaves(self, loss: Tensor) -> None:
        """Tensors outside the model get gradients too, and must get their own back."""
        stack, seen = [loss.grad_fn], set()
        while stack:
            if (node := stack.pop()) is not None and node not in seen:
                seen.add(node)
                stack += [parent for parent, _ in node.next_functions]
                leaf = getattr(node, "variable", None)
                if leaf is not None and id(leaf) not in self._leaves:
                    self._undo.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
                    if isinstance(leaf, nn.Parameter):
                        self._leaves[id(leaf)] = leaf

    def _blame(self, tensors: list[Tensor], in_loss: bool) -> None:
        with private.outside_modes(), private.plain_arithmetic():
            self._mark_nodes()
            birth = self._provenance.blame(tensors)
        if birth is None:
            return
        only_in_gradient = birth.phase == "forward" and not in_loss
        phase: Phase = "backward" if only_in_gradient else birth.phase
        op, layer, line = birth.site[:3] if birth.site else ("", "", None)
        file, number = line or (None, None)
        origin = Origin(phase=phase, op=op, layer=layer, file=file, line=number, reason=birth.reason)
        source = linecache.getline(*line).strip() if line else ""
        raise Found(Trace(origin, birth.gave, source, type(self._sites.modules[layer][-1]).__name__, only_in_gradient))


def _write_back(target: Tensor, old: Tensor) -> None:
    if target.shape == old.shape:
        target.data.copy_(old)
