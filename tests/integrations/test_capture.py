"""Standing aside while a CUDA graph is captured. Here torch only says so, and `tests/cuda` captures real ones."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F

from lightning_gradwatch import GradWatch, GradWatchWarning, watch_loop
from lightning_gradwatch.runtime import devices
from tests.support.counting import Counter
from tests.support.runs import Manual, assert_identical, data, fit, small_net


@pytest.fixture
def capturing(monkeypatch):
    """A context that appends to its ``operators`` how many were run inside it, by anyone."""

    @contextmanager
    def context():
        with monkeypatch.context() as patch, (counter := Counter()).counting():
            patch.setattr("lightning_gradwatch.runtime.private._disable_current_modes", nullcontext)
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield
        context.operators.append((counter.launches, counter.reads))

    context.operators = []
    devices._tell_once.cache_clear()
    return context


def check(train, capturing):
    """``train`` captures its steps 0 and 2, and is told whether to watch."""
    with pytest.warns(GradWatchWarning, match="CUDA graph") as warnings:
        watched, history = train(True)
    assert_identical(watched, train(False)[0])
    assert capturing.operators[:2] == capturing.operators[2:]
    assert sum("CUDA graph" in str(warning.message) for warning in warnings) == 1
    assert history["grad_l2"].present[-1].any()


def test_in_a_plain_loop(capturing):
    def train(watches):
        net = small_net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        with watch_loop(net, optimizer, every_n_steps=1) if watches else nullcontext() as watch:
            for index, (x, y) in enumerate(data(4)):
                with capturing() if index in (0, 2) else nullcontext():
                    optimizer.zero_grad()
                    F.mse_loss(net(x), y).backward()
                    optimizer.step()
        return net.state_dict(), watch and watch.history

    check(train, capturing)


def test_under_manual_optimization(capturing):
    class Captured(Manual):
        def training_step(self, batch, batch_idx):
            with capturing() if batch_idx in (0, 2) else nullcontext():
                super().training_step(batch, batch_idx)

    def train(watches):
        module, watch = Captured(optimizer=lambda p: torch.optim.SGD(p, 0.1)), GradWatch(every_n_steps=1)
        fit(module, data(4), *[watch] * watches)
        return module.state_dict(), watches and watch.history

    check(train, capturing)
