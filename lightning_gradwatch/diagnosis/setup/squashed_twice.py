"""Probabilities where logits or log-probabilities belong."""

from collections.abc import Iterator
from typing import Any

import torch

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.loss_graph import REARRANGING, LossGraph, behind
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSite, site_of
from lightning_gradwatch.runtime.graph import operator_of, parents_of

# Probabilities are still probabilities after these.
_KEEPING = REARRANGING | {"Clamp", "ClampMin", "ClampMax"}
_LOGARITHMS = ("Log", "Log1P", "Log2", "BinaryCrossEntropy")
_WANTING_LOGITS = {
    "LogSoftmax": "log_softmax",
    "LogSigmoid": "logsigmoid",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
}
_WANTING_LOGARITHMS = {
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
    "CtcLoss": "ctc_loss",
    "CudnnCtcLoss": "ctc_loss",
}
_ROWS = 8


def find_squashing(graph: LossGraph) -> dict[str, Any]:
    """The facts of the first place where it happens, or none."""
    for node in graph.head:
        for operand, taker, wanted in _wants(graph, node):
            if maker := _probabilities(source := behind(operand, _KEEPING)):
                return _facts(site_of(source), maker=maker, taker=taker, wanted=wanted)
    for call, node in graph.calls:
        is_judged = call.name in ("cross_entropy", "kl_div") or (
            call.name == "nll_loss" and not _is_logged(graph, node)
        )
        if is_judged and _sums_to_one(call.operands[0]):
            wanted = "logits" if call.name == "cross_entropy" else "log-probabilities"
            return _facts(site_of(node)._replace(layer=""), maker=None, taker=call.name, wanted=wanted)
    return {}


def _wants(graph: LossGraph, node: Any) -> Iterator[tuple[Any, str, str]]:
    """The operand of the node that must hold no probabilities, the function's name, and what it expects."""
    op, call = operator_of(node), site_of(node).call
    if op in _WANTING_LOGITS:
        yield parents_of(node)[0], call.name if call else _WANTING_LOGITS[op], "logits"
    elif op in _WANTING_LOGARITHMS and not _is_logged(graph, node):  # people also use it to pick a probability
        yield parents_of(node)[0], _WANTING_LOGARITHMS[op], "log-probabilities"
    elif op in ("Mul", "Sub") and call and call.name == "kl_div" and call.operands:
        yield call.operands[0].grad_fn, "kl_div", "log-probabilities"
    elif op == "Logsumexp" and any(operator_of(user) in ("Sub", "Add") for user in graph.head[node]):
        yield parents_of(node)[0], "logsumexp", "logits"
    elif op in _LOGARITHMS:
        inner = behind(parents_of(node)[0], _KEEPING | {"Gather"})
        if operator_of(inner) == "Add" and parents_of(inner)[1] is None:  # an epsilon
            inner = behind(parents_of(inner)[0], _KEEPING | {"Gather"})
        if operator_of(inner) in ("Softmax", "Sigmoid"):
            yield parents_of(inner)[0], f"a second {operator_of(inner).lower()}", "logits"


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


def _facts(site: NodeSite, **facts: Any) -> dict[str, Any]:
    return facts | site.facts() | {"layers": [site.layer] if site.layer else []}


class SquashedTwice(NoteRule):
    kind = "squashed_twice"
    title = "Probabilities squashed twice"
    remedy = "give the loss the raw scores, and apply the softmax or sigmoid only where you predict."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        given = f"The output of a {facts['maker']} goes" if facts["maker"] else "Values that sum to 1 in each row go"
        evidence = f"{given} into {facts['taker']}, which expects {facts['wanted']}."
        if facts["wanted"] == "logits":
            return detected(step, facts, f"{evidence} Scores between 0 and 1 can never make a confident prediction.")
        return detected(step, facts, evidence, "use log_softmax in place of softmax, or take the logarithm first.")
