"""A run that does not go on as its checkpoint left it."""

import math
import statistics
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.fingerprint import STEPS_AFTER, fingerprint, trainable
from lightning_gradwatch.history.wording import printable
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.modules import learning_rate

Facts = dict[str, Any]

# The loss has jumped if it has risen by this share of itself and this many of its deviations, and by this many times
# the largest rise that the run had made by itself.
_OF_THE_LEVEL, _DEVIATIONS, _OF_EARLIER_RISES = 0.25, 8, 2
_KEPT_LOSSES = 1024
# Values have changed if they are this share of their size away. Loading may round them to 16 bits.
_CHANGED = 0.1
# A schedule that is planned anew has changed the rate if that jumps by this factor in one step. A warm-up does so too,
# in its first steps.
_RATE_JUMP, _WARM_UP_STEPS = 1.5, 10


class ResumeCheck(SetupCheck):
    """Makes the fingerprint for a checkpoint, and holds the first steps after a resume against an earlier one.

    Attributes:
        earlier: The fingerprint of the checkpoint that the run goes on from.
        losses: Those of the last steps, which the runner appends.
    """

    kinds = ("resume_changed",)
    earlier: Mapping[str, Any] | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.losses: deque[Any] = deque(maxlen=_KEPT_LOSSES)
        self._now: Facts = {}
        self._hooks_freeze = False

    def begin(self) -> None:
        self._first_step, self._has_batch = self.step, False
        self._changes: list[Facts] = []
        self._trainable = ""
        self._hooks_freeze = bool(self.earlier and self.earlier["hooks_freeze"])

    def fingerprint(self) -> Facts:
        return fingerprint(self.adapter, self.layers, self.losses) | {"hooks_freeze": self._hooks_freeze}

    def on_training_start(self) -> None:
        """Later hooks may follow a schedule of their own, which would have moved the rate anyway."""
        self._trainable = trainable(self.layers)
        if self.earlier is not None:
            self._now = self.fingerprint()
            self._changes += _in_the_optimizers(self.earlier, self._now)

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        """Where the hooks of an epoch choose what is trainable, the next epoch may have been meant to differ."""
        if self._has_batch:
            return
        self._has_batch, flags = True, trainable(self.layers)
        self._hooks_freeze |= flags != self._trainable
        if self.earlier and not self._hooks_freeze and len(self.earlier["trainable"]) == len(flags):
            rows = list(zip(self.layers.parameters, self.earlier["trainable"], flags, strict=True))
            for how, states in (("frozen", ["1", "0"]), ("thawed", ["0", "1"])):
                if layers := self.layers_of([parameter for parameter, *each in rows if each == states]):
                    self._changes.append({"how": how, "layers": layers})

    def on_update(self, optimizer: int) -> None:
        """A scheduler has its first say after the first update."""
        if not (self.earlier and self._now and self.step == self._first_step + 1 > _WARM_UP_STEPS):
            return
        before, now = (each["planned_steps"] for each in (self.earlier, self._now))
        rates = self._now["optimizers"][optimizer]["rates"][:1] if optimizer < len(self._now["optimizers"]) else []
        for old, group in zip(rates, self.adapter.optimizers()[optimizer].param_groups, strict=False):
            if before != now and max(old, new := learning_rate(group)) > _RATE_JUMP * min(old, new):
                self._changes.append({"how": "replanned", "before": old, "now": new})

    def on_step_end(self) -> None:
        if len(self.losses) >= STEPS_AFTER or not self._now:
            self.on_run_end()

    def on_run_end(self) -> None:
        self.is_done = True
        if self.earlier and self._now:
            changes = [*self._changes, *_in_the_loss(self.earlier, self._now, self.losses)]
            layers = [layer for change in changes for layer in change.get("layers", ())]
            self.note(self.kinds[0], self._first_step, **{"changes": changes, "layers": layers} if changes else {})


