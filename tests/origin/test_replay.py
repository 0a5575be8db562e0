"""Replaying a Trainer's step, and the saved reproduction."""

import errno
import json
import math
import os
import random
import shutil
from collections import UserDict
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, reproduce
from tests.support.runs import (
    ROOT,
    Manual,
    Memory,
    Regressor,
    TwoOptimizers,
    assert_identical,
    data,
    fit,
    python,
    random_state,
    state_of,
)

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


def incident_of(module, loader, trainer=None, **options):
    with pytest.raises(NonFiniteError) as caught:
        fit(module, loader, GradWatch(**options), **trainer or {})
    return caught.value.incident


def batches(wrap, **settings):
    return torch.utils.data.DataLoader([wrap(*batch) for batch in data(**settings)], collate_fn=lambda items: items[0])


class Meter:
    def __init__(self):
        self.values = []


class Busy(Regressor):
    """Keeps every kind of state, consumes its batch, and fails on its fourth call."""

    def __init__(self):
        super().__init__()
        self.calls, self.losses, self.meters = 0, [], {"loss": Meter()}
        self.error, self.all = torchmetrics.MeanAbsoluteError(), torchmetrics.CatMetric()
        self.generator, self.running = torch.Generator().manual_seed(0), torch.zeros(())
        self.teacher = nn.Linear(6, 8).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        self.calls += 1
        x, y = batch.pop("x").mul_(2), batch.pop("y")
        noise = torch.rand(1, generator=self.generator) + torch.rand(1) + random.random() + np.random.rand()
        output = self(x + noise)
        self.teacher.weight.data.lerp_(self.net[0].weight.data, 0.1)
        self.running += output.detach().mean()
        self.error(output, y), self.all(output.mean())
        loss = self.loss(output, y)
        self.losses.append(loss.item()), self.meters["loss"].values.append(loss.item())
        self.log("loss", loss, on_epoch=True, batch_size=8), self.log("error", self.error, on_epoch=True, batch_size=8)
        self.logger.log_metrics({"direct": self.calls})
        return loss + torch.log(-noise * x.abs().sum()).sum() if self.calls == 4 else loss


def as_dict(x, y):
    return {"x": x, "y": y}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_replay_leaves_no_trace(accumulate):
    def outcome(explain):
        module, logger = Busy(), Memory()
        watch = GradWatch(on_nonfinite="skip", explain=explain, save_repro=explain, every_n_steps=1)
        trainer = fit(
            module, batches(as_dict), watch, logger=logger, log_every_n_steps=1, accumulate_grad_batches=accumulate
        )
        assert explain == (watch.incidents[0].origin is not None and watch.incidents[0].origin.op == "log")
        kept = [module.calls, module.losses, module.meters["loss"].values, module.running, module.all.compute()]
        return (
            state_of(trainer),
            random_state(),
            module.generator.get_state(),
            kept,
            [values for _, values in logger.calls],
        )

    torch.testing.assert_close(outcome(True), outcome(False), rtol=0, atol=0, equal_nan=True)


def test_a_new_process_finds_the_same_origin():
    incident = incident_of(Busy(), batches(as_dict), {"logger": Memory(), "accumulate_grad_batches": 2})
    script = "import sys; from tests.origin.test_replay import *; print(reproduce(sys.argv[1], Busy()))"
    assert python("-c", script, incident.repro).stdout.strip() == str(incident.origin)


def test_reproduce_leaves_the_module_as_it_was():
    incident = incident_of(Regressor(), data(bad=[3]), {"precision": "bf16-true"})
    module = Regressor().eval()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}, random_state()
    assert reproduce(f"{incident.repro}/", module) == incident.origin
    assert_identical((dict(module.state_dict()), random_state()), before)
    assert module._trainer is None
    assert not module.net.training


def test_reproduce_under_manual_optimization_and_with_the_trainers_counters():
    class Timed(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            x, y = batch
            is_time = (self.current_epoch, self.global_step) == (1, 16)
            super().training_step((x / (not is_time), y), batch_idx)

    incident = incident_of(Timed(toggle=True), data(), {"max_epochs": 2})
    assert (incident.step, incident.origin.op) == (8, "div")
    assert reproduce(incident.repro, Timed(toggle=True)) == incident.origin


def test_the_replay_never_steps_an_optimizer_or_a_scheduler():
    class Scheduled(Manual):
        def training_step(self, batch, batch_idx):
            self.lr_schedulers().step()
            super().training_step((batch[0], torch.zeros(8, 3)), batch_idx)
            super().training_step(batch, batch_idx)

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def outcome(explain):
        watch = GradWatch(on_nonfinite="skip", explain=explain)
        trainer = fit(Scheduled(), data(bad_labels=[2]), watch)
        assert explain == (watch.incidents[0].origin is not None)
        return state_of(trainer), trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]

    assert_identical(outcome(True), outcome(False))


