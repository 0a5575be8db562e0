"""A bad step does no damage."""

import math
import pickle
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn, optim

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, find_nonfinite
from lightning_gradwatch.runtime.nested import tensors_in
from tests.guard.test_healthy_runs import RestlessBuffers
from tests.support.runs import (
    Manual,
    Memory,
    OwnScaler,
    Regressor,
    States,
    TwoOptimizers,
    assert_identical,
    assert_no_hooks,
    data,
    fit,
    scaler,
    state_of,
    trainer_for,
    watched,
)

pytestmark = pytest.mark.filterwarnings("ignore:(Non-finite|Gradient spike|LBFGS|The checkpoint was not)")


class Lookahead:
    """Not an `Optimizer`: it takes no hooks, and it moves the weights even without gradients."""

    def __init__(self, parameters):
        self.inner = optim.Adam(parameters)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, self.inner.defaults
        self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict
        self.zero_grad = self.inner.zero_grad

    def step(self, closure=None):
        loss = self.inner.step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.999)
        return loss


OPTIMIZERS = [
    *(optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Rprop, optim.Adafactor, partial(optim.LBFGS, lr=0.1, max_iter=3), Lookahead),
    partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    partial(optim.AdamW, fused=True),
]


def assert_dropped(module, bad, before, after, **settings):
    states, watch = States(), GradWatch(on_nonfinite="skip", every_n_steps=2, explain=False, save_repro=False)
    fit(module, data(8, bad=[bad]), states, watch, **settings)
    assert [incident.action for incident in watch.incidents] == ["skipped"]
    assert_identical(states.after[after]["optimizers"], states.after[before]["optimizers"])
    assert not torch.equal(states.after[-1]["model"]["net.0.weight"], states.after[after]["model"]["net.0.weight"])
    assert find_nonfinite(module) == []
    return states.after[before], states.after[after]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_skipped_step_leaves_everything_as_it_was_for_any_optimizer(optimizer):
    assert_identical(*assert_dropped(Regressor(optimizer=optimizer), 3, 2, 3))


@pytest.mark.parametrize("clip", [None, "norm", "value"])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_with_clipping_accumulation_and_a_scaler(clip, scaled, accumulate):
    settings = {"accumulate_grad_batches": accumulate, "plugins": scaler() if scaled else None}
    if clip:
        settings |= {"gradient_clip_val": 0.1, "gradient_clip_algorithm": clip}
    assert_identical(*assert_dropped(Regressor(), 2, 1, 1 + accumulate, **settings))


def test_with_a_scaler_and_a_fused_optimizer():
    assert_identical(*assert_dropped(Regressor(optimizer=partial(optim.Adam, fused=True)), 3, 2, 3, plugins=scaler()))


@pytest.mark.parametrize("clip", [None, "norm", "value"])
@pytest.mark.parametrize("plugins", [list, scaler])
def test_under_manual_optimization(clip, plugins):
    assert_identical(*assert_dropped(Manual(clip=clip), 3, 2, 3, plugins=plugins()))


def test_with_the_bare_optimizer():
    assert_identical(*assert_dropped(Manual(raw=True), 3, 2, 3))


def test_with_the_bare_optimizer_and_the_users_own_scaler():
    assert_identical(*assert_dropped(module := OwnScaler(init_scale=256.0), 3, 2, 3))
    assert module.scaler.state_dict()["_growth_tracker"] > 0


def test_manual_accumulation_drops_the_update_that_the_bad_batch_was_for():
    before, after = assert_dropped(Manual(every=2), 2, 1, 3)
    assert_identical(before["model"]["net.0.weight"], after["model"]["net.0.weight"])


@pytest.mark.parametrize("bad", [0, 2])
def test_lazy_resized_and_reassigned_buffers_are_put_back(bad):
    states, module = States(), Regressor(RestlessBuffers())
    fit(module, data(4, bad=[bad]), states, GradWatch(on_nonfinite="skip"))
    assert find_nonfinite(module) == []
    assert len(module.net.queue) == 9
    if bad:
        assert_identical(states.after[bad], states.after[bad - 1])


