import numpy as np
import pytest
import torch

from lightning_gradwatch import Finding, GradWatch, NonFiniteError, Origin
from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.report.digest import Digest
from lightning_gradwatch.report.verdict import verdict_of
from tests.support.histories import incident
from tests.support.runs import Regressor, data, fit

BACK = "Divergence at step {0}. It rose.\nRolled back from step {0} to the start of step {1} (rollback 1 of at most 3)."


def finding(step, kind="dead_units", message="", **fields):
    return Finding(**{"layers": ()} | fields, kind=kind, step=step, message=message)


def test_events_are_told_in_their_order():
    origin = Origin(phase="backward", op="sqrt", layer="net.2", file="C:\\code\\train.py", line=12, reason="")
    findings = [
        finding(40, layers=("a", "b", "c")),
        finding(0, "wrong_mode", "The wrong mode in 'x', from step 0. So.", file="/a/b.py", line=3),
    ]
    incidents = [
        *(incident(step, kind="spike", samples=(7,)) for step in (20, 60)),
        incident(90, action="raised", origin=origin, message="Non-finite gradients at step 90. More."),
    ]
    assert verdict_of(findings, incidents) == [
        "From the start: the wrong mode (b.py:3).",
        "2 steps from 20 to 60 were skipped, the first for a gradient spike, on sample 7.",
        "From step 40: dead units in 'a' and 2 more.",
        "At step 90, training was halted by non-finite gradients, from the backward pass of sqrt in 'net.2' "
        "(train.py:12).",
    ]


def test_rollbacks_say_where_they_went():
    incidents = [incident(s, kind="divergence", action="rolled_back", message=BACK.format(s, s - 30)) for s in (80, 99)]
    assert verdict_of([], incidents[:1]) == ["At step 80, the run was rolled back to step 50 after a diverging loss."]
    assert verdict_of([], incidents)[0].endswith("loss, and 1 more time by step 99.")


def test_of_many_events_the_first_ones_and_the_ending_are_told():
    story = verdict_of([finding(step) for step in range(1, 9)], [incident(8, action="stopped")])
    assert story[2:] == [
        "From step 3: dead units.",
        "5 more problems followed.",
        "At step 8, training was halted by non-finite values.",
    ]


@pytest.mark.parametrize("values", [[3, 2, 2.5, 9], [-1, -2, -1e9, 1e9], [np.nan] * 4])
def test_an_ordinary_loss_has_not_blown_up(values):
    assert len(verdict_of([], [incident(3)], Curve(np.arange(4), np.array(values, float)))) == 1


def test_a_run_that_blows_up_is_told_so():
    class Hot(Regressor):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 30)

    watch = GradWatch()
    with pytest.raises(NonFiniteError):
        fit(Hot(), data(60), watch)
    loss, story = watch.history.curves["loss"], Digest.of(watch.history).story
    assert any(each.startswith(f"The loss blew up, from {loss.values[0]:.3g} at step 0 to ") for each in story)
    assert story[-1].startswith(f"At step {watch.incidents[0].step}, training was halted by non-finite ")
    assert "checked" not in " ".join(story)
