"""What the rules see: the last few measured steps, and a little that is remembered of the whole run."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.records import stats
from lightning_gradwatch.records.row import Flag, Layer, Row

# A finding must hold over time. Neighbouring steps say the same, so a window takes at most every fifth.
WINDOW = 8
SPACING = 5
FEWEST_ROWS = 3
SHORTEST_SPAN = 30

LOSS, TOTAL_NORM = "loss", "total_norm"
_WINDOWED = (
    *("grad_rms", "grad_l2", "weight_l2", "weight_update_ratio", "act_dead", "act_saturated", "act_mean"),
    *("act_abs_mean", "act_grad_l2", "act_grad_rms", "act_grad_abs_mean"),
    *(stats.LONG_DEAD, stats.LEARNING_RATE, stats.FLAGS),
)
NEEDED_STATS = (*_WINDOWED, "grad_l2_peak", "weight_rms")

# One step that changes a matrix by its own size, and by this much a value, has overwritten it. The second bound
# spares layers that start at or near zero: usual weights are 0.01 to 0.3, and usual steps 1e-5 to 1e-2.
JUMP_RATIO = 1.0
JUMP_SIZE = 0.2


class Trace(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """Steps by layers. Absent and non-finite cells are NaN, so every comparison with them is false."""

    @property
    def median(self) -> np.ndarray:
        """NaN for a layer with too few values."""
        ordered, count = np.sort(self.values, axis=0), (~np.isnan(self.values)).sum(axis=0)
        middle = np.take_along_axis(ordered, np.array([np.maximum(count - 1, 0) // 2, count // 2]), axis=0)
        return np.where(count >= FEWEST_ROWS, middle.mean(axis=0), np.nan)

    def first_step(self, shown: np.ndarray) -> int:
        """The first step at which ``shown`` holds for any layer."""
        return int(self.steps[shown.reshape(len(self.steps), -1).any(axis=1).argmax()])


class Jump(NamedTuple):
    step: int
    layers: tuple[str, ...]
    ratio: float
    loss: float | None


class Evidence:
    """Its size depends on the number of layers, and not on the length of the run."""

    def __init__(self) -> None:
        self.layers: tuple[Layer, ...] = ()
        self.matrices = np.zeros(0, bool)
        self.first_step = self.first_epoch = self.step = self.epoch = -1
        self.first_loss: float | None = None
        self.usual_norm = math.inf
        """The lowest total gradient norm that a whole window has had as its median."""
        self.jump: Jump | None = None
        self._windows: dict[str, deque[tuple[int, np.ndarray]]] = {}
        self._memory: dict[str, np.ndarray] = {}

    def add(self, row: Row) -> bool:
        """Returns whether a window has moved on."""
        if row.layers is not self.layers and row.layers != self.layers:
            self._realign(row.layers)
        if self.first_step < 0:
            self.first_step, self.first_epoch = row.step, row.epoch
        self.step, self.epoch = row.step, row.epoch
        values = {stat: _finite(row.stats[stat].values) for stat in NEEDED_STATS if stat in row.stats}
        totals = [value for key, value in row.summary.items() if key.partition("/opt")[0] == f"{stats.SUMMARY}grad_l2"]
        for name, value in ((LOSS, row.loss), (TOTAL_NORM, max(totals, default=None))):
            if value is not None and math.isfinite(value):
                values[name] = np.array([value])
        self._remember(row, values)
        moved = False
        for name in values.keys() & {*_WINDOWED, LOSS, TOTAL_NORM}:
            window = self._windows.setdefault(name, deque(maxlen=WINDOW))
            if not window or row.step - window[-1][0] >= SPACING:
                window.append((row.step, values[name]))
                moved = True
        if moved and (norms := self.trace(TOTAL_NORM)) and norms.median[0] > 0:
            self.usual_norm = min(self.usual_norm, float(norms.median[0]))
        return moved

    def trace(self, name: str) -> Trace | None:
        """``None`` until the window is long enough to conclude from."""
        window = self._windows.get(name, deque())
        if len(window) < FEWEST_ROWS or window[-1][0] - window[0][0] < SHORTEST_SPAN:
            return None
        return Trace(np.array([step for step, _ in window]), np.array([values for _, values in window]))

    def latest(self, name: str) -> np.ndarray:
        window = self._windows.get(name)
        return window[-1][1] if window else np.full(len(self.layers), np.nan)

    def remembered(self, name: str) -> np.ndarray:
        """NaN for the layers of which it is not known."""
        return self._memory.get(name, np.full(len(self.layers), np.nan))

    def ever(self, flag: Flag) -> np.ndarray:
        return has(self.remembered("flags"), flag)

    def names(self, chosen: np.ndarray) -> tuple[str, ...]:
        return tuple(self.layers[index].name for index in np.arange(len(self.layers))[chosen])

    def _remember(self, row: Row, values: dict[str, np.ndarray]) -> None:
        memory = self._memory
        if self.first_loss is None and LOSS in values:
            self.first_loss = row.loss
        for name, stat in (("highest_gradient", "grad_l2_peak"), ("highest_update", "weight_update_ratio")):
            if stat in values:
                memory[name] = np.fmax(self.remembered(name), values[stat])
        if "act_saturated" in values:
            self._keep_first("first_saturation", values["act_saturated"])
        if stats.FLAGS in values:
            memory["flags"] = (_bits(self.remembered("flags")) | _bits(values[stats.FLAGS])).astype(float)
            self._keep_first("trained_since", np.where(has(values[stats.FLAGS], Flag.STEPPED), row.step, np.nan))
        if self.jump is None and "weight_update_ratio" in values and "weight_rms" in values:
            ratio = values["weight_update_ratio"]
            jumped = self.matrices & (ratio >= JUMP_RATIO) & (ratio * values["weight_rms"] >= JUMP_SIZE)
            if jumped.any():
                self.jump = Jump(row.step, self.names(jumped), float(ratio[jumped].max()), row.loss)

    def _keep_first(self, name: str, values: np.ndarray) -> None:
        known = self.remembered(name)
        self._memory[name] = np.where(np.isnan(known), values, known)

    def _realign(self, layers: tuple[Layer, ...]) -> None:
        """Layers are added, and move when they first run."""
        places = {layer.name: place for place, layer in enumerate(self.layers)}
        sources = np.array([places.get(layer.name, -1) for layer in layers], int)

        def moved(values: np.ndarray) -> np.ndarray:
            return np.append(values, np.nan)[sources]

        self._memory = {name: moved(values) for name, values in self._memory.items()}
        for name in self._windows.keys() - {LOSS, TOTAL_NORM}:
            self._windows[name] = deque(((step, moved(values)) for step, values in self._windows[name]), WINDOW)
        self.layers = layers
        self.matrices = np.array([layer.holds == "matrix" for layer in layers], bool)


def has(flags: np.ndarray, flag: Flag) -> np.ndarray:
    return _bits(flags) & int(flag) != 0


def _bits(flags: np.ndarray) -> np.ndarray:
    return np.fmax(flags, 0).astype(int)


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)
