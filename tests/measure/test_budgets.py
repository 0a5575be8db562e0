"""What an accelerator pays for: host reads, launches and memory. Counted on the stand-in and on meta tensors."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import lightning as L
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, watch_loop
from lightning_gradwatch.measure.kernels import accumulate, choice
from lightning_gradwatch.measure.kernels.table import Depth, Table
from tests.support import stand_in
from tests.support.counting import Allocations, Counter, Launches, added_per_step
from tests.support.runs import Manual, Regressor, data, fit, scaler

META = torch.device("meta")


def deep(blocks):
    return nn.Sequential(
        *(m for _ in range(blocks) for m in (nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU())), nn.Linear(6, 3)
    )


def reads_added(accelerator, make, watch, settings):
    def reads(*callbacks):
        class Mark(L.Callback):
            def on_train_batch_start(self, *_):
                marks.append(accelerator.reads)

        marks = []
        fit(make(), data(7), Mark(), *callbacks, strategy=stand_in.strategy(), accelerator="auto", **settings())
        return torch.tensor(marks).diff()

    return (reads(watch) - reads()).tolist()


@pytest.mark.parametrize("make", [Regressor, Manual])
@pytest.mark.parametrize("settings", [dict, lambda: {"plugins": scaler(stand_in.NAME)}])
def test_one_host_read_on_a_plain_step_and_two_on_a_measured_one(accelerator, make, settings):
    watch = GradWatch(every_n_steps=3, histograms=True)
    assert reads_added(accelerator, lambda: make(deep(3)), watch, settings)[1:] == [1, 2, 1, 1, 2]


def test_the_guards_operators_do_not_grow_with_depth(accelerator):
    def added(blocks):
        def train(*callbacks):
            fit(Regressor(deep(blocks)), data(5), *callbacks, strategy=stand_in.strategy(), accelerator="auto")

        return added_per_step(train, GradWatch(every_n_steps=0))["launches"][2:]

    assert added(2) == added(40)


@pytest.mark.parametrize("depth", Depth)
def test_a_reduction_reads_nothing_from_the_device(depth):
    dtypes = (torch.float16, torch.float32, torch.float64, torch.complex64)
    tensors = [torch.empty(size, dtype=dtype, device=META) for dtype in dtypes for size in (0, 5, 5_000_000)]
    with (counter := Counter()).counting():
        accumulate(tensors, range(12), Table(12, depth, META, histograms=depth is Depth.FULL))
    assert counter.launches > 0 == counter.reads


@pytest.mark.parametrize("depth", Depth)
@pytest.mark.parametrize("device", [META, torch.device("cpu")], ids=str)
def test_the_references_operators_do_not_grow_with_a_tensors_size(depth, device, monkeypatch):
    def launches(size):
        with (counter := Counter()).counting():
            accumulate([torch.ones(size, dtype=torch.bfloat16, device=device)], [0], Table(1, depth, device))
        return counter.launches

    monkeypatch.setitem(choice._chosen, device, None)
    launches(1)  # the first call asks the device what it can do
    assert launches(100_000) == launches(10**9 if device == META else 10**7)


def test_hooks_read_nothing_from_the_device(accelerator, monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.measure.accumulator._MOST_WAITING", 1000)
    model = nn.Sequential(nn.Linear(6, 9000), nn.ReLU(), nn.Linear(9000, 200), nn.Tanh(), nn.Linear(200, 3))
    optimizer, batch = torch.optim.SGD(model.to(stand_in.device()).parameters()), torch.ones(8, 6).to(stand_in.device())
    with watch_loop(model, optimizer, every_n_steps=1, histograms=True) as watch:
        model(batch).sum().backward()  # the guard judges a run's first backward at once
        optimizer.step()
        optimizer.zero_grad()
        before = accelerator.reads
        model(batch).sum().backward()
        assert accelerator.reads == before
        optimizer.step()
    assert watch.history["act_grad_l2"].present.tolist() == [[True] * 5] * 2


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU, nn.Tanh])
def test_the_launches_and_the_bytes_of_a_billion_parameters_on_cuda(activation, monkeypatch):
    """Meta tensors take the CUDA back end as far as the launch, and every read of them gives zeros."""
    pytest.importorskip("triton")
    from lightning_gradwatch.measure.kernels import cuda

    def launch(kernel, programs, work, table):
        launches.count += 1 + (table not in cuda._arrivals)
        cuda._arrivals[table] = None

    def counted(add):
        def add_and_count(spans, table):
            for _, size, code, *_ in [spans] if isinstance(spans, tuple) else spans.tolist():
                launches.bytes += size * (2 if code else 4)
            add(spans, table)

        return add_and_count

    launches, hooked, address = Launches(), [], torch.Tensor.data_ptr
    choice.kernel_for(torch.device("cpu"))  # its check must not meet the patches
    monkeypatch.setitem(choice._chosen, META, cuda)
    for name, value in {
        "_launch": launch,
        "add_one": counted(cuda.add_one),
        "add_many": counted(cuda.add_many),
    }.items():
        monkeypatch.setattr(cuda, name, value)
    monkeypatch.setattr("lightning_gradwatch.runtime.private._disable_current_modes", nullcontext)
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda tensor: 16 if tensor.is_meta else address(tensor))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros_like(tensor, device="cpu"))
    monkeypatch.setattr(torch.Tensor, "item", lambda t, item=torch.Tensor.item: 0 if t.is_meta else item(t))
    monkeypatch.setattr(
        torch.Tensor, "tolist", lambda t, tolist=torch.Tensor.tolist: tolist(t.cpu() if t.is_meta else t)
    )
    with META:
        blocks = [
            Residual(nn.LayerNorm(2048), nn.Linear(2048, 8192), activation(), nn.Linear(8192, 2048)) for _ in range(30)
        ]
        model, batch = nn.Sequential(*blocks), torch.empty(4, 1024, 2048)
    for layer in (layer for block in model for layer in block):
        layer.register_forward_hook(lambda _, args, output: hooked.extend([output.nbytes] * 2))
    optimizer, weights = torch.optim.AdamW(model.parameters()), sum(p.nbytes for p in model.parameters())
    with watch_loop(model, optimizer, every_n_steps=1, diagnose=False):
        launches.count = launches.bytes = 0
        with launches:
            model(batch).sum().backward()
            optimizer.step()
        count, moved = launches.count, launches.bytes
    one_pass = sum(hooked) + 4 * weights  # the weights, their gradients and Adam's two moments
    assert weights > 4e9
    assert len(hooked) < count <= len(hooked) + (30 if activation is nn.ReLU else 0) + 100
    moved -= weights  # only a plain loop reads the gradients again, in case its own code has altered them
    assert one_pass < moved <= 1.3 * one_pass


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


@pytest.mark.usefixtures("either_backend")
@pytest.mark.parametrize("name", HUNGRY)
def test_a_measured_step_takes_at_most_64_mb_and_a_tenth_of_the_model(name, monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.runtime.private._disable_current_modes", nullcontext)
    layers, rows = HUNGRY[name]()
    module = Regressor(nn.Sequential(*layers), partial(torch.optim.SGD, lr=1e-6))
    with Allocations() as allocations:
        fit(module, data(1, shape=(rows, 6), out=(rows, 3)), GradWatch(histograms=True))
    assert 1e5 < allocations.peak <= 64e6 + sum(parameter.nbytes for parameter in module.parameters()) / 10
