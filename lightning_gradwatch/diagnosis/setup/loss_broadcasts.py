"""A loss whose operands broadcast by mistake, as an output of shape (N, 1) does against a target of shape (N,)."""

import math
from collections.abc import Sequence
from typing import Any

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph, upstream
from lightning_gradwatch.diagnosis.setup.node_sites import site_of
from lightning_gradwatch.runtime.graph import Unreadable, operator_of, parents_of, saved
from lightning_gradwatch.runtime.private import node_shape

Shape = tuple[int, ...]

_PAIRING = frozenset({"Sub", "Rsub", "Add", "Mul", "Div", "MseLoss", "SmoothL1Loss", "HuberLoss"})
# What lies between an error and its mean. A softmax or a sigmoid there shows that the table is meant.
_OF_AN_ERROR = _PAIRING | (
    {"Pow", "Abs", "Neg", "Sqrt", "Log", "Log1P", "Cosh", "Clamp", "ClampMin", "Relu", "Where", "Maximum", "Minimum"}
    | {"Mean", "Sum", "Nansum", "LinalgVectorNorm", "Norm", "View", "UnsafeView", "Squeeze", "ToCopy", "Clone", "Stack"}
    | {"Softplus"}
)
_FEWEST_SAMPLES = 3


def find_broadcast(graph: LossGraph, batch: Sequence[Shape]) -> dict[str, Any]:
    """The facts of the first place where one output for each sample meets a constant for each sample, or none.

    Args:
        batch: The shapes of the batch's tensors.
    """
    counts = {count for shape in batch for count in (shape[0], math.prod(shape)) if count >= _FEWEST_SAMPLES}
    found: list[dict[str, Any]] = []
    for node in graph.head:
        if operator_of(node) not in _PAIRING:
            continue
        sides = [edge for edge in node.next_functions if edge[0] is not None]
        for parent, index in sides:
            table = node_shape(node)
            if operator_of(parent) == "Expand":  # as torch's own losses do
                table, (parent, index) = node_shape(parent), parent.next_functions[0]
            if (count := _squared(own := node_shape(parent, index), table)) not in counts:
                continue
            if len(sides) > 1 and all(_is_narrow(edge, table) for edge in sides):
                return {}  # outputs are compared with each other, so this is a loss over pairs
            is_in_batch = table in batch and math.prod(own) not in map(math.prod, batch)
            if len(sides) == 1 and not (is_in_batch or _is_meant(graph, node, parent, own, table)):
                found.append({"output": list(own), "table": list(table), "count": count} | site_of(node).facts())
    return min(found, key=lambda facts: facts.get("line", 0), default={})


def _squared(own: Shape, table: Shape) -> int | None:
    """The number of samples, if the table has their axis twice and the output has it once."""
    own = (1,) * (len(table) - len(own)) + own
    axes = [(short, full) for short, full in zip(own, table, strict=False) if full > 1]
    if len(own) != len(table) or len(axes) < 2 or [full for _, full in axes] == [axes[0][1]] * 3:
        return None
    count = axes[0][1]
    is_doubled = sorted(axes[:2]) == [(1, count), (count, count)]
    return count if is_doubled and all(short == full for short, full in axes[2:]) else None


def _is_narrow(edge: tuple[Any, int], table: Shape) -> bool:
    node, index = edge[0].next_functions[0] if operator_of(edge[0]) == "Expand" else edge
    return _squared(node_shape(node, index), table) is not None


def _is_meant(graph: LossGraph, node: Any, parent: Any, own: Shape, table: Shape) -> bool:
    call = site_of(node).call
    if call and call.operands:
        return call.operands[0].shape == call.operands[1].shape
    if operator_of(parent) == "Unsqueeze" and len(table) == 2:  # `scores[:, None]` is how a table of pairs is asked for
        return True
    later = list(graph.after(node))
    if any(operator_of(each) not in _OF_AN_ERROR for each in later):
        return True
    if any(_has_own_table(each, table) for each in (node, *later)):
        return True
    leaves = [each.variable for each in upstream(parent) if hasattr(each, "variable")]
    return all(leaf.numel() == math.prod(own) > 1 for leaf in leaves)  # a vector of parameters, and no output


def _has_own_table(node: Any, table: Shape) -> bool:
    """Whether the node weighs the pairs with a constant of their full shape."""
    if operator_of(node) != "Mul" or None not in (parents := parents_of(node)):
        return False
    try:
        constant = saved(node, "self" if parents[0] is None else "other", default=None)
    except Unreadable:
        return False
    return getattr(constant, "shape", None) == table


class LossBroadcasts(NoteRule):
    kind = "loss_broadcasts"
    title = "A loss that broadcasts"
    remedy = "give both sides the same shape, with squeeze or unsqueeze."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        evidence = (
            f"An output of shape {facts['output']} meets a target or weight of another shape, and the result has the "
            f"shape {facts['table']}. So each of the {facts['count']} samples is paired with every sample's target, "
            "and not only with its own."
        )
        return detected(step, facts, evidence)