class Graph:
    def __init__(self, x, y):
        self.nodes, self.target = x, y


@dataclass
class Pair:
    nodes: torch.Tensor
    target: torch.Tensor


@pytest.mark.parametrize("wrap", [Graph, Pair])
def test_a_batch_object_is_traced_and_not_saved(wrap):
    class OnObjects(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch.nodes, batch.target), batch_idx)

    incident = incident_of(OnObjects(), batches(wrap, bad=[1]), dirpath="out")
    assert incident.origin.reason.startswith("batch.nodes held NaN (1 of 48 values, first at row 2")
    assert incident.repro is None
    assert f"{wrap.__name__}', which cannot be loaded with weights_only=True" in incident.message
    assert not list(Path("out").glob("step_*"))


def test_a_mapping_class_is_saved_as_a_dict():
    incident = incident_of(Busy(), batches(lambda x, y: UserDict(x=x, y=y)), {"logger": Memory()})
    assert reproduce(incident.repro, Busy()) == incident.origin is not None


@pytest.mark.parametrize(
    ("second_call", "why"),
    [
        (lambda: 1.0, "the replay did not fail"),
        (lambda: [][0], "the replay itself raised IndexError"),
        (lambda: torch.empty(2**60), "the replay itself raised RuntimeError"),
    ],
)
def test_a_replay_that_goes_wrong_says_so_and_the_policy_applies(second_call, why):
    factors = iter([lambda: math.nan, second_call])
    module = Regressor(loss=lambda a, b: (a - b).square().mean() * next(factors, lambda: 1.0)())
    fit(module, data(), watch := GradWatch(on_nonfinite="skip"))
    (incident,) = watch.incidents
    assert (incident.origin, incident.action) == (None, "skipped")
    assert why in incident.message


def test_a_step_that_takes_the_iterator_cannot_be_replayed():
    class Iterating(Regressor):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    incident = incident_of(Iterating(), data(bad=[2]))
    assert (incident.step, incident.origin, incident.repro) == (2, None, None)
    assert "dataloader_iter" in incident.message


def test_a_full_disk_costs_a_warning_and_not_the_error(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(torch, "save", full)
    with pytest.warns(GradWatchWarning, match="could not save the failing step.*No space"):
        incident = incident_of(Regressor(), data(bad=[1]), dirpath="out")
    assert (incident.origin.phase, incident.repro) == ("input", None)
    assert not list(Path("out").glob("step_*"))


def test_large_weights_are_left_out(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.origin.repro.MOST_WEIGHT_BYTES", 10)
    incident = incident_of(Regressor(), data(bad=[1]))
    assert "The weights were left out, since they are over 1 GB" in incident.message
    with pytest.warns(GradWatchWarning, match="holds no weights"):
        assert reproduce(incident.repro, Regressor()) == incident.origin


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_loading_runs_no_code_and_names_what_is_wrong():
    folder = Path(shutil.copytree(ROOT / "tests/samples/repro-1", "copy"))
    with pytest.raises(ValueError, match=r"differ in 'net\.weight'"):
        reproduce(folder, Regressor(nn.Linear(2, 2)))
    with pytest.raises(FileNotFoundError, match="not a saved reproduction"):
        reproduce("nowhere", Regressor())
    torch.save(Payload(), folder / "batches.pt")
    with pytest.raises(ValueError, match="holds more than tensors"):
        reproduce(folder, Regressor())
    assert not Path("ran").exists()
    (folder / "repro.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(ValueError, match="newer format 3"):
        reproduce(folder, Regressor())


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_reproduces(version):
    origin = reproduce(ROOT / f"tests/samples/repro-{version}", Regressor())
    assert (origin.phase, origin.reason) == (
        "input",
        "batch[0] held NaN (1 of 48 values, first at row 2, index [2, 1])",
    )


@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_a_transfer_hook_that_cannot_be_replayed_is_not_passed_over_in_silence(policy):
    class OnceABatch(Regressor):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] * next(gains), batch[1]

    gains, watch = iter([1.0, math.nan]), GradWatch(on_nonfinite=policy)
    ending = pytest.raises(NonFiniteError) if policy == "raise" else nullcontext()
    with pytest.warns(GradWatchWarning, match=r"could not replay the batch-transfer hooks \(StopIteration"), ending:
        fit(OnceABatch(), data(2), watch)
    (incident,) = watch.incidents
    assert (incident.step, incident.origin.phase) == (1, "input")
