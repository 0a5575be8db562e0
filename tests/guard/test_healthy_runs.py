"""Watching changes nothing."""

import copy
import io
import math
from contextlib import nullcontext
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from torch import nn
from torch.ao import quantization

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, watch_loop
from tests.support.runs import (
    Manual,
    Memory,
    OwnScaler,
    Regressor,
    TwoOptimizers,
    assert_identical,
    assert_no_hooks,
    data,
    fit,
    random_state,
    scaler,
    small_net,
    state_of,
    watched,
)


class RestlessBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LazyBatchNorm1d(), nn.Linear(6, 3)
        self.quantize = quantization.FakeQuantize(
            quantization.MovingAveragePerChannelMinMaxObserver, 0, 255, ch_axis=1, dtype=torch.quint8
        )
        self.register_buffer("codebook", torch.zeros(6))
        self.register_buffer("queue", torch.zeros(0, 6))
        self.register_buffer("later", None)
        self.register_buffer("expanded", torch.ones(1).expand(6))
        self.register_buffer("mask", torch.full((2,), -math.inf))

    def forward(self, x):
        self.codebook = 0.9 * self.codebook + x.mean(0)
        self.queue = torch.cat([self.queue, x[:3]])
        self.later = x.sum()
        return self.linear(self.norm(x + self.codebook) * self.expanded) + self.quantize(x.nan_to_num()).mean()


class Distilled(Regressor):
    """Its teacher runs on torch's fused path, which any hook would switch off."""

    def __init__(self):
        super().__init__(nn.Linear(16, 16))
        self.teacher = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()

    def training_step(self, batch, batch_idx):
        x = torch.randn(4, 9, 16)
        with torch.no_grad():
            target = self.teacher(x)
        return self.loss(self(x), target)


class SometimesNothing(Regressor):
    def training_step(self, batch, batch_idx):
        return None if batch_idx % 3 == 1 else super().training_step(batch, batch_idx)


class Transformed(Regressor):
    def forward(self, x):
        return self.net(x) + torch.func.vmap(torch.func.grad(lambda row: self.net(row).sum()))(x).mean()


def fused():
    return Regressor(optimizer=partial(torch.optim.Adam, fused=True))


class KeepsABestLoss(torch.optim.SGD):
    def step(self, closure):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("best", torch.tensor(torch.inf))


class AsksForAShape(Regressor):
    def training_step(self, batch, batch_idx):
        on_meta = {name: tensor.to("meta") for name, tensor in self.net.state_dict().items()}
        torch.func.functional_call(self.net, on_meta, batch[0].to("meta"))
        return super().training_step(batch, batch_idx)


class Branching(Regressor):
    def validation_step(self, batch, batch_idx):
        output = self.net(batch[0])
        return (torch.cond(output.sum() > 0, torch.sin, torch.cos, (output,)) - batch[1]).square().mean()

    def val_dataloader(self):
        return data(2)


class Mapping(Regressor):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + torch.vmap(self.net[0])(batch[0]).square().mean()


RUNS = {
    "an infinite score in the optimizer": lambda: (Regressor(optimizer=KeepsABestLoss), {}),
    "a shape from meta tensors": lambda: (AsksForAShape(), {}),
    "torch.cond in validation": lambda: (Branching(), {}),
    "a first layer under vmap": lambda: (Mapping(), {}),
    "plain": lambda: (Regressor(), {}),
    "clipped and accumulated": lambda: (Regressor(), {"gradient_clip_val": 0.1, "accumulate_grad_batches": 4}),
    "bf16": lambda: (Regressor(), {"precision": "bf16-mixed"}),
    "overflowing scaler": lambda: (Regressor(), {"plugins": scaler(init_scale=2.0**20)}),
    "overflowing scaler, fused": lambda: (fused(), {"plugins": scaler(init_scale=2.0**20)}),
    "the user's own scaler": lambda: (OwnScaler(), {}),
    "restless buffers": lambda: (Regressor(RestlessBuffers()), {}),
    "fused teacher": lambda: (Distilled(), {}),
    "manual": lambda: (Manual(clip="norm", every=2), {}),
    "manual with a scaler": lambda: (Manual(every=2), {"plugins": scaler(init_scale=2.0**20)}),
    "two optimizers": lambda: (TwoOptimizers(2, toggle=True), {}),
    "lbfgs": lambda: (Regressor(optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=4)), {}),
    "no loss": lambda: (SometimesNothing(), {"accumulate_grad_batches": 2}),
    "no loss with a scaler": lambda: (SometimesNothing(), {"accumulate_grad_batches": 2, "plugins": scaler()}),
    "no optimizer": lambda: (Regressor(optimizer=lambda _: None), {}),
    "torch.func": lambda: (Transformed(nn.Sequential(nn.Linear(6, 3), nn.Tanh())), {}),
    "anomaly mode": lambda: (Regressor(), {"detect_anomaly": True}),
}


