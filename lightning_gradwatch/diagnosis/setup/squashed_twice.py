"""Probabilities where logits or log-probabilities belong."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.loss_graph import REARRANGING, LossGraph, behind
from lightning_gradwatch.diagnosis.setup.losses import BY_OPERATOR, CLASSES, DISTRIBUTIONS, LOGITS, LOSSES
from lightning_gradwatch.diagnosis.setup.node_sites import site_of
from lightning_gradwatch.runtime.graph import operator_of, parents_of

# Probabilities are still probabilities after these.
_KEEPING = REARRANGING | {"Clamp", "ClampMin", "ClampMax"}
_LOGARITHMS = ("Log", "Log1P", "Log2", "BinaryCrossEntropy")
_ROWS = 8


def find_squashing(graph: LossGraph) -> dict[str, Any]:
    """The facts of the first place where it happens, or none."""
    for operand, taker, wanted in expectations(graph):
        if maker := _probabilities(source := behind(operand, _KEEPING)):
            return {"maker": maker, "taker": taker, "wanted": wanted} | site_of(source).facts_with_layer()
    for call, node in graph.calls:
        expects, picks = LOSSES[call.name], call.name == "nll_loss" and _is_logged(graph, node)
        if expects.targets in (CLASSES, DISTRIBUTIONS) and not picks and _sums_to_one(call.operands[0]):
            return {"maker": None, "taker": call.name, "wanted": expects.scores} | site_of(node).facts()
    return {}


def expectations(graph: LossGraph) -> Iterator[tuple[Any, str, str]]:
    """Each node that must give logits or log-probabilities, with the function that takes it and what that expects."""
    for node in graph.head:
        yield from _wants(graph, node)


def _wants(graph: LossGraph, node: Any) -> Iterator[tuple[Any, str, str]]:
    op, call = operator_of(node), site_of(node).call
    if name := BY_OPERATOR.get(op):
        if LOSSES[name].scores == LOGITS:
            yield parents_of(node)[0], call.name if call else name, LOGITS
        elif not _is_logged(graph, node):  # people also use it to pick a probability
            yield parents_of(node)[0], name, LOSSES[name].scores
    elif op in ("Mul", "Sub") and call and call.name == "kl_div" and call.operands:
        yield call.operands[0].grad_fn, call.name, LOSSES[call.name].scores
    elif op == "Logsumexp" and any(operator_of(user) in ("Sub", "Add") for user in graph.head[node]):
        yield parents_of(node)[0], "logsumexp", LOGITS
    elif op in _LOGARITHMS:
        inner = behind(parents_of(node)[0], _KEEPING | {"Gather"})
        if operator_of(inner) == "Add" and parents_of(inner)[1] is None:  # an epsilon
            inner = behind(parents_of(inner)[0], _KEEPING | {"Gather"})
        if operator_of(inner) in ("Softmax", "Sigmoid"):
            yield parents_of(inner)[0], operator_of(inner).lower(), LOGITS


def _probabilities(node: Any) -> str | None:
    """The function that makes the node's result a probability, if one does."""
    op = operator_of(node)
    if op in ("Softmax", "Sigmoid"):
        return op.lower()
    if op == "Exp" and operator_of(behind(parents_of(node)[0])) == "LogSoftmax":
        return "softmax"
    if op == "Div" and len(parents_of(node)) == 2:
        top, bottom = map(behind, parents_of(node))
        if (
            operator_of(top) == "Exp"
            and operator_of(bottom) == "Sum"
            and operator_of(behind(parents_of(bottom)[0])) == "Exp"
        ):
            return "softmax"
    return None


def _is_logged(graph: LossGraph, node: Any) -> bool:
    return any(operator_of(later) in _LOGARITHMS for later in graph.after(node))


def _sums_to_one(scores: Any) -> bool:
    """This sees into compiled code, and through any spelling. It takes one read."""
    if type(scores) is not torch.Tensor or scores.ndim < 2 or scores.shape[1] < 2 or scores.numel() < _ROWS:
        return False
    rows = scores.detach()[:_ROWS]
    tolerance = max(4 * torch.finfo(rows.dtype).eps, 1e-4)
    sums_to_one = ((rows.sum(1, dtype=torch.float32) - 1).abs() <= tolerance).all()
    return bool(sums_to_one & (rows.amin() >= 0) & (rows.amax() > rows.amin()))  # a layer may start at a constant


class SquashedTwice(NoteRule):
    kind = "squashed_twice"
    title = "Probabilities squashed twice"
    remedy = "give the loss the raw scores, and apply the softmax or sigmoid only where you predict."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        given = f"The output of a {facts['maker']} goes" if facts["maker"] else "Values that sum to 1 in each row go"
        taker = f"a second {facts['taker']}" if facts["taker"] == facts["maker"] else facts["taker"]
        evidence = f"{given} into {taker}, which expects {facts['wanted']}."
        if facts["wanted"] == LOGITS:
            return detected(step, facts, f"{evidence} Scores between 0 and 1 can never make a confident prediction.")
        return detected(step, facts, evidence, "use log_softmax in place of softmax, or take the logarithm first.")
