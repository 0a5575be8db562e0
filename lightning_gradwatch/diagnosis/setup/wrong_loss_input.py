"""Scores or targets that are not what the loss function expects."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup import losses
from lightning_gradwatch.diagnosis.setup.check import excerpt
from lightning_gradwatch.diagnosis.setup.loss_graph import REARRANGING, LossGraph, behind, since_the_last_layers
from lightning_gradwatch.diagnosis.setup.node_sites import LossCall, site_of
from lightning_gradwatch.diagnosis.setup.squashed_twice import expectations
from lightning_gradwatch.runtime.graph import operator_of, parents_of

Facts = dict[str, Any]

_VALUES, _ROWS = 4096, 8
# The logarithm of a probability with an epsilon is a little above 0.
_POSITIVE = 0.01
# The logsumexp of log-probabilities is within 0.02 of 0, also in bfloat16.
_NORMALISED = 0.05
_TAKING_LOGARITHMS = frozenset({"LogSoftmax", "LogSigmoid", "Log", "Log1P", "Logsumexp", "Logaddexp", "Softplus"})
_ADDING_UP = REARRANGING | {"Mean", "Sum", "Add", "Mul", "Div", "Dot", "Where", "MaskedFill", "Stack", "Cat"}
# Interpolating a mask overshoots by up to 0.2.
_OVERSHOOT = 0.3
_RANGES = {"Relu": (0, math.inf), "Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
# The squared error that no output in its range can avoid, over the variance of the targets. Pixels with noise of 0.3
# give 0.13 under a sigmoid, and standardised pixels 0.45.
_OUT_OF_REACH = 0.25
# The share of the samples that are too short for their labels.
_TOO_SHORT = 0.5


def find_wrong_input(graph: LossGraph) -> Facts:
    """The facts of the first place where it happens, or none."""
    for operand, taker, wanted in expectations(graph):
        source = behind(operand)
        if wanted == losses.LOGITS and operator_of(source) == "Relu" and source not in graph.hidden:
            return {"how": "relu", "taker": taker} | site_of(source).facts_with_layer()
    for call, node in graph.calls:
        scores, targets = call.operands
        if type(scores) is torch.Tensor and type(targets) is torch.Tensor and scores.numel() and targets.numel():
            expects = losses.LOSSES[call.name]
            of_scores = () if _picks_scores(graph, call, node) else _of_scores(graph, call, expects)
            for facts in (*of_scores, *_OF_TARGETS[expects.targets](call)):
                return {"taker": call.name} | site_of(node).facts() | facts
    return {}


def _picks_scores(graph: LossGraph, call: LossCall, node: Any) -> bool:
    """Whether ``nll_loss`` only picks each sample's score, which is then compared with something else."""
    if call.name != "nll_loss" or call.settings["reduction"] != "none":
        return False
    return any(operator_of(later) not in _ADDING_UP for later in graph.after(node) if site_of(later).call is not call)


def _of_scores(graph: LossGraph, call: LossCall, expects: losses.Expects) -> Iterator[Facts]:
    scores = call.operands[0]
    if expects.scores != losses.LOG_PROBABILITIES or not scores.requires_grad:
        return
    source = behind(scores.grad_fn)
    if operator_of(source) == "LogSoftmax":
        yield from _on_another_axis(scores, expects.class_axis, site_of(source).facts())
    elif not _is_normalised_elsewhere(graph, source) and (largest := float(scores.amax())) > _POSITIVE:
        yield {"how": "raw", "largest": largest}


def _is_normalised_elsewhere(graph: LossGraph, source: Any) -> bool:
    """Priors are added to log-probabilities on purpose, and a picked score may get its ``logsumexp`` later."""
    others = [node for node in graph.head if source in map(behind, parents_of(node))]
    later = [each for node in others for each in (node, *graph.after(node))]
    return any(operator_of(node) in _TAKING_LOGARITHMS for node in (*since_the_last_layers(source), *later))


def _on_another_axis(scores: Tensor, class_axis: int | None, site: Facts) -> Iterator[Facts]:
    if class_axis is not None and scores.ndim > 1:
        is_normalised = [
            size > 1 and bool(scores.logsumexp(axis).abs().amax() < _NORMALISED)
            for axis, size in enumerate(scores.shape)
        ]
        if any(is_normalised) and not is_normalised[class_axis] and scores.shape[class_axis] > 1:
            axes = {"axis": is_normalised.index(True), "class_axis": class_axis % scores.ndim}
            yield {"how": "axis", "shape": list(scores.shape)} | axes | site


