"""What an accelerator pays for: host reads, launches and memory. Counted on the CPU and on meta tensors."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch
from lightning_gradwatch.integrations.loop import LoopHost
from lightning_gradwatch.measure.measurement import Measurement
from lightning_gradwatch.measure.meter import Meter
from lightning_gradwatch.measure.moments import Depth
from lightning_gradwatch.measure.reduce import reduce
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import Shards
from lightning_gradwatch.records.problems import Failures
from tests.support.counting import Allocations, added_per_step
from tests.support.runs import Manual, Regressor, data, fit, scaler

META = torch.device("meta")


@pytest.fixture
def accelerator_path(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.measure.arrays.takes_cpu_path", lambda device: False)


def deep(blocks):
    return nn.Sequential(
        *(m for _ in range(blocks) for m in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU())), nn.Linear(6, 3)
    )


def added_by_the_callback(make, options, settings=dict):
    return added_per_step(lambda *callbacks: fit(make(), data(7), *callbacks, **settings()), GradWatch(**options))


@pytest.mark.usefixtures("accelerator_path")
@pytest.mark.parametrize("make", [Regressor, Manual])
@pytest.mark.parametrize("settings", [dict, lambda: {"plugins": scaler()}])
def test_one_host_read_on_a_plain_step_and_three_on_a_measured_one(make, settings):
    added = added_by_the_callback(lambda: make(deep(3)), {"every_n_steps": 3, "histograms": True}, settings)
    assert added["reads"] == [3, 1, 3, 1, 1, 3]


@pytest.mark.usefixtures("accelerator_path")
def test_the_guards_operators_do_not_grow_with_depth():
    shallow, tall = (added_by_the_callback(lambda n=n: Regressor(deep(n)), {"every_n_steps": 0}) for n in (2, 40))
    assert shallow["operators"][1:] == tall["operators"][1:]


@pytest.mark.parametrize("depth", Depth)
def test_a_reduction_reads_nothing_from_the_device(depth):
    dtypes = (torch.float16, torch.float32, torch.float64, torch.complex64)
    tensors = [torch.empty(size, dtype=dtype, device=META) for dtype in dtypes for size in (0, 5, 5_000_000)]
    assert reduce(range(12), Shards.alike(tensors), depth, META).merged(12).shape == (12, depth)


def test_hooks_read_nothing_from_the_device(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.measure.pool.MOST_HELD", 1000)  # so that they also flush and tally
    with META:
        model = nn.Sequential(nn.Linear(6, 9000), nn.ReLU(), nn.Linear(9000, 200), nn.Tanh(), nn.Linear(200, 3))
        options = GradWatch(histograms=True)._options
        measurement = Measurement(Meter(LoopHost(model, None, None), Layers(model), options, Failures()), whole=True)
        batch = torch.empty(8, 6)
    with measurement.hooked():  # a read would raise on a meta tensor, and that would be a warning, which is an error
        model(batch).sum().backward()
    assert measurement._activations.calls == [0, 1, 2, 3, 4]
    assert all(pool._held for source in ("act", "act_grad") for pool in measurement._pools[source])


def test_no_activation_is_kept_alive():
    outputs = []

    class Checked(Regressor):
        def on_before_optimizer_step(self, optimizer):
            gc.collect()
            assert outputs
            assert not any(storage() for storage in outputs)

    module = Checked(nn.Sequential(nn.Linear(6, 9000), nn.ReLU(), nn.Linear(9000, 8), nn.Tanh(), nn.Linear(8, 3)))
    for layer in module.net:
        layer.register_forward_hook(lambda _, args, output: outputs.append(weakref.ref(output.untyped_storage())))
    fit(module, data(2), GradWatch(every_n_steps=1))


def test_a_plain_step_holds_no_copy_of_the_weights():
    def held_bytes():
        tensors = [value for value in gc.get_objects() if type(value) is torch.Tensor and not value.is_meta]
        return sum({t.data_ptr(): t.untyped_storage().nbytes() for t in tensors if t.layout is torch.strided}.values())

    def during_a_plain_step(*callbacks):
        class Weigh(L.Callback):
            def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
                self.bytes = held_bytes()

        gc.collect()
        before, weigh = held_bytes(), Weigh()
        net = nn.Sequential(nn.Linear(6, 100), *(nn.Linear(100, 100) for _ in range(30)), nn.Linear(100, 3))
        fit(Regressor(net), data(2), weigh, *callbacks)
        return weigh.bytes - before

    weights = 30 * 100 * 100 * 4
    assert during_a_plain_step(GradWatch()) - during_a_plain_step() < weights / 20


HUNGRY = {
    "large weights": lambda: ([nn.Linear(6, 4096), nn.Linear(4096, 5000), nn.Linear(5000, 3)], 8),
    "large activations": lambda: ([nn.Linear(6, 2048), nn.Tanh(), nn.Linear(2048, 3)], 8192),
    "many activations": lambda: ([nn.Linear(6, 48), *(nn.Tanh() for _ in range(300)), nn.Linear(48, 3)], 1024),
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("name", HUNGRY)
def test_a_measured_step_takes_at_most_64_mb_and_a_tenth_of_the_model(name, monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.model.private._disable_current_modes", nullcontext)
    layers, rows = HUNGRY[name]()
    module = Regressor(nn.Sequential(*layers), partial(torch.optim.SGD, lr=1e-6))
    with Allocations() as allocations:
        fit(module, data(1, shape=(rows, 6), out=(rows, 3)), GradWatch(histograms=True))
    assert 1e6 < allocations.peak <= 64e6 + sum(parameter.nbytes for parameter in module.parameters()) / 10
