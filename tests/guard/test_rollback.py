"""A lost run goes back and carries on."""

import math
import re
from functools import partial

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser
from torch import nn

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, Rollback, find_nonfinite, watch_loop
from tests.guard.test_healthy_runs import RUNS, outcome
from tests.support.dynamics import train
from tests.support.rising import DIVERGING
from tests.support.runs import (
    ROOT,
    Memory,
    Regressor,
    States,
    TwoOptimizers,
    assert_identical,
    data,
    fit,
    scaler,
    small_net,
)

pytestmark = pytest.mark.filterwarnings("ignore:(Non-finite|Divergence|LBFGS)")


def rolling(**settings):
    options = {name: settings.pop(name) for name in ("max_skips", "dirpath") if name in settings}
    return GradWatch(
        on_nonfinite="skip", every_n_steps=1, rollback=Rollback(**{"every_n_steps": 4} | settings), **options
    )


class Spoils(L.Callback):
    """Stands for an optimizer that overflows."""

    def __init__(self, *steps):
        self.steps = steps

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx in self.steps:
            next(module.parameters()).data.fill_(math.nan)


@pytest.mark.parametrize(
    "make", [Regressor, TwoOptimizers, partial(Regressor, optimizer=partial(torch.optim.LBFGS, max_iter=2))]
)
def test_spoiled_state_goes_back_in_place_to_the_last_good_one(make):
    module, watch, states, logger = make(), rolling(), States(), Memory()
    addresses = [tensor.data_ptr() for tensor in module.parameters()]
    fit(module, data(12), Spoils(9), watch, states, logger=logger)
    (incident,) = watch.incidents
    assert (incident.step, incident.kind, incident.action) == (9, "nonfinite", "rolled_back")
    assert "Rolled back from step 9 to the start of step 4 (rollback 1 of at most 3)" in incident.message
    assert_identical(states.after[9], states.after[3])
    assert [tensor.data_ptr() for tensor in module.parameters()] == addresses
    assert [logger.series(f"gradwatch/{key}")[step] for key in ("lr_factor", "rollbacks") for step in (8, 9)] == [
        1,
        0.5,
        0,
        1,
    ]
    assert watch.history.incidents == [incident]


