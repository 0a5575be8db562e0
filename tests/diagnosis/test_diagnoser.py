"""The mechanism: causes before symptoms, what could not be judged, and catching up."""

from itertools import permutations

import pytest

from lightning_gradwatch import Finding, GradWatch
from lightning_gradwatch.diagnosis import diagnoser as module
from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.diagnosis.rule import Detection, NoteRule
from lightning_gradwatch.history.reader import Moment
from lightning_gradwatch.history.row import Note
from tests.support.cases import CASES
from tests.support.runs import Regressor, data, fit, watched


class Told(NoteRule):
    def judge(self, step, facts):
        return Detection((), facts["began"], "So it is.")


class Cause(Told):
    kind, title, remedy = "cause", "A cause", "remove it."


class Symptom(Told):
    kind, title, remedy, caused_by = "symptom", "A symptom", "soothe it.", ("cause",)


class Echo(Told):
    kind, title, remedy, follows_from = "echo", "An echo", "ignore it.", ("symptom",)


def told(*kinds, **began):
    diagnoser = Diagnoser([Cause, Symptom, Echo])
    notes = [Note(kind, step, {"began": began.get(kind, 0)}) for step, kind in enumerate(kinds, 10)]
    return diagnoser, [new for note in notes for new in diagnoser.update(Moment(note.step, {}, (note,)))]


@pytest.mark.parametrize("order", list(permutations(["cause", "symptom", "echo"])))
def test_the_order_in_which_rules_fire_does_not_decide_the_findings(order):
    assert [finding.message for finding in told(*order)[0].findings] == [
        "A cause, from step 0. So it is. Try: remove it.",
        "A symptom, from step 0. So it is. This is likely to follow from a cause (cause). Try: fix that first.",
    ]


def test_a_late_cause_corrects_the_earlier_warning():
    _, (symptom, cause) = told("symptom", "cause")
    assert symptom.message.endswith("Try: soothe it.")
    assert cause.message.endswith("This explains the earlier warning of a symptom (symptom).")


def test_what_began_after_a_symptom_is_not_its_cause():
    diagnoser, news = told("symptom", "cause", cause=11)
    assert diagnoser.findings == news[::-1]
    assert news[0].message.endswith("Try: soothe it.")


def test_every_rule_stands_below_its_causes():
    kinds = list(RULES)
    for place, rule in enumerate(RULES.values()):
        assert set(rule.caused_by + rule.follows_from) <= set(kinds[:place]), rule.kind


def test_a_note_says_why_its_topic_cannot_be_judged_until_a_later_one_lifts_that():
    diagnoser = Diagnoser([Cause])
    assert diagnoser.unchecked == {"cause": "the run holds no check of it"}
    diagnoser.update(Moment(0, {}, (Note("cause", 0, {"unchecked": "it is hidden"}),)))
    assert diagnoser.unchecked == {"cause": "it is hidden"}
    diagnoser.update(Moment(1, {}, (Note("cause", 1, {}),)))
    assert (diagnoser.unchecked, diagnoser.findings) == ({}, [])


@pytest.mark.parametrize(
    ("steps", "options", "reasons"),
    [
        (5, {}, {"dead_units": "too few steps", "update_too_small": "span 50 steps"}),
        (40, {}, {"dead_units": None, "vanishing_gradients": None, "update_too_small": "span 50 steps"}),
        (40, {"sources": "grad"}, {"dead_units": "'act' was not measured", "vanishing_gradients": None}),
        (40, {"every_n_steps": 0}, {"dead_units": "no step was measured", "overflows_hide_nan": None}),
    ],
)
def test_it_says_why_a_kind_could_not_be_judged(steps, options, reasons):
    unchecked = watched(Regressor(), data(steps), **options).history.unchecked
    for kind, words in reasons.items():
        assert words in unchecked[kind] if words else kind not in unchecked


@pytest.mark.parametrize("kind", ["nonfinite_in_validation", "overflows_hide_nan"])
def test_the_guards_own_words_become_one_finding(kind):
    diagnoser, note = Diagnoser(), Note(kind, 7, {"message": "Words.", "layers": ["a"], "file": "f.py", "line": 3})
    (finding,) = diagnoser.update(Moment(7, {}, (note,))) + diagnoser.update(Moment(8, {}, (note,)))
    assert finding == Finding(kind=kind, layers=("a",), step=7, message="Words.", file="f.py", line=3)


@pytest.mark.filterwarnings("ignore:Vanishing")
@pytest.mark.parametrize("most_rows", [1000, 8])
def test_catching_up_gives_the_live_findings_even_from_a_sample(most_rows, monkeypatch):
    case, watch = CASES["sigmoid_stack"](), GradWatch(every_n_steps=1)
    fit(case.module, case.loader, watch, max_steps=60)
    monkeypatch.setattr(module, "MOST_ROWS", most_rows)
    diagnoser = Diagnoser()
    assert diagnoser.catch_up(watch.history) == watch.findings != []
    assert diagnoser.finish() == []
