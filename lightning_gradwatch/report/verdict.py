"""What happened in a run, as a few plain sentences in the order of the events. Every view opens with them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.diagnoser import diagnosis_of
from lightning_gradwatch.diagnosis.kinds import symptom_rule
from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.events import Finding, Incident, nonfinite_subject, rollback_target
from lightning_gradwatch.history.reader import HistoryReader
from lightning_gradwatch.history.stats import shown_name
from lightning_gradwatch.history.wording import counted, listing

ALL_WELL = "No findings and no incidents."
_MOST_EVENTS = 4
# A loss has blown up at this many times its first value. It was still low at that value, or at twice its lowest.
_BLOWN_UP, _STILL_LOW = 1000, 2


class _Event(NamedTuple):
    step: int
    sentence: str


def verdict_of(findings: Sequence[Finding], incidents: Sequence[Incident], loss: Curve | None = None) -> list[str]:
    """Of many events, the first ones and the last are told."""
    ending = incidents[-1:] if has_ended_badly(incidents) else ()
    groups = defaultdict(list)
    for incident in incidents[: len(incidents) - len(ending)]:
        groups[incident.kind, incident.action].append(incident)
    events = [*map(_finding, findings), *_blow_up(incidents, loss), *map(_incidents, groups.values())]
    events = sorted(events, key=lambda event: event.step) + [_incidents(ending) for _ in ending]
    sentences = [event.sentence for event in events]
    if (more := len(sentences) - _MOST_EVENTS) > 1:
        sentences[_MOST_EVENTS - 1 : -1] = [f"{more} more problems followed."]
    return sentences or [ALL_WELL]


def story_of(history: HistoryReader) -> list[str]:
    return verdict_of(diagnosis_of(history).findings, history.incidents, history.curves.get("loss"))


def has_ended_badly(incidents: Sequence[Incident]) -> bool:
    return any(incident.action in ("raised", "stopped") for incident in incidents[-1:])


def title_of(finding: Finding) -> str:
    """Such as "dead units". The rules of the set-up import torch, so their titles are read from the message."""
    title = finding.kind.replace("_", " ")
    if rule := symptom_rule(finding.kind):
        title = rule.title
    elif opening := re.match(r"(.+?)( in ['\"].*?)?, from step -?\d+\. ", finding.message):
        title = opening[1]
    return title[:1].lower() + title[1:]


def heading_of(incident: Incident) -> str:
    return f"{_what_went_wrong(incident)}, {incident.action.replace('_', ' ')}"


def _what_went_wrong(incident: Incident) -> str:
    if incident.kind != "nonfinite":
        return {"spike": "a gradient spike", "divergence": "a diverging loss"}[incident.kind]
    return f"non-finite {nonfinite_subject(incident)}"


def _finding(finding: Finding) -> _Event:
    where = f" in {listing(map(shown_name, finding.layers), 1)}" if finding.layers else ""
    samples = f" ({listing(finding.samples, 3)})" if finding.samples else ""
    when = f"From step {finding.step}" if finding.step > 0 else "From the start"
    return _Event(finding.step, f"{when}: {title_of(finding)}{samples or where}{_line(finding.file, finding.line)}.")


def _blow_up(incidents: Sequence[Incident], loss: Curve | None) -> Iterator[_Event]:
    """A run can blow up too fast for a finding. The operator that overflows in the end is then not the story."""
    if loss is None or not (bad := [incident.step for incident in incidents if incident.kind == "nonfinite"]):
        return
    before = np.isfinite(loss.values) & (loss.steps <= bad[0])
    steps, values = loss.steps[before], loss.values[before]
    if len(values) > 1 and values.min() > 0 and values[-1] > _BLOWN_UP * values[0]:
        at = np.flatnonzero(values <= max(_STILL_LOW * values.min(), values[0]))[-1]
        rise = f"from {values[at]:.3g} at step {steps[at]} to {values[-1]:.3g} at step {steps[-1]}"
        yield _Event(int(steps[at]), f"The loss blew up, {rise}.")


def _incidents(alike: Sequence[Incident]) -> _Event:
    """Incidents of one kind and one action."""
    first, last, count = alike[0], alike[-1], len(alike)
    what, cause = _what_went_wrong(first), _cause(first)
    steps = f"step {first.step}" if count == 1 else f"{counted(count, 'step')} from {first.step} to {last.step}"
    if first.action == "rolled_back":
        target = rollback_target(first)
        sentence = f"At step {first.step}, the run was rolled back{f' to step {target}' * (target is not None)}"
        sentence += f" after {what}{cause}"
        sentence += f", and {counted(count - 1, 'more time')} by step {last.step}" * (count > 1)
    elif first.action in ("raised", "stopped"):
        sentence = f"At {steps}, training was halted by {what}{cause}"
    elif first.action == "warned":
        sentence = f"At {steps}, training went on in spite of {what}{cause}"
    else:
        verb = "was skipped for" if count == 1 else "were skipped, the first for"
        sentence = f"{steps[0].upper()}{steps[1:]} {verb} {what}{cause}"
    return _Event(first.step, f"{sentence}.")


def _cause(incident: Incident) -> str:
    origin, samples = incident.origin, incident.samples
    on = f"sample{'s' * (len(samples) > 1)} {listing(samples, 3)}"
    if origin is None:
        where = f" in {listing(map(shown_name, incident.layers), 1)}" if incident.layers else ""
        return where + f", on {on}" * bool(samples)
    if origin.phase == "input":
        return f", from {on if samples else 'the batch'} of the data"
    source = {
        "setup": "before training began",
        "optimizer": f"the update of {origin.op}",
        "backward": f"the backward pass of {origin.op}",
    }.get(origin.phase, origin.op)
    layer = f" in {shown_name(origin.layer)!r}" if origin.layer else ""
    return f", from {source}{layer}{_line(origin.file, origin.line)}" + f", on {on}" * bool(samples)


def _line(file: str | None, line: int | None) -> str:
    return f" ({PureWindowsPath(file).name}:{line})" if file else ""  # that kind of path knows both separators