def test_the_state_before_the_first_step_and_the_loss_scale():
    class Scales(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            scales.append(trainer.precision_plugin.scaler.get_scale())

    scales, states = [], States()
    fit(Regressor(), data(7), Spoils(5), rolling(), states, Scales(), plugins=scaler(growth_interval=2))
    assert scales == [256, 512, 512, 1024, 1024, 256, 256]
    assert_identical(states.after[5]["model"], Regressor().state_dict())
    assert states.after[5]["optimizers"] == [{}]


def test_when_max_skips_runs_out():
    watch, states = rolling(max_skips=2), States()
    fit(Regressor(), data(16, bad=[9, 10, 11, 13]), watch, states)
    assert [incident.action for incident in watch.incidents] == ["skipped", "skipped", "rolled_back", "skipped"]
    assert "max_skips=2" in watch.incidents[2].message
    assert_identical(states.after[11], states.after[3])


def test_a_rollback_is_warned_about_however_many_incidents_came_before():
    with pytest.warns(GradWatchWarning, match="Rolled back from step 19"):
        fit(Regressor(), data(22, bad=range(9, 20)), rolling())


@pytest.mark.parametrize(
    ("steps", "why"), [([2], "no state is known to be good yet"), ([9, 11], "max_times=1 have been made")]
)
def test_without_a_good_state_or_after_max_times_it_raises(steps, why):
    with pytest.raises(NonFiniteError, match=f"no rollback, because {why}"):
        fit(Regressor(), data(14), Spoils(*steps), rolling(max_times=1))


def test_validation_never_scores_the_weights_that_a_rollback_replaces():
    class Validated(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("score", self.net(batch[0]).mean())

    watch = GradWatch(on_nonfinite="skip", rollback=Rollback(every_n_steps=4))
    trainer = fit(Validated(), data(11), Spoils(10), watch, EarlyStopping("score"), validate_on=data(2), max_epochs=2)
    assert [(incident.step, incident.action) for incident in watch.incidents] == [
        (10, "rolled_back"),
        (21, "rolled_back"),
    ]
    assert trainer.callback_metrics["score"].isfinite()


def test_a_checkpoint_that_meets_spoiled_state_stores_the_good_one():
    watch = GradWatch(on_nonfinite="skip", rollback=Rollback(4))
    fit(
        Regressor(),
        data(10),
        watch,
        Spoils(9),
        states := States(),
        saver := ModelCheckpoint("saved"),
        enable_checkpointing=True,
    )
    assert_identical(torch.load(saver.best_model_path)["state_dict"], states.after[3]["model"])


class Sloped(Regressor):
    """Its one weight moves by exactly the applied rate on each step."""

    def __init__(self, rate=lambda: 1.0):
        super().__init__(nn.Linear(1, 1, bias=False))
        self.rate, self.seen = rate, []

    def training_step(self, batch, batch_idx):
        self.seen.append((self.net.weight.item(), float(self.optimizers().param_groups[0]["lr"])))
        return self.net.weight.sum()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.rate())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


@pytest.mark.parametrize("rate", [lambda: 1.0, lambda: torch.tensor(1.0)])
@pytest.mark.parametrize("plugins", [list, scaler])
def test_the_applied_rate_is_lowered_whatever_the_scheduler_sets_also_after_a_resume(rate, plugins):
    module, watch = Sloped(rate), rolling()
    fit(module, data(14), Spoils(9, 10), watch, plugins=plugins()).save_checkpoint("last.ckpt")
    assert f"a learning rate of {0.5 * 0.9**10:.3g}, 0.5 times the scheduled one" in watch.incidents[0].message
    resumed, logger = Sloped(rate), Memory()
    fit(resumed, data(14), rolling(), ckpt_path="last.ckpt", max_epochs=2, logger=logger, plugins=plugins())
    weights, rates = np.array(module.seen + resumed.seen).T
    assert rates == pytest.approx(0.9 ** np.arange(28), rel=1e-5)
    assert (-np.diff(weights) / rates[:-1])[np.r_[:9, 11:27]] == pytest.approx([1] * 9 + [0.25] * 16, rel=1e-3)
    assert (logger.series("gradwatch/lr_factor")[14], logger.series("gradwatch/rollbacks")[14]) == (0.25, 2)


def test_the_sample_of_state_format_2_resumes():
    state = torch.load(ROOT / "tests/samples/callback-state-2.pt", weights_only=True)
    fit(Regressor(), data()).save_checkpoint("last.ckpt")
    torch.save(torch.load("last.ckpt") | {"callbacks": {"GradWatch": state | {"history": None}}}, "last.ckpt")
    trainer = fit(Regressor(), data(), rolling(), ckpt_path="last.ckpt", max_epochs=2)
    assert [trainer.callback_metrics[f"gradwatch/{key}"] for key in ("rollbacks", "lr_factor")] == [1, 0.5]


class TinyTransformer(L.LightningModule):
    """Learns to repeat the last token, with noisy labels. From step 150 on its rate is raised, up to `peak`."""

    def __init__(self, peak, seed, ramp):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.places = nn.Embedding(16, 32), nn.Parameter(torch.randn(8, 32))
        self.body = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True) for _ in range(2)))
        self.head, self.peak, self.ramp, self.losses = nn.Linear(32, 16), peak, ramp, []

    def training_step(self, batch, batch_idx):
        tokens = torch.randint(16, (16, 8))
        labels = torch.where(torch.rand(16, 8) < 0.1, torch.randint(16, (16, 8)), tokens.roll(1, 1))
        loss = F.cross_entropy(self.head(self.body(self.embed(tokens) + self.places)).mT, labels)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 5e-3)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: (self.peak / 5e-3) ** min(max((step - 150) / self.ramp, 0), 1)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


# Half of a rate that has crept up to divergence is at its very edge, where the outcome differs between processors.
@pytest.mark.parametrize(("seed", "ramp", "rollback"), [(0, 1, True), (1, 120, Rollback(lr_factor=0.2))])
def test_a_transformer_whose_rate_is_raised_until_it_diverges_ends_well(seed, ramp, rollback):
    def final_loss(*callbacks):
        fit(module := TinyTransformer(0.08, seed, ramp), range(550), *callbacks)
        return np.median(module.losses[-20:])

    watch = GradWatch(on_nonfinite="skip", rollback=rollback, diagnose=False)
    assert final_loss(watch) < 0.8 < 2 < final_loss()
    assert {(incident.kind, incident.action) for incident in watch.incidents} == {("divergence", "rolled_back")}
    assert re.match(r"Divergence at step \d+.* had fallen to .*\nRolled back from", watch.incidents[0].message)


