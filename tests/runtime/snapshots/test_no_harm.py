"""Deliberate NaN and infinity, and other threads."""

import collections
import contextlib
import math
import random
import threading

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_gradwatch import GradWatch, NonFiniteError
from tests.support.runs import Memory, Regressor, assert_identical, data, fit, random_state, watched

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


class Remembering(Regressor):
    def __init__(self):
        super().__init__()
        self.register_buffer("losses", torch.zeros(6))

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.losses[batch_idx] = loss.detach()
        return loss

    def validation_step(self, batch, batch_idx):
        pass


@pytest.mark.parametrize(
    "hook", ["on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end"]
)
@pytest.mark.parametrize("bad", [[], [2]])
def test_nan_that_is_put_in_a_buffer_outside_a_batch_is_a_placeholder(hook, bad):
    clearing = L.pytorch.callbacks.LambdaCallback(**{hook: lambda _, module: module.losses.data.fill_(math.nan)})
    watch, saver = GradWatch(every_n_steps=1, on_nonfinite="skip"), ModelCheckpoint("saved", save_top_k=-1)
    settings = {"max_epochs": 3, "val_check_interval": 4, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    fit(Remembering(), data(bad=bad), clearing, watch, saver, validate_on=data(1), **settings)
    assert [(incident.batch_idx, incident.action) for incident in watch.incidents] == [(2, "skipped")] * 3 * len(bad)


def test_nan_that_a_batch_makes_is_not_excused_by_the_end_of_its_epoch():
    class Careless(Remembering):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.losses[0] = math.nan if batch_idx == 5 else 0

    with pytest.raises(NonFiniteError, match=r"(?s)step 5.*'losses'"):
        fit(Careless(), data(), GradWatch(), max_epochs=2)


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("where", ["training_step", "on_train_batch_end"])
def test_minus_infinity_that_the_user_puts_in_a_parameter_is_a_constraint(start, where):
    class Constrained(Regressor):
        def forbid(self, here, batch_idx):
            if here == where and batch_idx >= start:
                self.moves.data[0, 1] = -math.inf

        def training_step(self, batch, batch_idx):
            self.forbid("training_step", batch_idx)
            return super().training_step(batch, batch_idx) + self.moves.logsumexp(1).mean()

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.forbid("on_train_batch_end", batch_idx)

    module, watch = Constrained(), GradWatch(every_n_steps=1, on_nonfinite="skip")
    module.moves = nn.Parameter(torch.zeros(3, 3))
    fit(module, data(8, bad=[6]), watch, ModelCheckpoint("saved", every_n_train_steps=1), enable_checkpointing=True)
    assert [(incident.step, incident.origin.phase) for incident in watch.incidents] == [(6, "input")]


def test_minus_infinity_that_the_optimizer_makes_is_an_incident():
    module = Regressor(nn.Linear(6, 3), lambda ps: torch.optim.SGD(ps, 1e38), lambda *_: module.net.bias.sum() * 100)
    with pytest.raises(NonFiniteError, match=r"the optimizer \(sgd\): 'net\.bias' became infinite"):
        watched(module, data(1))


@contextlib.contextmanager
def in_background(job):
    def repeat():
        while not done.wait(0.0005):
            job()

    done = threading.Event()
    (thread := threading.Thread(target=repeat)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()])
def test_another_threads_random_numbers_do_not_repeat(draw):
    module, loader, drawn = Regressor(nn.Linear(6, 3)), data(40, bad=[5]), []
    trainer = L.Trainer(
        max_epochs=1, logger=CSVLogger("logs"), callbacks=[GradWatch(every_n_steps=2, on_nonfinite="skip")]
    )
    module.on_train_start = drawn.clear  # Lightning rewinds the generators while it sets up
    with in_background(lambda: drawn.append(draw())):
        trainer.fit(module, loader)
    assert len(set(drawn)) == len(drawn) > 20


def test_what_a_logger_draws_for_our_sake_is_undone():
    class Drawing(Memory):
        def log_metrics(self, metrics, step=None):
            random.random(), np.random.rand(), torch.rand(1)

    def after(*callbacks):
        fit(Regressor(), data(), *callbacks, logger=Drawing())
        return random_state()

    assert_identical(after(GradWatch(every_n_steps=1)), after())


def test_a_replay_keeps_what_another_thread_adds():
    module, sent = Regressor(), []
    module.memory, module.index = collections.deque(), {}

    def add():
        module.memory.append(None), module.index.setdefault(len(sent)), sent.append(None)

    with in_background(add):
        (incident,) = watched(module, data(bad=[3]), on_nonfinite="skip").incidents
    assert incident.origin.phase == "input"
    assert len(module.memory) == len(module.index) == len(sent) > 0
