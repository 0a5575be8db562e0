"""Layers that get no gradient, and the words for where it is lost."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_gradwatch.diagnosis.context import SHORTEST_SPAN, RuleContext, has
from lightning_gradwatch.diagnosis.rule import Detection, Needs, Rule
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import Flag, Note, Row
from lightning_gradwatch.history.wording import counted, listing, printable

LIBRARIES = "libraries"
"""The topic of a note. Its ``borders`` say where an installed library's modules begin (true) and end (false).
``mostly_frozen`` has those of them that are, each with its direct parts in which nothing is frozen."""
ORIGINS = "gradient_origins"
"""The topic of a note. Each of its ``origins`` has the ``layers`` whose gradient is lost there, and ``why``."""

# More of a library's model than this is cut off by the way in which it is used.
_SPARE_SHARE = 0.2
# A loss under this share of its first value has nothing left to teach.
_SOLVED = 0.01

_DIES = "The gradient dies in {op}{where}"
_UNSATURATE = "scale down what goes into {op}, by removing a large factor or with a smaller initialisation."
# For each reason why a gradient is lost, the evidence and the remedy.
_WORDS = {
    "relu": (f"{_DIES}, since no value that enters it is above zero.", "remove that ReLU, or make it a LeakyReLU."),
    "clamped": (f"{_DIES}, since every value lies outside its limits.", "remove the clamp, or widen its limits."),
    "saturated": (f"{_DIES}, which is saturated: its outputs are exactly at their limits.", _UNSATURATE),
    "one_class": (
        f"{_DIES}, whose softmax has only one class to choose from, and so always gives 1.",
        "give the last layer one output for each class. A single output needs binary_cross_entropy_with_logits.",
    ),
    "ignored": (
        f"{_DIES}, since every label is ignored: all of them equal its ignore_index.",
        "look at the labels of one batch. Their mask or their truncation leaves none.",
    ),
    "unalignable": (
        f"{_DIES}, since no input is long enough for its labels, and zero_infinity hides that.",
        "give it more frames than labels, by downsampling the input less.",
    ),
    "zero_weights": (
        f"{_DIES}, whose weights are all zero. They pass nothing back, and get no gradient from inputs of zero.",
        "initialise the weights at random, as torch's layers do by themselves.",
    ),
    "zero_factor": (f"{_DIES}, where it is multiplied by zero.", "look at that factor or mask, which is all zeros."),
    "masked": (f"{_DIES}, which keeps none of their values.", "look at that mask, which selects nothing."),
    "flat": (
        f"{_DIES}, whose derivative is zero everywhere.",
        "pass the gradient straight through, with x + ({op}(x) - x).detach().",
    ),
    "unknown": (f"{_DIES}, which gets a gradient and passes on only zeros.", "look at the operands of {op}."),
    "operator": (
        "The graph is cut by {op}{where}, whose result has no gradient.",
        "keep {op} off the way to the loss. If it is meant, set requires_grad=False.",
    ),
    "no_grad": (
        "The graph is cut{where}, since they run under no_grad.",
        "run them outside no_grad. If it is meant, set requires_grad=False.",
    ),
    "checkpoint": (
        "The graph is cut by a reentrant checkpoint{where}, since none of its inputs needs a gradient.",
        "pass use_reentrant=False to the checkpoint.",
    ),
    "unused": (
        "No path leads from their output to the loss.",
        "use their output in the loss. If it is meant, set requires_grad=False.",
    ),
    "cleared": (
        "The loss does depend on them, so their gradient is cleared or withheld before the update.",
        "look for code that does so, such as zero_grad() after the backward. If it is meant, nothing needs to change.",
    ),
    "wrapped": (
        "The graph is cut where a result is wrapped in a new tensor, as Variable(...) does.",
        "use that result itself. If it is meant, set requires_grad=False.",
    ),
}
# Where other layers learn, opening such a cut may train what must stay fixed.
_MAY_BE_FIXED = "if they are to stay fixed, as a teacher or a target is, set requires_grad=False. Otherwise"
CERTAIN_AT_ONCE = ("one_class",)
"""The reasons that no other batch can change."""
CERTAIN_SOON = (*CERTAIN_AT_ONCE, "ignored", "unalignable", "flat", "operator", "wrapped", "no_grad", "checkpoint")
"""Those that a healthy run does not have throughout its first steps, as it may have a factor of zero."""


def without_spare_layers(starved: Collection[str], fed: Collection[str], libraries: Mapping[str, Any]) -> list[str]:
    """Those of the layers without a gradient that the user can do something about, or has chosen to train."""
    borders, mostly_frozen = libraries.get("borders", {}), libraries.get("mostly_frozen", {})
    starved_in, fed_in = (Counter(_library_of(name, borders) for name in names) for names in (starved, fed))
    lenient = {part for part, count in starved_in.items() if count <= _SPARE_SHARE * (count + fed_in[part])} - {None}

    def is_spare(name: str) -> bool:
        library = _library_of(name, borders)
        untouched = tuple(f"{part}." if part else "" for part in mostly_frozen.get(library, [library]))
        return library in lenient and f"{name}.".startswith(untouched)

    return [name for name in starved if not is_spare(name)]


def origin_of(layers: Collection[str], origins: Sequence[Mapping[str, Any]]) -> Mapping[str, Any] | None:
    """The origin that explains most of these layers."""
    shares = [len(set(layers).intersection(origin["layers"])) for origin in origins]
    return origins[shares.index(max(shares))] if any(shares) else None


def _library_of(name: str, borders: Mapping[str, bool]) -> str | None:
    """The outermost module of a library around this layer, with none of the user's own in between."""
    while name and name not in borders:
        name = name.rpartition(".")[0]
    return name if borders.get(name) else None


