import copy
import math
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, TensorCapture, track
from tests.support.runs import Manual, Regressor, assert_identical, assert_no_hooks, data, fit, small_net


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project, self.unembed = nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10)

    def forward(self, tokens):
        return F.cross_entropy(self.unembed(self.project(self.embed(tokens))), tokens)


def test_the_published_example():
    torch.manual_seed(100)
    module, tokens = Model(), torch.randint(0, 10, (3,))
    with track(module) as tracker:
        assert str(tracker) == "Tracker(stashes=0, tracking=4)"
        module(tokens).backward()
    assert str(tracker) == "Tracker(stashes=8, tracking=0)"
    frame = tracker.to_frame()
    assert list(frame.columns) == ["name", "type", "grad", "std"]
    assert list(frame.name) == ["embed", "project", "unembed", "", "", "unembed", "project", "embed"]
    assert list(frame.grad) == [False] * 4 + [True] * 4
    assert frame.type[0] == "torch.nn.modules.sparse.Embedding"
    expected = [0.853265, 0.494231, 0.581503, math.nan, math.nan, 0.105266, 0.112392, 0.068816]
    assert list(frame["std"]) == pytest.approx(expected, abs=1e-6, nan_ok=True)
    assert tracker.to_frame(lambda t: t.numel(), "size")["size"][0] == 12
    tracker.clear()
    assert len(tracker) == 0


def test_in_place_operators():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True)), torch.randn(2, 5, 3)
    with track(model) as tracker:
        model(x).sum().backward()
    assert [(stash.name, stash.grad) for stash in tracker] == [(n, False) for n in ("0", "1", "")] + [
        (n, True) for n in ("", "1", "0")
    ]
    assert_identical(tracker[0].value, model[0](x).detach())
    assert_identical(tracker[-1].value, ((model[0](x) > 0).float(),))


@dataclass(frozen=True)
class Output:
    used: torch.Tensor
    rest: dict


def test_an_output_keeps_its_structure():
    class Structured(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return Output(y * 1, {"unused": y * 2, "ids": y.long(), "text": "t"})

    model = Structured(2, 2)
    with track(model) as tracker:
        (3 * model(torch.ones(2)).used.sum()).backward()
    forward, backward = tracker
    assert isinstance(forward.value, Output)
    assert forward.value.rest["text"] == "t"
    assert forward.first_value is forward.value.used
    assert not forward.first_value.requires_grad
    assert backward.value[0].tolist() == [3, 3]
    assert backward.value[1:] == (None, None)


def test_options():
    model = small_net()
    with track(model, grad=False, include=["0", "1"], exclude="1", stash_value=lambda t: t.numel()) as tracker:
        model(torch.randn(4, 6)).sum().backward()
    assert [(stash.name, stash.first_value) for stash in tracker] == [("0", 32)]
    with pytest.raises(ValueError, match="`stash_value` must be None or a function"):
        track(model, stash_value=3)
    with pytest.warns(GradWatchWarning, match="matches no module"), track(model, include="nope"):
        pass


def test_no_hook_is_left_after_an_error():
    model = small_net()
    with pytest.raises(RuntimeError, match="shapes"), track(model) as tracker:
        loss = model(torch.randn(4, 6)).sum()
        model(torch.randn(4, 5))
    loss.backward()
    assert_no_hooks(model)
    assert str(tracker) == "Tracker(stashes=6, tracking=0)"


def test_capture_takes_every_batch_of_its_steps():
    capture, loader = TensorCapture(steps=[0, 2, 99], include="net.0"), data(6)
    module = Regressor(optimizer=lambda p: torch.optim.SGD(p, lr=0))
    fit(module, loader, capture, accumulate_grad_batches=2)
    assert list(capture.trackers) == [0, 2]
    assert [stash.grad for stash in capture.trackers[2]] == [False, True, False, True]
    assert_identical(capture.trackers[2][2].value, module.net[0](loader.dataset[5][0]).detach())
    assert len(pickle.loads(pickle.dumps(capture)).trackers[2]) == len(copy.deepcopy(capture).trackers[2]) == 4
    assert_no_hooks(module)


def test_capture_beside_the_guard_does_not_see_the_replay():
    capture, module = TensorCapture(1, grad=False, include="net.0"), Manual()
    with pytest.raises(NonFiniteError):
        fit(module, data(bad=[1]), capture, GradWatch())
    assert len(capture.trackers[1]) == 1
    assert_no_hooks(module)


@pytest.mark.parametrize("steps", [[], [-1], "0", 1.5, None])
def test_capture_refuses_wrong_steps(steps):
    with pytest.raises(ValueError, match="`steps` must be a step or a list of steps"):
        TensorCapture(steps=steps)
