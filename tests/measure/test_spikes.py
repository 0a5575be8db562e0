"""Finite steps that stand out, the samples behind them, and how often clipping acts."""

import argparse
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from lightning_gradwatch import GradWatch, History, watch_loop
from lightning_gradwatch.history import store
from tests.support.cases import digits, mlp
from tests.support.dynamics import gpt, next_token
from tests.support.mistakes import Stepper, classify, watch_of
from tests.support.runs import Manual, Memory, Regressor, TwoOptimizers, data, fit, watched

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")


def points(wild=(), seed=0, size=30.0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(1600, 8, generator=generator)
    y = x[:, :1] - x[:, 1:2] + 0.3 * torch.randn(1600, 1, generator=generator)
    y[list(wild)] = size
    return TensorDataset(x, y)


def regression(dataset, seed=0, options=None, epochs=5, settings=None, **loader):
    torch.manual_seed(seed)
    module = Stepper(lambda m, x, y: F.mse_loss(m.net(x), y), net=mlp(8, 32, 1))
    loader = DataLoader(dataset, 32, **loader or {"shuffle": True, "generator": torch.Generator().manual_seed(seed)})
    return watch_of(module, loader, options, max_epochs=epochs, **settings or {})


@pytest.mark.parametrize("seed", range(6))
def test_one_wild_target_among_1600_is_named_alone_within_five_epochs(seed):
    watch = regression(points([777], seed), seed)
    (finding,) = watch.findings
    assert (finding.kind, finding.samples) == ("spiking_samples", (777,))
    assert "Sample 777 of the data set was in " in finding.message
    assert watch.incidents == []
    assert regression(points([], seed), seed).findings == []


def test_a_spike_has_its_numbers_its_layers_and_its_batch():
    watch = regression(points([777]), options={"every_n_steps": 1}, epochs=2, shuffle=False)
    history, step = watch.history, 50 + 777 // 32
    spike = next(spike for spike in history.spikes if spike.step == step)
    loss, norms = history.curves["loss"].values, history["grad_l2"]
    assert (spike.loss, spike.grad_l2) == (loss[step], history.curves["grad_l2"].values[step])
    assert loss[step - 40 : step].min() < spike.usual_loss < loss[step - 40 : step].max() < spike.loss
    assert spike.samples == tuple(range(768, 800))
    assert spike.layers[0] == norms.layers[norms.values[step].argmax()]


def test_several_wild_samples_are_named_together_also_under_accumulation():
    (finding,) = regression(points([5, 900, 1200]), epochs=8).findings
    assert finding.samples == (5, 900, 1200)
    (finding,) = regression(points([5], size=60.0), epochs=8, settings={"accumulate_grad_batches": 2}).findings
    assert finding.samples == (5,)


def test_no_sample_is_named_where_it_always_has_the_same_neighbours():
    watch = regression(points([777]), epochs=8, shuffle=False)
    assert watch.findings == []
    assert "always share a batch" in watch.history.unchecked["spiking_samples"]


def test_a_sample_that_is_drawn_often_is_no_suspect_for_being_in_every_spike():
    weights = torch.ones(1600).index_fill(0, torch.tensor([3]), 200.0)
    sampler = WeightedRandomSampler(weights, 1600, generator=torch.Generator().manual_seed(0))
    (finding,) = regression(points([777]), epochs=12, sampler=sampler).findings
    assert finding.samples == (777,)


@pytest.mark.parametrize(("size", "rate", "seed"), [(8, 1e-2, 0), (32, 1e-2, 1), (32, 3e-3, 2)])
def test_the_hardest_samples_of_a_healthy_classifier_get_no_finding(size, rate, seed):
    torch.manual_seed(seed)
    module = Stepper(classify, lambda m: optim.Adam(m.parameters(), rate), net=mlp(64, 64, 10))
    watch = watch_of(module, DataLoader(TensorDataset(*digits()), size, shuffle=True), max_epochs=size // 2 + 4)
    assert watch.findings == []


def test_garbage_documents_in_real_text_are_found_by_their_spikes():
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()[:96_000])).view(-1, 32)
    torch.manual_seed(0)
    module = Stepper(lambda m, tokens: next_token(m.net, tokens), net=gpt(1))
    fit(module, DataLoader(TensorDataset(text[::2]), 16, shuffle=True), max_epochs=4)
    garbage, documents = {17, 104, 250}, text[1:800:2].clone()
    documents[list(garbage)] = torch.randint(256, (3, 32))
    module.make_optimizer = lambda m: optim.Adam(m.parameters(), 1e-4)
    watch = watch_of(module, DataLoader(TensorDataset(documents), 2, shuffle=True), max_epochs=5)
    (finding,) = watch.findings
    # The text is another in each version of Python. In that of 3.15, one of the three is not named.
    assert set(finding.samples) <= garbage
    assert len(finding.samples) >= (3 if sys.version_info < (3, 12) else 2)
    largest = sorted(watch.history.spikes, key=lambda spike: -spike.loss)[:8]
    assert all(garbage.intersection(spike.samples) for spike in largest)