def test_the_error_names_the_step_the_layers_and_the_origin():
    module, states, watch = Regressor(), States(), GradWatch()
    trainer = trainer_for(states, watch)
    with pytest.raises(NonFiniteError) as caught:
        trainer.fit(module, data(bad=[3]))
    incident = caught.value.incident
    assert (incident.step, incident.epoch, incident.batch_idx, incident.rank) == (3, 0, 3, 0)
    assert (incident.kind, incident.action, incident.layers) == ("nonfinite", "raised", ("net.0", "net.1", "net.4"))
    assert str(caught.value) == str(incident) == incident.message
    for words in ("at step 3 (epoch 0, batch 3)", "the weights are clean", "batch[0] held NaN"):
        assert words in incident.message
    assert watch.incidents == watch.history.incidents == [incident]
    assert pickle.loads(pickle.dumps(caught.value)).incident == incident
    assert_identical(state_of(trainer), states.after[2])
    assert_no_hooks(module)
    for owner in (trainer, trainer.strategy, trainer.optimizers[0]):
        assert not {"save_checkpoint", "training_step", "backward", "teardown", "step"} & vars(owner).keys()


class Spoils(L.Callback):
    """Makes one parameter's gradient infinite."""

    def __init__(self, name):
        self.name = name

    def on_train_start(self, trainer, module):
        module.get_parameter(self.name).register_hook(lambda gradient: gradient + math.inf)


@pytest.mark.parametrize("clip", ["norm", "value"])
def test_only_the_guilty_are_named_although_clipping_spreads_or_hides_it(clip):
    for module, settings in (
        (Regressor(), {"gradient_clip_val": 0.1, "gradient_clip_algorithm": clip}),
        (Manual(clip=clip), {}),
    ):
        with pytest.raises(NonFiniteError, match=r"Bad gradients: in 'net\.4', for 'net\.4\.bias'\.") as caught:
            fit(module, data(), Spoils("net.4.bias"), GradWatch(exclude="4"), **settings)
        assert caught.value.incident.layers == ("net.4",)


def test_gradients_that_the_users_hook_spoils_are_caught():
    class Normalising(Regressor):
        def on_before_optimizer_step(self, optimizer):
            self.net[0].weight.grad *= math.nan if self.global_step == 2 else 1

    for plugins in (None, scaler()):
        with pytest.raises(NonFiniteError, match=r"(?s)step 2.*spoiled later, by clipping or a hook.*'net\.0\.weight'"):
            fit(module := Normalising(), data(), GradWatch(), plugins=plugins)
        assert module.net[0].weight.isfinite().all()


def test_user_code_reads_zeros_after_a_skipped_step():
    class Reader(Regressor):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert (self.net[0].weight.grad.abs().sum() == 0) == (batch_idx == 2)

    assert len(watched(Reader(), data(4, bad=[2]), on_nonfinite="skip").incidents) == 1


@pytest.mark.parametrize("minimum", [{}, {"min_epochs": 3}, {"min_steps": 15}])
def test_stop_ends_the_fit_normally(minimum):
    checkpoint, module = ModelCheckpoint("saved", save_last=True), Regressor()
    with pytest.warns(GradWatchWarning, match="Training stops here"):
        trainer = fit(
            module,
            data(bad=[2]),
            GradWatch(on_nonfinite="stop"),
            checkpoint,
            max_epochs=4,
            enable_checkpointing=True,
            **minimum,
        )
    assert trainer.state.finished
    assert trainer.global_step == 3
    unwatched = fit(Regressor(), data(4), max_epochs=4, **minimum)
    assert (trainer.min_epochs, trainer.min_steps) == (unwatched.min_epochs, unwatched.min_steps)
    assert_checkpoints_are_clean()


def test_warn_changes_nothing_and_does_not_flood():
    def outcome(*callbacks):
        return state_of(fit(Regressor(), data(40, bad=[2]), *callbacks, enable_checkpointing=True))

    watch = GradWatch(on_nonfinite="warn")
    with pytest.warns(GradWatchWarning, match="Nothing was changed") as warned:
        torch.testing.assert_close(outcome(watch), outcome(), rtol=0, atol=0, equal_nan=True)
    assert [incident.step for incident in watch.incidents] == list(range(2, 40))
    assert watch.incidents[0].origin.phase == "input"
    assert watch.incidents[1].origin is None
    assert "since step 2 was let through" in watch.incidents[1].message
    assert sum(w.category is GradWatchWarning for w in warned) == 13  # ten, the 16th, the 32nd and the count


@pytest.mark.parametrize("plugins", [list, scaler])
def test_max_skips_counts_steps_in_a_row(plugins):
    logger, watch = Memory(), GradWatch(on_nonfinite="skip", max_skips=2)
    with pytest.raises(NonFiniteError, match="max_skips=2"):
        fit(Regressor(), data(9, bad=[1, 2, 4, 5, 6]), watch, logger=logger, plugins=plugins())
    assert [incident.action for incident in watch.incidents] == ["skipped"] * 4 + ["raised"]
    assert logger.series("gradwatch/nonfinite_steps") == {0: 0, 1: 1, 2: 2, 4: 3, 5: 4, 6: 5}
    assert logger.series("gradwatch/skipped_steps")[6] == 4
    assert math.isnan(logger.series("gradwatch/grad_inf")[6])
    assert [incident.origin is not None for incident in watch.incidents] == [True, True, True, False, True]
    assert [incident.repro is not None for incident in watch.incidents] == [True, False, False, False, True]


