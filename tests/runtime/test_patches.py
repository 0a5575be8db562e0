"""Every patch is a row of one table, and none outlasts its watch."""

import gc
import math
import traceback
import weakref
from contextlib import ExitStack, suppress
from itertools import permutations
from types import SimpleNamespace
from unittest.mock import Mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_gradwatch import GradWatch, NonFiniteError, watch_loop
from lightning_gradwatch.runtime import patching
from lightning_gradwatch.runtime.patching import PATCHES
from tests.support.runs import ROOT, Regressor, assert_no_hooks, data, fit, scaler

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite", "ignore:.*another run", "ignore:.*history is in")


class Second(GradWatch):
    pass


class Validating(Regressor):
    def validation_step(self, batch, batch_idx):
        return self.training_step(batch, batch_idx)


@pytest.fixture
def patched(monkeypatch):
    """For each attribute that gets patched: its owner, its name, and what the owner held before the first patch."""
    first, enter = {}, patching.Patch.__enter__

    def noting(patch):
        first.setdefault((id(patch.owner), patch.name), (patch.owner, patch.name, vars(patch.owner).get(patch.name)))
        enter(patch)

    monkeypatch.setattr(patching.Patch, "__enter__", noting)
    return first.values()


def assert_all_gone(patched):
    assert len(patched) > 5
    assert [name for owner, name, before in patched if vars(owner).get(name) is not before] == []
    assert (patching.active, torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()) == ([], False, True)


def test_the_table_lists_what_the_source_patches_and_no_more():
    files = [file for file in (ROOT / "lightning_gradwatch").rglob("*.py") if file.name != "patch_table.py"]
    source = "".join(file.read_text("utf-8") for file in files)
    assert [target for target in PATCHES if f'"{target}"' not in source] == []
    with pytest.raises(LookupError, match="no row"):
        patching.replaced(torch, "torch.sum", None)


@pytest.mark.parametrize("watches", [1, 2])
@pytest.mark.parametrize("ending", ["healthy", "skip", "stop", "raise", "error", "interrupt"])
def test_a_fit_leaves_no_patch(ending, watches, patched):
    def loss(output, target):
        if target.isnan().any() and ending in ("error", "interrupt"):
            raise ZeroDivisionError if ending == "error" else SystemExit
        return (output - target).square().mean()

    policy = ending if ending in ("skip", "stop") else "raise"
    callbacks = [cls(on_nonfinite=policy, every_n_steps=1, extra_pass=True) for cls in (GradWatch, Second)[:watches]]
    loader, module = data(bad_labels=[] if ending == "healthy" else [2]), Validating(loss=loss)
    settings = {"plugins": scaler(), "validate_on": data(1), "enable_checkpointing": True, "min_epochs": 1}
    with suppress(NonFiniteError, ZeroDivisionError, SystemExit):
        fit(module, loader, *callbacks, ModelCheckpoint("saved"), **settings)
    assert_all_gone(patched)
    assert_no_hooks(module)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("steps", [0, 3])
def test_two_loops_end_in_either_order(order, steps, patched):
    module = Regressor()
    optimizer, stacks = module.configure_optimizers(), [ExitStack(), ExitStack()]
    watches = [stack.enter_context(watch_loop(module, optimizer, every_n_steps=1)) for stack in stacks]

    def train(watch, count):
        for batch in data(count):
            optimizer.zero_grad()
            watch.call(module.training_step, batch, 0).backward()
            optimizer.step()

    train(watches[0], steps)
    stacks[order[0]].close()
    train(watches[order[1]], 2)
    stacks[order[1]].close()
    assert len(watches[order[1]].history["grad_l2"].steps) == steps + 2
    assert_all_gone(patched)
    assert_no_hooks(module)


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_wrappers_of_one_method_end_in_any_order(order):
    owner, stacks = SimpleNamespace(step=(own := lambda: [])), [ExitStack() for _ in order]
    for at, stack in enumerate(stacks):
        stack.enter_context(patching.wrapped(owner, "Optimizer.step", lambda step, at=at: [*step(), at]))
    for ended, at in enumerate(order, 1):
        stacks[at].close()
        assert owner.step() == sorted(order[ended:])
    assert owner.step is own


def test_the_stack_of_two_callbacks_does_not_grow():
    depths = []

    def loss(output, target):
        depths.append(len(traceback.extract_stack()))
        return (output - target).square().mean()

    fit(Regressor(loss=loss), data(20), GradWatch(), Second(every_n_steps=0))
    assert len(set(depths)) == 1


@pytest.mark.parametrize("users", [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("restores", [False, True])
def test_a_step_sees_and_keeps_its_own_anomaly_mode(users, restores):
    class Careful(Regressor):
        def training_step(self, batch, batch_idx):
            seen.append(before := (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()))
            torch.autograd.set_detect_anomaly(*users)
            loss = super().training_step(batch, batch_idx)
            if restores:
                torch.autograd.set_detect_anomaly(*before)
            return loss

    seen = []
    fit(Careful(), data(3), GradWatch())
    assert seen == [(False, True), *[(False, True) if restores else users] * 2]


def test_a_callback_may_be_a_proxy():
    fit(Regressor(), data(2), GradWatch(), proxy := Mock(spec=L.Callback, model=L.Callback()))
    assert proxy.on_before_optimizer_step.call_count == 2


@pytest.mark.parametrize("factor", [1, math.nan])
@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_a_sweep_that_keeps_its_watches_frees_each_trials_data(factor, policy):
    def objective():
        training_set = torch.zeros(1000)

        class Layer(torch.nn.Tanh):
            def forward(self, x):
                return super().forward(x) + training_set.sum()

        class Trial(Regressor):
            def training_step(self, batch, batch_idx):
                return super().training_step(batch, batch_idx) * factor + training_set.sum()

        with suppress(NonFiniteError):
            fit(Trial(torch.nn.Sequential(torch.nn.Linear(6, 3), Layer())), data(2), watch)
        return weakref.ref(training_set)

    watch = GradWatch(on_nonfinite=policy, extra_pass=True)
    held = objective()
    gc.collect(), gc.collect()
    assert held() is None
