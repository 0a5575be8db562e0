"""What the terminal and the page both say about a run."""

import math
from dataclasses import dataclass

import numpy as np

from lightning_gradwatch.diagnosis.diagnoser import diagnose
from lightning_gradwatch.diagnosis.evidence import FEWEST_ROWS, SHORTEST_SPAN
from lightning_gradwatch.records.events import Finding, Incident
from lightning_gradwatch.records.grid import Grid
from lightning_gradwatch.records.history import History, read_layers, read_steps
from lightning_gradwatch.records.wording import counted

COLUMNS = ("grad_l2", "act_rms", "weight_update_ratio", "act_dead", "act_saturated")
_TREND_LENGTH = 16
_BARS = "▁▂▃▄▅▆▇█"
# A trend spans at least a factor of ten, so that the noise of a steady layer looks flat.
_LEAST_DECADES = 1.0


@dataclass(frozen=True)
class LayerLine:
    name: str
    type: str
    latest: dict[str, float]
    """The last value of each column that the layer has."""
    trends: dict[str, str]
    findings: list[str]


@dataclass(frozen=True)
class Digest:
    steps: list[int]
    findings: list[Finding]
    incidents: list[Incident]
    columns: list[str]
    layers: list[LayerLine]

    @classmethod
    def of(cls, history: History) -> "Digest":
        findings, recorded = diagnose(history), history.stats
        columns = [stat for stat in COLUMNS if stat in recorded] or recorded[:1]
        lines = {
            layer.name: LayerLine(layer.name, layer.type, {}, {}, [f.kind for f in findings if layer.name in f.layers])
            for layer in read_layers(history)
        }
        for stat in columns:
            grid = Grid.of(history, stat)
            coarse = grid.thinned(_TREND_LENGTH)
            last = len(grid.times) - 1 - grid.present[::-1].argmax(axis=0)
            for at, name in enumerate(grid.layers):
                if name in lines:  # a running fit may just have added it
                    lines[name].latest[stat] = float(grid.values[last[at], at])
                    lines[name].trends[stat] = _sparkline(coarse.values[:, at], coarse.present[:, at])
        return cls(read_steps(history), findings, history.incidents, columns, list(lines.values()))

    @property
    def extent(self) -> str:
        span = f" ({self.steps[0]:,} to {self.steps[-1]:,})" if self.steps else ""
        return f"{counted(len(self.steps), 'measured step')}{span}, {counted(len(self.layers), 'layer')}"

    @property
    def verdict(self) -> str:
        parts = [finding.kind.replace("_", " ") for finding in self.findings]
        if self.incidents:
            last = self.incidents[-1]
            ended = f", and the run ended at step {last.step}" if last.action in ("raised", "stopped") else ""
            parts.append(counted(len(self.incidents), "incident") + ended)
        if parts:
            return f"Needs attention: {'; '.join(parts)}."
        if len(self.steps) < FEWEST_ROWS or self.steps[-1] - self.steps[0] < SHORTEST_SPAN:
            return f"No incidents. A diagnosis needs {FEWEST_ROWS} measured steps that span {SHORTEST_SPAN} steps."
        return "No findings and no incidents."

    def trend_of(self, line: LayerLine) -> str:
        """That of the first column that the layer has."""
        return next((line.trends[stat] for stat in self.columns if stat in line.trends), "")


def cell(value: float | None) -> str:
    return "" if value is None else "NaN" if math.isnan(value) else f"{value:.3g}"


def _sparkline(values: np.ndarray, present: np.ndarray) -> str:
    """On a log scale, with ``!`` for a non-finite value, ``0`` for zero and a space for none."""
    drawn = np.isfinite(values) & (values != 0)
    logs = np.log10(np.abs(np.where(drawn, values, 1)))
    low, high = (logs[drawn].min(), logs[drawn].max()) if drawn.any() else (0, 0)
    levels = ((logs - (low + high) / 2) / max(high - low, _LEAST_DECADES) + 0.5) * len(_BARS)
    bars = np.array(list(_BARS))[levels.astype(int).clip(0, len(_BARS) - 1)]
    return "".join(np.select([~present, drawn, values == 0], [" ", bars, "0"], "!"))
