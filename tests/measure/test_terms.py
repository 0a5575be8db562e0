"""`loss_terms` against autograd, and the run with it against the run without."""

import copy
import os
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch import GradWatch, GradWatchWarning, History, loss_terms, track, watch_loop
from tests.support.runs import (
    Memory,
    Regressor,
    assert_identical,
    data,
    fit,
    random_state,
    scaler,
    small_net,
    state_of,
    watched,
)

STATS = ("term_value", "term_grad_l2", "term_cosine")


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Overwriting(torch.autograd.Function):
    """As fused losses do, it turns what it has saved into the gradient."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(2 * x)
        return x.square()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0].data.mul_(gradient)


class Terms(Regressor):
    """`run(net, x)` gives the output."""

    def __init__(self, run=lambda net, x: net(x), net=None):
        super().__init__(net)
        self.run = run

    def terms(self, batch):
        output = self.run(self.net, batch[0]).to(batch[1].dtype)
        decay = 0.03 * self.net[0].weight.square().sum()
        return {"fit": F.mse_loss(output, batch[1]), "against": -0.2 * F.l1_loss(output, batch[1]), "decay": decay}

    def training_step(self, batch, batch_idx):
        return loss_terms(**self.terms(batch))


def plain_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def reference(module, batches):
    """Of the mean over the batches, in float64."""
    module = copy.deepcopy(module).double()
    each = [module.terms([part.double() for part in batch]) for batch in batches]
    terms = {name: sum(terms[name] for terms in each) / len(each) for name in each[0]}
    parameters = list(module.parameters())
    found = {
        name: torch.autograd.grad(term, parameters, retain_graph=True, materialize_grads=True)
        for name, term in terms.items()
    }
    flat = {name: torch.cat([part.flatten() for part in parts]) for name, parts in found.items()}
    total = sum(flat.values())
    return np.array(
        [[terms[n].item(), g.norm().item(), F.cosine_similarity(g, total, 0).item()] for n, g in flat.items()]
    )


def first_step(history):
    assert history["term_value"].layers == ["fit", "against", "decay"]
    return np.array([history[stat].values[0] for stat in STATS]).T


RUNS = {
    "plain": lambda net, x: net(x),
    "checkpointed": lambda net, x: checkpoint(net, x, use_reentrant=False),
    "reversed": lambda net, x: net[1:](Reverse.apply(net[0](x))),
}


@pytest.mark.parametrize("accumulated", [1, 3])
@pytest.mark.parametrize("run", RUNS)
def test_each_terms_value_norm_and_cosine_agree_with_autograd(run, accumulated):
    module = Terms(RUNS[run], plain_net())
    expected = reference(module, list(data())[:accumulated])
    history = watched(module, data(), {"accumulate_grad_batches": accumulated}, sources="grad").history
    np.testing.assert_allclose(first_step(history), expected, rtol=1e-4)
    assert expected[1, 2] < 0


def test_the_loss_scale_is_taken_out():
    module = Terms(net=plain_net())
    expected = reference(module, list(data())[:1])
    np.testing.assert_allclose(first_step(watched(module, data(), {"plugins": scaler()}).history), expected, rtol=5e-3)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("settings", [dict, lambda: {"plugins": scaler(), "accumulate_grad_batches": 2}])
def test_the_run_and_its_other_statistics_are_the_same_to_the_bit(run, settings):
    class Summed(Terms):
        def training_step(self, batch, batch_idx):
            first, second, third = self.terms(batch).values()
            return first + second + third

    ends, watches = [], [GradWatch(every_n_steps=1), GradWatch(every_n_steps=1)]
    for cls, callbacks in ((Summed, []), (Terms, watches[:1]), (Summed, watches[1:])):
        ends.append((state_of(fit(cls(RUNS[run]), data(), *callbacks, **settings())), random_state()))
    assert_identical(ends[1], ends[0])
    for stat in ("act_l2", "act_grad_l2", "grad_l2"):
        np.testing.assert_array_equal(*(watch.history[stat].values for watch in watches))


def test_a_plain_loop_gets_them_and_a_tracker_sees_only_the_real_gradient():
    module = Terms(net=plain_net())
    expected, optimizer, logger = reference(module, list(data())[:1]), module.configure_optimizers(), Memory()
    with watch_loop(module, optimizer, logger) as watch, track(module, include="net.2") as tracker:
        loss = watch.call(module.training_step, next(iter(data())), 0)
        assert len(tracker.stashes) == 1
        loss.backward()
        optimizer.step()
    np.testing.assert_allclose(first_step(watch.history), expected, rtol=1e-4)
    assert watch.history.curves["loss"].values[0] == loss.item()
    assert logger.series("term_cosine/against") == {0: pytest.approx(expected[1, 2], rel=1e-4)}


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda net, x: checkpoint(net[1:], net[0](x), use_reentrant=True), "reentrant checkpointing"),
        (lambda net, x: Overwriting.apply(net(x)), "Overwriting may overwrite"),
    ],
)
def test_where_the_gradients_cannot_be_had_the_values_are_recorded_and_it_is_said_once(run, reason):
    with pytest.warns(GradWatchWarning, match=reason) as warned:
        trainer = fit(Terms(run), data(), watch := GradWatch(every_n_steps=1))
    assert [each.category for each in warned].count(GradWatchWarning) == 1
    assert [stat for stat in STATS if stat in watch.history] == ["term_value"]
    assert_identical(state_of(trainer), state_of(fit(Terms(run), data())))


def test_outside_a_measured_step_it_is_a_plain_sum_that_breaks_no_graph():
    torch.compiler.reset()
    summed = torch.compile(lambda a, b: loss_terms(a=a.sin(), b=b, c=0.5), fullgraph=True, backend="eager")
    assert summed(torch.zeros(()), torch.ones(())) == 1.5

    class Counted(Reverse):
        @staticmethod
        def backward(context, gradient):
            return os.write(pipe[1], b".") * gradient

    pipe = os.pipe()
    watched(Terms(lambda net, x: Counted.apply(net(x))), data(4), every_n_steps=100)
    assert os.read(pipe[0], 100) == b"." * (2 + 4)
    for end in pipe:
        os.close(end)


@pytest.mark.filterwarnings("ignore:.*inside compiled")
def test_a_compiled_model_gets_the_gradients_from_the_extra_pass():
    torch.compiler.reset()
    module = Terms(net=plain_net())
    expected = reference(module, list(data())[:1])
    module.net.compile(backend="aot_eager")
    np.testing.assert_allclose(first_step(watched(module, data(2), extra_pass=True).history), expected, rtol=1e-4)


def test_two_sums_in_one_step_each_have_their_own_cosines():
    class TwoSums(Regressor):
        def training_step(self, batch, batch_idx):
            output = self(batch[0])
            return loss_terms(alone=output.mean()) + loss_terms(square=output.square().mean(), constant=2.0)

    history = watched(TwoSums(small_net()), data(1)).history
    assert history["term_cosine"].layers == ["alone", "square"]
    np.testing.assert_allclose(history["term_cosine"].values, 1, rtol=1e-6)
    assert (history["term_value"].values[0, 2], history["term_grad_l2"].values[0, 2]) == (2, 0)


@pytest.mark.parametrize(("terms", "words"), [({}, "at least one term"), ({"fit": None}, "`fit` must be a tensor")])
def test_what_is_no_term_is_refused(terms, words):
    with pytest.raises(TypeError, match=words):
        loss_terms(**terms)


class EachRanksOwn(Terms):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(list(data(8))[self.global_rank :: 2], batch_size=None)

    def on_train_end(self):
        torch.save(self.state_dict(), f"{len(self.trainer.callbacks)}-{self.global_rank}.pt")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks.")
def test_ranks_average_their_gradients_before_the_norm_and_end_the_same():
    expected = reference(Terms(net=plain_net()), list(data(8))[:2])
    for callbacks in ([], [GradWatch(every_n_steps=1, dirpath="run")]):
        settings = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "max_epochs": 1}
        trainer = L.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp_fork",
            use_distributed_sampler=False,
            callbacks=callbacks,
            **settings,
        )
        trainer.fit(EachRanksOwn(net=plain_net()))
    np.testing.assert_allclose(first_step(History.load("run")), expected, rtol=1e-4)
    assert_identical(*map(torch.load, sorted(name for name in os.listdir() if name.endswith("-1.pt"))))


def averaging(average):
    return lambda gradient: gradient + average.mul_(0.9).add_(gradient.mean(0))


def hooked_weight():
    module = Terms(net=plain_net())
    module.net[0].weight.register_hook(averaging(torch.zeros(6)))
    return module


class Checkpointed(Terms):
    """It writes to a plain tensor in code that each backward pass runs again."""

    def __init__(self):
        super().__init__(lambda net, x: checkpoint(self.shifted, x, use_reentrant=False), plain_net())
        self.state = {"shift": torch.zeros(())}

    def shifted(self, x):
        return self.net(x + self.state["shift"].add_(0.1))


@pytest.mark.parametrize("make", [hooked_weight, Checkpointed])
def test_state_that_a_backward_pass_moves_is_left_as_it_was(make):
    trainer = fit(make(), data(), watch := GradWatch(every_n_steps=1))
    assert "term_grad_l2" in watch.history
    assert_identical(state_of(trainer), state_of(fit(make(), data())))


def hooked_once(net, x):
    handle = (output := net(x)).register_hook(lambda gradient: handle.remove() or gradient / 2)
    return output


def retaining(net, x):
    (output := net(x)).retain_grad()
    return output


def with_hook(register):
    register((module := Terms(net=plain_net())).net[0])
    return module


HOOKED = {
    "register_hook": lambda: Terms(hooked_once),
    "retain_grad": lambda: Terms(retaining),
    "calls `retain_grad`": lambda: with_hook(lambda m: m.register_forward_hook(lambda *call: call[2].retain_grad())),
    "backward hook": lambda: with_hook(lambda m: m.register_full_backward_pre_hook(lambda *_: None)),
}


@pytest.mark.parametrize("reason", HOOKED)
def test_a_hook_on_the_gradient_of_an_activation_sees_only_the_real_pass(reason):
    with pytest.warns(GradWatchWarning, match=reason):
        trainer = fit(HOOKED[reason](), data(), watch := GradWatch(every_n_steps=1))
    assert [stat for stat in STATS if stat in watch.history] == ["term_value"]
    assert_identical(state_of(trainer), state_of(fit(HOOKED[reason](), data())))


class Halving(L.Callback):
    """It halves one gradient of an activation in each step, from code that is no part of the model."""

    def __init__(self, attach):
        self.attach = attach

    def on_train_start(self, trainer, module):
        self.attached = self.attach(self, module)

    def on_train_end(self, trainer, module):
        if self.attached is not None:
            self.attached.remove()

    def __call__(self, module, inputs, output):
        self.halve_once(output)

    def on_output(self, module, inputs, output):
        if isinstance(module, nn.Linear):
            self.halve_once(output)

    def halve_once(self, output):
        handle = output.register_hook(lambda gradient: handle.remove() or gradient / 2)
        return output


def as_helper(callback, module):
    module.helper = callback
    module.net.forward = lambda x: module.helper.halve_once(nn.Sequential.forward(module.net, x))


WAYS_TO_HOOK = {
    "method": lambda callback, module: module.net[0].register_forward_hook(callback.on_output),
    "object": lambda callback, module: module.net[0].register_forward_hook(callback),
    "partial": lambda callback, module: module.net[0].register_forward_hook(partial(Halving.on_output, callback)),
    "global": lambda callback, module: nn.modules.module.register_module_forward_hook(callback.on_output),
    "helper": as_helper,
}


@pytest.mark.parametrize("way", WAYS_TO_HOOK)
def test_so_does_a_hook_that_a_callback_or_a_helper_registers(way):
    with pytest.warns(GradWatchWarning, match="register_hook"):
        watched = fit(Terms(net=plain_net()), data(), GradWatch(every_n_steps=1), Halving(WAYS_TO_HOOK[way]))
    assert_identical(state_of(watched), state_of(fit(Terms(net=plain_net()), data(), Halving(WAYS_TO_HOOK[way]))))


def test_a_term_may_have_any_name():
    names = ["train/fit", "a: b", 'value "ä"']

    class Renamed(Terms):
        def training_step(self, batch, batch_idx):
            return loss_terms(**dict(zip(names, self.terms(batch).values(), strict=True)))

    usual, renamed = (watched(cls(net=plain_net()), data()).history for cls in (Terms, Renamed))
    for stat in STATS:
        assert renamed[stat].layers == names
        np.testing.assert_array_equal(renamed[stat].values, usual[stat].values)
