"""A loss's autograd graph, read without computing anything."""

import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from torch import Tensor

from lightning_gradwatch.diagnosis.setup.node_sites import LossCall, site_of
from lightning_gradwatch.runtime.graph import nodes_behind, operator_of, parents_of

# These leave the values as they are, and at most choose among them.
REARRANGING = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Permute", "Transpose", "T", "Expand", "Alias"}
    | {"Clone", "ToCopy", "Select", "Slice", "Index", "IndexSelect", "MaskedSelect", "Unbind", "Split", "AsStrided"}
    | {"SplitWithSizes", "BackwardHookFunction"}
)
# Their derivative is zero everywhere.
FLAT = ("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn")
_LAYERS = re.compile("Addmm|^Mm$|Bmm|Baddbmm|^Mv$|Linear|Conv|Embedding|(Layer|Batch|Group|Rms)Norm|Rnn|Attention")


def behind(node: Any, passing: Collection[str] = REARRANGING) -> Any:
    """The first node on the way back that does more than pass its operand on."""
    while operator_of(node) in passing:
        node = parents_of(node)[0]
    return node


def upstream(*nodes: Any, stopping: Collection[str] = ()) -> set[Any]:
    """The nodes and all that they depend on, without looking behind the operators of ``stopping``."""
    stack, seen = list(nodes), set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [] if operator_of(node) in stopping else parents_of(node)
    return seen


def since_the_last_layers(node: Any) -> set[Any]:
    """The node and all that it depends on, without the model's last layers and what lies behind them."""
    stack, seen = [node], set()
    while stack:
        if (node := stack.pop()) is not None and node not in seen and not _LAYERS.search(operator_of(node)):
            seen.add(node)
            stack += parents_of(node)
    return seen


class LossGraph:
    """The autograd graph of one loss.

    Each part is worked out when it is first asked for.

    Attributes:
        is_first: Whether the loss is of the first batch, whose nodes know where they were made.
    """

    def __init__(self, loss: Tensor, is_first: bool) -> None:
        self.loss, self.is_first = loss, is_first

    @cached_property
    def nodes(self) -> list[Any]:
        return list(nodes_behind([self.loss]))

    @cached_property
    def leaves(self) -> dict[int, Tensor]:
        return {id(node.variable): node.variable for node in self.nodes if hasattr(node, "variable")}

    @cached_property
    def head(self) -> dict[Any, list[Any]]:
        """The nodes between the model's last layers and the loss, each with those that use its result."""
        users: dict[Any, list[Any]] = {self.loss.grad_fn: []} if self.loss.grad_fn else {}
        stack = list(users)
        while stack:
            node = stack.pop()
            for parent in filter(None, parents_of(node)):
                if not _LAYERS.search(operator_of(parent)):
                    stack += [] if parent in users else [parent]
                    users.setdefault(parent, []).append(node)
        return users

    @cached_property
    def hidden(self) -> set[Any]:
        """The nodes that lead into a layer. One of the head may be among them, if a loss reads inner features."""
        return upstream(*(parent for node in self.head for parent in parents_of(node) if parent not in self.head))

    @cached_property
    def calls(self) -> list[tuple[LossCall, Any]]:
        """The calls of torch's loss functions that the loss depends on, each with a node that it made."""
        found = {id(call): (call, node) for node in self.head if (call := site_of(node).call) and call.operands}
        return list(found.values())

    @property
    def is_compiled(self) -> bool:
        """Whether compiled or scripted code hides the end of the model."""
        return any(operator_of(node) in ("CompiledFunction", "DifferentiableGraph") for node in self.head)

    def after(self, node: Any) -> Iterator[Any]:
        """The nodes between one of the head and the loss."""
        stack, seen = [node], set()
        while stack:
            for user in self.head[stack.pop()]:
                if user not in seen:
                    seen.add(user)
                    stack.append(user)
                    yield user
