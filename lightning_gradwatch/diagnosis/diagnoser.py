"""Runs the rules over a run's moments, live or from its history, and puts causes before symptoms."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_gradwatch.diagnosis.context import RuleContext
from lightning_gradwatch.diagnosis.kinds import RULES, SETUP_KINDS
from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, Rule
from lightning_gradwatch.history.events import Finding
from lightning_gradwatch.history.reader import (
    Diagnosis,
    HistoryReader,
    Moment,
    as_history,
    read_diagnosis,
    read_steps,
    read_timeline,
)
from lightning_gradwatch.history.row import UNCHECKED
from lightning_gradwatch.history.stats import shown_name

# A resumed run reads this many rows of its past, which takes about a second.
MOST_ROWS = 400


class Diagnoser:
    """Turns a run's moments into findings.

    Unless it recurs, each kind is found at most once, with the evidence that it had then.

    What the findings say depends on the set of detections, and not on the order in which they were made: a cause
    explains a symptom if it had begun by the time that the symptom was clear.

    Args:
        ignore: The kinds that are not reported. They are still looked for, so that what follows from one as a matter
            of course is not reported in its place.
    """

    def __init__(self, rules: Iterable[type[Rule]] | None = None, ignore: Collection[str] = ()) -> None:
        self._ignored = ignore
        classes = list(RULES.values() if rules is None else rules)
        self._seen = RuleContext(stat for rule in classes for stat in rule.needs.stats)
        self._rules = [rule(self._seen) for rule in classes]
        self._open = list(self._rules)
        self._following = [rule for rule in self._rules if type(rule).on_curves is not Rule.on_curves]
        self._detections: dict[str, tuple[Detection, int]] = {}
        """With the step at which each became clear."""
        self._inherited: dict[str, Finding] = {}
        self._step = -1
        self.findings: list[Finding] = []

    @property
    def unchecked(self) -> dict[str, str]:
        """For each kind that has not been found and could not be judged, why not."""
        wanted = [rule for rule in self._open if rule.kind not in self._ignored]
        return {rule.kind: reason for rule in wanted if (reason := rule.why_unchecked())}

    @property
    def warning_signs(self) -> str | None:
        """A sentence for the message of an incident, on the findings so far that foretold it."""
        rules = {rule.kind: rule for rule in self._rules if rule.is_warning_sign}
        signs = [
            f"{_named([rules[found.kind]])}{''.join(f' in {shown_name(name)!r}' for name in found.layers[:1])} "
            f"from step {found.step}"
            for found in sorted(self.findings, key=lambda found: found.step)
            if found.kind in rules
        ]
        return f"Warning signs came before this: {'; '.join(signs)}." if signs else None

    def expect_no_rows(self) -> None:
        """The run measures no step. So the rules that cannot judge without rows need not follow its curves."""
        if not self._seen.rows:
            self._following = [rule for rule in self._following if not rule.needs.stats]

    def update(self, moment: Moment) -> list[Finding]:
        """Returns the findings that are new with this moment."""
        due = self._fold(moment)
        if moment.row is not None and self._detections:
            self._withdraw_disproved()
        return self._check(due) if due else []

    def finish(self) -> list[Finding]:
        """The run is over. Returns the findings that only its end could show."""
        self._seen.is_over = True
        return self._check(self._open)

    def catch_up(self, history: HistoryReader) -> list[Finding]:
        """Read a run so far, in bounded time. A long one is sampled, and keeps the findings that it has stored."""
        stored = read_diagnosis(history) if len(read_steps(history)) > MOST_ROWS else None
        advance = self.update if stored is None else self._fold
        for moment in read_timeline(history, self._seen.stats, MOST_ROWS):
            advance(moment)
        return self.inherit(stored.findings if stored else ())

    def inherit(self, findings: Iterable[Finding]) -> list[Finding]:
        """Take over findings in the words that they have. Returns all findings."""
        for finding in findings:
            self._inherited[finding.kind] = finding
            self._keep(finding.kind, Detection(finding.layers, finding.step, finding.message))
        self.findings = self._word_all()
        return self.findings

    def _fold(self, moment: Moment) -> list[Rule]:
        """Show each rule what it needs. Returns those that may have something new to say."""
        seen, self._step = self._seen, moment.step
        seen.add_curves(moment.step, moment.curves)
        due = [rule for rule in self._following if moment.curves and rule.on_curves(moment.step, moment.curves)]
        for note in moment.notes:
            seen.add_note(note)
            if note.topic in self._detections and note.facts.keys() - {UNCHECKED}:
                self._reopen(note.topic)
            for rule in self._open:
                if note.topic in rule.needs.topics and UNCHECKED not in note.facts:
                    rule.on_note(note)
                    due.append(rule)
        if moment.incident is not None:
            for rule in self._open:
                rule.on_incident(moment.incident)
        if moment.spike is not None:
            for rule in self._open:
                if type(rule).on_spike is not Rule.on_spike:
                    rule.on_spike(moment.spike)
                    due.append(rule)
        if moment.row is not None:
            with np.errstate(all="ignore"):
                readers, moved = [rule for rule in self._open if rule.needs.stats], seen.add_row(moment.row)
                for rule in readers:
                    rule.on_row(moment.row)
            due += readers if moved else []
        return due

    def _check(self, due: list[Rule]) -> list[Finding]:
        known = len(self._detections)
        with np.errstate(all="ignore"):
            while signs := {rule.kind: detection for rule in self._open if rule in due and (detection := rule.check())}:
                for kind, detection in signs.items():
                    self._keep(kind, detection)
                due = self._open  # a rule may have been waiting for a symptom
        if len(self._detections) == known:
            return []
        told, self.findings = {finding.kind for finding in self.findings}, self._word_all()
        return [self._correcting(finding, told) for finding in self.findings if finding.kind not in told]

    def _keep(self, kind: str, detection: Detection) -> None:
        self._detections[kind], self._seen.found[kind] = (detection, max(self._step, detection.step)), detection.step
        self._open = [rule for rule in self._open if rule.kind != kind]
        self._following = [rule for rule in self._following if rule.kind != kind]

    def _reopen(self, kind: str) -> None:
        for at, rule in enumerate(self._rules):
            if rule.kind == kind and rule.recurs:
                self._rules[at] = type(rule)(self._seen)
                self._open.append(self._rules[at])
                self._forget(kind)

    def _withdraw_disproved(self) -> None:
        for rule in self._rules:
            if rule.kind in self._detections and rule.is_disproved():
                self._forget(rule.kind)

    def _forget(self, kind: str) -> None:
        del self._detections[kind], self._seen.found[kind]
        self._inherited.pop(kind, None)
        self.findings = [finding for finding in self.findings if finding.kind != kind]

    def _causes(self, rule: Rule, kinds: tuple[str, ...]) -> list[Rule]:
        """Those of ``kinds`` that had begun when the rule's detection became clear."""
        began, clear = self._seen.found, self._detections[rule.kind][1]
        return [cause for cause in self._rules if cause.kind in kinds and began.get(cause.kind, clear + 1) <= clear]

    def _word_all(self) -> list[Finding]:
        shown: dict[str, Finding] = {}
        for rule in self._rules:
            if rule.kind not in self._detections or rule.kind in self._ignored:
                continue
            if rule.kind in self._inherited:
                shown[rule.kind] = self._inherited[rule.kind]
            elif not self._causes(rule, rule.follows_from):
                causes = [cause for cause in self._causes(rule, rule.caused_by) if cause.kind in shown]
                shown[rule.kind] = _finding(rule, self._detections[rule.kind][0], causes)
        return list(shown.values())

    def _correcting(self, finding: Finding, told: set[str]) -> Finding:
        """A warning cannot be taken back, so a cause that comes late says which earlier advice it replaces."""
        symptoms = [
            rule
            for rule in self._rules
            if rule.kind in told
            and any(cause.kind == finding.kind for cause in self._causes(rule, rule.caused_by + rule.follows_from))
        ]
        if not symptoms:
            return finding
        return replace(finding, message=f"{finding.message} This explains the earlier warning of {_named(symptoms)}.")


