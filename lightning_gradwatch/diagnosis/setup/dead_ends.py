"""The nodes of a backward pass that get a gradient and pass on only zeros, and why they do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gradwatch.diagnosis.setup.loss_graph import FLAT, behind
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSite, site_of
from lightning_gradwatch.runtime.graph import Unreadable, operator_of, parents_of, saved
from lightning_gradwatch.runtime.private import node_shape
from lightning_gradwatch.runtime.readable import local_part
from lightning_gradwatch.runtime.snapshots.values import is_plain

_WHYS = {
    **dict.fromkeys(("Relu", "Threshold"), "relu"),
    **dict.fromkeys(("Clamp", "ClampMin", "ClampMax", "Hardtanh"), "clamped"),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Sigmoid", "Tanh"), "saturated"),
    **dict.fromkeys(("Mul", "NativeDropout"), "zero_factor"),
    **dict.fromkeys(("MaskedFill", "Where", "Index", "MaskedSelect"), "masked"),
    **dict.fromkeys(FLAT, "flat"),
}
# The name under which each keeps its weights.
_WEIGHTS = {"Addmm": "mat2", "Mm": "mat2"} | dict.fromkeys(
    ("Convolution", "NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm", "NativeGroupNorm"), "weight"
)


class DeadEnd(NamedTuple):
    """A node, with the nodes to which it gives only zeros."""

    why: str
    op: str
    site: NodeSite
    sources: list[Any]


class DeadEnds:
    """Hooks nodes for the length of one step. Each hook waits for the device."""

    def __init__(self, attempt: Callable[..., None]) -> None:
        self._attempt, self._hooks = attempt, ExitStack()
        self._whys: dict[Any, str] = {}
        """For the nodes that got a gradient, and gave zeros to one of their parents."""
        self._fed: set[Any] = set()

    def follow(self, nodes: Sequence[Any]) -> None:
        for node in nodes:
            if node.next_functions:  # the node of a parameter outlasts the step
                self._hooks.callback(node.register_hook(partial(self._attempt, self._see, node)).remove)

    def close(self) -> None:
        self._hooks.close()

    def __iter__(self) -> Iterator[DeadEnd]:
        """Those that are nearest to the loss come first."""
        for node, why in self._whys.items():
            site, starved = site_of(node), [each for each in parents_of(node) if each and each not in self._fed]
            yield DeadEnd(why, site.call.name if site.call else _function_of(node), site, starved)

    def _see(self, node: Any, given: Sequence[Tensor | None], got: Sequence[Tensor | None]) -> None:
        if all(map(_is_zero, got)):
            return
        parents = parents_of(node)
        self._fed.update(parent for parent, gradient in zip(parents, given, strict=False) if not _is_zero(gradient))
        if not self._fed.issuperset(filter(None, parents)):
            self._whys[node] = "unknown"
            with suppress(Unreadable):
                self._whys[node] = _why(node)


def _why(node: Any) -> str:
    operator = operator_of(node)
    if (call := site_of(node).call) and call.name == "ctc_loss":
        return "unalignable"
    if operator in ("Softmax", "LogSoftmax") and node_shape(node)[saved(node, "dim")] == 1:
        return "one_class"
    if operator in ("NllLoss", "NllLoss2D") and (saved(node, "target") == saved(node, "ignore_index")).all():
        return "ignored"
    if operator in _WEIGHTS and (weights := saved(node, _WEIGHTS[operator], None)) is not None and _is_zero(weights):
        return "zero_weights"
    if operator == "Mul" and any(hasattr(behind(parent), "variable") for parent in parents_of(node)):
        return "unknown"  # a gate that is learnt
    return _WHYS.get(operator, "unknown")


def _function_of(node: Any) -> str:
    """``"masked_fill"`` for ``MaskedFillBackward0``."""
    operator = operator_of(node).removeprefix("Native").removeprefix("Cudnn").replace("Addmm", "Linear")
    return "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in operator).lstrip("_")


def _is_zero(tensor: Tensor | None) -> bool:
    return tensor is None or (is_plain(values := local_part(tensor)) and not values.any())
