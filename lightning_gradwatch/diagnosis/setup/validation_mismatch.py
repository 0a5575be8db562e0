"""A model that fits its training data, and does no better than chance on its validation data."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_gradwatch.diagnosis.context import LOSS, RuleContext
from lightning_gradwatch.diagnosis.course import LOOK_AT_THE_DATA
from lightning_gradwatch.diagnosis.rule import SETUP, Detection, Needs, Rule
from lightning_gradwatch.diagnosis.setup.check import SetupCheck
from lightning_gradwatch.history.row import Note
from lightning_gradwatch.measure.probes.skill import ELEMENTWISE, pairs_of, spaced_labels
from lightning_gradwatch.origin.sites import keeping_fused_kernels
from lightning_gradwatch.runtime.modules import is_a, is_real
from lightning_gradwatch.runtime.snapshots.training import bytes_of_averages
from lightning_gradwatch.runtime.snapshots.values import is_plain

_CLASSIFYING = (F.cross_entropy, F.nll_loss)
_ELEMENTWISE = {
    F.mse_loss: "MseLoss",
    F.binary_cross_entropy: "BinaryCrossEntropy",
    F.binary_cross_entropy_with_logits: "BinaryCrossEntropyWithLogits",
} | dict.fromkeys((F.l1_loss, F.smooth_l1_loss, F.huber_loss), "HuberLoss")
_NO_LOSS = "validation_step calls none of torch's loss functions, or runs compiled code"
_MOST_CALLS, _FEWEST_SAMPLES, _PAIRINGS = 4, 32, 16

# A validation skill counts from here on, if it is also this many standard errors. The check then ends for good.
SKILLED, _ERRORS = 0.15, 3
# A smaller skill that is as certain may be of averaged weights that lag, unless the loss is this many times chance's.
_CONFIDENT = 1.5
# Where all labels are the same, the outputs must name other classes too: the commonest has at most this share.
_SCATTERED = 0.7
# The training skill, and the validation loss over the training loss.
FITS, WORSE = 0.5, 1.5


class _Call(NamedTuple):
    """What is kept of one call of a loss function, on its device."""

    loss: Tensor
    parts: tuple[Tensor, ...]


class _Score(NamedTuple):
    """How one loss did in one validation. It is neither skilled nor at chance if that cannot be told."""

    is_skilled: bool
    is_at_chance: bool
    facts: dict[str, Any]
    may_be_untrained: bool = False
    """Whether weights that have not learnt yet would do the same."""


class _LossSpy(TorchFunctionMode):
    def __init__(self, see: Callable[..., None]) -> None:
        super().__init__()
        self._see = torch.compiler.disable(see)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not torch.compiler.is_compiling() and (func in _CLASSIFYING or func in _ELEMENTWISE):
            self._see(func, *args[:2], (kwargs or {}).get("ignore_index", -100), result)
        return result


class ValidationSkillCheck(SetupCheck):
    """Follows torch's loss functions in some batches of each validation, until one of them beats chance.

    Validation data are often sorted, so the batches are spread out, and samples meet other batches' targets.
    """

    kinds = ("validation_mismatch",)

    def begin(self) -> None:
        self.is_done = self.ranks.rank > 0 or self.adapter.is_dev_run
        self.cannot_judge(self.kinds[0], "no validation has been seen")
        self._batches = Counter[int]()
        self._calls: dict[tuple[Any, ...], list[_Call]] = defaultdict(list)

    @contextmanager
    def around_validation_step(self, loader: int) -> Iterator[None]:
        number, self._loader, self._place = self._batches[loader], loader, 0
        self._batches[loader] += 1
        if number >= 4 and number.bit_count() > 1 + (number >> (number.bit_length() - 2) == 3):  # 4, 6, 8, 12, 16, ...
            yield
            return
        with keeping_fused_kernels(), _LossSpy(lambda *call: self.attempt(self._see, *call)):
            yield

    def on_validation_end(self) -> None:
        calls, self._calls, self._batches = self._calls, defaultdict(list), Counter()
        scores = [(_by_classes if key[2] in _CLASSIFYING else _by_values)(key, each) for key, each in calls.items()]
        if not scores:
            self.is_done = True
            self.cannot_judge(self.kinds[0], _NO_LOSS)
        elif any(score.is_skilled for score in scores):
            self.is_done = True
            self.note(self.kinds[0], is_at_chance=False)
        elif any(score.may_be_untrained for score in scores) and self._has_averages():
            self.cannot_judge(self.kinds[0], "validation may run on an average of the weights that still lags")
        else:
            self.note(self.kinds[0], is_at_chance=all(score.is_at_chance for score in scores), **scores[0].facts)

    def _has_averages(self) -> bool:
        """Whether a second set of weights is kept, beside the model or as a part of it that does not train."""
        shapes: dict[bool, Counter[torch.Size]] = {True: Counter(), False: Counter()}
        for parameter in filter(is_real, self.layers.parameters):
            shapes[parameter.requires_grad][parameter.shape] += 1
        has_own = any(is_a(module, "AveragedModel") for module in self.layers.modules) or shapes[False] >= shapes[True]
        return has_own or bytes_of_averages(self.adapter.module, self.adapter.callbacks()) > 0

    def _see(self, func: Any, output: Tensor, target: Tensor, ignored: int, loss: Tensor) -> None:
        self._place += 1
        if self._place > _MOST_CALLS or not (is_plain(output) and is_plain(target) and target.ndim and target.numel()):
            return
        if func in _ELEMENTWISE and output.shape == target.shape:
            pairs = pairs_of(output, target)
            self._calls[self._loader, self._place, func, pairs.shape[2]].append(_Call(loss.mean(), (pairs,)))
        elif func in _CLASSIFYING and output.ndim > 1 and not target.is_floating_point():
            calls = self._calls[self._loader, self._place, func, output.shape[1]]
            rows, pixels, labels = spaced_labels(target)
            scores = output.reshape(*output.shape[:2], -1)[rows, :, pixels].float().log_softmax(1)
            labels = labels.masked_fill(labels == ignored, -1)
            others = torch.cat([labels, *(call.parts[0] for call in calls[-1:])])
            calls.append(_Call(loss.mean(), (labels, others, -scores[:, others.clamp(min=0)], scores.argmax(1))))


def _by_classes(key: tuple[Any, ...], calls: list[_Call]) -> _Score:
    own, other, all_labels, all_guesses = (list[float]() for _ in range(4))
    for call in calls:
        labels, others, losses, guesses = (part.cpu().numpy() for part in call.parts)
        all_labels += labels[labels >= 0].tolist()
        all_guesses += guesses[labels >= 0].tolist()
        if len(set(others[others >= 0].tolist())) > 1:
            own += losses.diagonal()[labels >= 0].tolist()
            other += losses[labels >= 0][:, others >= 0].mean(1).tolist()
    if len(all_labels) < _FEWEST_SAMPLES:
        return _Score(False, False, {})
    commonest = max(Counter(all_guesses).values()) / len(all_guesses)
    facts = _facts(calls) | {"samples": len(all_labels), "is_constant": commonest == 1}
    if len(set(all_labels)) > 1:
        return _score(np.array(own), np.array(other), math.log(key[3]), facts)
    hits = float(np.mean(np.equal(all_guesses, all_labels)))
    return _Score(False, commonest <= _SCATTERED and hits <= 2 / key[3], facts | {"only_label": all_labels[0]})


def _by_values(key: tuple[Any, ...], calls: list[_Call]) -> _Score:
    outputs, targets = torch.cat([call.parts[0] for call in calls], 1).cpu().numpy().astype(float)
    if (targets == targets[0]).all():
        return _Score(False, False, {})
    loss, shifts = ELEMENTWISE[_ELEMENTWISE[key[2]]], np.linspace(1, len(targets) - 1, _PAIRINGS).astype(int)
    with np.errstate(all="ignore"):
        other = np.mean([loss(outputs, np.roll(targets, shift, 0)).mean(1) for shift in shifts], 0)
        facts = _facts(calls) | {"samples": len(targets), "is_constant": bool((outputs == outputs[0]).all())}
        return _score(loss(outputs, targets).mean(1), other, math.inf, facts)


def _facts(calls: list[_Call]) -> dict[str, Any]:
    return {"loss": float(torch.stack([call.loss.float() for call in calls]).nanmean())}


def _score(own: np.ndarray, other: np.ndarray, loss_of_guessing: float, facts: dict[str, Any]) -> _Score:
    """``own`` and ``other`` are each sample's loss under its own target, and its mean under those of others."""
    if len(own) < _FEWEST_SAMPLES or not np.isfinite([own, other]).all() or not other.mean() > 0:
        return _Score(False, False, {})
    gains = (other - own) / other.mean()
    is_certain = gains.mean() > _ERRORS * gains.std() / math.sqrt(len(gains))
    is_low = gains.mean() < SKILLED
    is_confident = own.mean() > _CONFIDENT * loss_of_guessing
    is_at_chance = is_low and (not is_certain or is_confident)
    return _Score(bool(is_certain and not is_low), bool(is_at_chance), facts, may_be_untrained=not is_confident)


