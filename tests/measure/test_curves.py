import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, Rollback, watch_loop
from tests.support.reference import Reference, total_norm
from tests.support.runs import Manual, Regressor, TwoOptimizers, data, fit, scaler, watched

pytestmark = pytest.mark.filterwarnings("ignore::lightning_gradwatch.GradWatchWarning")


class Scheduled(Regressor):
    def __init__(self):
        super().__init__()
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := super().training_step(batch, batch_idx)).item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_step_has_its_loss_its_norm_and_the_rate_that_was_applied(accumulate):
    module, watch, reference = Scheduled(), GradWatch(every_n_steps=50), Reference()
    fit(module, data(6 * accumulate), watch, reference, accumulate_grad_batches=accumulate)
    curves = watch.history.curves
    assert set(curves) == {"loss", "grad_l2", "lr"}
    assert all(list(curve.steps) == list(range(6)) for curve in curves.values())
    assert curves["loss"].values == pytest.approx(np.reshape(module.losses, (6, -1)).mean(1), rel=1e-5)
    assert curves["grad_l2"].values == pytest.approx(
        [total_norm(reference.seen["grad"][s]) for s in range(6)], rel=1e-5
    )
    assert curves["lr"].values == pytest.approx(0.1 * 0.5 ** np.arange(6))


def test_an_overflow_shows_in_the_norm_and_in_the_scale():
    curves = watched(Regressor(), data(16), {"plugins": scaler(init_scale=2.0**24)}).history.curves
    overflowed = ~np.isfinite(curves["grad_l2"].values)
    assert overflowed[0]
    assert not overflowed[-1]
    assert curves["loss_scale"].values.tolist() == [2.0 ** (24 - overflowed[:step].sum()) for step in range(16)]


def test_a_dropped_step_keeps_its_nan():
    losses = watched(Regressor(), data(4, bad=[2]), on_nonfinite="skip").history.curves["loss"]
    assert np.isnan(losses.values).tolist() == [False, False, True, False]


def test_each_optimizer_has_its_own_at_its_own_steps():
    curves = watched(TwoOptimizers(second_every=2), data(4)).history.curves
    steps = {name: list(curve.steps) for name, curve in curves.items()}
    assert steps == {
        f"{n}/opt{at}": own for n in ("loss", "grad_l2", "lr") for at, own in enumerate([[0, 1, 2, 3], [1, 3]])
    }


def test_batches_that_are_gathered_by_hand_have_a_loss_each():
    assert list(watched(Manual(every=2), data(4)).history.curves["loss"].steps) == [0, 1, 2, 3]


def test_the_rate_is_the_lowered_one_after_a_rollback():
    options = {"on_nonfinite": "skip", "max_skips": 0, "rollback": Rollback(every_n_steps=2)}
    rates = watched(Regressor(), data(10, bad=[7]), **options).history.curves["lr"]
    assert rates.values == pytest.approx([1e-3] * 8 + [5e-4] * 2)


def test_a_plain_loop_has_them_too():
    model = nn.Linear(6, 3)
    optimizer, norms = torch.optim.SGD(model.parameters(), 0.1), []
    with watch_loop(model, optimizer) as watch:
        for x, _ in data(3):
            optimizer.zero_grad()
            model(x).sum().backward()
            norms.append(math.hypot(*(parameter.grad.norm() for parameter in model.parameters())))
            optimizer.step()
    assert watch.history.curves["grad_l2"].values == pytest.approx(norms, rel=1e-5)
