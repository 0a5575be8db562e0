from functools import partial
from itertools import combinations

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn

from lightning_gradwatch import GradWatch, History, compare
from lightning_gradwatch.history.reader import Moment
from tests.support import dynamics
from tests.support.histories import history_of, incident, row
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


def losses(folder, seed, change=lambda step: 0, steps=500, *more):
    noise = np.random.default_rng(seed).normal(0, 0.1, steps)
    moments = [
        Moment(
            s,
            {"loss": 1 + 4 / (1 + s / 20) + noise[s] + change(s)},
            row=None if s % 50 else row(s, "a", grad_l2=[1 + seed / 9]),
        )
        for s in range(steps)
    ]
    return history_of([*moments, *more], folder)


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (lambda step: 0.6 * (step >= 263), 263),
        (lambda step: -0.8 * (step >= 263), 263),
        (lambda step: 9 * (263 <= step < 275), None),
        (lambda step: -0.8 * np.clip((step - 263) / 40, 0, 1), None),
    ],
    ids=["a jump", "a drop", "a spike that passes", "learning sooner"],
)
def test_a_lasting_jump_in_the_loss_is_dated_though_no_layer_shows_it(change, step):
    a, b = losses("a", 0), losses("b", 1, change)
    for difference, which in ((compare(a, b), "second"), (compare(b, a), "first")):
        assert (difference and (difference.step, difference.stat)) == (step and (step, "loss"))
        assert step is None or f"the loss of the {which} " in difference.message.partition(". ")[0]


def test_a_jump_that_both_runs_have_is_no_parting():
    assert compare(*(losses(f"r{seed}", seed, lambda step: 2 * (step >= 200)) for seed in (0, 1))) is None


def test_a_failure_after_the_other_run_has_ended():
    short, long = losses("a", 0, steps=200), losses("b", 1, lambda step: 0, 400, incident(399, action="raised"))
    assert compare(short, long).step == 399
    assert str(compare(long, short)) == (
        "The runs do not part while both go on. The second run ended at step 199, and the first failed after that. "
        "At step 399, training was halted by non-finite values."
    )
    assert compare(short, losses("c", 2)) is None


@pytest.mark.heavy
@pytest.mark.parametrize("model", ["MLP", "convnet", "Llama"])
def test_seeds_do_not_part_and_noisy_labels_are_dated(model):
    if model == "Llama":
        pytest.importorskip("transformers")
    make = dynamics.HEALTHY.get(model, partial(dynamics.llama, 2, dynamics.warm_up(5e-3, 50)))

    def with_noisy_labels():
        setup = make()
        clean = setup.module.loss

        def loss(net, *batch):
            labels = batch[-1]
            noisy = torch.where(torch.rand(labels.shape) < 0.2, torch.randint(10, labels.shape), labels)
            return clean(net, *batch[:-1], noisy if setup.module.global_step >= 250 else labels)

        setup.module.loss = loss
        return setup

    for seed, each in enumerate([make] * 5 + [with_noisy_labels]):
        dynamics.train(each, seed, 500, dirpath=str(seed), every_n_steps=10, diagnose=False)
    assert sum(compare(a, b) is not None for a, b in combinations("01234", 2)) <= 1
    assert compare("0", "5").step == pytest.approx(250, abs=15)


def test_the_total_norm_shows_a_gap_after_the_last_measured_step():
    def history(folder, factor):
        points = [Moment(step, {"grad_l2": (1 + step % 3 / 9) * factor ** (step >= 55)}) for step in range(95)]
        return history_of([*(row(step, ["a"], grad_l2=[1]) for step in (0, 49)), *points], folder)

    difference = compare(history("a", 1), history("b", 1000))
    assert (difference.step, difference.stat) == (55, "grad_l2")
    assert compare("a", history("c", 1.05)) is None


def test_an_incident_that_halts_only_one_run_parts_them():
    def history(action):
        return history_of([*(row(step, ["a"], grad_l2=[1]) for step in range(8)), incident(7, action=action)], action)

    assert "at step 7, where only the second was halted" in str(compare(history("skipped"), history("raised")))
    assert compare("raised", history("stopped")) is None
