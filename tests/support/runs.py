"""Small models, and short ways to train and compare them."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_gradwatch import GradWatch
from tests.support import stand_in

place = torch.device(os.environ.get("TEST_DEVICE", "cpu"))
"""Where `fit` trains. `make gpu` sets it to CUDA, and the fixture `on_the_stand_in` changes it."""
ROOT = Path(__file__).parents[2]
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regressor(L.LightningModule):
    """Fits any network to (x, y), with any optimizer."""

    def __init__(self, net=None, optimizer=None, loss=F.mse_loss):
        super().__init__()
        self.net = small_net() if net is None else net
        self.make_optimizer, self.loss = optimizer, loss

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return self.loss(self(x), y)

    def configure_optimizers(self):
        return (self.make_optimizer or torch.optim.Adam)(self.parameters())


class Manual(Regressor):
    """The same under manual optimization, with the user's own clipping and accumulation."""

    def __init__(self, *args, clip=None, every=1, raw=False, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False
        self.clip, self.every, self.raw = clip, every, raw

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=not self.raw)
        self.manual_backward(super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.every == 0:
            if self.clip:
                self.clip_gradients(optimizer, 0.01, self.clip)
            optimizer.step()
            optimizer.zero_grad()


class OwnScaler(Manual):
    def __init__(self, init_scale=2.0**20):
        super().__init__()
        self.scaler = torch.amp.GradScaler(place.type, init_scale=init_scale)

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers(use_pl_optimizer=False)
        with torch.autocast(place.type, torch.float16):
            loss = self.loss(self(batch[0]), batch[1])
        self.manual_backward(self.scaler.scale(loss))
        self.scaler.step(optimizer)
        self.scaler.update()
        optimizer.zero_grad()


class TwoOptimizers(L.LightningModule):
    """A GAN's pattern: each network steps on its own loss, and `second` only on every `second_every`-th batch."""

    def __init__(self, second_every=1, toggle=False):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.first, self.second = nn.Linear(6, 3), nn.Linear(3, 3)
        self.second_every, self.toggle = second_every, toggle

    def training_step(self, batch, batch_idx):
        x, y = batch
        turns = [(0, lambda: self.second(self.first(x)).square().mean())]
        if (batch_idx + 1) % self.second_every == 0:
            turns.append((1, lambda: F.mse_loss(self.second(self.first(x).detach()), y)))
        for index, loss in turns:
            optimizer = self.optimizers()[index]
            if self.toggle:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            if self.toggle:
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return torch.optim.Adam(self.first.parameters()), torch.optim.Adam(self.second.parameters())


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def log_metrics(self, metrics, step=None):
        self.calls.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def series(self, key):
        return {step: metrics[key] for step, metrics in self.calls if key in metrics}


class States(L.Callback):
    """The whole training state after each batch."""

    def __init__(self):
        self.after = []

    def on_train_batch_end(self, trainer, *_):
        self.after.append(state_of(trainer))


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))


def data(count=6, bad=(), shape=(8, 6), out=(8, 3), bad_labels=()):
    generator = torch.Generator().manual_seed(1)
    batches = [(torch.randn(shape, generator=generator), torch.randn(out, generator=generator)) for _ in range(count)]
    for part, indices in enumerate((bad, bad_labels)):
        for index in indices:
            batches[index][part][2, 1] = float("nan")
    return torch.utils.data.DataLoader(batches, batch_size=None, generator=torch.Generator())


def scaler(device=None, **settings):
    device = device or place.type
    return [MixedPrecision("16-mixed", device, scaler=torch.amp.GradScaler(device, **{"init_scale": 256.0} | settings))]


def trainer_for(*callbacks, **settings):
    is_stand_in = place.type == stand_in.NAME
    where = {"strategy": stand_in.strategy()} if is_stand_in else {"accelerator": place.type, "devices": 1}
    if is_stand_in and settings.get("precision") == "bf16-mixed":  # that name alone would mean CUDA's autocast
        settings |= {"precision": None, "plugins": [MixedPrecision("bf16-mixed", place.type)]}
    return L.Trainer(**QUIET | where | {"max_epochs": 1} | settings, callbacks=list(callbacks))


def fit(module, loader, *callbacks, ckpt_path=None, validate_on=None, **settings):
    L.seed_everything(0, verbose=False)
    trainer = trainer_for(*callbacks, **settings)
    trainer.fit(module, loader, validate_on, ckpt_path=ckpt_path)
    return trainer


def watched(module, loader, trainer=None, **options):
    watch = GradWatch(**{"every_n_steps": 1} | options)
    fit(module, loader, watch, **trainer or {})
    return watch


def state_of(trainer):
    optimizers = [optimizer.state_dict().get("state", {}) for optimizer in trainer.optimizers]
    buffers = dict(trainer.lightning_module.named_buffers())
    return copy.deepcopy({"model": trainer.lightning_module.state_dict(), "buffers": buffers, "optimizers": optimizers})


def random_state():
    return [torch.get_rng_state(), torch.tensor(np.random.get_state()[1].astype(int)), hash(random.getstate())]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0, check_device=False)


def assert_no_hooks(module):
    for part in module.modules():
        assert not part._forward_hooks
        assert not part._forward_pre_hooks
    assert not any(parameter._backward_hooks for parameter in module.parameters())


def python(*arguments, timeout=240, **settings):
    env = os.environ | {"PYTHONPATH": str(ROOT)} | settings.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env, **settings)


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
