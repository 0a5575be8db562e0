"""Leads from the autograd node that is running back to the forward call whose derivative it computes."""

from bisect import bisect_right
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor

from lightning_gradwatch.model import private
from lightning_gradwatch.model.nested import map_tensors
from lightning_gradwatch.origin.calls import Call
from lightning_gradwatch.origin.sites import Site

# Forward inputs are kept so that a failing derivative can quote them. Beyond this, it takes a second replay.
_MOST_KEPT_BYTES = 2**20
_KEY = "gradwatch"


class Forward(NamedTuple):
    """The forward call behind an autograd node."""

    site: Site
    order: int
    kept: Call | None
    derivative: int = 1
    """Which derivative of that call the node computes."""

    def call(self) -> Call | None:
        """The kept call, unless FSDP has freed one of its inputs since."""
        tensors = [] if self.kept is None else [t for t in self.kept.tensors() if t.numel() and not t.is_sparse]
        return self.kept if all(t.is_nested or t.untyped_storage().nbytes() for t in tensors) else None


class Derivatives:
    """Marks the nodes of a replay.

    Under ``torch.func`` and for tensor subclasses the nodes cannot be reached from the outputs. Those are found by
    their numbers, which rise with each call on one thread.

    Args:
        wanted: The order of a call whose inputs are to be kept however large they are.
    """

    def __init__(self, wanted: int | None) -> None:
        self._wanted, self._thread, self._kept_bytes = wanted, get_ident(), 0
        self._numbers = [private.next_node_number()]
        self._forwards: list[Forward | None] = [None]
        self._unmarked: tuple[list[Tensor], Forward] | None = None

    @staticmethod
    def is_marked(node: Any) -> bool:
        return _KEY in node.metadata

    def note(self, site: Site, order: int, call: Call, outputs: list[Tensor]) -> None:
        if site.in_derivative and (first := self.running()) is not None:
            forward = first._replace(derivative=first.derivative + 1)
        else:
            forward = Forward(site, order, self._kept(order, call))
        self._unmarked = outputs, forward
        if get_ident() == self._thread and (number := private.next_node_number()) > self._numbers[-1]:
            self._numbers.append(number)
            self._forwards.append(forward)

    def mark(self) -> None:
        """Tell the previous call's nodes where it was made. They did not exist yet when we saw it."""
        if self._unmarked is not None:
            (outputs, forward), self._unmarked = self._unmarked, None
            for output in outputs:
                base = private.view_base(output)
                if (node := (output if base is None else base).grad_fn) is not None:
                    node.metadata.setdefault(_KEY, forward)  # type: ignore[attr-defined]

    def running(self) -> Forward | None:
        node: Any = private.current_node()
        if node is None or _KEY in node.metadata:
            return node and node.metadata[_KEY]
        at = bisect_right(self._numbers, private.node_number(node))
        return self._forwards[at] if at < len(self._forwards) else None

    def _kept(self, order: int, call: Call) -> Call | None:
        self._kept_bytes += sum(
            t.numel() * t.element_size() for t in call.tensors() if not t.requires_grad or not t.is_leaf
        )
        if order == self._wanted or self._kept_bytes <= _MOST_KEPT_BYTES:
            return call._replace(arguments=map_tensors(Tensor.detach, call.arguments))
        return None
