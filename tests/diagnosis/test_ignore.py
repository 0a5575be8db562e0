"""Kinds of finding that are left out by name."""

import pytest

from lightning_gradwatch import GradWatch, diagnose, watch_loop
from tests.support.cases import CASES
from tests.support.mistakes import kinds, watch_of
from tests.support.runs import Memory, Regressor, fit, python


def dying(**options):
    case = CASES["relus_die"]()
    return watch_of(case.module, case.loader, {"every_n_steps": 5} | options, max_epochs=None, max_steps=100)


@pytest.mark.parametrize("ignore", ["dead_units", ["dead_units", "loss_stalled"], {"dead_units"}])
def test_an_ignored_kind_reaches_no_one_and_nothing_takes_its_place(ignore):
    told = []
    watch = dying(ignore=ignore, notify=told.append)
    assert kinds(watch.findings) == kinds(told) == ["inputs_not_scaled"]
    assert "dead_units" not in watch.history.unchecked


def test_a_symptom_does_not_point_to_a_cause_that_is_ignored():
    (finding,) = dying(ignore="inputs_not_scaled").findings
    assert finding.kind == "dead_units"
    assert "inputs_not_scaled" not in finding.message


def test_an_ignored_kind_gives_no_warning():
    case = CASES["sigmoid_stack"]()
    fit(case.module, case.loader, watch := GradWatch(every_n_steps=5, ignore="vanishing_gradients"), logger=Memory())
    assert diagnose(watch.history) == []  # a warning would have been an error


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("dead_unit", "Did you mean 'dead_units'?"),
        (["no_gradient", "Dead units"], "Did you mean 'dead_units'?"),
        (True, "The kinds are overflows_hide_nan, "),
    ],
)
def test_an_unknown_kind_raises_and_suggests_the_nearest(given, advice):
    module = Regressor()
    for make in (GradWatch, lambda **options: watch_loop(module, module.configure_optimizers(), **options)):
        with pytest.raises(ValueError, match="is no kind of finding") as error:
            make(ignore=given)
        assert advice in str(error.value)


@pytest.mark.filterwarnings(r"ignore:.*from step \d+")
def test_a_run_that_went_on_undiagnosed_keeps_its_findings_and_is_read_without_torch():
    case = CASES["relus_die"]()
    fit(case.module, case.loader, GradWatch(every_n_steps=5), max_epochs=-1, max_steps=60).save_checkpoint("a.ckpt")
    watch = GradWatch(every_n_steps=5, diagnose=False)
    fit(case.module, case.loader, watch, max_epochs=-1, max_steps=70, ckpt_path="a.ckpt")
    program = (
        "import sys, lightning_gradwatch as g; print([f.kind for f in g.diagnose(sys.argv[1])], 'torch' in sys.modules)"
    )
    assert python("-c", program, watch.dirpath).stdout == "['inputs_not_scaled', 'dead_units'] False\n"
