"""The steps and layers that a picture must point out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.events import Finding, Incident, rollback_target
from lightning_gradwatch.history.reader import HistoryReader, read_diagnosis
from lightning_gradwatch.report.grid import Grid
from lightning_gradwatch.report.verdict import title_of

# An incident that names more layers than this is about the whole network.
_MOST_BLAMED = 4


class Events(NamedTuple):
    """When the incidents and findings were, and the layers that they single out."""

    incidents: Sequence[int] = ()
    findings: Sequence[int] = ()
    kinds: Sequence[str] = ()
    """Those of the findings, in words and in the order of their steps."""
    layers: Sequence[str] = ()
    spikes: Sequence[int] = ()
    targets: Sequence[int] = ()
    """The steps to which rollbacks went."""

    @classmethod
    def of(cls, history: HistoryReader, by: str = "step") -> "Events":
        incidents, diagnosis = history.incidents, read_diagnosis(history)
        findings = diagnosis.findings if diagnosis else []
        return cls(
            sorted({getattr(incident, by) for incident in incidents}),
            sorted({max(finding.step, 0) for finding in findings if by == "step"}),
            [title_of(finding) for finding in sorted(findings, key=lambda finding: finding.step)],
            blamed_layers(findings, incidents),
            [spike.step for spike in history.spikes if by == "step"],
            sorted({step for step in map(rollback_target, incidents) if step is not None and by == "step"}),
        )


def blamed_layers(findings: Sequence[Finding], incidents: Sequence[Incident]) -> list[str]:
    """The first few of each event come first."""
    names = [name for finding in findings for name in finding.layers[:_MOST_BLAMED]]
    for incident in incidents:
        names += [incident.origin.layer] if incident.origin and incident.origin.layer else []
        names += incident.layers if len(incident.layers) <= _MOST_BLAMED else ()
    return list(dict.fromkeys([*names, *(name for finding in findings for name in finding.layers)]))


def standing_out(grid: Grid) -> list[int]:
    """The places of the layers that alone were non-finite or zero, or are highest or lowest, or moved most."""
    values = grid.thinned(200).values
    sizes = np.ma.masked_invalid(np.abs(values))
    places = [int(first) for _, _, first, last in grid.patches if last - first < _MOST_BLAMED][:_MOST_BLAMED]
    if sizes.count():
        usual, peak = np.ma.median(sizes, axis=0), sizes.max(axis=0)
        late = np.ma.median(sizes[-max(len(sizes) // 10, 1) :], axis=0)
        with np.errstate(all="ignore"):
            change = late / np.ma.median(sizes[: max(len(sizes) // 10, 1)], axis=0)
            picks = peak.argmax(), late.argmin(), (peak / usual).argmax(), change.argmax(), change.argmin()
        places += [int(pick) for pick in picks]
    return list(dict.fromkeys(places))


def notable_layers(grid: Grid, blamed: Sequence[str]) -> list[int]:
    """Places in the grid, the most important first."""
    places = {name: at for at, name in enumerate(grid.layers)}
    named = [places[name] for name in blamed if name in places]
    return list(dict.fromkeys([*named[: 2 * _MOST_BLAMED], *standing_out(grid), *named]))
