"""A non-finite value that makes the training step raise before there is a loss."""

import math
import queue
import traceback

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, watch_loop
from tests.support.runs import Manual, Regressor, States, TwoOptimizers, assert_identical, data, fit, scaler, state_of

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


def sampled(output, target):
    torch.multinomial(output.float().softmax(1), 1)
    return F.mse_loss(output, target)


def decomposed(output, target):
    return torch.linalg.svdvals(output - target).sum()


def through_numpy(output, target):
    return F.mse_loss(output, target) + int(output.detach().numpy().sum()) * 0


def checked(output, target):
    if not math.isfinite((loss := F.mse_loss(output, target)).item()):
        raise FloatingPointError("bad loss")
    return loss


def error_of(module, loader, watch, **settings):
    with pytest.raises(Exception) as caught:
        fit(module, loader, watch, **settings)
    return caught.value


@pytest.mark.parametrize("policy", ["raise", "stop", "warn"])
@pytest.mark.parametrize("loss", [sampled, decomposed, through_numpy, checked])
def test_the_users_exception_stays_and_gets_our_message(loss, policy):
    def lines(error):
        return [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)][-2:]

    error = error_of(Regressor(loss=loss), data(bad=[3]), watch := GradWatch(on_nonfinite=policy))
    alone = error_of(Regressor(loss=loss), data(bad=[3]), L.Callback())
    (incident,) = watch.incidents
    assert (type(error), str(error), lines(error)) == (type(alone), str(alone), lines(alone))
    assert error.__notes__ == [incident.message]
    assert (incident.step, incident.kind, incident.action, incident.origin.phase) == (3, "nonfinite", "raised", "input")
    assert (incident.repro / "batches.pt").exists()


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Regressor, dict),
        (Regressor, lambda: {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
        (Regressor, lambda: {"plugins": scaler()}),
        (Manual, dict),
    ],
)
def test_a_skip_ends_as_it_does_for_a_nan_loss(make, settings):
    def states(loss):
        watch, net = GradWatch(on_nonfinite="skip"), Regressor().net
        del net[3]  # dropout, so that it does not matter how many random numbers a step draws
        fit(make(net, loss=loss), data(8, bad=[2, 3, 6]), watch, states := States(), **settings())
        return states.after[-1], [(incident.step, incident.action == "skipped") for incident in watch.incidents]

    assert_identical(states(sampled), states(F.mse_loss))


def test_a_skip_switches_back_what_was_toggled():
    module = TwoOptimizers(toggle=True)
    module.second.register_forward_hook(lambda *args: args[2] + sampled(args[2], args[2]))
    fit(module, data(bad=[2]), watch := GradWatch(on_nonfinite="skip"), states := States())
    assert [incident.step for incident in watch.incidents] == [2]
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert not any(map(torch.equal, states.after[3]["model"].values(), states.after[2]["model"].values()))


def test_after_max_skips_the_exception_is_raised():
    error = error_of(Regressor(loss=checked), data(bad=[1, 2, 3]), watch := GradWatch(on_nonfinite="skip", max_skips=2))
    assert isinstance(error, FloatingPointError)
    assert [incident.action for incident in watch.incidents] == ["skipped", "skipped", "raised"]


def test_weights_that_the_optimizer_spoiled_are_named_and_not_skipped():
    class Spoiling(torch.optim.SGD):
        def step(self, closure):
            super().step(closure)
            self.steps = getattr(self, "steps", 0) + 1
            self.param_groups[0]["params"][0].data.div_(self.steps != 3)

    error_of(Regressor(optimizer=Spoiling, loss=sampled), data(), watch := GradWatch(on_nonfinite="skip"))
    (incident,) = watch.incidents
    assert (incident.action, incident.origin.phase, incident.layers) == ("raised", "optimizer", ("net.0",))


@pytest.mark.parametrize("bad_labels", [(), range(6)])
def test_an_exception_with_no_nan_behind_it_passes_untouched(bad_labels):
    class Faulty(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step((batch[0], batch[1].nan_to_num()), batch_idx)
            return loss + [0, 0, 0][batch_idx]

    error = error_of(Faulty(), data(bad_labels=bad_labels), watch := GradWatch(on_nonfinite="skip"))
    assert (type(error), vars(error), list(watch.incidents)) == (IndexError, {}, [])


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("?"), RuntimeError("CUDA error: an illegal memory access"), MemoryError()]
)
def test_errors_of_memory_and_devices_are_never_replayed(error):
    def loss(*_):
        calls.append(None)
        raise error

    calls = []
    assert error_of(Regressor(nn.Linear(6, 3), loss=loss), data(bad=[0]), GradWatch(on_nonfinite="skip")) is error
    assert (len(calls), vars(error)) == (1, {})


