"""What only an accelerator shows, on the stand-in."""

import gc

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, grad_norms
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.layout import compute_device
from tests.support import stand_in
from tests.support.devices import WHERE_A_NAN_IS_BORN, check_branches_on, fail_in_a_deep_network
from tests.support.runs import Memory, Regressor, data, fit

pytestmark = pytest.mark.usefixtures("on_the_stand_in")


def test_the_devices_random_state_is_never_set_in_a_healthy_run():
    before = torch.standin.random_state_sets
    fit(Regressor(), data(), GradWatch(every_n_steps=1), logger=Memory())
    assert torch.standin.random_state_sets == before


def test_a_device_without_a_random_state_to_ask_for(monkeypatch):
    monkeypatch.delattr(stand_in.DeviceModule, "get_rng_state")
    with pytest.raises(NonFiniteError, match=r"batch\[0\] held NaN"):
        fit(Regressor(), data(bad=[2]), GradWatch(every_n_steps=1), logger=Memory())


def test_without_float64_the_guard_takes_few_launches_for_gpt2(accelerator):
    accelerator.like_mps = True
    block = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
    shapes, model = [(50257, 768)] * 2 + [(1024, 768)] + block * 12, nn.ParameterList()
    ones = {shape: torch.ones(shape, device=stand_in.device()) for shape in set(shapes)}
    for shape in shapes:
        model.append(nn.Parameter(ones[shape]))
        model[-1].grad = ones[shape]
    before = accelerator.launches
    (norms,) = grad_norms(model).values()
    assert accelerator.launches - before < 500
    assert norms.l2 == pytest.approx(sum(p.numel() for p in model) ** 0.5, rel=1e-5)


@pytest.mark.parametrize("hook", ["on_before_backward", "on_before_optimizer_step", "on_train_batch_end"])
def test_after_an_error_of_the_device_the_others_still_get_their_turn(accelerator, hook):
    def break_it(self, *_):
        accelerator.is_broken = True
        raise error

    class Later(L.Callback):
        def on_exception(self, trainer, module, exception):
            seen.append(exception)

    class Finalized(Memory):
        def finalize(self, status):
            seen.append(status)
            accelerator.is_broken = False

    class Rescue(OnExceptionCheckpoint):
        def on_exception(self, trainer, *_):
            trainer.strategy.save_checkpoint = lambda *_, **__: None
            super().on_exception(trainer)

    seen, error = [], RuntimeError("CUDA error: device-side assert triggered")
    module = type("Breaks", (Regressor,), {hook: break_it})()
    with pytest.raises(RuntimeError) as caught:
        callbacks = GradWatch(every_n_steps=1), Later(), Rescue("saved")
        fit(module, data(), *callbacks, logger=Finalized(), enable_checkpointing=True)
    assert caught.value is error
    assert seen == [error, "failed"]


def test_branches_on_two_devices_lose_no_gradient():
    check_branches_on(stand_in.device(0), stand_in.device(1))


def test_collectives_use_the_device_that_fsdp_computes_on_whichever_is_current(monkeypatch):
    class FullyShardedDataParallel(nn.Linear):
        compute_device = stand_in.device(1)

    entered = []
    monkeypatch.setattr(torch.standin, "device", lambda device: entered.append(device) or torch.no_grad())
    monkeypatch.setattr(dist, "all_gather_object", lambda values, value: None)
    Ranks(compute_device(nn.Sequential(FullyShardedDataParallel(1, 1))), size=2).all_gather_object("anything")
    assert entered == [stand_in.device(1)]


@pytest.mark.parametrize("where", WHERE_A_NAN_IS_BORN)
def test_a_replay_takes_little_more_memory_than_the_step(accelerator, where):
    def peak(explain):
        gc.collect()
        accelerator.peak_bytes = before = accelerator.live_bytes
        fail_in_a_deep_network(where, explain)
        return accelerator.peak_bytes - before

    with pytest.warns(GradWatchWarning, match="Non-finite"):
        assert peak(explain=True) <= 1.5 * peak(explain=False)


@pytest.mark.filterwarnings("ignore:Non-finite in validation")
@pytest.mark.parametrize("room", [2**26, 2**18])
def test_validation_reads_many_batches_together_and_replays_the_first_bad_one(accelerator, room, monkeypatch):
    class Validated(Regressor):
        def validation_step(self, batch, batch_idx):
            marks.append(accelerator.reads)
            assert not self.training
            return self(batch[0]).square().mean() * (batch[1][0, 0].abs() - 99 * (batch_idx in (9, 10))).sqrt()

    monkeypatch.setattr("lightning_gradwatch.integrations.lightning.validation.MOST_EARLIER_BYTES", room)
    marks = []
    fit(Validated(), data(2), watch := GradWatch(), validate_on=data(11), num_sanity_val_steps=0)
    assert len(set(marks[:11])) == (1 if room == 2**26 else 3)
    (finding,) = [finding for finding in watch.findings if finding.kind == "nonfinite_in_validation"]
    assert "NaN in batch 9" in finding.message
    assert "Origin: sqrt gave" in finding.message