def _as_probabilities(call: LossCall) -> Iterator[Facts]:
    if _counts_every_target(call):
        lowest, highest = map(float, call.operands[1].float().aminmax())
        if lowest < -_OVERSHOOT or highest > 1 + _OVERSHOOT:
            yield {"how": "targets", "lowest": lowest, "highest": highest}


def _as_distributions(call: LossCall) -> Iterator[Facts]:
    if call.settings["log_target"] and (largest := float(call.operands[1].amax())) > _POSITIVE:
        yield {"how": "log_target", "largest": largest}


def _as_label_sequences(call: LossCall) -> Iterator[Facts]:
    frames, lengths = (torch.as_tensor(call.settings[name]).cpu() for name in ("input_lengths", "target_lengths"))
    if (share := float((frames < lengths).float().mean())) >= _TOO_SHORT:
        yield {"how": "short", "share": share}
    labels = call.operands[1].cpu()
    if labels.ndim == 2:  # and so padded
        labels = labels[torch.arange(labels.shape[1], device="cpu") < lengths[:, None]]
    if count := int((labels.flatten()[: int(lengths.sum())] == call.settings["blank"]).sum()):
        yield {"how": "blank", "blank": call.settings["blank"], "count": count}


def _as_any_values(call: LossCall) -> Iterator[Facts]:
    source = behind(call.operands[0].grad_fn, REARRANGING)
    if operator_of(source) in _RANGES and _counts_every_target(call) and not call.operands[1].requires_grad:
        low, high = _RANGES[operator_of(source)]
        targets = excerpt(call.operands[1], _VALUES)
        unavoidable = (targets - targets.clamp(low, high)).square().mean()
        if len(targets) >= _ROWS and unavoidable > _OUT_OF_REACH * targets.var() > 0:
            lowest, highest = map(float, targets.aminmax())
            facts = {"how": "range", "maker": operator_of(source).lower(), "lowest": lowest, "highest": highest}
            yield facts | site_of(source).facts_with_layer()


def _counts_every_target(call: LossCall) -> bool:
    """Otherwise a placeholder, such as -1 for a missing label, may be masked out."""
    return call.settings["reduction"] != "none" and call.settings.get("weight") is None


_OF_TARGETS: dict[str, Callable[[LossCall], Iterator[Facts]]] = {
    losses.CLASSES: lambda call: iter(()),  # torch checks them itself
    losses.PROBABILITIES: _as_probabilities,
    losses.DISTRIBUTIONS: _as_distributions,
    losses.LABEL_SEQUENCES: _as_label_sequences,
    losses.ANY_VALUES: _as_any_values,
}
# The evidence and the remedy.
_WORDS = {
    "relu": (
        "The output of a ReLU goes into {taker}, which expects logits of either sign. A class whose score is below "
        "zero gets no gradient, and can stay dead.",
        "remove the ReLU after the last layer.",
    ),
    "raw": (
        "{taker} expects log-probabilities, which are never positive, and gets scores of up to {largest:.3g}.",
        "apply log_softmax over the classes to the scores first.",
    ),
    "axis": (
        "{taker} gets log-probabilities of shape {shape}. They are normalised along axis {axis}, but its classes are "
        "on axis {class_axis}.",
        "give log_softmax the axis of the classes as its dim.",
    ),
    "targets": (
        "{taker} expects targets from 0 to 1, and gets some from {lowest:.3g} to {highest:.3g}.",
        "map the targets to 0 and 1.",
    ),
    "log_target": (
        "With log_target=True, {taker} expects log-probabilities as targets, which are never positive. It gets some "
        "of up to {largest:.3g}.",
        "make the targets with log_softmax.",
    ),
    "short": (
        "In {share:.0%} of the samples, {taker} gets fewer frames than labels. No alignment exists for those, so they "
        "teach nothing.",
        "give it more frames than labels, by downsampling the input less.",
    ),
    "blank": (
        "{taker} keeps class {blank} for its blank, and finds that class {count:,} times among the labels.",
        "give the blank a class of its own, which no label uses.",
    ),
    "range": (
        "The output of a {maker} goes into {taker}, with targets from {lowest:.3g} to {highest:.3g}. "
        "It cannot reach them.",
        "remove the {maker} after the last layer.",
    ),
}


class WrongLossInput(NoteRule):
    kind = "wrong_loss_input"
    title = "The wrong input to a loss"
    follows_from = ("squashed_twice",)

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        return detected(step, facts, *(words.format_map(facts) for words in _WORDS[facts["how"]]))