def test_a_dropped_measured_step_keeps_its_row():
    watch = GradWatch(every_n_steps=2)
    with pytest.raises(NonFiniteError):
        fit(Regressor(), data(bad=[3]), watch)
    series = watch.history["grad_l2"]
    assert series.steps.tolist() == [0, 1, 3]
    assert series.present.all()
    assert math.isnan(series.values[2, 0])


def test_overflows_become_an_incident_once_the_scale_is_one():
    with pytest.raises(NonFiniteError) as caught:
        fit(Regressor(), data(), Spoils("net.0.bias"), GradWatch(), plugins=scaler(init_scale=8.0))
    assert caught.value.incident.step == 3


def test_dropping_a_step_drops_the_later_ones_of_its_batch_and_keeps_the_earlier():
    for loader, first_moves in ((data(4, bad=[2]), False), (data(4, bad_labels=[2]), True)):
        states, watch = States(), GradWatch(on_nonfinite="skip")
        fit(TwoOptimizers(toggle=True), loader, states, watch)
        before, after = states.after[1]["model"], states.after[2]["model"]
        assert_identical(after["second.weight"], before["second.weight"])
        assert torch.equal(after["first.weight"], before["first.weight"]) != first_moves
        (incident,) = watch.incidents
        assert ("earlier optimizer steps stand" in incident.message) == first_moves
        assert incident.origin.phase == "input"


def test_lbfgs_says_at_the_start_what_it_cannot_skip():
    class BadSecondEvaluation(Regressor):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            return super().training_step(batch, batch_idx) * (math.nan if self.calls == 2 else 1)

    with pytest.warns(GradWatchWarning, match="LBFGS"), pytest.raises(NonFiniteError, match="middle of its step"):
        watched(BadSecondEvaluation(optimizer=optim.LBFGS), data(), on_nonfinite="skip")


