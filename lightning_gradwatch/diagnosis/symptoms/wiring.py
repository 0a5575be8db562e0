"""Layers that are not connected to the loss, or to an optimizer."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np

from lightning_gradwatch.diagnosis.context import SHORTEST_SPAN, RuleContext, has
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule, detected
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Flag, Note, Row
from lightning_gradwatch.history.wording import listing

LIBRARIES = "libraries"
"""The topic of the note whose ``borders`` say where an installed library's modules begin (true) and end (false)."""

# More of a library's model than this is cut off by the way in which it is used, as adapters are by checkpointing.
_SPARE_SHARE = 0.2


def without_spare_layers(starved: Collection[str], fed: Collection[str], borders: Mapping[str, bool]) -> list[str]:
    """Those of the layers without a gradient that the user can do something about."""
    starved_in, fed_in = (Counter(_library_of(name, borders) for name in names) for names in (starved, fed))
    lenient = {part for part, count in starved_in.items() if count <= _SPARE_SHARE * (count + fed_in[part])} - {None}
    return [name for name in starved if _library_of(name, borders) not in lenient]


def _library_of(name: str, borders: Mapping[str, bool]) -> str | None:
    """The outermost module of a library around this layer, with none of the user's own in between."""
    while name and name not in borders:
        name = name.rpartition(".")[0]
    return name if borders.get(name) else None


class _AlsoFromOneStep(Rule):
    """It is judged from many measured steps, or from the note that the check before a long run makes of one."""

    _note: Note | None = None

    def on_note(self, note: Note) -> None:
        self._note = note


class NoGradient(_AlsoFromOneStep):
    kind = "no_gradient"
    title = "No gradient"
    remedy = (
        "look for a detach(), no_grad() or round() on the way to the loss. If it is meant, set requires_grad=False."
    )
    needs = Needs(sources=("grad",), stats=("grad_l2", "grad_l2_peak", "weight_l2"), topics=(kind, LIBRARIES))
    caused_by = ("optimizer_never_steps", "inputs_constant")
    follows_from = ("dead_units", "saturated_units")

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._highest = seen.per_layer()
        self._borders: dict[str, bool] = {}

    def on_note(self, note: Note) -> None:
        if note.topic == LIBRARIES:
            self._borders = note.facts["borders"]
        else:
            super().on_note(note)

    def on_row(self, row: Row) -> None:
        if "grad_l2_peak" in self.seen.current:
            self._highest.keep_highest(self.seen.current["grad_l2_peak"])

    def why_unchecked(self) -> str | None:
        """Where activations cannot be seen, it is not known whether a layer ran."""
        if reason := self.seen.obstacles.get("act") or super().why_unchecked():
            return reason
        if (waiting := self._awaiting_their_term()).any():
            names = listing(self.seen.names(waiting))
            return f"the gradient of {names} is zero from the loss on, as that of a term with a weight of zero is"
        return None

    def _awaiting_their_term(self) -> np.ndarray:
        """The networks whose outputs have got nothing but zeros from the loss, while others learn."""
        seen, highest = self.seen, self._highest.values
        waiting = np.zeros(len(highest), bool)
        if (highest > 0).any():
            for network in seen.networks:
                if (highest[network & seen.outputs] == 0).any() and not (highest[network] > 0).any():
                    waiting |= network & (highest == 0)
        return waiting

    def check(self) -> Detection | None:
        seen = self.seen
        if self._note and (facts := self._note.facts):
            why = "is rounded on its way to the loss" if facts["is_rounded"] else "is not connected to the loss"
            return detected(self._note.step, facts, f"They run and are trainable, but their output {why}.")
        highest, since = self._highest.values, seen.trained_since.values
        if not seen.recent("grad_l2"):
            return None
        starved = ~(highest > 0) & (seen.step - since >= SHORTEST_SPAN) & has(seen.latest(stats.FLAGS), Flag.STEPPED)
        starved &= seen.ever(Flag.RAN) & ~seen.ever(Flag.HELD_STILL) & ~self._awaiting_their_term()
        if starved.any() and (weights := seen.recent("weight_l2")):  # a teacher follows its student without gradients
            starved &= ~(np.isnan(highest) & (np.ptp(weights.values, axis=0) > 0))
        if starved.any() and (highest > 0).any():  # an expert that is computed, but that the router never weighs in
            fed = {_family(name) for name in seen.names(highest > 0)}
            has_fed_twin = np.array([_family(layer.name) in fed for layer in seen.layers], bool)
            starved &= ~((highest == 0) & has_fed_twin & (np.cumsum(highest > 0) > 0))
        if starved.any():
            kept = set(without_spare_layers(seen.names(starved), seen.names(highest > 0), self._borders))
            starved = np.array([layer.name in kept for layer in seen.layers], bool)
        if not starved.any():
            return None
        step = int(since[starved].min())
        kind = "a gradient of exactly zero" if (highest[starved] == 0).all() else "no gradient"
        return Detection(
            seen.names(starved),
            step,
            f"They run and are trainable, but had {kind} in all {seen.step - step + 1} steps.",
        )


class NotInOptimizer(_AlsoFromOneStep):
    kind = "not_in_optimizer"
    title = "Parameters that no optimizer holds"
    remedy = "add them in configure_optimizers, or set requires_grad=False if they are meant to stay fixed."
    needs = Needs(stats=(stats.FLAGS, "weight_l2"), topics=(kind,))

    def check(self) -> Detection | None:
        seen = self.seen
        if self._note and (facts := self._note.facts):
            return detected(self._note.step, facts, "They get gradients, and no optimizer applies them.")
        if not (recent := seen.recent(stats.FLAGS)):
            return None
        left_out = has(recent.values, Flag.LEFT_OUT)
        forgotten = left_out[-1] & (left_out.sum(axis=0) > len(left_out) / 2)
        if weights := seen.recent("weight_l2"):  # an optimizer that we were not shown may be moving them
            forgotten &= ~(np.ptp(weights.values, axis=0) > 0) | seen.ever(Flag.IN_OPTIMIZER)
        if not forgotten.any():
            return None
        times = left_out[:, forgotten].any(axis=1).sum()
        evidence = f"They had gradients at {times} recent measured steps, and no optimizer to apply them."
        return Detection(seen.names(forgotten), recent.first_step(left_out[:, forgotten]), evidence)


def _family(name: str) -> str:
    return re.sub(r"\d+", "#", name)