class NoGradient(Rule):
    """It is judged from many measured steps, or from a note on the first steps."""

    kind = "no_gradient"
    title = "No gradient"
    remedy = (
        "look for a detach(), no_grad() or round() on the way to the loss. If it is meant, set requires_grad=False."
    )
    needs = Needs(sources=("grad",), stats=("grad_l2", "grad_l2_peak", "weight_l2"), topics=(kind, LIBRARIES, ORIGINS))
    caused_by = ("optimizer_never_steps", "squashed_twice", "wrong_loss_input", "inputs_constant", "inputs_not_scaled")
    follows_from = ("dead_units", "saturated_units")

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._highest = seen.per_layer()
        self._libraries: Mapping[str, Any] = {}
        self._origins: list[dict[str, Any]] = []
        self._note: Note | None = None
        self._last_fed = -1
        """The last measured step up to which any layer still had a gradient."""

    def on_note(self, note: Note) -> None:
        if note.topic == LIBRARIES:
            self._libraries = note.facts
        elif note.topic == ORIGINS:
            self._origins = (note.facts["origins"] + self._origins)[:16]
        elif note.facts:
            self._note = self._note or note

    def on_row(self, row: Row) -> None:
        if (peaks := self.seen.current.get("grad_l2_peak")) is not None:
            self._highest.keep_highest(peaks)
        is_all_zero = peaks is not None and np.fmax.reduce(peaks) == 0
        if not (is_all_zero and abs(row.loss or 0) > _SOLVED * abs(self.seen.first_loss or 0)):
            self._last_fed = row.step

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
        if (highest == 0).any() and (highest > 0).any():
            for network in seen.networks:
                if (highest[network & seen.outputs] == 0).any() and not (highest[network] > 0).any():
                    waiting |= network & (highest == 0)
        return waiting

    def check(self) -> Detection | None:
        if self._note is None:
            return self._never_fed() or self._no_longer_fed()
        step, facts = self._note.step, self._note.facts
        if "frozen" in facts:
            evidence = (
                f"No parameter is trainable: the {counted(facts['frozen'], 'tensor')} that are being optimized are all "
                "frozen, so no step changes anything."
            )
            remedy = "set requires_grad=True on what is to learn. To load a PEFT adapter so, pass is_trainable=True."
            return Detection((), step, evidence, remedy=remedy)
        when = f"in any of the first {facts['steps']} steps" if facts.get("steps", 1) > 1 else "in the first step"
        return self._with_origin(
            tuple(facts["layers"]), step, f"They run and are trainable, but had no gradient {when}."
        )

    def _with_origin(self, layers: tuple[str, ...], step: int, evidence: str) -> Detection:
        if (origin := origin_of(layers, self._origins)) is None:
            return Detection(layers, step, evidence)
        words = {"op": printable(origin["op"]), "where": f" in {origin['layer']!r}" if origin["layer"] else ""}
        cause, remedy = (text.format_map(words) for text in _WORDS[origin["why"]])
        others_learn = (self._highest.values > 0).any()
        if origin["why"] in ("no_grad", "operator") and others_learn:
            remedy = f"{_MAY_BE_FIXED} {remedy.partition('. ')[0]}."
        if origin["why"] == "one_class" and others_learn:  # so it is not the loss's
            remedy = "give it more than one score to weigh. With only one, the layers that compute it can go."
        if (explained := len(set(layers).intersection(origin["layers"]))) < len(layers):
            cause = f"For {explained} of the {len(layers)} layers, {cause[0].lower()}{cause[1:]}"
        return Detection(layers, step, f"{evidence} {cause}", origin.get("file"), origin.get("line"), remedy)

    def _no_longer_fed(self) -> Detection | None:
        seen = self.seen
        if not seen.recent("grad_l2") or seen.step - self._last_fed < SHORTEST_SPAN:
            return None
        if not (layers := seen.names(self._highest.values > 0)) or not origin_of(layers, self._origins):
            return None
        evidence = f"Every gradient has been zero for {seen.step - self._last_fed} steps, although the loss is not."
        return self._with_origin(layers, self._last_fed + 1, evidence)

    def _never_fed(self) -> Detection | None:
        seen = self.seen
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
            kept = set(without_spare_layers(seen.names(starved), seen.names(highest > 0), self._libraries))
            starved = np.array([layer.name in kept for layer in seen.layers], bool)
        if not starved.any():
            return None
        step = int(since[starved].min())
        kind = "a gradient of exactly zero" if (highest[starved] == 0).all() else "no gradient"
        evidence = f"They run and are trainable, but had {kind} in all {seen.step - step + 1} steps."
        return self._with_origin(seen.names(starved), step, evidence)


def _family(name: str) -> str:
    return re.sub(r"\d+", "#", name)
