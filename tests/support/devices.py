"""Runs that both the stand-in and a real GPU are given."""

from contextlib import ExitStack

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import GradWatch, watch_loop
from lightning_gradwatch.integrations.lightning.deepspeed import DeepSpeedAdapter
from tests.support.reference import statistics
from tests.support.runs import Regressor, data, fit

WHERE_A_NAN_IS_BORN = ["input", "first layer", "last layer", "derivative"]


def check_branches_on(*devices):
    torch.manual_seed(0)
    shared = nn.Tanh()
    model = nn.ModuleList([shared, *(nn.Linear(8, 8).to(device) for device in devices)])
    optimizer, gradients = torch.optim.SGD(model.parameters(), 0.01), []
    with watch_loop(model, optimizer, every_n_steps=1) as watch:
        for _ in range(3):
            outputs, losses = [], []
            for layer, device in zip(model[1:], devices, strict=True):
                x = torch.randn(4, 8).to(device)
                for _ in range(30):
                    outputs.append(x := shared(layer(x) + x))
                    x.retain_grad()
                losses.append(F.mse_loss(x, torch.ones_like(x)).to(devices[0]))
            sum(losses).backward()
            optimizer.step()
            gradients.append(statistics([output.grad.cpu() for output in outputs])["l2"])
    series = watch.history["act_grad_l2"]
    assert series.values[:, series.layers.index("0")] == pytest.approx(gradients, rel=1e-5)


def fail_in_a_deep_network(where, explain, **settings):
    class Deep(nn.Sequential):
        def forward(self, x):
            x = x.log() if where == "first layer" else x
            for layer in self:
                x = layer(x).tanh()
            return {"last layer": x.log, "derivative": (x * 0).sqrt}.get(where, x.clone)()

    watch = GradWatch(on_nonfinite="skip", every_n_steps=0, save_repro=False, explain=explain)
    loader = data(1, bad=[0] * (where == "input"), shape=(4096, 64), out=(4096, 64))
    fit(Regressor(Deep(*(nn.Linear(64, 64) for _ in range(12)))), loader, watch, **settings)
    assert (watch.incidents[0].origin is not None) == explain


class ZeroCopies(L.Callback):
    """Counts the gradients that are read from anywhere else than ZeRO 3's own buffer."""

    count = None

    def on_before_optimizer_step(self, trainer, module, _):
        buffer = trainer.strategy.model.optimizer.grad_partitions_flat_buffer.untyped_storage().data_ptr()
        gradients = DeepSpeedAdapter(trainer, ExitStack(), None).layout.gradients(list(module.parameters())).tensors
        self.count = sum(gradient.untyped_storage().data_ptr() != buffer for gradient in gradients)