def _finding(rule: Rule, detection: Detection, causes: list[Rule]) -> Finding:
    advice = f"Try: {detection.remedy or rule.remedy}"
    if causes:
        advice = f"This is likely to follow from {_named(causes)}. Try: fix that first."
    message = rule.message(detection, advice)
    return Finding(
        kind=rule.kind,
        layers=detection.layers,
        step=detection.step,
        message=message,
        file=detection.file,
        line=detection.line,
        samples=detection.samples,
    )


def _named(rules: list[Rule]) -> str:
    return " and ".join(f"{rule.title[0].lower()}{rule.title[1:]} ({rule.kind})" for rule in rules)


class _Stored(NoteRule):
    """Stands in for a rule whose finding, if it had one, is stored."""

    def judge(self, step: int, facts: dict[str, Any]) -> None:
        return None


def diagnosis_of(history: HistoryReader) -> Diagnosis:
    """As the run stored it. A history of format 1, or of a run with ``diagnose=False``, is diagnosed now."""
    if (stored := read_diagnosis(history)) is not None:
        return stored
    # The rules of the set-up import torch. They ran only while the run was diagnosed, and what they found is stored.
    stand_ins = {kind: type(kind, (_Stored,), {"kind": kind, "title": kind.replace("_", " ")}) for kind in SETUP_KINDS}
    diagnoser = Diagnoser(stand_ins.get(kind) or RULES[kind] for kind in RULES)
    if (earlier := read_diagnosis(history, even_if_outdated=True)) is not None:
        diagnoser.inherit(earlier.findings)
    diagnoser.catch_up(history)
    diagnoser.finish()
    return Diagnosis(diagnoser.findings, diagnoser.unchecked)


def diagnose(history: HistoryReader) -> list[Finding]:
    """The reasons why a run does not learn, causes first. A healthy run has none.

    ``history.unchecked`` names the kinds that could not be judged, as in a run that is too short.

    Example::

        for finding in diagnose(History.load("lightning_logs/version_0/gradwatch")):
            print(finding)
    """
    return diagnosis_of(as_history(history)).findings
