"""A ratchet on the Python calls that we add to a step. On a fast accelerator, those are what a step costs."""

import sys
from functools import partial

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from benchmarks import workloads
from lightning_gradwatch import GradWatch
from tests.support.runs import fit

MOST_IN_A_PLAIN_STEP = 400


def encoder(depth):
    layers = (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(depth))
    net = nn.Sequential(nn.Embedding(10, 8), *layers, nn.Flatten(0, 1), nn.Linear(8, 10))
    return net, (torch.randint(10, (4, 4)), torch.randint(10, (16,)))


def convolutions(depth):
    layers = (m for _ in range(depth) for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()))
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 10)), (torch.randn(4, 3, 2, 2), torch.randint(10, (4,)))


def calls(make, step, folder, *callbacks):
    """From handing out that step's batch to being asked for the next. Calls on other threads do not count."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event == "call"

    class Loader:
        def __len__(self):
            return step + 2

        def __iter__(self):
            for index in range(len(self)):
                sys.setprofile(note if index == step else None)
                yield list(batch)

    torch.manual_seed(0)
    net, batch = make()
    try:
        fit(workloads.Thin(net), Loader(), *callbacks, logger=CSVLogger(folder))
    finally:
        sys.setprofile(None)
    return count


def added(make, step, folder, watch):
    return calls(make, step, folder, watch) - calls(make, step, folder)


@pytest.mark.parametrize(
    ("make", "deeper"),
    [
        pytest.param(workloads.mlp, partial(workloads.mlp, 10), id="mlp"),
        pytest.param(partial(encoder, 1), partial(encoder, 10), id="encoder"),
        pytest.param(partial(convolutions, 2), partial(convolutions, 20), id="convolutions"),
        pytest.param(workloads.thin_gpt2, partial(workloads.thin_gpt2, 120), id="GPT-2", marks=pytest.mark.heavy),
        pytest.param(
            workloads.thin_resnet50, partial(workloads.thin_resnet50, 10), id="ResNet-50", marks=pytest.mark.heavy
        ),
    ],
)
def test_a_plain_step_adds_few_calls_and_no_more_at_ten_times_the_depth(make, deeper, tmp_path):
    usual, deep = (added(each, 60, tmp_path, GradWatch()) for each in (make, deeper))
    assert 0 < deep <= usual <= MOST_IN_A_PLAIN_STEP


@pytest.mark.parametrize(("make", "most"), [(encoder, 100), (convolutions, 75)])
def test_a_measured_step_adds_few_calls_for_each_layer(make, most, tmp_path):
    watches = [GradWatch(every_n_steps=1) for _ in range(2)]
    few, many = (
        added(partial(make, depth), 6, tmp_path, watch) for depth, watch in zip((13, 26), watches, strict=True)
    )
    more_layers = len(watches[1].history["act_l2"].layers) - len(watches[0].history["act_l2"].layers)
    assert 0 < (many - few) / more_layers <= most
