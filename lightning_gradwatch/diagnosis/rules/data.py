"""Batches in a harmful order, and inputs that cannot be learnt from."""

from typing import Any

from lightning_gradwatch.diagnosis.recollection import Recollection
from lightning_gradwatch.diagnosis.rule import Needs, NoteRule, Rule, Sign, sign_of
from lightning_gradwatch.records.row import Note

# The usual initialisations expect an RMS near 1. Pixels of 0 to 255 have 100 or more.
LARGE, TINY = 10.0, 1e-3
_OF_LARGE = ("dead_units", "saturated_units", "exploding_gradients", "update_too_large", "loss_stalled")
_OF_TINY = ("vanishing_gradients", "update_too_small", "loss_stalled")


class BatchesSorted(NoteRule):
    kind = "batches_sorted"
    title = "Batches sorted by class"
    remedy = "pass shuffle=True to the loader, or shuffle a stream through a buffer that spans many classes."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        evidence = (
            f"Two samples of one step have the same label {facts['within']:.0%} of the time, where shuffled data "
            f"would give {facts['chance']:.0%}. So each class overwrites the one before."
        )
        return sign_of(step, facts, evidence)


class BatchesRepeat(NoteRule):
    kind = "batches_repeat"
    title = "Batches that repeat"
    remedy = (
        "give each loader worker its own part of the data and its own seed, with get_worker_info(), "
        "and do not reseed for each batch."
    )

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        return sign_of(step, facts, f"{facts['repeats']} of {facts['batches']} batches equalled the one before them.")


class InputsConstant(NoteRule):
    kind = "inputs_constant"
    title = "Constant inputs"
    remedy = "look at one batch. An integer division, a cast, or an index that is ignored may have wiped it out."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        batches = "the first batch" if facts["batches"] == 1 else f"each of the first {facts['batches']} batches"
        return sign_of(step, facts, f"In {batches}, the model got the same input for every sample.")


class InputsNotScaled(Rule):
    """Large inputs alone are no sign, since many models cope with them. It waits for a symptom."""

    kind = "inputs_not_scaled"
    title = "Inputs that are not scaled"
    remedy = "scale each input to a mean of about 0 and a deviation of about 1, as by dividing pixels by 255."
    needs = Needs(topics=(kind,))

    def __init__(self, seen: Recollection) -> None:
        super().__init__(seen)
        self._step, self._sizes = 0, dict[str, float]()

    def on_note(self, note: Note) -> None:
        self._step, self._sizes = note.step, note.facts.get("rms", {})

    def check(self) -> Sign | None:
        found = self.seen.found.keys()
        sizes = {
            name: rms
            for name, rms in self._sizes.items()
            if (rms >= LARGE and found & set(_OF_LARGE)) or (0 < rms <= TINY and found & set(_OF_TINY))
        }
        if not sizes or "inputs_constant" in found:
            return None
        evidence = f"The values that enter have an RMS of {max(sizes.values()):.3g}, where about 1 is expected."
        return Sign(tuple(sizes), self._step, evidence)

    def why_unchecked(self) -> str | None:
        is_usual = all(TINY < rms < LARGE for rms in self._sizes.values())
        if not is_usual and self.seen.step - self.seen.first_step < self.needs.steps:
            return "the inputs are far from a size of 1, and too few steps were measured to show any harm"
        return super().why_unchecked()
