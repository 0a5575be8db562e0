"""What the terminal, the page and a notebook all say about a run. It is read in bounded time."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lightning_gradwatch.diagnosis.diagnoser import diagnosis_of
from lightning_gradwatch.history.events import Finding, Incident, tally_of_samples
from lightning_gradwatch.history.files import run_name
from lightning_gradwatch.history.reader import (
    HistoryReader,
    describe_extent,
    last_step_of,
    read_layers,
    read_rows,
    read_steps,
)
from lightning_gradwatch.history.row import Column
from lightning_gradwatch.history.wording import card, counted
from lightning_gradwatch.report.trouble import Trouble
from lightning_gradwatch.report.verdict import has_ended_badly, verdict_of

COLUMNS = ("grad_l2", "act_rms", "weight_update_ratio", "act_dead", "act_saturated", "attn_logit_max")
_TRENDS, _TREND_LENGTH = 2, 12
# Of a longer run, the table reads evenly spaced steps and the last ones.
_SPACED_ROWS, _LAST_ROWS = 20 * _TREND_LENGTH, 60
_BARS = "▁▂▃▄▅▆▇█"
# A trend spans at least a factor of ten, so that the noise of a steady layer looks flat.
_LEAST_DECADES = 1.0


@dataclass(frozen=True)
class LayerLine:
    """One layer's line in the table of a run."""

    name: str
    type: str
    latest: dict[str, float]
    """The last value of each column that the layer has."""
    trends: dict[str, str]
    findings: list[str]


@dataclass(frozen=True)
class Digest:
    """A run in short: its verdict, findings, incidents and layers."""

    name: str
    steps: list[int]
    findings: list[Finding]
    unchecked: dict[str, str]
    incidents: list[Incident]
    columns: list[str]
    layers: list[LayerLine]
    trouble: Trouble
    story: list[str]
    """The sentences of the verdict."""

    @classmethod
    def of(cls, history: HistoryReader) -> "Digest":
        (findings, unchecked), recorded, steps = diagnosis_of(history), history.stats, read_steps(history)
        columns = [stat for stat in COLUMNS if stat in recorded] or recorded[:1]
        lines = [
            LayerLine(layer.name, layer.type, {}, {}, [found.kind for found in findings if layer.name in found.layers])
            for layer in read_layers(history)
        ]
        _fill(lines, history, columns, steps)
        incidents, curves = history.incidents, history.curves
        trouble = Trouble.of(history, steps, recorded, curves)
        story = verdict_of(findings, incidents, curves.get("loss"))
        return cls(run_name(history.path), steps, findings, unchecked, incidents, columns, lines, trouble, story)

    @property
    def extent(self) -> str:
        return describe_extent(self.steps, len(self.layers))

    @property
    def trended(self) -> list[str]:
        """The columns that are shown with their trend."""
        return self.columns[:_TRENDS]

    @property
    def needs_attention(self) -> bool:
        return bool(self.findings or self.incidents)

    @property
    def verdict(self) -> str:
        return " ".join(self.story)

    @property
    def main_incident(self) -> Incident | None:
        """The one that ended the run, or else the first."""
        return self.incidents[-1 if has_ended_badly(self.incidents) else 0] if self.incidents else None

    @property
    def samples(self) -> str | None:
        return tally_of_samples(self.incidents)

    @property
    def unchecked_by_reason(self) -> list[str]:
        kinds = defaultdict(list)
        for kind, reason in self.unchecked.items():
            kinds[reason].append(kind)
        return [f"{', '.join(names)}: {reason.rstrip('.')}." for reason, names in kinds.items()]


def as_card(history: HistoryReader) -> str:
    digest = Digest.of(history)
    texts = [digest.verdict, digest.samples, *digest.findings, digest.main_incident]
    if digest.unchecked:
        texts.append(f"{counted(len(digest.unchecked), 'kind')} of finding could not be checked: see `unchecked`.")
    return card(f"{digest.name}: {digest.extent}", [str(text) for text in texts if text], digest.needs_attention)


def summary_of(history: HistoryReader) -> dict[str, object]:
    """A run's line in a list of runs."""
    findings, incidents, curves = diagnosis_of(history).findings, history.incidents, history.curves
    return {
        "verdict": " ".join(verdict_of(findings, incidents, curves.get("loss"))),
        "needsAttention": bool(findings or incidents),
        "isHalted": has_ended_badly(incidents),
        "lastStep": last_step_of(read_steps(history), curves, incidents),
    }


def extent_of(history: HistoryReader) -> str:
    return describe_extent(read_steps(history), len(read_layers(history)))


def cell(value: float | None) -> str:
    return "" if value is None else "NaN" if math.isnan(value) else f"{value:.3g}"


def _fill(lines: list[LayerLine], history: HistoryReader, stats: list[str], steps: list[int]) -> None:
    spaced = steps[:: max(len(steps) // _SPACED_ROWS, 1) | 1]  # an odd stride meets optimizers that take turns
    rows = list(read_rows(history, stats, steps=sorted({*spaced, *steps[-_LAST_ROWS:]})))
    in_trend = np.isin([row.step for row in rows], spaced)
    places = {line.name: at for at, line in enumerate(lines)}
    # A running fit may just have added a layer. It goes to a last column that nobody reads.
    orders = {layers: [places.get(layer.name, -1) for layer in layers] for layers in {row.layers for row in rows}}
    for stat in stats:
        values = np.full((len(rows), len(lines) + 1), np.nan)
        present = np.zeros(values.shape, bool)
        for at, row in enumerate(rows):
            if stat in row.stats:
                order = orders[row.layers]
                values[at, order], present[at, order] = row.stats[stat]
        if not present.any():
            continue
        trend = _medians(values[in_trend], present[in_trend]) if stat in stats[:_TRENDS] else None
        for at in np.flatnonzero(present[:, :-1].any(axis=0)).tolist():
            lines[at].latest[stat] = float(values[present[:, at], at][-1])
            if trend is not None:
                lines[at].trends[stat] = _sparkline(trend.values[:, at], trend.present[:, at])


def _medians(values: np.ndarray, present: np.ndarray) -> Column:
    """For each stretch of the run. It is not finite only where most values are not."""
    stretches = np.array_split(np.arange(len(values)), min(len(values), _TREND_LENGTH))
    counts = np.array([present[rows].sum(axis=0) for rows in stretches])
    ordered = [np.sort(np.abs(values[rows]), axis=0) for rows in stretches]  # NaN sorts last
    middles = np.maximum(counts - 1, 0) // 2
    medians = [np.take_along_axis(each, at[None], 0)[0] for each, at in zip(ordered, middles, strict=True)]
    return Column(np.array(medians), counts > 0)


def _sparkline(values: np.ndarray, present: np.ndarray) -> str:
    """On a log scale, with ``!`` for a non-finite value, ``0`` for zero and a space for none."""
    drawn = np.isfinite(values) & (values != 0)
    logs = np.log10(np.abs(np.where(drawn, values, 1)))
    low, high = (logs[drawn].min(), logs[drawn].max()) if drawn.any() else (0, 0)
    # The middle of the range lies within a bar, so that noise does not flip between two.
    levels = (logs - (low + high) / 2) / max(high - low, _LEAST_DECADES) * (len(_BARS) - 1) + len(_BARS) / 2 - 0.25
    bars = np.array(list(_BARS))[levels.astype(int).clip(0, len(_BARS) - 1)]
    return "".join(np.select([~present, drawn, values == 0], [" ", bars, "0"], "!"))
