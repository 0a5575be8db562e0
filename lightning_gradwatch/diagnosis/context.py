"""What the rules share: the last few measured steps, and a little that is remembered of the whole run."""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightning_gradwatch.diagnosis.course import CONFLICTS, Course
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.row import UNCHECKED, Flag, Layer, Note, Row

# A finding must hold over time. Neighbouring steps say the same, so a window takes at most every fifth.
WINDOW = 8
SPACING = 5
FEWEST_ROWS = 3
SHORTEST_SPAN = 30

LOSS, TOTAL_NORM = "loss", "total_norm"
"""Windows of one column, beside those of the statistics."""


def groups_of(values: Mapping[str, np.ndarray], stat: str, count: int) -> list[np.ndarray]:
    """A mask over the layers for each network or family. A layer that no graph has shown goes with the one before."""
    numbers = values.get(stat, np.full(count, np.nan))
    known = np.flatnonzero(~np.isnan(numbers))
    if not known.size:
        return [np.ones(count, bool)]
    before = np.searchsorted(known, np.arange(count), side="right") - 1
    numbers = numbers[known[np.maximum(before, 0)]]
    return [numbers == number for number in dict.fromkeys(numbers.tolist())]


def outputs_of(values: Mapping[str, np.ndarray], matrices: np.ndarray) -> np.ndarray:
    """A mask of the matrices whose outputs a loss reads. If no graph has shown any, each network's last stands in."""
    outputs = matrices & (values.get(stats.IS_OUTPUT, np.nan) == 1)
    if not outputs.any():
        ran = matrices & ~np.isnan(values["act_l2"]) if "act_l2" in values else matrices
        for network in groups_of(values, stats.NETWORK, len(matrices)):
            outputs[np.flatnonzero(network & ran)[-1:]] = True
    return outputs


