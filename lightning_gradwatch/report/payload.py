"""The data that the scripts of a page draw: of one run, or of two that are compared."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_gradwatch.diagnosis.kinds import symptom_rule
from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.events import Finding, Incident, rollback_target
from lightning_gradwatch.history.reader import HistoryReader, read_layers
from lightning_gradwatch.history.row import Layer
from lightning_gradwatch.history.stats import SOURCE_NOUNS, meaning_of, shown_name
from lightning_gradwatch.report.blocks import find_stacks
from lightning_gradwatch.report.comparison import Difference
from lightning_gradwatch.report.digest import COLUMNS, Digest
from lightning_gradwatch.report.grid import SPIKING, Envelope, Grid, axis_of, by_title, chart_scale
from lightning_gradwatch.report.histograms import Distribution, read_distributions, telling_steps
from lightning_gradwatch.report.notable import blamed_layers, notable_layers
from lightning_gradwatch.report.pairs import layer_pairs
from lightning_gradwatch.report.ratios import both_curves, ratio_grid
from lightning_gradwatch.report.scale import Scale
from lightning_gradwatch.report.trouble import spike_in_words
from lightning_gradwatch.report.verdict import heading_of, title_of

# At four bytes a cell and one a bin, both in base64, the page stays under 15 MB.
_MOST_CELLS, _MOST_BINS = 1_800_000, 2_000_000
_MOST_COLUMNS, _MOST_HISTOGRAM_STEPS, _BINS = 2000, 60, 41
# The statistics that people look at first get this many times the columns of the others.
_MAIN_WEIGHT = 6


def run_payload(history: HistoryReader, digest: Digest) -> dict[str, Any]:
    weights = {stat: _MAIN_WEIGHT if stat in COLUMNS[:3] else 1 for stat in history.stats}
    layer_count = max(len(digest.layers), 1)
    columns = _MOST_CELLS / layer_count / max(sum(weights.values()), 1)
    histogram_steps = int(np.clip(_MOST_BINS / layer_count / len(SOURCE_NOUNS) / _BINS, 1, _MOST_HISTOGRAM_STEPS))
    grids, histograms = [], []
    for stat, weight in weights.items():
        whole = Grid.of(history, stat)
        grids.append((whole.thinned(int(np.clip(columns * weight, 2, _MOST_COLUMNS))), len(whole.times)))
        if (source := stat.removesuffix("_inf")) in SOURCE_NOUNS:
            steps = telling_steps(whole, histogram_steps)
            histograms.append(
                (source, steps, whole.layers, read_distributions(history, source, whole.layers, steps, _BINS))
            )
    layers, curves = read_layers(history), history.curves  # last, because a running fit may add to them
    places = {layer.name: at for at, layer in enumerate(layers)}
    blamed = blamed_layers(digest.findings, digest.incidents)
    events = [*_findings(digest.findings), *_incidents(digest.incidents)]
    shown_first = [stat for finding in digest.findings for stat in _evidence(finding)]
    return {
        "span": _span(digest.steps, events, curves.values()),
        "layers": _layers(layers),
        "blamed": [places[name] for name in blamed if name in places],
        "flagged": {
            found.kind: {"layers": [places[name] for name in found.layers if name in places], "stats": _evidence(found)}
            for found in digest.findings
        },
        "stacks": [stack._asdict() for stack in find_stacks(layers)],
        "opening": next((stat for stat in (*shown_first, *weights) if stat in weights), None),
        "events": events,
        "spikes": [{"step": spike.step, "text": spike_in_words(spike)} for spike in digest.trouble.spikes],
        "curves": [_chart(title, named) for title, named in by_title(curves).items()],
        "stats": [_stat(grid, step_count, places, blamed) for grid, step_count in grids],
        "histograms": [_histograms(*each, places) for each in histograms if each[-1]],
    }


def comparison_payload(a: HistoryReader, b: HistoryReader, difference: Difference | None) -> dict[str, Any]:
    """Its statistics are the second run's over the first's."""
    pairs, charts = layer_pairs(a, b), both_curves(a, b, ("first", "second"))
    shared = {name for pair in pairs for name in pair.layers}
    layers = [layer for layer in read_layers(a) if layer.name in shared]
    places = {layer.name: at for at, layer in enumerate(layers)}
    parted = list(difference.layers) if difference and 2 * len(difference.layers) <= len(layers) else []
    events = [{"type": "finding", "id": 0, "step": difference.step, "text": "the runs part"}] if difference else []
    for which, history in (("first", a), ("second", b)):
        events += [each | {"text": f"{each['text']}, in the {which} run"} for each in _incidents(history.incidents)]
    columns = int(np.clip(_MOST_CELLS / max(len(layers) * len(pairs), 1), 2, _MOST_COLUMNS))
    stats = []
    for pair in pairs:
        decades = ratio_grid(pair).thinned(columns)
        low, high = 10**decades.scale.low, 10**decades.scale.high
        ratios = replace(decades, values=10 ** decades.values.clip(-30, 30), scale=Scale("log", low, high, low, high))
        meaning = f"{meaning_of(pair.stat)}, second run / first run"
        stats.append(_stat(ratios, len(pair.steps), places, parted) | {"meaning": meaning, "isRatio": True})
    names = [pair.stat for pair in pairs]
    curves = [curve for named in charts.values() for curve in named.values()]
    return {
        "span": _span([int(step) for pair in pairs for step in pair.steps[[0, -1]]], events, curves),
        "layers": _layers(layers),
        "blamed": [places[name] for name in parted if name in places],
        "flagged": {},
        "stacks": [stack._asdict() for stack in find_stacks(layers)],
        "opening": next((stat for stat in (difference and difference.stat, "grad_l2", *names) if stat in names), None),
        "events": events,
        "spikes": [],
        "curves": [_chart(title, named) for title, named in charts.items()],
        "stats": stats,
        "histograms": None,
    }


def _span(steps: Sequence[int], events: list[dict[str, Any]], curves: Iterable[Curve]) -> list[float]:
    times = [*steps, *(event["step"] for event in events), *(int(s) for curve in curves for s in curve.steps[[0, -1]])]
    return [min(times, default=0) - 0.5, max(times, default=0) + 0.5]


def _layers(layers: Sequence[Layer]) -> list[dict[str, str]]:
    return [{"name": shown_name(layer.name), "type": layer.type} for layer in layers]


def _evidence(finding: Finding) -> Sequence[str]:
    """The statistics that show a finding, the most telling first."""
    if (rule := symptom_rule(finding.kind)) is None:
        return ()
    needs = rule.needs
    return sorted(needs.stats, key=lambda stat: not stat.startswith(needs.sources))


def _findings(findings: Sequence[Finding]) -> Iterator[dict[str, Any]]:
    for at, finding in enumerate(findings):
        yield {"type": "finding", "id": at, "step": max(finding.step, 0), "text": title_of(finding)}


def _incidents(incidents: Sequence[Incident]) -> Iterator[dict[str, Any]]:
    for at, incident in enumerate(incidents):
        yield {"type": "incident", "id": at, "step": incident.step, "text": heading_of(incident)}
        if (target := rollback_target(incident)) is not None:
            yield {"type": "rollback", "id": at, "step": target, "text": f"rolled back to here from {incident.step}"}


def _chart(title: str, named: dict[str, Curve]) -> dict[str, Any]:
    lines = []
    for name, curve in named.items():
        line = Envelope.of(curve, _MOST_COLUMNS)
        values = {key: _floats(getattr(line, key)) for key in ("mean", "low", "high")}
        nonfinite = line.nonfinite[:: len(line.nonfinite) // _MOST_COLUMNS + 1]
        lines.append({"name": name, "steps": line.steps.tolist(), "nonfinite": nonfinite.tolist(), **values})
    return {
        "title": title,
        "scale": _scale(chart_scale(title, named)),
        "lines": lines,
        "spiking": title in SPIKING,
        "axis": axis_of(title),
    }


def _stat(grid: Grid, step_count: int, places: dict[str, int], blamed: list[str]) -> dict[str, Any]:
    """Its cells go by layer and step. NaN is an absent one, and infinity one that had no finite value."""
    return {
        "name": grid.stat,
        "meaning": meaning_of(grid.stat),
        "steps": grid.times.tolist(),
        "thinned": len(grid.times) < step_count,
        "layers": [places[name] for name in grid.layers],
        "notable": [places[grid.layers[at]] for at in notable_layers(grid, blamed)],
        "scale": _scale(grid.scale),
        "patches": grid.patches.tolist(),
        "cells": _floats(np.where(grid.present & np.isnan(grid.values), np.inf, grid.values).T),
    }


def _histograms(
    source: str, steps: list[int], layers: list[str], distributions: list[Distribution], places: dict[str, int]
) -> dict[str, Any]:
    """A bin is one byte: 254 times the square root of its share, or 255 for a step without a finite value."""
    roots = np.sqrt(np.stack([distribution.shares for distribution in distributions]).clip(0, 1))
    return {
        "noun": SOURCE_NOUNS[source],
        "steps": steps,
        "layers": [places[name] for name in layers],
        "ranges": [[distribution.low, distribution.high] for distribution in distributions],
        "size": _BINS,
        "bins": base64.b64encode(np.nan_to_num(np.rint(254 * roots), nan=255).astype(np.uint8).tobytes()).decode(),
    }


def _scale(scale: Scale) -> dict[str, Any]:
    return scale._asdict() | {"beyond": scale.beyond}


def _floats(values: np.ndarray) -> str:
    """As float32, where a finite value stays finite and one that is not zero stays so."""
    limits = np.finfo(np.float32)
    sized = np.where(np.isinf(values), values, np.sign(values) * np.abs(values).clip(limits.tiny, limits.max))
    return base64.b64encode(sized.astype("<f4").tobytes()).decode()
