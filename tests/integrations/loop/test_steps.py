import math
from contextlib import nullcontext

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from lightning_gradwatch import GradWatchWarning, NonFiniteError, watch_loop
from tests.measure.test_true_numbers import Functional
from tests.support.runs import (
    Memory,
    Regressor,
    TwoOptimizers,
    assert_identical,
    assert_no_hooks,
    data,
    scaler,
    small_net,
    watched,
)


def train(model, optimizer, loader, scaler=None, backward=torch.Tensor.backward):
    torch.manual_seed(0)
    for x, y in loader:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
            loss = F.mse_loss(model(x), y)
        if scaler is None:
            backward(loss)
            optimizer.step()
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        with torch.no_grad():
            model.eval()(x * math.nan), model.train()


@pytest.mark.parametrize("scaled", [False, True])
def test_the_callback_and_the_loop_give_the_same_statistics(scaled):
    def make():
        return Regressor(Functional(small_net(), torch.tanh))

    expected = watched(make(), data(), {"plugins": scaler() if scaled else None}).history
    model, own_scaler = make(), torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    optimizer = model.configure_optimizers()
    with watch_loop(model, optimizer, scaler=own_scaler, every_n_steps=1) as watch:
        train(model, optimizer, data(), own_scaler)
    assert watch.history.stats == expected.stats
    assert "act_saturated" in expected
    for stat in expected:
        assert watch.history[stat].layers == expected[stat].layers
        np.testing.assert_allclose(watch.history[stat].values, expected[stat].values, rtol=1e-9, atol=1e-12)


def test_a_watched_loop_is_bit_identical_and_nothing_stays_behind():
    def outcome(watch):
        model = small_net()
        optimizer = torch.optim.Adam(model.parameters())
        with watch(model, optimizer):
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            train(model, optimizer, data(60))
            schedule.step()
        train(model, optimizer, data(2))
        assert_no_hooks(model)
        return model.state_dict(), torch.get_rng_state()

    logger = Memory()
    assert_identical(outcome(lambda *both: watch_loop(*both, logger)), outcome(lambda *_: nullcontext()))
    assert [step for step, _ in logger.calls] == [0, 49]


def test_one_line_puts_histograms_into_tensorboard():
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
    optimizer, logger = torch.optim.SGD(model.parameters(), 0.1), TensorBoardLogger("logs")
    with watch_loop(model, optimizer, logger, histograms=True):
        train(model, optimizer, data(1))
    events = EventAccumulator(logger.log_dir).Reload()
    assert {"weight_hist/0", "act_hist/1", "grad_hist/2"} <= set(events.Tags()["histograms"])
    gradient = torch.cat([parameter.grad.flatten() for parameter in model[2].parameters()])
    histogram = events.Histograms("grad_hist/2")[0].histogram_value
    assert histogram.bucket[1:] == np.histogram(gradient.numpy(), histogram.bucket_limit)[0].tolist()


