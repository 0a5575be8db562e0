"""How much better the outputs fit their own targets than those of other samples.

A model that is no better than chance does as well with its targets shuffled, whatever the loss and the classes' shares.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from lightning_gradwatch.history.stats import SKILL
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.graph import VIEWS, Unreadable, operator_of, parents_of, saved

_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_FEATURES = 64, 2, 32
_MOST_TERMS = 4
_NO_REDUCTION = 0


def _binary_cross_entropy(probability: np.ndarray, target: np.ndarray) -> np.ndarray:
    return -target * np.log(probability + 1e-12) - (1 - target) * np.log(1 - probability + 1e-12)


_CLASSIFYING = ("NllLoss", "NllLoss2D")
ELEMENTWISE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "MseLoss": lambda output, target: (output - target) ** 2,
    "SmoothL1Loss": lambda output, target: abs(output - target),
    "HuberLoss": lambda output, target: abs(output - target),
    "BinaryCrossEntropy": _binary_cross_entropy,
    "BinaryCrossEntropyWithLogits": lambda logit, target: np.logaddexp(0, logit) - logit * target,
}
_LINEAR = {*VIEWS, "Add", "Mul", "Div", "Neg", "Sum", "Mean", "MaskedFill"}


class Skill(Probe):
    """Gives the skill, as a point of a curve.

    It reads a loss that is a weighted sum of torch's own loss functions, and gives the best of the terms.

    The skill is 0 at chance, and 1 for a perfect fit. A batch whose targets are all alike has none.
    """

    source = "act"

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._samples: dict[str, Tensor] = {}

    @override
    def on_loss(self, loss: Tensor) -> None:
        # Each rank's batch is like the others', so one speaks for all.
        if not self._samples and self.run.adapter.layout.ranks.rank == 0:
            with suppress(Unreadable):
                self._samples = {f"{operator_of(term)} {at}": _sample(term) for at, term in enumerate(_terms(loss))}

    @override
    def notes(self) -> Parts:
        return self._samples

    @override
    def curves(self, notes: Sequence[Received]) -> dict[str, float]:
        skills = [_skill(name.split()[0], sample.astype(float)) for name, sample in notes[0].items()]
        return {SKILL: max(skills)} if skills and np.isfinite(skills).all() else {}


def _terms(loss: Tensor) -> list[Any]:
    """The nodes of the loss functions, or none if the loss has any other part."""
    terms: dict[Any, None] = {}
    stack, smoothed = [loss.grad_fn], set()
    while stack and len(terms) <= _MOST_TERMS:
        if (node := stack.pop()) is None:
            continue
        operator, parents = operator_of(node), parents_of(node)
        if (operator in _CLASSIFYING or operator in ELEMENTWISE) and saved(node, "reduction") != _NO_REDUCTION:
            terms[node] = None
        elif operator == "LogSoftmax":  # label smoothing adds the mean of the log-probabilities
            smoothed.add(node)
        elif operator in _LINEAR and (operator == "Add" or sum(parent is not None for parent in parents) == 1):
            stack += parents
        else:
            return []
    return list(terms) if not stack and smoothed <= {parents_of(term)[0] for term in terms} else []


def _sample(term: Any) -> Tensor:
    output, target = saved(term, "self"), saved(term, "target")
    if output.ndim == 0 or output.numel() == 0 or (output.shape[1:] == () and operator_of(term) in _CLASSIFYING):
        raise Unreadable
    if operator_of(term) in ELEMENTWISE:
        return pairs_of(output, target)
    # For each sample: its loss under each sample's label, then its label, and whether that counts.
    rows, pixels, labels = spaced_labels(target)
    counts = labels != saved(term, "ignore_index")
    losses = -output.reshape(*output.shape[:2], -1)[rows[:, None], labels * counts, pixels[:, None]].float()
    return torch.cat([losses, labels[:, None].float(), counts[:, None].float()], 1)


def pairs_of(output: Tensor, target: Tensor) -> Tensor:
    """Some features of some samples, of the output and of the target."""
    both = (tensor[_spaced(len(tensor), _MOST_SAMPLES)] for tensor in (output, target))
    rows = [tensor.reshape(len(tensor), -1) for tensor in both]
    return torch.stack([each[:, _spaced(each.shape[1], _MOST_FEATURES)].float() for each in rows])


def spaced_labels(target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Some labels, each with its sample and its place in that sample."""
    places = torch.arange(0, target.numel(), _spaced(target.numel(), _MOST_SAMPLES).step, device=target.device)
    return places // target[0].numel(), places % target[0].numel(), target.flatten()[places]


def _spaced(size: int, most: int) -> slice:
    """An odd stride, so that it meets every position of sequences whose length is a power of two."""
    return slice(None, None, -(-size // most) | 1)


def _skill(operator: str, sample: np.ndarray) -> float:
    if operator in _CLASSIFYING:
        counts = sample[:, -1] > 0
        losses, targets = sample[counts, :-2][:, counts], sample[counts, -2]
    else:
        outputs, targets = sample
        losses = ELEMENTWISE[operator](outputs[:, None], targets[None]).mean(-1)
    if len(losses) < _FEWEST_SAMPLES or (targets == targets[0]).all() or (losses < 0).any():
        return np.nan
    shuffled = (losses.sum() - losses.trace()) / (len(losses) - 1)
    return float(1 - losses.trace() / shuffled)