def test_a_finite_run_that_cannot_go_back_warns_once_and_goes_on():
    with pytest.warns(GradWatchWarning, match="no state is known to be good yet. Training goes on") as warned:
        options = {"on_nonfinite": "skip", "rollback": Rollback(1000), "diagnose": False}
        watch = train(DIVERGING["a classifier at a rate of 1"], steps=220, **options)
    assert (watch.incidents, sum(w.category is GradWatchWarning for w in warned)) == ([], 1)


@pytest.mark.parametrize(
    "name", ["plain", "overflowing scaler", "restless buffers", "two optimizers", "lbfgs", "no optimizer"]
)
def test_a_healthy_run_is_bit_identical(name):
    assert_identical(outcome(RUNS[name], watch := rolling(every_n_steps=2)), outcome(RUNS[name]))
    assert watch.incidents == []


def test_in_a_plain_loop():
    model, after = small_net(), []
    optimizer = torch.optim.Adam(model.parameters())
    with watch_loop(model, optimizer, on_nonfinite="skip", rollback=Rollback(4)) as watch:
        for step, (x, y) in enumerate(data(12)):
            model[0].bias.data.mul_(math.nan if step == 9 else 1)
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            after.append({name: value.clone() for name, value in model.state_dict().items()})
    assert [incident.action for incident in watch.incidents] == ["rolled_back"]
    assert_identical(after[9], after[3])
    assert find_nonfinite(model) == []


def test_fit_says_at_the_start_if_the_copies_cannot_fit(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.guard.rollback.free_host_memory", lambda: 1000)
    with pytest.warns(GradWatchWarning, match="`rollback` is off.*of host memory"), pytest.raises(NonFiniteError):
        fit(Regressor(), data(12), Spoils(9), rolling())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: GradWatch(rollback=True), "needs on_nonfinite=\"skip\", but that is 'raise'"),
        (lambda: GradWatch(on_nonfinite="skip", rollback=100), "`rollback` must be True, False, a Rollback"),
        (lambda: GradWatch(on_nonfinite="skip", rollback={"every": 5}), r"\(every_n_steps, max_times, lr_factor\)"),
        (lambda: Rollback(every_n_steps=0), "`every_n_steps` must be a whole number, 1 or more"),
        (lambda: Rollback(max_times=-1), "`max_times` must be"),
        (lambda: Rollback(lr_factor=2), "`lr_factor` must be a number above 0 and at most 1"),
    ],
)
def test_wrong_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("text", "expected"), [("true", Rollback()), ("{max_times: 5}", Rollback(max_times=5)), ("false", False)]
)
def test_from_yaml(text, expected):
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_argument("--watch", type=L.Callback)
    yaml = f"watch: {{class_path: lightning_gradwatch.GradWatch, init_args: {{on_nonfinite: skip, rollback: {text}}}}}"
    assert parser.instantiate_classes(parser.parse_string(yaml)).watch._options.rollback == expected


@pytest.mark.parametrize("change", ["added", "replaced"])
def test_a_layer_that_came_after_the_good_state_goes_back_to_its_first_weights(change):
    model = small_net()
    optimizer, head = torch.optim.Adam(model.parameters()), nn.Linear(3 if change == "added" else 8, 3)
    first = head.weight.detach().clone()
    with watch_loop(model, optimizer, every_n_steps=1, on_nonfinite="skip", rollback=Rollback(4)) as watch:
        for step, (x, y) in enumerate(data(16)):
            if step == 9:
                model.append(head) if change == "added" else model.__setitem__(4, head)
                optimizer.add_param_group({"params": head.parameters()})
            if step == 11:
                optimizer.state[head.weight]["exp_avg"][0, 0] = math.nan
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            assert torch.equal(head.weight, first) == (step < 9 or step == 11)
    assert [(incident.step, incident.action) for incident in watch.incidents] == [(11, "rolled_back")]
