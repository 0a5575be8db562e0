"""What a rule is: what it needs, what it remembers, what it says, and how it stands to other rules."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from lightning_gradwatch.diagnosis.context import FEWEST_ROWS, SHORTEST_SPAN, RuleContext
from lightning_gradwatch.diagnosis.course import Advice
from lightning_gradwatch.history.events import Incident
from lightning_gradwatch.history.row import Note, Row
from lightning_gradwatch.history.spikes import SpikeRecord
from lightning_gradwatch.history.stats import shown_name
from lightning_gradwatch.history.wording import listing, printable

SETUP = (
    *("optimizer_never_steps", "gradients_not_cleared", "schedule_misfit", "wrong_mode", "unregistered_parameters"),
    *("squashed_twice", "wrong_loss_input", "loss_broadcasts", "samples_mixed"),
    *("batches_sorted", "inputs_constant", "inputs_not_scaled"),
)
"""The mistakes in a set-up that can keep a loss from falling."""


class Detection(NamedTuple):
    """What a rule has found.

    Attributes:
        step: The first step that showed it.
        evidence: Full sentences, with the numbers.
        remedy: Takes the place of the rule's own, where the evidence says more exactly what to do.
    """

    layers: tuple[str, ...]
    step: int
    evidence: str
    file: str | None = None
    line: int | None = None
    remedy: str | None = None
    samples: tuple[int, ...] = ()

    def advised(self, advice: Advice | None) -> "Detection":
        return self._replace(evidence=f"{self.evidence} {advice.evidence}", remedy=advice.remedy) if advice else self


class Needs(NamedTuple):
    """What a rule reads. It is shown nothing else, and cannot judge a run that lacks any of it.

    Attributes:
        sources: The sources that must have been measured.
        stats: The statistics that it reads of rows, as far as they are there. Each has a window in ``RuleContext``.
        curves: The curves that it cannot do without, without an optimizer's suffix.
        topics: The notes that it reads. A rule without statistics cannot do without the first.
        steps: How many steps the rows or curves must span.
    """

    sources: tuple[str, ...] = ()
    stats: tuple[str, ...] = ()
    curves: tuple[str, ...] = ()
    topics: tuple[str, ...] = ()
    steps: int = SHORTEST_SPAN


class Rule:
    """One kind of finding. An instance lives for one run, and its state must not grow with that run's length.

    The ``on_`` methods fold what happens into that state. ``check`` is called when a window of ``seen`` has moved
    on, after a note or a spike, when ``on_curves`` asks for it, after another rule has found something, and at the end.
    The first detection that it returns is its last.
    """

    kind: ClassVar[str]
    title: ClassVar[str]
    remedy: ClassVar[str]
    """Follows "Try: "."""
    needs: ClassVar[Needs]
    setup_check: ClassVar[type | None] = None
    """The ``SetupCheck`` that is to run for it, and whose notes it reads."""
    caused_by: ClassVar[tuple[str, ...]] = ()
    """The kinds that would explain this one. It is still reported, after them, and its advice points to them."""
    follows_from: ClassVar[tuple[str, ...]] = ()
    """The kinds that make this one a matter of course, so that it is not reported beside them."""
    is_warning_sign: ClassVar[bool] = False
    """Whether it foretells bad steps, so that the message of a later incident names it."""
    recurs: ClassVar[bool] = False
    """Whether a new note can be a new finding, which then takes the place of the earlier one."""

    def __init__(self, seen: RuleContext) -> None:
        self.seen = seen

    def on_row(self, row: Row) -> None:
        """``seen.current`` has the row's statistics, with NaN for what is absent or not finite."""

    def on_curves(self, step: int, curves: Mapping[str, float]) -> bool:
        """Runs on every step, so it must cost microseconds. Returns whether ``check`` is due."""
        return False

    def on_note(self, note: Note) -> None:
        pass

    def on_incident(self, incident: Incident) -> None:
        pass

    def on_spike(self, record: SpikeRecord) -> None:
        pass

    def check(self) -> Detection | None:
        raise NotImplementedError

    def is_disproved(self) -> bool:
        """Asked at each row after its detection, which is then withdrawn for good."""
        return False

    def why_unchecked(self) -> str | None:
        """Why its silence so far says nothing about the run, in words that follow "because"."""
        seen, needs = self.seen, self.needs
        for name in (*needs.topics[:1], *needs.sources):
            if reason := seen.obstacles.get(name):
                return reason
        if needs.topics and not needs.stats and needs.topics[0] not in seen.topics:
            return seen.obstacles.get("checks") or "the run holds no check of it"
        if needs.stats and not seen.rows:
            return "no step was measured"
        if off := [source for source in needs.sources if source not in seen.sources]:
            return f"the source {listing(off)} was not measured"
        if needs.stats and (seen.rows < FEWEST_ROWS or seen.step - seen.first_step < needs.steps):
            return f"too few steps: it needs {FEWEST_ROWS} measured steps that span {needs.steps} steps"
        for name in needs.curves:
            if name not in seen.curve_spans:
                return f"the run has no curve {name!r}"
            if seen.curve_spans[name][1] - seen.curve_spans[name][0] < needs.steps:
                return f"too few steps: it needs {needs.steps}"
        return None

    def message(self, detection: Detection, advice: str) -> str:
        where = f" in {listing(map(shown_name, detection.layers))}" if detection.layers else ""
        line = f" The line is {printable(detection.file)}:{detection.line}." if detection.file else ""
        return f"{self.title}{where}, from step {detection.step}. {detection.evidence}{line} {advice}"


class NoteRule(Rule):
    """A rule that judges each note of one topic on its own. The topic is its kind."""

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "kind"):
            cls.needs = Needs(topics=(cls.kind,))

    def __init__(self, seen: RuleContext) -> None:
        super().__init__(seen)
        self._detection: Detection | None = None

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        raise NotImplementedError

    def on_note(self, note: Note) -> None:
        if self._detection is None and note.facts:
            self._detection = self.judge(note.step, note.facts)

    def check(self) -> Detection | None:
        return self._detection


def detected(step: int, facts: Mapping[str, Any], evidence: str, remedy: str | None = None) -> Detection:
    """A detection with the layers, the file and the line that a note names."""
    return Detection(tuple(facts.get("layers", ())), step, evidence, facts.get("file"), facts.get("line"), remedy)
