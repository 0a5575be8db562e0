"""The places where a forward cuts its autograd graph, and whether what comes out of each goes on into a loss."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.diagnosis.setup.node_sites import NodeSite, NodeSites, site_of
from lightning_gradwatch.history.errors import tolerated
from lightning_gradwatch.origin.sites import is_users, spelling
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.snapshots.values import is_plain

# These turn a tensor into something that cannot be followed.
_LEAVING = frozenset({"item", "tolist", "numpy", "array", "float"})
# These take only the shape, the dtype or the device of some tensor.
_BY_EXAMPLE = ("new_", "_like", "_as")


@dataclass(eq=False)
class Cut:
    """One line at which tensors that need gradients give others that do not.

    Attributes:
        why: ``"operator"``, ``"wrapped"``, ``"no_grad"`` or ``"checkpoint"``.
        sources: The autograd nodes of the tensors that went in, and those of them that are leaves.
        leaves_torch: Whether its results were turned into numbers or arrays.
    """

    why: str
    op: str
    site: NodeSite
    sources: list[Any] = field(default_factory=list)
    leaves_torch: bool = False


class GraphCuts(TorchFunctionMode):
    """Follows the torch functions of one step.

    Attributes:
        first_uses: By its ``id``, where each parameter was first used.
    """

    def __init__(self, sites: NodeSites, attempt: Callable[..., None]) -> None:
        super().__init__()
        self.first_uses: dict[int, NodeSite] = {}
        self._sites, self._attempt = sites, torch.compiler.disable(attempt)
        self._cuts: dict[tuple[Any, ...], Cut] = {}
        self._after_cuts = WeakIdKeyDictionary()
        """For a tensor, the cuts that its values have passed."""
        self._makers = WeakIdKeyDictionary()
        """For a storage, the autograd node that filled it."""
        self._nodes: dict[Any, frozenset[Cut]] = {}
        self._switched_off = NodeSite()

    def feeding(self, nodes: set[Any]) -> list[Cut]:
        """The cuts whose results went into these nodes, and then those whose results may have."""
        leaves = (self._after_cuts.get(node.variable, ()) for node in nodes if hasattr(node, "variable"))
        reached = set[Cut]().union(*leaves, *(self._nodes[node] for node in nodes & self._nodes.keys()))
        cuts = self._cuts.values()
        return [cut for cut in cuts if cut in reached] + [cut for cut in reversed(cuts) if cut.leaves_torch]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not (torch.compiler.is_compiling() or private.in_function_transform()):
            modes = torch.is_grad_enabled(), private.gradients_wanted()
            self._attempt(self._see, func, (args, kwargs), result, *modes)
        return result

    def _see(self, func: Any, arguments: Any, result: Any, is_enabled: bool, is_wanted: bool) -> None:
        name = getattr(func, "__name__", "")
        op = spelling(func.__self__.__name__ if name == "__get__" else name)
        if op == "set_grad_enabled":
            if not is_enabled and _is_called_by_user():
                self._switched_off = self._sites.here()
            return
        inputs, outputs = tensors_in(arguments), tensors_in(result)
        if op.startswith(_BY_EXAMPLE) or op.endswith(_BY_EXAMPLE) or op == "to":
            inputs = inputs[: not op.startswith("new_") and not op.endswith("_like")]
        if not (outputs or op in _LEAVING) or op == "grad":
            return
        passed = frozenset[Cut]().union(*map(self._cuts_before, inputs))
        live = [tensor for tensor in inputs if tensor.requires_grad]
        if is_enabled and any(_node_of(each) or any(each is tensor for tensor in live) for each in outputs):
            self._note_uses(live, outputs)
        elif live and _is_called_by_user() and (cut := self._cut(op, is_enabled, is_wanted)):
            cut.sources += [_node_of(tensor) or tensor for tensor in live]
            passed |= {cut}
        if passed and not outputs and _is_called_by_user():
            for cut in passed:
                cut.leaves_torch |= op in ("numpy", "array") or bool(live)
        for tensor in outputs if passed else ():
            self._after_cuts[tensor] = self._nodes[_node_of(tensor)] = passed

    def _cuts_before(self, tensor: Tensor) -> frozenset[Cut]:
        """``Variable(tensor)`` calls no torch function. It shows as a leaf in the memory of a result."""
        is_new_leaf = tensor not in self._after_cuts and _node_of(tensor) is None and is_plain(tensor)
        if is_new_leaf and (node := self._makers.get(tensor.untyped_storage())) is not None:
            site = site_of(node)
            cut = self._cuts.setdefault(("wrapped", site.line), Cut("wrapped", "", site))
            cut.sources.append(node)
            self._after_cuts[tensor] = frozenset({cut})
        return self._after_cuts.get(tensor, frozenset())

    def _note_uses(self, live: list[Tensor], outputs: list[Tensor]) -> None:
        for tensor in live:
            if _node_of(tensor) is None and id(tensor) not in self.first_uses:
                self.first_uses[id(tensor)] = self._sites.here()
        for tensor in outputs:
            if is_plain(tensor) and private.view_base(tensor) is None and tensor.grad_fn is not None:
                self._makers[tensor.untyped_storage()] = tensor.grad_fn

    def _cut(self, op: str, is_enabled: bool, is_wanted: bool) -> Cut | None:
        if is_enabled:
            why, site = "operator", self._sites.here()
        elif not is_wanted:
            why, op, site = "no_grad", "", self._switched_off
        elif (frame := _checkpoint_without_gradients()) is not None:
            why, op, site = "checkpoint", "", self._sites.here(frame)
        else:  # inside an `autograd.Function`, which has a backward of its own
            return None
        return self._cuts.setdefault((why, op, site.line), Cut(why, op, site))


def _node_of(tensor: Tensor) -> Any:
    with tolerated(RuntimeError):  # a view that was made under `no_grad`, and whose base has changed since
        return tensor.grad_fn
    return None


def _callers() -> Iterator[FrameType]:
    """The frames outside the torch function that is being followed."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    next(frame for frame in frames if frame.f_code is GraphCuts.__torch_function__.__code__)
    return frames


def _is_called_by_user() -> bool:
    """Our own hooks detach what they measure, and so does ``self.log``."""
    return is_users(next(f for f in _callers() if f.f_globals.get("__name__", "").partition(".")[0] != "torch"))


def _checkpoint_without_gradients() -> FrameType | None:
    """The frame of a reentrant checkpoint none of whose inputs needs a gradient. Its outputs then need none."""
    frame = next(filter(private.is_reentrant_checkpoint, _callers()), None)
    arguments = frame.f_locals["args"] if frame else ()
    return None if any(isinstance(each, Tensor) and each.requires_grad for each in arguments) else frame