def test_an_optimizer_that_is_replaced_in_mid_run_is_guarded():
    class Switching(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                self.trainer.optimizers = [optim.SGD(self.parameters(), lr=0.1)]

    with pytest.raises(NonFiniteError, match=r"step 2.*weights are clean"):
        fit(Switching(), data(bad=[2]), GradWatch())


def assert_checkpoints_are_clean():
    files = list(Path("saved").glob("*.ckpt"))
    assert files
    for file in files:
        content = torch.load(file, weights_only=True)
        tensors = tensors_in([content["state_dict"], content.get("optimizer_states")])
        assert all(tensor.isfinite().all() for tensor in tensors), file


class Overflowing(optim.Adam):
    def step(self, closure=None):
        loss = super().step(closure)
        parameter = self.param_groups[0]["params"][0]
        if self.state[parameter]["step"] == 4:
            parameter.data[0, 0] = math.nan
        return loss


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("policy", ["raise", "stop", "skip"])
@pytest.mark.parametrize("by_optimizer", [False, True])
def test_no_checkpoint_holds_a_nan(weights_only, policy, by_optimizer):
    on_exception = {"save_on_exception": True} if hasattr(ModelCheckpoint(), "save_on_exception") else {}
    saver = ModelCheckpoint(
        "saved", every_n_train_steps=1, save_top_k=-1, save_last=True, save_weights_only=weights_only, **on_exception
    )
    module, loader = (Regressor(optimizer=Overflowing), data()) if by_optimizer else (Regressor(), data(bad=[3]))
    watch = GradWatch(on_nonfinite=policy)
    with pytest.raises(NonFiniteError) if by_optimizer or policy == "raise" else nullcontext():
        fit(module, loader, watch, saver, enable_checkpointing=True, min_epochs=2, max_epochs=2)
    assert watch.incidents[0].origin.phase == ("optimizer" if by_optimizer else "input")
    assert watch.incidents[0].step == 3
    assert_checkpoints_are_clean()


def test_state_is_checked_when_training_ends():
    with pytest.raises(NonFiniteError, match=r"Non-finite weights at step 3"):
        fit(Regressor(optimizer=Overflowing), data(4), GradWatch(on_nonfinite="skip"))


def test_the_optimizer_is_not_blamed_for_what_another_hand_wrote():
    class Vandal(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 2:
                nn.init.constant_(self.net[4].bias, math.nan)

    with pytest.raises(
        NonFiniteError, match=r"(?s)no optimizer step explains it.*Bad weights: 'net\.4\.bias'"
    ) as caught:
        fit(Vandal(), data(), GradWatch(on_nonfinite="skip"))
    assert caught.value.incident.origin is None
    assert caught.value.incident.layers == ("net.4",)


@pytest.mark.parametrize("plugins", [list, scaler])
def test_buffers_spoiled_by_a_batch_without_a_loss(plugins):
    class Careful(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            return loss if loss.isfinite() else None

    states, watch = States(), GradWatch(on_nonfinite="skip")
    fit(Careful(), data(bad=[2]), states, watch, plugins=plugins())
    assert_identical(states.after[3]["model"]["net.1.num_batches_tracked"], torch.tensor(3))
    assert (
        "Bad buffers: 'net.1.running_mean' and 'net.1.running_var'. They were put back." in watch.incidents[0].message
    )


def test_validation_inside_an_accumulation_window_sees_clean_buffers():
    class Validated(Regressor):
        def validation_step(self, batch, batch_idx):
            assert self(batch[0]).isfinite().all()

    watch = GradWatch(on_nonfinite="skip")
    fit(Validated(), data(bad=[2]), watch, validate_on=data(1), val_check_interval=1, accumulate_grad_batches=2)
    assert [incident.step for incident in watch.incidents] == [1]


def test_an_interruption_after_the_forward_leaves_clean_buffers_and_its_own_error():
    class Interrupted(L.Callback):
        def on_before_backward(self, trainer, module, loss):
            if loss.isnan():
                raise OSError("the user's own")

    module = Regressor()
    with pytest.raises(OSError, match="the user's own"):
        fit(module, data(bad=[2]), Interrupted(), GradWatch(every_n_steps=1))
    assert find_nonfinite(module) == []
    assert_no_hooks(module)


def test_a_spike_is_skipped_and_a_lasting_rise_is_not_for_ever():
    loader, states, logger = data(120), States(), Memory()
    for index in (10, 40, *range(50, 120)):
        loader.dataset[index][1].mul_(1e4)
    watch = GradWatch(spike_threshold=10, every_n_steps=0, max_skips=1, diagnose=False)
    fit(Regressor(), loader, states, watch, logger=logger)
    steps = [incident.step for incident in watch.incidents]
    assert steps[:2] == [40, 50]
    assert steps[-1] < 110
    assert (watch.incidents[0].kind, watch.incidents[0].action) == ("spike", "skipped")
    assert "net.4" in watch.incidents[0].layers
    assert_identical(states.after[40], states.after[39])
    assert logger.series("gradwatch/skipped_steps")[50] == 2
    assert logger.series("gradwatch/nonfinite_steps")[50] == 0
    assert logger.series("gradwatch/grad_inf")[40] > 100


def test_a_guard_that_cannot_see_says_so(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.runtime.layout.Layout.gradients", lambda *_: 1 / 0)
    with (
        pytest.warns(GradWatchWarning, match="the guard does NOT check them"),
        pytest.raises(NonFiniteError, match="loss"),
    ):
        fit(Regressor(), data(bad=[2]), GradWatch(every_n_steps=0))


def test_a_placeholder_that_was_filled_in_is_watched_again():
    class Filled(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.tensor(math.nan))

        def on_train_batch_start(self, batch, batch_idx):
            self.centre.fill_(math.nan if batch_idx == 3 else 1)

    with pytest.warns(GradWatchWarning, match="before training"), pytest.raises(NonFiniteError, match="'centre'"):
        watched(Filled(), data())


def test_under_warn_a_harmless_incident_does_not_end_the_checks_of_the_state():
    factors = iter([0, math.nan])
    module = Regressor(optimizer=Overflowing, loss=lambda a, b: (a - b).square().mean() + next(factors, 0))
    incidents = watched(module, data(4), on_nonfinite="warn").incidents
    assert [incident.step for incident in incidents] == [1, 3]
    assert incidents[1].origin.phase == "optimizer"


def test_under_warn_a_new_buffer_stays():
    class Caching(Regressor):
        def forward(self, x):
            self.register_buffer("cache", x)
            return self.net(x)

    watched(module := Caching(), data(1, bad=[0]), on_nonfinite="warn")
    assert module.cache.isnan().any()


def test_a_batch_without_a_loss_dooms_no_later_step():
    class Careful(Regressor):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 3 else super().training_step(batch, batch_idx)

    states = States()
    fit(Careful(), data(bad=[2]), GradWatch(on_nonfinite="skip"), states, plugins=scaler(), accumulate_grad_batches=2)
    assert_identical(states.after[3], states.after[1])
    assert states.after[5]["optimizers"][0][0]["step"] == 2
