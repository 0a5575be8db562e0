"""The labelled runs that train wrongly without an error, their repaired twins, and healthy runs that look guilty."""

import inspect
import os

import pytest

from lightning_gradwatch.runtime.modules import ancestors
from tests.support.cases import batches
from tests.support.mistakes import (
    Stepper,
    classifier,
    classify,
    found_at_once,
    found_in,
    kinds,
    labelled,
    line_of,
    watch_of,
)
from tests.support.runs import assert_identical, assert_no_hooks, fit, random_state
from tests.support.silent_cases import CASES

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
BROKEN = [name for name, build in CASES.items() if inspect.signature(build).parameters]
LOOK_ALIKES = [name for name in CASES if name not in BROKEN]
AT_ONCE = [
    *("softmax_before_cross_entropy", "loss_broadcasts", "attention_across_batch", "future_visible"),
    *("layers_in_plain_list", "left_in_eval_mode"),
]


def findings_of(case, **settings):
    if "strategy" in case.trainer_kwargs and not hasattr(os, "fork"):
        pytest.skip("It forks.")
    options = {"every_n_steps": 10, "extra_pass": True}
    return found_in(case.module, case.loader, options, **{"max_epochs": None} | case.trainer_kwargs | settings)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_run_gets_its_cause_first(name):
    case = CASES[name]()
    cause, *symptoms = findings_of(case)
    assert cause.kind == case.finding
    assert case.layers <= {part for layer in cause.layers for part in (layer, *ancestors(layer))}
    assert len(symptoms) <= 2
    assert [s.message for s in symptoms if f"({cause.kind}). Try: fix that first." not in s.message] == []
    if name in ("softmax_before_cross_entropy", "loss_broadcasts"):
        assert line_of(cause).endswith("# culprit\n")


@pytest.mark.parametrize("steps", [60, pytest.param(None, marks=pytest.mark.heavy)], ids=["start", "whole"])
@pytest.mark.parametrize("name", CASES)
def test_no_twin_or_look_alike_gets_a_finding(name, steps):
    case = CASES[name](fixed=True) if name in BROKEN else CASES[name]()
    assert findings_of(case, **{"max_steps": steps} if steps else {}) == []


@pytest.mark.parametrize("name", [name for name in CASES if name not in ("replicas_drift", "workers_repeat_batches")])
def test_one_step_gives_what_it_can_show_and_one_line(name, capsys):
    case = CASES[name]()
    assert kinds(found_at_once(case.module, case.loader)) == [case.finding] * (name in AT_ONCE)
    (line,) = capsys.readouterr().out.splitlines()
    checked, _, rest = line.partition(" and found ")
    assert "squashed_twice" in checked
    assert rest.startswith(f"{case.finding if name in AT_ONCE else 'nothing'}. It could not judge ")
    assert "schedule_misfit" in rest


@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_backward_that_goes_past_the_trainer_is_given_as_the_reason_for_silence(is_automatic, capsys):
    def step(module, x, y):
        classify(module, x, y).backward()
        module.optimizers().step()
        module.optimizers().zero_grad()

    def run(**settings):
        module = Stepper(step, net=classifier(), automatic_optimization=is_automatic)
        return watch_of(module, batches(*labelled(), size=8), **settings)

    unchecked = run().history.unchecked
    for kind in ("squashed_twice", "unregistered_parameters", "gradients_not_cleared", "batches_sorted"):
        assert "in place of `loss.backward()`" in unchecked[kind]
    run(fast_dev_run=True)
    assert "squashed_twice" in capsys.readouterr().out.partition("could not judge")[2]


@pytest.mark.parametrize("name", ["batchnorm_mixes_samples", "left_in_eval_mode", *LOOK_ALIKES[2:4], LOOK_ALIKES[-1]])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_healthy_run_is_the_same_to_the_bit_with_and_without_the_extra_pass(name, precision):
    ends = []
    for extra_pass in (None, False, True):
        case = CASES[name](fixed=True) if name in BROKEN else CASES[name]()
        settings = {"limit_train_batches": 4, "precision": precision}
        if extra_pass is None:
            fit(case.module, case.loader, **settings)
        else:
            assert found_in(case.module, case.loader, {"extra_pass": extra_pass}, **settings) == []
        optimizers = [optimizer.state_dict()["state"] for optimizer in case.module.trainer.optimizers]
        ends.append((case.module.state_dict(), optimizers, random_state()))
        assert_no_hooks(case.module)
    assert_identical(ends[1], ends[0])
    assert_identical(ends[2], ends[0])