class Blown(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        return self.second(self.norm(self.first(x)).relu() * math.inf)


@pytest.mark.parametrize("how", ["plain", "scaler", "fabric", "fabric with a scaler"])
def test_a_bad_step_stops_before_the_update(how):
    model = Blown()
    optimizer, before = torch.optim.AdamW(model.parameters()), [p.clone() for p in model.parameters()]
    grad_scaler = torch.amp.GradScaler("cpu", init_scale=8) if "scaler" in how else None
    settings = {"scaler": grad_scaler}
    if how.startswith("fabric"):
        fabric = L.Fabric(accelerator="cpu", plugins=grad_scaler and MixedPrecision("16-mixed", "cpu", grad_scaler))
        model, optimizer = fabric.setup(model, optimizer)
        settings = {"backward": fabric.backward}
    watch = watch_loop(model, optimizer, scaler=settings.get("scaler"))
    with pytest.raises(NonFiniteError, match=r"(?s)watch\.call.*find_origin.*'first\.weight'") as caught, watch:
        train(model, optimizer, data(), **settings)
    assert caught.value.incident.step == (3 if grad_scaler else 0)
    assert caught.value.incident.layers == ("first", "norm", "second")
    assert_identical(list(model.parameters()), before)
    assert_no_hooks(model)


@pytest.mark.parametrize("scaled", [False, True])
def test_skipping_puts_back_the_buffers(scaled):
    model, grad_scaler = small_net(), torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    optimizer = torch.optim.Adam(model.parameters())
    watch = watch_loop(model, optimizer, scaler=grad_scaler, on_nonfinite="skip")
    with pytest.warns(GradWatchWarning, match="at step 2"), watch:
        train(model, optimizer, data(bad=[2]), grad_scaler)
    assert watch.history.incidents == watch.incidents
    assert model[1].num_batches_tracked == 5
    assert model[1].running_mean.isfinite().all()


def test_the_loop_may_catch_the_error_and_go_on():
    model = small_net()
    optimizer = torch.optim.Adam(model.parameters())
    with watch_loop(model, optimizer, every_n_steps=1) as watch:
        with pytest.raises(NonFiniteError):
            train(model, optimizer, data(2, bad=[1]))
        train(model, optimizer, data(2))
    assert np.isfinite(watch.history["act_l2"].values).all(axis=1).tolist() == [True, False, True, True]


def test_a_closure_and_reentrant_checkpointing():
    model, x = nn.Sequential(nn.Linear(6, 3)), torch.ones(2, 6, requires_grad=True)
    optimizer, expected = torch.optim.SGD(model.parameters(), 0.1), model(x).norm().item()
    with watch_loop(model, optimizer) as watch:
        optimizer.step(lambda: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True).sum().backward())
    assert watch.history["act_l2"].values.item() == pytest.approx(expected)
    assert watch.history["act_grad_l2"].values.item() == pytest.approx(6**0.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on_nonfinite": "stop"}, "one of 'raise', 'skip', 'warn', but got 'stop'"),
        ({"logger": "logs"}, "`logger` must be None, a Lightning logger"),
        ({"optimizer": []}, "`optimizer` must be one torch optimizer"),
        ({"scaler": 2.0}, "`scaler` must be None or a GradScaler"),
    ],
)
def test_wrong_arguments(arguments, message):
    model = small_net()
    with pytest.raises(ValueError, match=message):
        watch_loop(model, **{"optimizer": torch.optim.Adam(model.parameters())} | arguments)


def test_what_is_spoiled_after_unscaling_is_no_overflow():
    model, grad_scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(NonFiniteError), watch_loop(model, optimizer, scaler=grad_scaler):
        grad_scaler.scale(model(torch.zeros(2)).sum()).backward()
        grad_scaler.unscale_(optimizer)
        model.weight.grad /= model.weight.grad.norm()
        grad_scaler.step(optimizer)
    assert model.weight.isfinite().all()


def norm_of(parameters):
    return torch.cat([parameter.grad.double().flatten() for parameter in parameters]).norm().item()


def run(model, loader, after_backward=lambda step: None, after_step=lambda: None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch_loop(model, optimizer, **options) as watch:
        for step, (x, y) in enumerate(loader):
            optimizer.zero_grad()
            F.mse_loss(model(x), y + 5).backward()
            after_backward(step)
            optimizer.step()
            after_step()
    return watch


def test_clipping_hides_neither_the_norm_nor_a_spike():
    model, loader, norms, logger = nn.Linear(6, 3), data(60), [], Memory()
    loader.dataset[50][1].mul_(1e4)

    def clip(_):
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())

    with pytest.warns(GradWatchWarning, match="at step 50"):
        watch = run(model, loader, clip, spike_threshold=10, logger=logger, every_n_steps=1)
    assert [(incident.step, incident.kind) for incident in watch.incidents] == [(50, "spike")]
    assert list(logger.series("gradwatch/grad_l2").values()) == pytest.approx(norms, rel=1e-5)
    assert list(logger.series("gradwatch/grad_l2_clipped").values()) == pytest.approx([1] * 60, rel=1e-5)


@pytest.mark.parametrize("shown", [True, False])
def test_accumulated_and_scaled_gradients_are_read_as_the_last_backward_left_them(shown):
    model, grad_scaler, norms = small_net(), torch.amp.GradScaler("cpu", init_scale=256), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch_loop(model, optimizer, scaler=grad_scaler if shown else None, every_n_steps=1) as watch:
        for at, (x, y) in enumerate(data()):
            grad_scaler.scale(F.mse_loss(model(x), y)).backward()
            if at % 3 == 2:
                grad_scaler.unscale_(optimizer)
                norms.append(norm_of(model.parameters()))
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                grad_scaler.scale(torch.ones((), requires_grad=True)).backward()  # of something else
                grad_scaler.step(optimizer), grad_scaler.update(), optimizer.zero_grad(set_to_none=False)
    assert watch.history.curves["grad_l2"].values == pytest.approx(norms, rel=1e-5)
    assert watch.history.curves["loss_scale"].values.tolist() == [256, 256]


