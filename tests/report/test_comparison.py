import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, History, compare
from lightning_gradwatch.history.reader import Moment
from tests.support.histories import history_of, row
from tests.support.runs import Regressor, data, fit


def noisy(folder, seed, every=1, names="abc", change=lambda step, name: 1, steps=range(300)):
    """Norms that fall, with noise of 30% from step to step."""
    noise = np.random.default_rng(seed).lognormal(0, 0.3, (steps.stop, len(names)))
    rows = (
        row(step, list(names), grad_l2=noise[step] * [change(step, name) for name in names] / (1 + step / 50))
        for step in steps[::every]
    )
    return history_of(rows, folder)


@pytest.mark.parametrize("every", [1, 7])
def test_noise_is_no_difference(every):
    assert compare(noisy("a", 0, 3), noisy("b", 1, every)) is None


@pytest.mark.parametrize(("factor", "value"), [(20, "in the second"), (0, "0 in the"), (np.nan, "not finite")])
def test_other_intervals_and_partly_other_layers(factor, value):
    a = noisy("a", 0, 4, "abcd")
    b = noisy("b", 1, 3, "xcb", lambda step, name: factor if step >= 150 and name == "b" else 1)
    for difference in (compare(b, a), compare("a", "b")):
        assert (difference.step, difference.stat, difference.layers) == (pytest.approx(152, abs=4), "grad_l2", ("b",))
    assert value in str(difference)


@pytest.mark.parametrize(
    ("layers", "factor", "parts"),
    [
        ("c", lambda step: 6 ** (step / 300), False),
        ("c", lambda step: 100 ** (step / 300), True),
        ("c", lambda step: 8 ** (step >= 150), True),
        ("abcdefgh", lambda step: 6 ** min(step / 150, 1), True),
    ],
)
def test_one_layer_of_many_may_wander_off_slowly_as_it_does_with_another_seed(layers, factor, parts):
    b = noisy("b", 1, 3, "abcdefgh", lambda step, name: factor(step) if name in layers else 1)
    assert (compare(noisy("a", 0, 3, "abcdefgh"), b) is not None) == parts


def test_one_large_spike_counts_only_where_both_runs_looked():
    spiky = noisy("b", 1, change=lambda step, name: 1000 if (step, name) == (100, "c") else 1)
    assert (compare(noisy("a", 0, 10), spiky).step, compare(noisy("c", 0, 3), spiky)) == (100, None)


def trained(folder, act=None, seed=0, every=1, bad=(), **options):
    class Meddler(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if act and batch_idx == 30:
                act(module.net, trainer.optimizers[0])

    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))
    watch = GradWatch(every_n_steps=every, dirpath=folder, diagnose=False, **options)
    fit(Regressor(net), data(60, bad=bad), Meddler(), watch)
    return watch.history


def test_real_runs():
    base = trained("base")
    assert compare(base, trained("same", every=4)) is None
    assert compare(base, trained("seed", seed=1, every=3)) is None

    faster = compare(base, trained("faster", lambda net, optimizer: optimizer.param_groups[0].update(lr=2e-3)))
    assert (faster.step, faster.stat, faster.layers) == (30, "weight_update_ratio", ("net.0", "net.2", "net.4"))
    assert "Up to step 29 they are equal. Their learning rates differ from step 30." in faster.message

    scaled = compare(base, trained("scaled", lambda net, _: net[2].weight.data.mul_(10), every=2))
    assert (scaled.step, scaled.stat, scaled.layers) == (31, "weight_rms", ("net.2",))

    frozen = compare(base, trained("frozen", lambda net, _: net[2].requires_grad_(False)))
    assert (frozen.step, frozen.stat, frozen.layers) == (30, "grad_l2", ("net.2",))

    with pytest.warns(UserWarning, match="Non-finite"):
        skipped = compare(base, trained("skipped", every=10, bad=[33], on_nonfinite="skip"))
    assert skipped.step == 33
    assert "only the second had an incident" in skipped.message


def test_runs_that_measured_no_layer_are_compared_by_their_curves():
    a, b = (history_of((Moment(s, {"loss": top if s > 40 else 1}) for s in range(80)), f"r{top}") for top in (1, 9))
    assert (compare(a, b).step, compare(a, b).stat, compare(a, b).layers) == (41, "loss", ())
    assert repr(compare(a, b)) == "<Difference: loss at step 41>"


def test_runs_with_nothing_in_common_are_refused():
    a = noisy("a", 0, steps=range(9))
    for other, message in (
        (noisy("b", 0, names="xy", steps=range(9)), "no layer in common. The first has 'a', 'b' and 'c'"),
        (noisy("c", 0, steps=range(20, 30)), "no step in common. They cover the steps 0 to 8 and 20 to 29"),
        (History(), "the second has recorded no step"),
    ):
        with pytest.raises(ValueError, match=message):
            compare(a, other)