@pytest.mark.parametrize("bad_labels", [(), range(6)])
@pytest.mark.parametrize("source", [queue.Queue, iter])
def test_a_step_that_draws_its_own_data_is_not_run_again_for_a_shape_error(source, bad_labels):
    class Fed(Regressor):
        def training_step(self, batch, batch_idx):
            calls.append(batch_idx)
            x = self.source.get(timeout=5) if source is queue.Queue else next(self.source)
            return super().training_step((x, batch[1].nan_to_num()), batch_idx)

    calls, module, items = [], Fed(), [torch.ones(8, 6), torch.ones(8, 5), torch.ones(8, 6)]
    module.source = iter(items) if source is iter else queue.Queue()
    if source is queue.Queue:
        list(map(module.source.put, items))
    error = error_of(module, data(bad_labels=bad_labels), GradWatch(on_nonfinite="skip"))
    assert ("shapes cannot be multiplied" in str(error), calls) == (True, [0, 1])


def test_a_mask_is_no_reason_to_run_a_step_again():
    def loss(output, target):
        calls.append(mask := torch.full((3, 3), -math.inf).triu(1))
        return output + mask

    calls = []
    assert "must match the size" in str(error_of(Regressor(loss=loss), data(), GradWatch()))
    assert len(calls) == 1


def test_a_stop_iteration_ends_the_epoch_as_it_does_without_us():
    class Ending(Regressor):
        def training_step(self, batch, batch_idx):
            calls.append(batch_idx)
            if batch_idx == 2:
                raise StopIteration
            return super().training_step(batch, batch_idx)

    def run(*callbacks):
        calls.clear()
        return state_of(fit(Ending(), data(bad=[2]), *callbacks, max_epochs=2)), list(calls)

    calls = []
    assert_identical(run(GradWatch(every_n_steps=1)), run())


def test_a_step_that_reads_from_a_queue_is_guarded_and_not_replayed():
    class Fed(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step((self.inbox.get(timeout=5), batch[1]), batch_idx)

    module = Fed()
    module.inbox = queue.Queue()
    module.inbox.put(torch.full((8, 6), math.nan))
    assert "the step uses 'inbox', which holds a queue" in str(error_of(module, data(1), GradWatch()))


@pytest.mark.parametrize("holder", ["a tensor", "an array", "a number"])
def test_a_variable_of_the_traceback_is_reason_enough(holder):
    def made(output):
        logs = output.log()
        return {"a tensor": {"logs": logs}, "an array": logs.detach().numpy(), "a number": logs.sum().item()}[holder]

    def loss(output, target):
        value = made(output)
        if not math.isfinite((value["logs"] if holder == "a tensor" else np.array(value)).sum()):
            raise ValueError("no good")

    error_of(Regressor(loss=loss), data(), watch := GradWatch())
    assert [incident.origin.op for incident in watch.incidents] == ["log"]


@pytest.mark.filterwarnings("ignore:A check inside")
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_device_side_assert_gets_a_note_with_what_the_host_knows(in_a_loop):
    def loss(output, y):
        sizes.append(sizes[-1] * 3)
        if len(sizes) == 14:
            raise error
        return output.mean() * sizes[-1]

    sizes, error = [1.0], RuntimeError("CUDA error: device-side assert triggered")
    module = Regressor(nn.Linear(6, 3), loss=loss)
    if in_a_loop:
        with pytest.raises(RuntimeError), watch_loop(module, optimizer := module.configure_optimizers()):
            for batch in data(20):
                optimizer.zero_grad()
                module.training_step(batch, 0).backward()
                optimizer.step()
    else:
        assert error_of(module, data(20), GradWatch()) is error
    (note,) = error.__notes__
    assert [part for part in ("at step 12", "had been climbing", "CUDA_LAUNCH_BLOCKING=1") if part not in note] == []