def outcome(make, *extra):
    torch.manual_seed(0)
    module, settings = make()
    trainer = fit(module, data(6), *settings.pop("callbacks", ()), *extra, **{"max_epochs": 2} | settings)
    plugin = trainer.precision_plugin.state_dict()
    return state_of(trainer), random_state(), plugin, trainer.global_step


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("every", [1, 4])
def test_a_healthy_run_is_bit_identical(name, every):
    watch = GradWatch(every_n_steps=every, histograms=True, spike_threshold=10)
    assert_identical(outcome(RUNS[name], watch), outcome(RUNS[name]))
    assert watch.incidents == []
    assert len(watch.history["act_l2"].steps) > 1


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


@pytest.mark.parametrize(
    "make",
    [
        lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1, device=None),
        lambda: callbacks.GradientAccumulationScheduler({1: 3}),
        lambda: callbacks.ModelPruning("l1_unstructured", amount=0.3, make_pruning_permanent=True),
        lambda: callbacks.EarlyStopping("gradwatch/skipped_steps", strict=False, patience=9),
        lambda: callbacks.LearningRateMonitor(),
        Thaw,
    ],
)
def test_beside_lightnings_own_callbacks(make):
    def run():
        optimizer = lambda parameters: torch.optim.Adam(p for p in parameters if p.requires_grad)  # noqa: E731
        return Regressor(optimizer=optimizer), {"callbacks": [make()], "logger": Memory(), "max_epochs": 3}

    assert_identical(outcome(run, GradWatch(every_n_steps=2)), outcome(run))


