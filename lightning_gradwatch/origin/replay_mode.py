"""The dispatch mode that every replay runs under. It undoes the replay's writes, and guards its collectives."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.origin.calls import HARMLESS, Call, operator_name
from lightning_gradwatch.origin.evidence import holds_nonfinite
from lightning_gradwatch.origin.provenance import bad_places, dense
from lightning_gradwatch.origin.sites import Site, Sites
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.graph import nodes_behind
from lightning_gradwatch.runtime.nested import find_tensors, map_tensors, tensors_in

_GOING, _DONE, _FAILED = range(3)

SIXTEEN_BITS = (torch.float16, torch.bfloat16)
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor")
# These share the collectives' namespace, and send nothing.
_LOCAL = ("wait_tensor", "_wrap_tensor_autograd")


class NeedsOtherRanks(BaseException):
    """The step called a collective that another rank will not join. The user's own handlers let this pass."""


class Lockstep:
    """Keeps ranks that replay together in step. They meet before each collective, and all leave if they differ.

    Attributes:
        has_broken: Whether the replay was left before its end. It is the same on every rank.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.has_broken = False

    def before_collective(self) -> None:
        self._sync_ranks(_GOING, expected=_GOING)
        if self.has_broken:
            raise NeedsOtherRanks

    def finish(self, failed: bool) -> None:
        self._sync_ranks(_FAILED if failed else _DONE, expected=_DONE)

    def _sync_ranks(self, own: int, expected: int) -> None:
        if not self.has_broken:
            states = self._ranks.gather(torch.tensor([own], device=self._ranks.device))
            self.has_broken = bool((states != expected).any())


class ReplayMode(private.TorchDispatchMode):
    """Keeps a replay's operators from leaving a trace.

    Subclasses say what else happens around an operator.

    Args:
        root: The model.
        lockstep: Keeps the ranks together, if all of them replay. Otherwise a collective raises ``NeedsOtherRanks``.

    Attributes:
        made: For each storage that the replay made, the site that made it or last handed it to foreign code.
    """

    supports_higher_order_operators = True  # each passes as one opaque call

    def __init__(self, root: nn.Module, lockstep: Lockstep | None = None) -> None:
        super().__init__()
        self.made: Any = WeakIdKeyDictionary()
        self.sites = Sites(root, self._note_exposure)
        self._lockstep, self._undo = lockstep, ExitStack()
        self._leaves: dict[int, Tensor] = {id(parameter): parameter for parameter in root.parameters()}
        self._first_node = private.next_node_number()

    @contextmanager
    def active(self, boundary: FrameType) -> Iterator[None]:
        """Whatever the replay writes into tensors that were there before is undone at the end."""
        with self._undo, self.sites.following(boundary), self:
            yield

    def note_batch(self, batch: Any) -> None:
        """Before the step runs on it."""

    def backward(self, loss: Any, gradient: Any = None, retain_graph: Any = None, **kwargs: Any) -> None:
        """Stands in for ``loss.backward``. It frees no graph that was there before the replay."""
        if getattr(loss, "requires_grad", False):
            nodes = list(nodes_behind([loss]))
            self._hide_other_leaves(nodes)
            create_graph = kwargs.get("create_graph", False)
            retains = retain_graph or create_graph or any(map(self.is_the_callers, nodes))
            with self.taking_gradients():
                loss.backward(gradient, bool(retains), create_graph, kwargs.get("inputs"))

    def is_the_callers(self, node: Any) -> bool:
        return private.node_number(node) < self._first_node

    def taking_gradients(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def check_gradients(self) -> None:
        """After the step's own code has had the gradients."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.has_fake_tensors():
            return func(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass takes itself apart into plain operators, which come back here
        if _is_view(func):
            with self:  # under `inference_mode`, `contiguous`, `reshape` and `to` come whole, and they may copy
                result = func.decompose(*args, **kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        if func.namespace == "profiler" or operator_name(func) in _LOCAL:
            return func(*args, **kwargs)
        with private.outside_function_modes():
            site = self.sites.here(func)
            if is_collective := func.namespace in _COLLECTIVES:
                if self._lockstep is None:
                    raise NeedsOtherRanks
                self._lockstep.before_collective()
            # FSDP's writes must stand, and its buffers are still being filled. Its casts of the batch are the model's.
            if is_collective or (site.is_sharding and operator_name(func) != "_to_copy"):
                result = func(*args, **kwargs)
                self.note_exchange(tensors_in([args, kwargs, result]))
                return result
            call = Call.of(func, args, kwargs)
            before = call.as_it_was()
            for target, old in zip(call.targets(), before.targets(), strict=True):
                self._undo_later(target, old)
            return self.around(site, call, before)

    def around(self, site: Site, call: Call, before: Call) -> Any:
        """Make the call. ``before`` has the values that it overwrites."""
        result = call.make()
        for output in () if call.written or call.is_literal else call.outputs(result):
            if call.name in _UNINITIALISED and dense(output) is not None:
                output.zero_()  # what happened to be in that memory is never to blame
            if output.layout is torch.strided and not output.is_nested:
                self.made[output.untyped_storage()] = site
        return result

    def note_exchange(self, tensors: list[Tensor]) -> None:
        """These took part in a collective, or in FSDP's own work."""

    def _hide_other_leaves(self, nodes: list[Any]) -> None:
        """Tensors outside the model get gradients too, and must get their own back. FSDP looks after its own."""
        for leaf in (getattr(node, "variable", None) for node in nodes):
            if leaf is not None and id(leaf) not in self._leaves:
                if self._lockstep is None or not isinstance(leaf, nn.Parameter):
                    self._undo.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
                if isinstance(leaf, nn.Parameter):
                    self._leaves[id(leaf)] = leaf

    def _undo_later(self, target: Tensor, old: Tensor) -> None:
        if target.layout is torch.strided and target.untyped_storage() not in self.made:
            self._undo.callback(_write_back, target, target.data, old)
            whole = target if (base := private.view_base(target)) is None else base
            if not whole.requires_grad:
                self._undo.callback(_leave_graph, whole)

    def _note_exposure(self, tensor: Tensor, site: Site) -> None:
        if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.untyped_storage() in self.made:
            self.made[tensor.untyped_storage()] = site


class NanToNumMode(ReplayMode):
    """Replaces every non-finite value by a harmless one, to learn whether a failure happens without them too."""

    def note_batch(self, batch: Any) -> None:
        with private.outside_modes(), private.outside_function_modes():
            self.replace_nonfinite([tensor for _, tensor in find_tensors(batch, objects=True)])

    def around(self, site: Site, call: Call, before: Call) -> Any:
        self.replace_nonfinite(call.tensors())
        result = super().around(site, call, before)
        self.replace_nonfinite(call.outputs(result))
        return result

    def replace_nonfinite(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if (values := dense(tensor)) is not None and bad_places(values) is not None:
                whole = values.data.as_strided((values.untyped_storage().nbytes() // values.element_size(),), (1,), 0)
                self._undo_later(whole, whole.clone())
                whole.masked_fill_(~whole.isfinite(), HARMLESS)


class NormMode(ReplayMode):
    """Takes the norm of some parameters' gradients after each backward pass, before the step can clip them.

    Attributes:
        norm: The highest so far.
    """

    def __init__(self, root: nn.Module, parameters: Sequence[Tensor]) -> None:
        super().__init__(root)
        self._parameters, self.norm = parameters, 0.0

    def backward(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        super().backward(loss, *args, **kwargs)
        with private.outside_modes(), private.outside_function_modes():
            gradients = [p.grad.to_dense().abs().float() for p in self._parameters if p.grad is not None]
            self.norm = max(self.norm, math.hypot(*(float(gradient.norm()) for gradient in gradients)))


class Float32Mode(ReplayMode):
    """Computes in float32 whatever the step would in 16 bits, to learn whether the dtype is at fault.

    Attributes:
        is_finite: Whether the losses and the gradients have been.
    """

    is_finite = True

    def backward(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        self.is_finite &= not holds_nonfinite(loss)
        super().backward(loss, *args, **kwargs)

    def check_gradients(self) -> None:
        self.is_finite &= not any(holds_nonfinite(leaf.grad) for leaf in self._leaves.values())

    def around(self, site: Site, call: Call, before: Call) -> Any:
        if site.in_derivative and call.name == "_to_copy":  # a 16-bit weight must get a gradient of its own dtype
            return super().around(site, call, before)
        widened = {name: value if name in call.written else _widened(value) for name, value in call.arguments.items()}
        return super().around(site, call._replace(arguments=widened), before)


def _widened(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return torch.float32 if argument in SIXTEEN_BITS else argument
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in SIXTEEN_BITS else tensor, argument)


def _is_view(operator: Any) -> bool:
    if private.is_higher_order(operator) or operator_name(operator) == "lift_fresh":
        return False
    return operator.is_view or torch.Tag.inplace_view in operator.tags


def _write_back(target: Tensor, memory: Tensor, old: Tensor) -> None:
    """Into the memory that it had then. The step may have given it other ``.data`` since, as SAM does."""
    if target.shape == old.shape:
        memory.copy_(old)


def _leave_graph(tensor: Tensor) -> None:
    """Adding a value that has a graph to a tensor, in place, makes that a part of the graph."""
    if tensor.grad_fn is not None:
        tensor.detach_()