def _in_the_optimizers(before: Mapping[str, Any], now: Facts) -> Iterator[Facts]:
    for old, new in zip(before["optimizers"], now["optimizers"], strict=False):
        name = {"name": new["name"]}
        moments = old["moments"] if before["ranks"] == now["ranks"] or now["weights"] else {}  # shards may differ
        if old["name"] != new["name"]:
            yield {"how": "replaced", "before": old["name"]} | name
        elif any(map(any, moments.values())) and not any(map(any, new["moments"].values())):
            yield {"how": "dropped"} | name
        elif before["ranks"] == now["ranks"] and _have_changed(moments, new["moments"]):
            yield {"how": "moments"} | name
        elif old["steps"] != new["steps"] and before["ranks"] == now["ranks"]:
            yield {"how": "steps", "before": old["steps"], "now": new["steps"]} | name
        for then, rate in zip(old["rates"], new["rates"], strict=False):
            if abs(rate - then) > 1e-6 * abs(then):
                yield {"how": "rate", "before": then, "now": rate}
                break
    for then, steps in zip(before["schedule_steps"], now["schedule_steps"], strict=False):
        if then != steps and None not in (then, steps):
            yield {"how": "schedule", "before": then, "now": steps}


def _in_the_loss(before: Mapping[str, Any], now: Facts, losses: Sequence[float | None]) -> Iterator[Facts]:
    first = [loss for loss in losses if loss is not None and math.isfinite(loss)]
    if before["loss"] and len(first) >= STEPS_AFTER:
        level, deviation, rise = (before["loss"][key] for key in ("level", "deviation", "largest_rise"))
        bound = max(_OF_THE_LEVEL * abs(level), _DEVIATIONS * deviation, _OF_EARLIER_RISES * rise)
        if (latest := statistics.median(first[:STEPS_AFTER])) - level > bound > 0:
            if _have_changed(before["weights"], now["weights"]):
                yield {"how": "weights"}
            yield {"how": "loss", "before": level, "now": latest}


def _have_changed(before: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> bool:
    pairs = [(old, now[key]) for key, old in before.items() if len(now.get(key, ())) == len(old)]
    return any(math.dist(old, new) > _CHANGED * math.hypot(*old) + 1e-7 for old, new in pairs)


_WHOLE_STATE = "resume from a checkpoint that has the optimizer's state, and do not make the optimizer anew afterwards."
# For each difference, the evidence and the remedy.
_WORDS = {
    "replaced": ("The optimizer was {before}, and is now {name}.", "resume with the same optimizer."),
    "dropped": ("{name} has lost its moments, and starts afresh.", _WHOLE_STATE),
    "moments": (
        "The moments of {name} are not the ones that those parameters had.",
        "give the optimizer its parameters in the same order in each process, and not from a set.",
    ),
    "steps": ("The step count of {name} was {before:,}, and is now {now:,}.", _WHOLE_STATE),
    "rate": (
        "The learning rate was {before:.3g}, and is now {now:.3g}.",
        "leave the rate as the checkpoint has it.",
    ),
    "schedule": (
        "The schedule was at its step {before:,}, and is now at {now:,}.",
        "resume from a checkpoint that has the scheduler's state.",
    ),
    "replanned": (
        "The run has a new length, and its schedule took the learning rate from {before:.3g} to {now:.3g}.",
        "give the schedule the length that it had before.",
    ),
    "frozen": ("Layers that were being trained are now frozen.", "unfreeze them again after the resume."),
    "thawed": ("Layers that were frozen are now being trained.", "freeze them again after the resume."),
    "weights": (
        "The weights are not the ones that were saved.",
        "do not load or initialise weights after the checkpoint has been restored, as in on_fit_start.",
    ),
    "loss": (
        "The loss jumped at the resume, from {before:.3g} to {now:.3g}.",
        "check that the data are the same in each process: the vocabulary, the labels' ids and the preprocessing.",
    ),
}


class ResumeChanged(NoteRule):
    kind = "resume_changed"
    setup_check = ResumeCheck
    title = "A resume that changed the run"
    recurs = True

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        sentences, remedies = zip(*map(_words, facts["changes"]), strict=True)
        return detected(step, facts, " ".join(sentences), remedies[0])

    def why_unchecked(self) -> str | None:
        """A run that was not resumed has nothing to be judged by."""
        return self.seen.obstacles.get(self.kind)


def _words(change: Facts) -> tuple[str, ...]:
    words = {key: printable(value) if isinstance(value, str) else value for key, value in change.items()}
    return tuple(text.format_map(words) for text in _WORDS[change["how"]])
