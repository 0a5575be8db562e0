"""A sequence model that can read its label, or whose labels are shifted too far.

It takes two signs: labels that equal the input shifted by some amount, and a prediction that depends on that position.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.influence import (
    Influence,
    ModelInput,
    Vertex,
    downstream,
    mask_at,
    sizes_along,
)
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.diagnosis.setup.node_sites import site_of
from lightning_gradwatch.runtime.graph import Unreadable, operator_of, parents_of, saved

_LONGEST_SHIFT = 3
# The share of the labels that must equal the input. A masked model's is 0.1 to 0.9.
_EQUAL, _FEWEST_LABELS = 0.98, 8
# A position is read if its gradient is this share of the usual earlier position's, and of the largest. A mask leaves
# exactly 0, but an FFT or a scan leaves rounding errors.
_OF_EARLIER, _OF_LARGEST = 0.05, 1e-5


class _Prediction(NamedTuple):
    """The scores that a loss gets, and their labels, which have the same shape without ``axis``.

    A number that is regressed on has no such axis.
    """

    scores: Vertex
    labels: Tensor
    axis: int | None
    node: Any


class _Alignment(NamedTuple):
    """How the labels lie against an input: the label at ``position`` is the input at ``position + shift``."""

    model_input: ModelInput
    time_axis: int
    shift: int
    position: int
    chosen: Tensor
    """A mask of the labels at that position."""


def find_leak(graph: LossGraph, influence: Influence) -> dict[str, Any]:
    """The facts of a leak, or none."""
    too_far, is_right = {}, False
    for prediction, fit in _alignments(graph, influence):
        chosen = fit.chosen if prediction.axis is None else fit.chosen.unsqueeze(prediction.axis)
        read = _positions_read(influence, prediction.scores, chosen, fit, prediction.axis)
        at, label, is_tokens = fit.position, fit.position + fit.shift, prediction.axis is not None
        facts = {"position": at, "shift": fit.shift}
        if fit.shift and label in read:
            is_unmasked = max(read) > label
            site = {} if is_unmasked else site_of(prediction.node).facts()
            return facts | site | {"how": "future", "layers": _first_reader(graph, influence, fit)}
        if is_tokens and not fit.shift and {at - 2, at} <= read and max(read) <= at + 1:  # an autoencoder reads on
            return facts | site_of(prediction.node).facts() | {"how": "unshifted"}
        if is_tokens and fit.shift > 1 and max(read, default=-1) == at:
            too_far = facts | site_of(prediction.node).facts() | {"how": "too far"}
        is_right |= fit.shift == 1
    return {} if is_right else too_far  # further heads may predict further tokens


def _alignments(graph: LossGraph, influence: Influence) -> Iterator[tuple[_Prediction, _Alignment]]:
    """With the last input that fits: where a decoder is given the same text, the encoder may read all of it."""
    nodes = set(graph.nodes)
    inputs = [model_input for model_input in reversed(influence.inputs) if model_input.vertex.node in nodes]
    for prediction in _predictions(graph):
        for fit in next(filter(None, (_align(prediction, model_input) for model_input in inputs)), []):
            yield prediction, fit


def _predictions(graph: LossGraph) -> Iterator[_Prediction]:
    for call, node in graph.calls:
        scores, labels = call.operands
        if not scores.requires_grad or scores.ndim < 2 or call.name == "ctc_loss":
            continue
        if call.name in ("cross_entropy", "nll_loss"):
            yield _Prediction(Vertex.of(scores), labels.argmax(1) if labels.is_floating_point() else labels, 1, node)
        elif labels.shape == scores.shape:
            yield _Prediction(Vertex.of(scores), labels.detach(), None, node)
    for node in graph.head:
        if operator_of(node) == "Gather" and operator_of(source := parents_of(node)[0]) == "LogSoftmax":
            try:
                index = saved(node, "index")
            except Unreadable:
                continue
            scores_at = Vertex.made_by(source, index.device)
            if index.shape == (*scores_at.shape[:-1], 1):
                yield _Prediction(scores_at, index[..., 0], index.ndim - 1, node)


def _align(prediction: _Prediction, model_input: ModelInput) -> list[_Alignment]:
    """Nothing unless exactly one shift fits. Labels that are not shifted do not show which axis is time."""
    data, labels, is_tokens = model_input.data, prediction.labels, prediction.axis is not None
    if data.ndim not in (2, 2 if is_tokens else 3) or data.is_floating_point() == is_tokens:
        return []
    data, shifts, fits = data.reshape(*data.shape[:2], -1), [], []
    for time_axis in (1, 0):
        given = data.movedim(time_axis, 1)
        rows, length, width = given.shape
        count, rest = divmod(labels.numel(), rows * width)
        if rest or abs(count - length) > _LONGEST_SHIFT:
            continue
        shape = (rows, count, width) if time_axis else (count, rows, width)
        wanted = labels.reshape(shape).movedim(time_axis, 1).to(given.device)
        counts = wanted[..., 0] >= 0 if is_tokens else wanted.isfinite().all(2)
        for shift in range(min(_LONGEST_SHIFT + 1, length)):
            end = min(count, length - shift)
            is_equal = (wanted[:, :end] == given[:, shift : shift + end]).all(2)[counts[:, :end]]
            if len(is_equal) >= _FEWEST_LABELS and is_equal.float().mean() >= _EQUAL:
                shifts.append(shift)
                if choice := _choose_labels(time_axis, wanted[:, :end], counts[:, :end], shape):
                    fits.append(_Alignment(model_input, time_axis, shift, choice[0], choice[1].view(labels.shape)))
    return [] if len(shifts) > 1 and any(shifts) else fits


def _choose_labels(time_axis: int, wanted: Tensor, counts: Tensor, shape: tuple[int, ...]) -> tuple[int, Tensor] | None:
    """A position near the middle, and a mask of the labels there that count."""
    # Padding repeats itself, and may be masked. So the position must have a real token two further on.
    is_real = counts[:, :-2] & counts[:, 2:] & (wanted[:, 1:-1] != wanted[:, 2:]).any(2)
    totals = is_real.sum(0).tolist()
    places = [at for at in range(2, len(totals)) if totals[at]]
    if not places:
        return None
    position = max(places, key=lambda at: (min(totals[at], math.ceil(len(counts) / 2)), -abs(at - len(totals) // 2)))
    chosen = torch.zeros(shape, dtype=torch.bool, device=is_real.device)
    chosen.movedim(time_axis, 1)[:, position] = is_real[:, position, None]
    return position, chosen


def _positions_read(influence: Influence, of: Vertex, chosen: Tensor, fit: _Alignment, along: int | None) -> set[int]:
    if (gradient := influence.gradient(of, chosen, fit.model_input.vertex, along)) is None:
        return set()
    sizes = sizes_along(gradient, fit.time_axis)
    bound = max(_OF_EARLIER * sizes[: fit.position].mean(), _OF_LARGEST * sizes.max())
    return set((sizes > bound).nonzero()[:, 0].tolist())


def _first_reader(graph: LossGraph, influence: Influence, fit: _Alignment) -> list[str]:
    """The first module whose output at the position depends on the label's."""
    reached, start = downstream(fit.model_input.vertex.node, graph.nodes), fit.model_input.vertex.shape[:2]
    outputs = [o for o in influence.outputs if o.vertex.node in reached and o.vertex.shape[:2] == start and o.name]

    def reads(vertex: Vertex) -> bool:
        chosen = mask_at(vertex.shape, fit.time_axis, fit.position)
        return fit.position + fit.shift in _positions_read(influence, vertex, chosen, fit, len(vertex.shape) - 1)

    first = bisect_left(outputs, True, key=lambda output: reads(output.vertex))
    return [output.name for output in outputs[first : first + 1]]


class TargetLeak(NoteRule):
    kind = "target_leak"
    title = "Labels that leak or are misplaced"
    remedy = "shift the labels by exactly one. A Hugging Face model that is given `labels` shifts them itself."
    follows_from = ("samples_mixed",)

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        at, shift = facts["position"], facts["shift"]
        if facts["how"] == "future":
            evidence = (
                f"The label at position {at} is the input at position {at + shift}, and the prediction depends on that "
                "input. So the model can read its answer, which it will not have when it generates."
            )
            return detected(step, facts, evidence, "mask or pad it causally, so that no position sees a later one.")
        if facts["how"] == "unshifted":
            evidence = "The model is causal, but each label is a token that it has just read. So it learns to copy."
            return detected(step, facts, evidence)
        evidence = (
            f"The labels are the input shifted by {shift}: position {at} is trained to predict the token at "
            f"{at + shift}, and nothing predicts the next one."
        )
        return detected(step, facts, evidence)