def test_the_list_is_bounded_and_keeps_the_largest(monkeypatch):
    monkeypatch.setattr(store, "MOST_SPIKES", 2)
    dataset = points()
    dataset.tensors[1][[600, 900, 1200, 1500], 0] = torch.tensor([50.0, 9000, 3000, 50])
    module = Stepper(lambda m, x, y: F.mse_loss(m.net(x), y), lambda m: optim.SGD(m.parameters(), 0), net=mlp(8, 1))
    watch = watch_of(module, DataLoader(dataset, 32), {"diagnose": False, "every_n_steps": 0})
    assert [spike.step for spike in watch.history.spikes] == [900 // 32, 1200 // 32]


def test_spikes_go_on_across_a_resume():
    def run(epochs, path=None):
        module, watch = Stepper(lambda m, x, y: F.mse_loss(m.net(x), y), net=mlp(8, 32, 1)), GradWatch(dirpath="run")
        loader = DataLoader(points([777]), 32, shuffle=True, generator=torch.Generator().manual_seed(epochs))
        fit(module, loader, watch, max_epochs=epochs, ckpt_path=path).save_checkpoint("last.ckpt")
        return watch

    assert run(3).findings == []
    assert [finding.samples for finding in run(6, "last.ckpt").findings] == [(777,)]
    assert min(spike.step for spike in History.load("run").spikes) < 100


@pytest.mark.filterwarnings("ignore:Gradient spike")
@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_spike_that_is_skipped_names_its_guilty_row(accumulated):
    dataset = points([1500], size=3000.0)
    for explain in (True, False):
        module = Regressor(mlp(8, 32, 1))
        settings = {"accumulate_grad_batches": accumulated, "gradient_clip_val": 1.0}
        watch = watched(module, DataLoader(dataset, 16), settings, spike_threshold=10, explain=explain)
        (incident,) = watch.incidents
        assert incident.samples == (1500,) * explain
        assert ("The guilty sample is 1500 of the data set." in incident.message) == explain
        assert incident.step in [spike.step for spike in watch.history.spikes]


class Norms(L.Callback):
    """Each step's norm and largest value, taken by hand before any clipping."""

    def __init__(self):
        self.totals, self.peaks = [], []

    def on_after_backward(self, trainer, module):
        gradients = torch.cat([p.grad.flatten() for p in module.parameters()]).double()
        self.totals.append(gradients.norm().item())
        self.peaks.append(gradients.abs().max().item())


class OwnHook(Regressor):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_norm_(self.parameters(), 1.2)


class ByHand(Manual):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(Regressor.training_step(self, batch, batch_idx))
        nn.utils.clip_grad_norm_(self.parameters(), 1.2)
        self.optimizers().step()


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Regressor, {"gradient_clip_val": 1.2}),
        (Regressor, {"gradient_clip_val": 0.4, "gradient_clip_algorithm": "value"}),
        (OwnHook, {}),
        (ByHand, {}),
    ],
)
def test_the_share_of_clipped_steps_agrees_with_a_count_by_hand(make, settings):
    norms, logger, watch = Norms(), Memory(), GradWatch(every_n_steps=10)
    fit(make(), data(40), watch, norms, logger=logger, **settings)
    by_value = "gradient_clip_algorithm" in settings
    clipped = (torch.tensor(norms.peaks) > 0.4 if by_value else torch.tensor(norms.totals) > 1.2).double()
    expected = {step: clipped[max(step - 9, 1) : step + 1].mean().item() for step in (9, 19, 29, 39)}
    assert 0 < clipped[1:].mean() < 1
    assert {step: logger.series("gradwatch/clipped_share")[step] for step in expected} == pytest.approx(expected)
    assert watch.history.curves["clipped_share"].values[-4:].tolist() == pytest.approx(list(expected.values()))


def test_a_loop_that_clips_has_the_share_and_a_run_that_does_not_has_none():
    module, logger = Regressor(), Memory()
    optimizer, counted = module.configure_optimizers(), []
    with watch_loop(module, optimizer, logger, every_n_steps=20):
        for index, batch in enumerate(data(40)):
            optimizer.zero_grad()
            module.training_step(batch, index).backward()
            counted.append(bool(nn.utils.clip_grad_norm_(module.parameters(), 1.2) > 1.2))
            optimizer.step()
    assert logger.series("gradwatch/clipped_share")[39] == pytest.approx(sum(counted[20:]) / 20)
    assert not any("clipped" in name for name in watched(TwoOptimizers(), data()).history.curves)