@dataclass(frozen=True)
class Recent:
    """The last few measured steps of one statistic."""

    steps: np.ndarray
    values: np.ndarray
    """Steps by layers. Absent and non-finite cells are NaN, so every comparison with them is false."""

    @cached_property
    def median(self) -> np.ndarray:
        """NaN for a layer with too few values."""
        ordered, count = np.sort(self.values, axis=0), (~np.isnan(self.values)).sum(axis=0)
        layers = np.arange(len(count))
        middle = (ordered[(count - 1) // 2, layers] + ordered[count // 2, layers]) / 2
        return np.where(count >= FEWEST_ROWS, middle, np.nan)

    @property
    def held(self) -> np.ndarray:
        """What the last two steps have both reached, which one odd batch cannot raise."""
        return self.values[-2:].min(axis=0)

    def first_step(self, shown: np.ndarray) -> int:
        """The first step at which ``shown`` holds for any layer."""
        return int(self.steps[shown.reshape(len(self.steps), -1).any(axis=1).argmax()])


class PerLayer:
    """One number for each layer, NaN at first. ``RuleContext`` keeps it in the order of the layers."""

    def __init__(self, count: int) -> None:
        self.values = np.full(count, np.nan)

    def keep_first(self, values: np.ndarray) -> None:
        self.values = np.where(np.isnan(self.values), values, self.values)

    def keep_highest(self, values: np.ndarray) -> None:
        self.values = np.fmax(self.values, values)


class RuleContext:
    """What the rules remember of a run together.

    Its size depends on the number of layers, and not on the length of the run.

    Attributes:
        stats: The statistics that are kept, which are those that the rules ask for.
        current: Those of the latest row.
        step: That row's step. ``first_step``, ``first_epoch`` and ``first_loss`` are of the first row that had them.
        sources: The sources that any row had.
        points: The latest value of each curve.
        curve_spans: The first and the last step of each curve, without an optimizer's suffix.
        topics: The topics of the notes so far.
        obstacles: For a topic or a source, why it cannot be judged.
        found: The kinds that have been found so far, each with its first step.
        course: What the run has done since its first step.
        is_over: Whether the run has ended.
    """

    def __init__(self, wanted: Iterable[str] = ()) -> None:
        always = (stats.FLAGS, stats.NETWORK, stats.FAMILY, stats.IS_OUTPUT, "weight_update_ratio")
        self.stats = tuple(dict.fromkeys([*always, *(f"{source}_l2" for source in stats.SOURCES), *wanted]))
        self.layers: tuple[Layer, ...] = ()
        self.matrices = np.zeros(0, bool)
        self.current: dict[str, np.ndarray] = {}
        self.rows = 0
        self.first_step = self.first_epoch = self.step = self.epoch = -1
        self.first_loss: float | None = None
        self.sources: set[str] = set()
        self.points: dict[str, float] = {}
        self.curve_spans: dict[str, list[int]] = {}
        self.topics: set[str] = set()
        self.obstacles: dict[str, str] = {}
        self.found: dict[str, int] = {}
        self.course = Course()
        self.is_over = False
        self._windows: dict[str, deque[tuple[int, np.ndarray]]] = {}
        self._recent: dict[str, Recent] = {}
        """The windows that rules have asked for since they last moved."""
        self._per_layer: list[PerLayer] = []
        self._flags, self.trained_since, self._first_weights = (self.per_layer() for _ in range(3))

    @property
    def rate(self) -> float:
        """The latest learning rate of the first optimizer, or NaN."""
        return self.points.get("lr", self.points.get("lr/opt0", math.nan))

    @property
    def skill(self) -> float:
        """How well the outputs last fitted their targets: 0 at chance, 1 for a perfect fit, and NaN if unknown."""
        return self.points.get(stats.SKILL, math.nan)

    @property
    def largest_loss(self) -> float:
        """The magnitude of the latest loss. Of several optimizers, the largest."""
        losses = [abs(value) for name, value in self.points.items() if name.partition("/")[0] == "loss"]
        return max(losses, default=math.nan)

    @property
    def has_several_optimizers(self) -> bool:
        return any("/opt" in name for name in self.points)

    @property
    def networks(self) -> list[np.ndarray]:
        """A mask over the layers for each network, whose layers all feed the same outputs."""
        return groups_of(self.current, stats.NETWORK, len(self.layers))

    @property
    def families(self) -> list[np.ndarray]:
        """A mask over the layers for each group of networks that are connected."""
        return groups_of(self.current, stats.FAMILY, len(self.layers))

    @property
    def outputs(self) -> np.ndarray:
        """A mask of the matrices whose outputs a loss reads."""
        return outputs_of(self.current, self.matrices)

    def per_layer(self) -> PerLayer:
        """A memory for a rule's own use."""
        self._per_layer.append(PerLayer(len(self.layers)))
        return self._per_layer[-1]

    def add_row(self, row: Row) -> bool:
        """Returns whether a window has moved on."""
        if row.layers is not self.layers and row.layers != self.layers:
            self._realign(row.layers)
        if not self.rows:
            self.first_step, self.first_epoch = row.step, row.epoch
        self.rows, self.step, self.epoch = self.rows + 1, row.step, row.epoch
        kept = {stat: row.stats[stat].values for stat in self.stats if stat in row.stats}
        self.current = values = dict(zip(kept, _finite(np.array(list(kept.values()))), strict=True))
        self.sources.update(source for source in stats.SOURCES if f"{source}_l2" in values)
        totals = [value for key, value in row.summary.items() if key.partition("/opt")[0] == f"{stats.SUMMARY}grad_l2"]
        for name, value in ((LOSS, row.loss), (TOTAL_NORM, max(totals, default=None))):
            if value is not None and math.isfinite(value):
                values[name] = np.array([value])
        if self.first_loss is None and LOSS in values:
            self.first_loss = row.loss
        if stats.FLAGS in values:
            self._flags.values = (_bits(self._flags.values) | _bits(values[stats.FLAGS])).astype(float)
            self.trained_since.keep_first(np.where(has(values[stats.FLAGS], Flag.STEPPED), row.step, np.nan))
        self._note_course(row)
        moved = False
        for name in values:
            window = self._windows.setdefault(name, deque(maxlen=WINDOW))
            if not window or row.step - window[-1][0] >= SPACING:
                window.append((row.step, values[name]))
                self._recent.pop(name, None)
                moved = True
        return moved

    def add_curves(self, step: int, curves: Mapping[str, float]) -> None:
        self.points.update(curves)
        if math.isfinite(loss := curves.get("loss", math.nan)):
            self.course.note_loss(loss, curves.get("grad_l2", 0.0))
        for name in curves:
            self.curve_spans.setdefault(name.partition("/")[0], [step, step])[1] = step

    def add_note(self, note: Note) -> None:
        self.topics.add(note.topic)
        if note.topic == CONFLICTS:
            self.course.conflicts = note.facts
        self.obstacles.pop(note.topic, None)
        if reason := note.facts.get(UNCHECKED):
            self.obstacles[note.topic] = reason

    def recent(self, name: str) -> Recent | None:
        """``None`` until the window is long enough to conclude from."""
        window = self._windows.get(name, deque())
        if len(window) < FEWEST_ROWS or window[-1][0] - window[0][0] < SHORTEST_SPAN:
            return None
        if name not in self._recent:
            self._recent[name] = Recent(*map(np.array, zip(*window, strict=True)))
        return self._recent[name]

    def latest(self, name: str) -> np.ndarray:
        """The last entry of a window."""
        window = self._windows.get(name)
        return window[-1][1] if window else np.full(len(self.layers), np.nan)

    def ever(self, flag: Flag) -> np.ndarray:
        return has(self._flags.values, flag)

    def names(self, chosen: np.ndarray) -> tuple[str, ...]:
        return tuple(self.layers[index].name for index in np.arange(len(self.layers))[chosen])

    def _note_course(self, row: Row) -> None:
        absent = np.full(len(self.layers), np.nan)
        updates, weights = (self.current.get(stat, absent) for stat in ("weight_update_ratio", "weight_l2"))
        self._first_weights.keep_first(weights)
        growth, epochs = weights / self._first_weights.values, row.epoch - self.first_epoch
        self.course.note_measured(self.rows == 1, epochs, self.skill, updates[self.matrices], growth[self.matrices])

    def _realign(self, layers: tuple[Layer, ...]) -> None:
        """Layers are added, and move when they first run."""
        places = {layer.name: place for place, layer in enumerate(self.layers)}
        sources = np.array([places.get(layer.name, -1) for layer in layers], int)

        def moved(values: np.ndarray) -> np.ndarray:
            return np.append(values, np.nan)[sources]

        for memory in self._per_layer:
            memory.values = moved(memory.values)
        for name in self._windows.keys() - {LOSS, TOTAL_NORM}:
            self._windows[name] = deque(((step, moved(values)) for step, values in self._windows[name]), WINDOW)
        self.layers, self._recent = layers, {}
        self.matrices = np.array([layer.holds == "matrix" for layer in layers], bool)


def has(flags: np.ndarray, flag: Flag) -> np.ndarray:
    return _bits(flags) & int(flag) != 0


def _bits(flags: np.ndarray) -> np.ndarray:
    return np.fmax(flags, 0).astype(int)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)