def test_the_scaler_of_another_model_is_not_taken_for_ours():
    model, other, grad_scaler = nn.Linear(6, 3), nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    watch = run(model, data(2), lambda _: grad_scaler.scale(other(torch.ones(2)).sum()).backward())
    assert watch.history.curves["grad_l2"].values[-1] == pytest.approx(norm_of(model.parameters()), rel=1e-5)


@pytest.mark.parametrize("scaled", [False, True])
def test_gradients_that_the_loop_makes_finite_cost_one_warning(scaled):
    def outcome(watching):
        torch.manual_seed(0)
        model, grad_scaler = nn.Linear(6, 3), torch.amp.GradScaler("cpu", init_scale=8, enabled=scaled)
        optimizer = torch.optim.Adam(model.parameters())
        with watching(model, optimizer) as watch:
            for x, y in data(bad=[1, 3]):
                optimizer.zero_grad()
                grad_scaler.scale(F.mse_loss(model(x), y)).backward()
                for parameter in model.parameters():
                    parameter.grad.nan_to_num_()
                grad_scaler.step(optimizer), grad_scaler.update()
        return model.state_dict(), watch

    with pytest.warns(GradWatchWarning, match="at step 1.*made them finite") as warned:
        state, watch = outcome(watch_loop)
    assert len([each for each in warned if each.category is GradWatchWarning]) == 1
    assert not watch.incidents
    assert np.flatnonzero(np.isnan(watch.history.curves["grad_l2"].values)).tolist() == [1, 3]
    assert_identical(state, outcome(lambda *_: nullcontext())[0])


def test_mended_gradients_do_not_excuse_spoiled_buffers():
    model = small_net()
    with pytest.raises(NonFiniteError, match="running_mean"):
        run(model, data(bad=[2]), lambda _: [parameter.grad.nan_to_num_() for parameter in model.parameters()])
    assert model[1].running_mean.isfinite().all()


