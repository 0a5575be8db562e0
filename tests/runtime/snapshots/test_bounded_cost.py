"""What is copied for a step follows what the step can change. Counted in bytes and calls, not timed."""

import sys

import lightning as L
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, reproduce
from lightning_gradwatch.runtime import nested
from tests.support.counting import Allocations
from tests.support.runs import Regressor, data, fit, watched

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


@pytest.fixture
def copied(monkeypatch):
    """The bytes of each tensor that is copied to be restored."""
    sizes, copy = [], torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda to, of: (sizes.extend(t.nbytes for t in to), copy(to, of)))
    return sizes


def test_a_large_constant_buffer_and_the_weights_are_copied_on_the_first_step_alone(copied):
    class Marking(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 0:
                self.first, copied[:] = sum(copied), []

    module = Marking(nn.Sequential(nn.Linear(6, 3000), nn.Linear(3000, 3)))
    module.register_buffer("table", torch.ones(5_000_000))
    assert watched(module, data(6, bad=[3]), on_nonfinite="skip").incidents[0].origin.phase == "input"
    assert module.first > module.table.nbytes
    assert sum(copied) == 0


class Masked(Regressor):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch[:2], batch_idx) + batch[2][0, 0, 0] + self.mask[0, 0, 0]


def test_an_expanded_mask_is_copied_as_it_is_stored(monkeypatch):
    monkeypatch.setattr(
        "tests.support.counting.MEASURING",
        ("lightning_gradwatch.runtime.snapshots", "lightning_gradwatch.origin.batch_cache"),
    )
    module, mask = Masked(), torch.zeros(1, 500, 500).expand(400, 500, 500)
    module.register_buffer("mask", mask)
    with Allocations() as allocations:
        fit(module, [(x, y, mask) for x, y in data(2)].__iter__(), GradWatch())
    assert 2e6 <= allocations.peak < 5e6


@pytest.mark.parametrize("extra_pass", [False, True])
def test_no_check_or_replay_writes_out_an_expanded_mask(extra_pass):
    """The checks run outside dispatch modes, so only the profiler sees what they allocate."""
    module, mask = Masked(), torch.zeros(1, 500, 500).expand(400, 500, 500)
    module.register_buffer("mask", mask)
    batches = [(x, y, mask) for x, y in data(3, bad=[2])]
    with torch.profiler.profile(profile_memory=True) as profile:
        (incident,) = watched(module, iter(batches), on_nonfinite="skip", extra_pass=extra_pass).incidents
    assert incident.origin.phase == "input"
    assert 1e6 <= max(event.cpu_memory_usage for event in profile.events()) < 5e6


@pytest.mark.parametrize("shape", ["flat", "nested", "mapping"])
def test_a_batchs_python_objects_are_not_walked(shape, monkeypatch):
    class WithPairs(Regressor):
        def transfer_batch_to_device(self, batch, device, dataloader_idx):
            return batch

        def training_step(self, batch, batch_idx):
            assert len(batch["pairs"]) == len(pairs)
            batch["pairs"].clear()  # the replay must get its own
            return super().training_step((torch.stack(batch["rows"][:8]).mul_(2), batch["y"]), batch_idx)

    flat = [(at, "word") for at in range(32_000)]
    pairs = {"flat": flat, "nested": [flat[at::320] for at in range(320)], "mapping": dict(flat)}[shape]
    visits, base_of = [], nested._base_of
    monkeypatch.setattr(nested, "_base_of", lambda *arguments: (visits.append(1), base_of(*arguments))[1])
    batches = [{"pairs": pairs.copy(), "rows": list(x) * 3, "y": y} for x, y in data(3, bad=[2])]
    (incident,) = watched(WithPairs(), iter(batches), on_nonfinite="skip").incidents
    assert incident.origin.reason.startswith("batch['rows'][2] held NaN")
    assert len(visits) < 1000


def test_a_large_attribute_is_left_out_of_a_reproduction():
    def make():
        module = Regressor()
        module.table, module.gain = torch.ones(5_000_000), torch.tensor(2.0)
        module.corner = module.table[:3]
        return module

    (incident,) = watched(make(), data(bad=[1]), on_nonfinite="skip").incidents
    assert "Too large to save, so the module must bring them: 'table'." in incident.message
    assert (incident.repro / "batches.pt").stat().st_size < 1e5
    assert reproduce(incident.repro, make()) == incident.origin


def test_a_late_incident_makes_as_many_calls_as_an_early_one():
    class Counting(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if batch_idx in (21, 401):
                calls.append(0)
                sys.setprofile(lambda *_: calls.__setitem__(-1, calls[-1] + 1))
            elif batch_idx in (22, 402):
                sys.setprofile(None)

    calls = []
    fit(Regressor(), data(403, bad=range(1, 403, 2)), GradWatch(on_nonfinite="skip", every_n_steps=1000), Counting())
    assert calls[1] < 1.1 * calls[0]