class ValidationMismatch(Rule):
    """One validation at chance may be of norm statistics that lag. So it takes two in a row, or the run's last."""

    kind = "validation_mismatch"
    setup_check = ValidationSkillCheck
    title = "Validation at chance"
    remedy = "give the validation data the same preprocessing and the same ids for their labels as the training data."
    needs = Needs(sources=("act",), topics=(kind,))
    caused_by = (*SETUP, "target_leak")

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._at_chance: list[Note] = []
        self._has_beaten_chance = False

    def on_note(self, note: Note) -> None:
        seen, facts = self.seen, note.facts
        self._has_beaten_chance |= facts == {"is_at_chance": False}
        is_telling = facts["is_at_chance"] and seen.skill >= FITS and facts["loss"] >= WORSE * seen.latest(LOSS)[0]
        self._at_chance = [*self._at_chance[:1], note] if is_telling else []

    def check(self) -> Detection | None:
        if self._has_beaten_chance or len(self._at_chance) < (1 if self.seen.is_over else 2):
            return None
        seen, step, facts = self.seen, self._at_chance[0].step, self._at_chance[-1].facts
        evidence = (
            f"The model fits its training data, with a loss of {seen.latest(LOSS)[0]:.3g}. On {facts['samples']:,} "
            f"validation samples it does no better than chance, with a loss of {facts['loss']:.3g}."
        )
        if "only_label" in facts:
            remedy = "look at how the validation data get their labels."
            return Detection((), step, f"{evidence} All of them have the label {facts['only_label']}.", remedy=remedy)
        if seen.course.epochs_at_chance:
            evidence += " Its training data were at chance too until they came again, so it has learnt them by heart."
            return Detection((), step, evidence, remedy=LOOK_AT_THE_DATA)
        if facts["is_constant"]:
            remedy = "give the validation inputs the same preprocessing as the training inputs."
            return Detection((), step, f"{evidence} It gives all of them the same answer.", remedy=remedy)
        return Detection((), step, evidence)

    def why_unchecked(self) -> str | None:
        if self._has_beaten_chance or (reason := super().why_unchecked()):
            return None if self._has_beaten_chance else reason
        return None if self.seen.skill >= FITS else "the model was not seen to fit its training data"
