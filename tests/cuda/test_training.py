"""What only a GPU can show."""

from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lightning_gradwatch import GradWatch, NonFiniteError, reproduce
from tests.support.reference import Reference, statistics
from tests.support.runs import Regressor, assert_identical, data, fit, state_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
GPU = {"accelerator": "cuda", "devices": 1}


@pytest.mark.parametrize("fused", [False, True])
def test_true_numbers_and_an_unchanged_run_under_a_scaler(fused):
    def run(*callbacks):
        plugin = MixedPrecision("16-mixed", "cuda", torch.amp.GradScaler("cuda", init_scale=256))
        module = Regressor(optimizer=partial(torch.optim.AdamW, fused=fused))
        return state_of(fit(module, data(), *callbacks, plugins=[plugin], **GPU)), torch.cuda.get_rng_state()

    run(reference := Reference(scale=256, gradients_scaled=fused))
    assert_identical(run(watch := GradWatch(every_n_steps=1, histograms=True)), run())
    reference.check(watch.history)


@pytest.mark.parametrize("size", [1e22, 1e-26])
def test_the_guards_fused_norm_has_the_range_of_float64(size):
    module, watch = (
        Regressor(optimizer=partial(torch.optim.SGD, lr=0), loss=lambda a, b: (a - b).mean() * size),
        GradWatch(),
    )
    fit(module, data(2), reference := Reference(), watch, **GPU)
    expected = statistics([tensor for tensors in reference.seen["grad"][1].values() for tensor in tensors])["l2"]
    assert watch.state_dict()["policy"]["recent_norms"][0][1] == pytest.approx(expected, rel=1e-5, abs=0)


def test_hooks_never_wait_for_the_device():
    class Strict(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            torch.cuda.set_sync_debug_mode("error" if batch_idx else "default")

        def on_after_backward(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    fit(Regressor(), data(3), watch := GradWatch(every_n_steps=1), Strict(), **GPU)
    assert watch.history["act_grad_l2"].present.all()


def test_a_derivative_is_traced_across_autograds_threads():
    def make():
        return Regressor(loss=lambda a, b: (a - a.detach()).square().sum(1).sqrt().mean())

    with pytest.raises(NonFiniteError) as caught:
        fit(make(), data(), GradWatch(), **GPU)
    origin = caught.value.incident.origin
    assert (origin.phase, origin.op, origin.file) == ("backward", "sqrt", __file__)
    assert reproduce(caught.value.incident.repro, make().cuda()) == origin
