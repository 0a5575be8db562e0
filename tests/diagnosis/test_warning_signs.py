"""Runs that drift, stall or diverge, and healthy runs that look as if they did."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, Rollback, diagnose
from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.reader import Moment
from lightning_gradwatch.history.row import Layer
from tests.support.cases import mlp
from tests.support.dynamics import HEALTHY, HEALTHY_LLAMAS, UNHEALTHY, UNHEALTHY_LLAMAS, train
from tests.support.histories import row
from tests.support.runs import Regressor, TwoOptimizers, data, fit, watched

pytestmark = pytest.mark.filterwarnings(r"ignore:.*(from|at) step \d+", "ignore:Gradient spike")
SIGNS = {"activations_growing", "attention_collapsed", "overflow_ahead", "loss_stalled", "loss_diverged"}
SIGNS |= {"outputs_collapsed"}
QUICK = {
    *("at the noise floor", "huge targets", "a new task", "Q-learning", "tiny targets", "a warm GPT"),
    *("float16 gradients vanish", "bfloat16 gains stand still", "labels out of step", "a loss that is maximised"),
    *("a code that is ignored", "views without negatives"),
}


def heavy_unless_quick(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.heavy) for name in names]


def by_kind(watch):
    assert diagnose(watch.history) == watch.findings
    return {finding.kind: finding for finding in watch.findings}


@pytest.mark.parametrize("name", heavy_unless_quick(HEALTHY | HEALTHY_LLAMAS))
def test_a_healthy_run_gets_nothing(name):
    watch = train((HEALTHY | HEALTHY_LLAMAS)[name], steps=300)
    assert (watch.findings, watch.incidents) == ([], [])


def test_huge_targets_explain_huge_gradients_also_when_few_steps_are_measured():
    assert train(HEALTHY["huge targets"], steps=200, every_n_steps=50).findings == []


@pytest.mark.parametrize("name", heavy_unless_quick(n for n in UNHEALTHY | UNHEALTHY_LLAMAS if "runs out" not in n))
def test_an_unhealthy_run_gets_its_kind_with_the_rate(name):
    make, kind = (UNHEALTHY | UNHEALTHY_LLAMAS)[name]
    watch = train(make)
    assert "learning rate" in by_kind(watch)[kind].message.partition("Try:")[0]
    assert kind not in watch.history.unchecked


@pytest.mark.parametrize("name", ["float16 runs out", *heavy_unless_quick(["a Llama runs out of float16"])])
def test_an_overflow_is_foretold_and_its_incident_names_the_signs(name):
    told = []
    watch = train((UNHEALTHY | UNHEALTHY_LLAMAS)[name][0], on_nonfinite="stop", notify=told.append)
    (incident,), history, finding = watch.incidents, watch.history, by_kind(watch)["overflow_ahead"]
    assert [event.kind for event in told].index("overflow_ahead") < told.index(incident)
    peak, step, left = re.search(r"to ([\d,]+) at step (\d+)\..* about (\d+) step", finding.message).groups()
    assert 10 <= incident.step - int(step) < 4 * int(left)
    peaks = history["act_inf"]
    assert float(peak.replace(",", "")) in peaks.values[list(peaks.steps).index(int(step))].round()
    assert f"at a learning rate of {history.curves['lr'].values[finding.step]:.2g}." in finding.message
    assert f"(overflow_ahead) in {finding.layers[0]!r} from step {finding.step}" in incident.message
    assert "one bad batch" not in incident.message


class Swelling(nn.Module):
    """Its output grows by a quarter with each call, which the norm after it hides."""

    size = 1.0

    def forward(self, x):
        self.size *= 1.25
        return x * self.size


@pytest.mark.parametrize(
    ("kind", "options"),
    [("spike", {"spike_threshold": 10}), ("divergence", {"rollback": Rollback(10), "on_nonfinite": "skip"})],
)
def test_an_incident_of_finite_values_names_them_too(kind, options):
    torch.manual_seed(0)
    net, loader = nn.Sequential(nn.Linear(6, 8), Swelling(), nn.LayerNorm(8), nn.Linear(8, 3)), data(90)
    for step, (x, y) in enumerate(loader.dataset):
        y.copy_(x[:, :3] * (1e3 if step >= 60 and kind == "spike" else 1))
    module = Regressor(net, lambda parameters: torch.optim.Adam(parameters, 0.02))
    if kind == "divergence":
        climbing = {"maximize": True, "lr": 1.0}
        module.on_train_batch_start = lambda _, at: (
            module.optimizers().param_groups[0].update(climbing if at > 50 else {})
        )
    incident = watched(module, loader, every_n_steps=5, **options).incidents[0]
    assert incident.kind == kind
    assert "before this: activations that keep growing (activations_growing) in 'net.1' from step" in incident.message


def test_a_sign_is_found_inside_compiled_code_and_is_unchecked_without_the_extra_pass():
    def run(**options):
        torch.manual_seed(0)
        net = torch.compile(mlp(6, 8, 3), backend="eager", fullgraph=True)
        module = Regressor(net, lambda parameters: torch.optim.Adam(parameters, 1.0, maximize=True))
        return watched(module, data(40), every_n_steps=5, **options)

    assert by_kind(run(extra_pass=True))["activations_growing"].layers == ("net.2",)
    with pytest.warns(match="extra_pass=True"):
        unchecked = run().history.unchecked
    assert all("compiled code" in unchecked[kind] for kind in SIGNS - {"loss_diverged"})


def found_in(moments):
    diagnoser = Diagnoser()
    for moment in moments:
        diagnoser.update(moment)
    diagnoser.finish()
    return {finding.kind: finding for finding in diagnoser.findings}, diagnoser.unchecked


def measured(every=50, layers=("a", "b"), **series):
    """Each series gives a list of values, one for each layer, at each measured step."""
    for at, values in enumerate(zip(*series.values(), strict=True)):
        columns = {"act_l2": [1] * len(layers)} | dict(zip(series, values, strict=True))
        yield Moment(at * every, {"lr": at / 100}, row=row(at * every, list(layers), **columns))


def test_the_layer_in_which_it_began_comes_first_with_its_step_and_rate():
    sizes = [[1, 1], [1, 10], [10, 400], [500, 900], [5e3, 1e4], [1e4, 1e5]]
    finding = found_in(measured(every=10, act_rms=sizes))[0]["activations_growing"]
    assert (finding.layers, finding.step) == (("b", "a"), 20)
    assert "It began in 'b' at a learning rate of 0.02. The RMS there has grown from 1 to 1e+05" in finding.message


@pytest.mark.parametrize(
    ("sizes", "is_found"),
    [
        ([2e4] * 8, False),  # large from the start
        ([1, 1, 1, 1e9, 1, 1], False),  # one odd batch
        (np.geomspace(1, 1e4, 400), False),  # slow, and not yet far
        (np.geomspace(1, 1e6, 400), True),
        ([1, 1e8, 1e8, 1e8], True),
    ],
)
def test_growth_of_other_shapes(sizes, is_found):
    assert bool(found_in(measured(layers="a", act_rms=[[size] for size in sizes]))[0]) == is_found


@pytest.mark.parametrize(
    ("peaks", "left"),
    [
        ([10, 511.75, 1023.5, 2047], 50),
        ([3e4, 3.1e4, 3.3e4, 3.5e4], None),
        ([10, 10, 10, 3e4, 10], None),
        ([16376 * 2 ** (at / 20) for at in range(30)], 190),
    ],
)
def test_the_steps_that_float16_has_left(peaks, left):
    series = {"act_inf": [[peak] for peak in peaks]}
    findings, _ = found_in(measured(10, "a", **series, **{stats.FLOAT16_FLOOR: [[2**-24]] * len(peaks)}))
    estimates = [int(re.search(r"about (\d+) steps", finding.message)[1]) for finding in findings.values()]
    assert estimates == pytest.approx([left] if left else [], abs=1)
    assert found_in(measured(10, "a", **series))[0] == {}  # other dtypes have room


def test_attention_that_cannot_be_read_is_unchecked():
    layers = [Layer("attend", "Mixer", "nothing")]
    _, unchecked = found_in(measured(layers=layers, **{stats.ATTENDS: [[1]] * 4}))
    assert unchecked["attention_collapsed"] == "the attention logits of 'attend' could not be read"


@pytest.mark.parametrize("seed", range(3))
def test_a_long_and_heavy_tailed_loss_never_diverges(seed):
    losses = np.random.default_rng(seed).lognormal(0, 1.5, 20_000)
    moments = (Moment(at, {"loss": loss} | {stats.SKILL: 0.1}) for at, loss in enumerate(losses.tolist()))
    assert found_in(moments)[0] == {}


def test_it_says_why_a_loss_could_not_be_judged():
    assert watched(Regressor(), data(40)).history.unchecked["loss_stalled"] == "too few steps: it needs 250"
    fit(TwoOptimizers(), data(3), watch := GradWatch())
    assert all("losses of their own" in watch.history.unchecked[kind] for kind in ("loss_stalled", "loss_diverged"))
    by_hand = Regressor(loss=lambda output, target: (output - target).square().mean())
    unchecked = watched(by_hand, data(250), every_n_steps=50).history.unchecked
    assert "torch's own loss functions" in unchecked["loss_stalled"]