class InParts(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([nn.Linear(6, 3), nn.BatchNorm1d(3)])

    def __call__(self, x):
        return self.parts[1](self.parts[0](x))


@pytest.mark.filterwarnings("ignore:Non-finite")
@pytest.mark.parametrize("bad", [0, 3])
@pytest.mark.parametrize("make", [small_net, InParts])
def test_a_skip_keeps_what_was_written_before_its_step(make, bad):
    model = make()
    model.register_buffer("updates", torch.zeros(()))

    def loader():
        for batch in data(4, bad=[bad]):
            model.updates.add_(1)
            yield batch

    watch = run(model, loader(), after_step=lambda: model.updates.add_(10), on_nonfinite="skip")
    assert [incident.action for incident in watch.incidents] == ["skipped"]
    assert model.updates == 44
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.filterwarnings("ignore:Non-finite")
def test_a_skip_works_where_no_hook_sees_the_forward():
    norm = nn.BatchNorm1d(6)
    optimizer = torch.optim.SGD(norm.parameters(), 0.1)
    with watch_loop(norm, optimizer, on_nonfinite="skip"):
        for x, _ in data(bad=[3]):
            norm.forward(x).sum().backward()
            optimizer.step(), optimizer.zero_grad()
    assert norm.num_batches_tracked == 5


@pytest.mark.filterwarnings("ignore:Non-finite")
def test_a_skip_keeps_the_update_of_an_optimizer_that_is_not_watched():
    model = TwoOptimizers()
    unwatched, optimizer = model.configure_optimizers()
    with watch_loop(model, optimizer, on_nonfinite="skip") as watch:
        for x, y in data(3, bad_labels=[2]):
            model.first(x).square().mean().backward()
            unwatched.step()
            moved = model.first.weight.clone()
            F.mse_loss(model.second(model.first(x).detach()), y).backward()
            optimizer.step(), model.zero_grad()
    assert len(watch.incidents) == 1
    assert_identical(model.first.weight, moved)


@pytest.mark.parametrize(("second_every", "steps"), [(1, 6), (3, 4)])
def test_several_optimizers(second_every, steps):
    model, logger, norms = TwoOptimizers(), Memory(), ([], [])
    optimizers = model.configure_optimizers()
    with watch_loop(model, optimizers, logger, every_n_steps=1):
        for at, (x, y) in enumerate(data()):
            for index, part in enumerate((model.first, model.second)[: 1 + ((at + 1) % second_every == 0)]):
                model.zero_grad()
                F.mse_loss(model.second(model.first(x)), y).backward()
                norms[index].append(nn.utils.clip_grad_norm_(part.parameters(), 0.01).item())
                optimizers[index].step()
    assert len(logger.calls) == steps
    for index in (0, 1):
        logged = list(logger.series(f"gradwatch/grad_l2/opt{index}").values())
        assert logged[0] == pytest.approx(norms[index][0])
        assert all(pytest.approx(value, rel=1e-5) in norms[index] for value in logged)


def test_a_bad_step_is_kept_from_the_second_optimizer():
    model = TwoOptimizers()
    optimizers = model.configure_optimizers()
    with pytest.warns(GradWatchWarning, match="at step 1"), watch_loop(model, optimizers, on_nonfinite="skip") as watch:
        for x, y in data(3, bad=[1]):
            model.zero_grad()
            F.mse_loss(model.second(model.first(x)), y).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert len(watch.incidents) == 1
    assert [next(iter(optimizer.state.values()))["step"] for optimizer in optimizers] == [2, 2]


def test_a_summary_writer_is_a_logger():
    model = nn.Sequential(nn.Linear(6, 3))
    with SummaryWriter("runs/a") as writer:
        watch = run(model, data(1), logger=writer, histograms=True)
    events = EventAccumulator("runs/a").Reload()
    assert events.Scalars("grad_l2/0")[0].value == pytest.approx(norm_of(model.parameters()))
    assert "grad_hist/0" in events.Tags()["histograms"]
    assert "gradwatch/flow" in events.Tags()["images"]
    assert watch.dirpath.parts[-3:] == ("runs", "a", "gradwatch")


def test_torch_is_as_it_was_afterwards():
    before = torch.autograd.backward, torch.amp.GradScaler.scale
    run(small_net(), data(1))
    assert (torch.autograd.backward, torch.amp.GradScaler.scale) == before


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


SECOND_PHASES = {
    "another kind": lambda model, first: torch.optim.SGD(model.parameters(), 0.01, momentum=0.9),
    "fewer layers": lambda model, first: torch.optim.Adam(model[4].parameters()),
    "a wrapper": lambda model, first: Lookahead(first),
}


@pytest.mark.filterwarnings("ignore:Non-finite")
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("phase", SECOND_PHASES)
def test_an_optimizer_that_is_made_in_mid_run_is_measured_and_guarded(phase, scaled):
    def run(model, first, bad_batches):
        own_scaler = torch.amp.GradScaler("cpu", 4.0) if scaled else None
        train(model, first, data(3), own_scaler)
        second = SECOND_PHASES[phase](model, first)
        train(model, second, bad_batches, own_scaler)
        train(model, second, data(3), own_scaler)
        model.zero_grad()
        train(model, first, data(2), own_scaler)

    model, plain = small_net(), small_net()
    with watch_loop(
        model, first := torch.optim.Adam(model.parameters()), every_n_steps=1, on_nonfinite="skip"
    ) as watch:
        run(model, first, data(1, bad=[0]))
    run(plain, torch.optim.Adam(plain.parameters()), [])
    assert [(incident.step, incident.action) for incident in watch.incidents] == [(3, "skipped")]
    assert watch.history["grad_l2"].steps.tolist() == list(range(9))
    assert_identical(model.state_dict(), plain.state_dict())


def test_an_optimizer_that_was_left_out_and_takes_over_gets_a_warning():
    model = small_net()
    given, left_out = (torch.optim.SGD(model.parameters(), 0.01) for _ in range(2))
    with pytest.warns(GradWatchWarning, match="from step 3 on .*was not given"), watch_loop(model, given):
        train(model, given, data(3))
        train(model, left_out, data(25))


def test_two_new_optimizers_in_the_place_of_one_get_a_warning():
    model = small_net()
    given = torch.optim.Adam(model.parameters())
    with pytest.warns(GradWatchWarning, match="updates of SGD .*several optimizers"), watch_loop(model, given):
        both = torch.optim.SGD(model[:2].parameters()), torch.optim.Adam(model[2:].parameters())
        train(model, both[1], data(1))