def test_the_model_can_be_copied_and_saved_in_the_middle_of_a_measured_batch():
    copies = []

    class Copier(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            torch.save(module.net, file := io.BytesIO())
            copies.append(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
            copies.append(copy.deepcopy(module.net))
            copies[-1](torch.full((8, 6), math.nan))

    module, watch = Regressor(), GradWatch(every_n_steps=1)
    fit(module, data(2), Copier(), watch)
    assert math.isfinite(watch.history["act_l2"].values.sum())
    assert len(copies) == 4
    for net in (module, *copies):
        assert_no_hooks(net)


def test_a_scalers_overflow_is_counted_and_has_no_gradient_statistics():
    logger = Memory()
    watch = watched(Regressor(), data(8), {"plugins": scaler(init_scale=2.0**20), "logger": logger})
    overflowed = ~watch.history["grad_l2"].present.any(axis=1)
    assert overflowed[0]
    assert not overflowed[-1]
    assert (watch.history["act_grad_l2"].present.any(axis=1) == ~overflowed).all()
    assert logger.series("gradwatch/scaler_overflows")[7] == overflowed.sum()
    assert logger.series("gradwatch/loss_scale")[1] == 2.0**19
    assert list(logger.series("gradwatch/grad_l2")) == (~overflowed).nonzero()[0].tolist()


def test_values_that_were_non_finite_from_the_start_are_no_incident_but_new_ones_are():
    class Sentinels(Regressor):
        def __init__(self):
            super().__init__()
            self.bound = nn.Parameter(torch.tensor([math.inf, 0.0]), requires_grad=False)
            self.register_buffer("unset", torch.tensor([math.nan, 0.0]))

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.unset[1] = math.nan

    with pytest.warns(GradWatchWarning) as warned:
        watch = watched(Sentinels(), data(5), on_nonfinite="warn")
    assert "'unset' held NaN before training began" in str(warned.pop(GradWatchWarning).message)
    assert [incident.step for incident in watch.incidents] == [3]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_nested_buffer_is_checked_like_any_other(layout):
    class Ragged(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer(
                "rows", torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=layout)
            )

        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 3:
                self.rows = self.rows * math.nan

    with pytest.warns(GradWatchWarning, match="the weights are clean"):
        watched(Ragged(), data(3, bad=[1]), on_nonfinite="skip")
    with pytest.raises(NonFiniteError, match="'rows'"):
        watched(Ragged(), data(5))


@pytest.mark.parametrize("part", ["parts", "totals"])
def test_a_failed_read_of_the_statistics_costs_one_warning_and_leaves_the_state_checked(part, monkeypatch):
    class Spoiled(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            self.register_buffer("unused", torch.tensor(math.nan if batch_idx == 2 else 0.0))

    monkeypatch.setattr(f"lightning_gradwatch.measure.totals.Merger.{part}", lambda *_: 1 / 0)
    with pytest.warns(GradWatchWarning, match="could not measure") as warned, pytest.raises(NonFiniteError) as raised:
        watched(Spoiled(), data(5))
    assert [warning.category for warning in warned].count(GradWatchWarning) == 1
    assert raised.value.incident.step == 2


def test_an_output_whose_own_methods_fail_is_measured_without_them():
    class Hostile(dict):
        def items(self):
            raise OSError("not today")

    class Wrap(nn.Module):
        def forward(self, x):
            return Hostile(x=x)

    class Wrapped(Regressor):
        def forward(self, x):
            return self.net[1](self.net[0](x))["x"]

    outputs = watched(Wrapped(nn.Sequential(small_net(), Wrap())), data(4)).history["act_l2"]
    assert (outputs.layers[-1], outputs.values[:, -1].tolist()) == ("net.1", outputs.values[:, -2].tolist())


def test_no_storage_loses_the_power_to_be_resized():
    """FSDP and quantization observers need it, and `numpy()` takes it away."""
    seen = []

    def keep(module, args, output):
        seen.append(output)
        output.register_hook(seen.append)

    class Keeping(Regressor):
        def on_before_optimizer_step(self, optimizer):
            seen.extend(parameter.grad for parameter in self.parameters())

        def on_before_backward(self, loss):
            seen.append(loss)

    module = Keeping(nn.Sequential(nn.Linear(6, 20_000), nn.BatchNorm1d(20_000), nn.ReLU(), nn.Linear(20_000, 3)))
    for layer in module.net:
        layer.register_forward_hook(keep)
    trainer = fit(module, data(3), GradWatch(every_n_steps=3, histograms=True))
    seen += [*module.state_dict().values(), *(t for s in trainer.optimizers[0].state.values() for t in s.values())]
    assert all(tensor.untyped_storage().resizable() for tensor in seen)


@pytest.mark.parametrize("factor", [0, 1e-30, 1e15])
def test_a_user_who_makes_numpy_raise_its_warnings(factor):
    module = Regressor(optimizer=torch.optim.SGD, loss=lambda output, _: output.square().mean() * factor)
    with np.errstate(all="raise"):
        fit(module, data(1), watch := GradWatch(histograms=True))
    assert watch.history["grad_l2"].present.all()


@pytest.mark.filterwarnings("error:backward hook")
def test_an_activation_can_be_saved_on_a_measured_step():
    class Saving(Regressor):
        def forward(self, x):
            torch.save(output := self.net(x), "output.pt")
            return output

    fit(Saving(), data(1), GradWatch())
    assert torch.load("output.pt").shape == (8, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantizing_in_place_between_the_steps_of_a_loop_leaves_no_hook_of_ours():
    def trained(watching):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with watching(net, optimizer):
            for step, (x, y) in enumerate(data()):
                if step == 2:
                    net.qconfig = torch.ao.quantization.get_default_qat_qconfig("fbgemm")
                    torch.ao.quantization.prepare_qat(net, inplace=True)
                optimizer.zero_grad()
                (net(x) - y).square().mean().backward()
                optimizer.step()
        return net.state_dict(), [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in net.modules()]

    assert_identical(trained(partial(watch_loop, every_n_steps=1)), trained(lambda *_: nullcontext()))
