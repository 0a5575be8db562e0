"""The guard's decisions, without a Trainer."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_gradwatch.guard.guard import Guard, Verdict
from lightning_gradwatch.guard.policy import Policy
from lightning_gradwatch.guard.state import StateCheck
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import Position
from lightning_gradwatch.measure.gradients import GradientCheck
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import Layout
from lightning_gradwatch.step import Step, UpdateRequest


def decide(policy, gradient=1.0, loss=1.0, weight=1.0, scale=None, can_roll_back=False):
    net, failures = nn.Linear(2, 2), Failures()
    optimizer, layers = torch.optim.Adam(net.parameters()), Layers(net, (), (), ())
    layout = Layout(Ranks(torch.device("cpu")), net)
    adapter = SimpleNamespace(
        module=net, layout=layout, optimizers=lambda: [optimizer], callbacks=list, sees_batches=True
    )
    adapter.manual_accumulation = False
    state, gradients = StateCheck(layers, layout, failures), GradientCheck(layers, layout, failures)
    guard = Guard(
        adapter, layers, Policy(Options(on_nonfinite=policy), None), state, nullcontext, lambda: can_roll_back
    )
    net.weight.data[0, 0], net.weight.grad = weight, torch.full((2, 2), gradient)
    scale = scale and torch.tensor(scale)
    reduced = gradients.reduce(list(net.parameters()), scale)
    norms = gradients.read(reduced, None, None, gradients.add_loss(None, torch.tensor(loss)), None, scale)
    decision = guard.check(Step(Position(0, 0, 0)), norms, UpdateRequest(0, scale, skips_overflow=lambda: True))
    return decision.verdict, decision.action


@pytest.mark.parametrize(
    ("policy", "facts", "verdict", "action"),
    [
        ("raise", {}, Verdict.FINE, None),
        ("raise", {"gradient": math.nan}, Verdict.NONFINITE, "raised"),
        ("skip", {"gradient": math.nan}, Verdict.NONFINITE, "skipped"),
        ("stop", {"loss": math.inf}, Verdict.NONFINITE, "stopped"),
        ("warn", {"loss": math.nan}, Verdict.NONFINITE, "warned"),
        ("skip", {"gradient": 1e30}, Verdict.NONFINITE, "skipped"),
        ("raise", {"gradient": math.inf, "scale": 256.0}, Verdict.OVERFLOW, None),
        ("raise", {"gradient": math.inf, "scale": 256.0, "loss": math.nan}, Verdict.NONFINITE, "raised"),
        ("skip", {"gradient": math.nan, "weight": math.nan}, Verdict.NONFINITE, "raised"),
        ("skip", {"gradient": math.nan, "weight": math.nan, "can_roll_back": True}, Verdict.NONFINITE, "rolled_back"),
    ],
)
def test_the_verdict_and_the_action(policy, facts, verdict, action):
    assert decide(policy, **facts) == (verdict, action)


@pytest.mark.parametrize(("sigmas", "is_spike"), [(5.9, False), (6.1, True)])
def test_a_spike_begins_at_its_threshold(sigmas, is_spike):
    """The logarithms are -1 and 1 in turn, so their median is 0 and their median deviation is 1."""
    policy = Policy(Options(spike_threshold=6))
    assert not any(policy.note_norm(0, math.exp((-1) ** at)) for at in range(40))
    assert policy.note_norm(0, math.exp(1.4826 * sigmas)) == (
        pytest.approx((math.exp(1.4826 * sigmas), 1, sigmas)) if is_spike else None
    )
