"""No checkpoint that `fit` writes, and no model that it returns, holds what a bad step left."""

import copy
import math
import tempfile
from contextlib import suppress
from pathlib import Path

import lightning as L
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch import callbacks as stock
from torch import nn
from torch.utils._pytree import tree_leaves

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, Rollback
from tests.support.runs import Regressor, assert_identical, data, fit

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")
HAS_EMA = hasattr(stock, "EMAWeightAveraging")
needs_ema = pytest.mark.skipif(not HAS_EMA, reason="this Lightning has no EMA")


def is_finite(state):
    numbers = [torch.as_tensor(leaf) for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor | float)]
    return all(number.isfinite().all() for number in numbers)


def saver(folder="saved", **settings):
    return stock.ModelCheckpoint(folder, save_top_k=-1, **{"every_n_train_steps": 1} | settings)


def checkpoints(folder="saved"):
    return [torch.load(file, weights_only=False) for file in sorted(Path(folder).glob("*.ckpt"))]


def train(module, loader, *callbacks, **settings):
    return fit(module, loader, *callbacks, enable_checkpointing=True, **settings)


class Eventful(Regressor):
    """One batch is bad in the given way. It keeps a running loss as its extra state."""

    def __init__(self, at=None, how=None):
        super().__init__()
        self.at, self.how, self.batches, self.level = at, how, 0, torch.zeros(())

    def get_extra_state(self):
        return self.level

    def set_extra_state(self, state):
        self.level = state

    def on_train_batch_start(self, batch, batch_idx):
        self.trouble, self.batches = self.how if self.batches == self.at else None, self.batches + 1
        self.trainer.optimizers[0].param_groups[0]["lr"] = math.inf if self.trouble == "rate" else 0.01

    def training_step(self, batch, batch_idx):
        x, y = batch
        output = self(x * math.nan if self.trouble in ("input", "no loss") else x)
        loss = self.loss(output, y) * {"loss": math.inf, "huge": 1e25}.get(self.trouble, 1)
        if self.trouble == "gradient":
            loss = loss + (output - output.detach()).abs().sqrt().sum()
        self.log("loss", loss, on_epoch=True, on_step=False)
        self.level = 0.9 * self.level + 0.1 * loss.detach()
        return None if self.trouble == "no loss" else loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(self(batch[0]), batch[1]))


def test_one_bad_batch_leaves_every_checkpoint_finite():
    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(
        at=st.integers(0, 15),
        how=st.sampled_from(["input", "loss", "gradient", "huge", "rate", "no loss"]),
        policy=st.sampled_from(["raise", "stop", "skip", "skip", "rollback", "rollback"]),
        averaging=st.sampled_from([None, "swa", *["ema"] * HAS_EMA]),
        accumulation=st.integers(1, 3),
        saving=st.sampled_from([{}, {"save_weights_only": True}, {"every_n_train_steps": None}]),
        stops_early=st.booleans(),
        validates=st.booleans(),
        order=st.randoms(),
    )
    def check(at, how, policy, averaging, accumulation, saving, stops_early, validates, order):
        options = {"on_nonfinite": policy}
        if policy == "rollback":
            options = {"on_nonfinite": "skip", "rollback": Rollback(2)}
        folder, module = tempfile.mkdtemp(dir="."), Eventful(at, how)
        callbacks = [GradWatch(diagnose=False, explain=False, **options), saver(folder, **saving)]
        callbacks += [stock.StochasticWeightAveraging(0.01, 2)] if averaging == "swa" else []
        callbacks += [stock.EMAWeightAveraging(decay=0.9)] if averaging == "ema" else []
        callbacks += [stock.EarlyStopping("loss", strict=False, check_finite=False)] * stops_early
        order.shuffle(callbacks)
        loop = {"max_epochs": 3, "accumulate_grad_batches": accumulation}
        with suppress(NonFiniteError):
            train(module, data(4), *callbacks, validate_on=data(1) if validates else None, **loop)
            assert is_finite(module.state_dict())
        for saved in checkpoints(folder):
            averages = [state.get("average_model_state") for state in saved.get("callbacks", {}).values()]
            moments = [optimizer["state"] for optimizer in saved.get("optimizer_states", ())]
            assert is_finite([saved["state_dict"], saved.get("current_model_state"), moments, averages])
        if policy in ("skip", "rollback") and how != "rate":
            assert module.trainer.state.finished

    check()


class Rates(L.Callback):
    def __init__(self, rates):
        self.rates = rates

    def on_train_batch_start(self, trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = self.rates.get(trainer.global_step, 0.01)


class OwnEma(L.Callback):
    def on_train_start(self, trainer, module):
        self.shadow = {name: parameter.detach().clone() for name, parameter in module.named_parameters()}

    def on_train_batch_end(self, trainer, module, *_):
        self.shadow = {name: self.shadow[name].lerp(p.detach(), 0.1) for name, p in module.named_parameters()}

    def on_train_end(self, trainer, module):
        module.load_state_dict(self.shadow, strict=False)


AVERAGES = [
    pytest.param(lambda: stock.EMAWeightAveraging(decay=0.9), marks=needs_ema),
    pytest.param(lambda: stock.EMAWeightAveraging(decay=0.9, update_starting_at_step=33), marks=needs_ema),
    lambda: stock.StochasticWeightAveraging(0.01, 1),
    lambda: stock.StochasticWeightAveraging(0.01, 9),
    OwnEma,
]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("make", AVERAGES)
def test_an_average_of_the_weights_goes_back_with_a_rollback(make, is_first):
    """The weights blow up at step 30 and stay finite, so only the rollback can take them out of the average."""

    def run(rates, bad):
        torch.manual_seed(0)
        module = Regressor(nn.Linear(6, 3), loss=lambda *both: nn.functional.l1_loss(*both) * factor(module, bad))
        watch = GradWatch(on_nonfinite="skip", max_skips=0, rollback=Rollback(10), diagnose=False)
        fit(module, data(4), Rates(rates), *([make(), watch] if is_first else [watch, make()]), max_epochs=9)
        return module.net.weight, watch.incidents

    def factor(module, bad):
        return math.nan if module.global_step == bad else 1

    (weight, (incident,)), (plain, _) = run({30: 1e6}, bad=35), run({}, bad=None)
    assert incident.action == "rolled_back"
    assert (weight - plain).abs().max() < 0.2
    torch.manual_seed(0)
    assert not torch.equal(weight, nn.Linear(6, 3).weight)


@pytest.mark.parametrize("bad", [0, 3, 9])
def test_a_bad_batch_in_swas_last_pass_costs_only_itself(bad):
    module, loader = Regressor(), data(10, bad=[bad])
    fit(module, loader, GradWatch(on_nonfinite="skip"), stock.StochasticWeightAveraging(0.01, 2), max_epochs=3)
    with torch.no_grad():
        means = torch.stack([module.net[0](x).mean(0) for at, (x, _) in enumerate(loader) if at != bad])
    assert module.net[1].num_batches_tracked == 9
    torch.testing.assert_close(module.net[1].running_mean, means.mean(0))


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.stats, self.count = {"sum": torch.zeros(3), "recent": [], "lowest": math.inf}, 0

    def forward(self, x):
        self.stats["sum"] += x.detach().sum(0)
        self.stats["recent"].append(x.mean().item())
        self.count += 1
        return x

    def get_extra_state(self):
        return {"stats": copy.deepcopy(self.stats), "count": self.count}

    def set_extra_state(self, state):
        self.stats, self.count = state["stats"], state["count"]


def test_extra_state_is_that_of_the_good_steps_and_a_healthy_step_does_not_ask_for_it(monkeypatch):
    def state(loader, *callbacks):
        torch.manual_seed(0)
        fit(module := Regressor(nn.Sequential(nn.Linear(6, 3), Tracker())), loader, *callbacks)
        return module.net[1].get_extra_state()

    good = [batch for at, batch in enumerate(data()) if at != 2]
    assert_identical(state(data(bad=[2]), GradWatch(on_nonfinite="skip")), state(iter(good)))
    asked = []
    monkeypatch.setattr(Tracker, "get_extra_state", lambda self: asked.append(self.count))
    state(data(), GradWatch(every_n_steps=1, on_nonfinite="skip", rollback=Rollback(2)))
    assert asked == [6]


def test_a_step_that_returns_no_loss_leaves_nothing_in_extra_state_either():
    module = Eventful(2, "no loss")
    module.net = nn.Linear(6, 3)
    fit(module, data(), watch := GradWatch(on_nonfinite="skip"))
    assert module.level.isfinite()
    assert "Bad buffers: '_extra_state'. They were put back." in watch.incidents[0].message


class MeanLoss(L.Callback):
    def __init__(self, keeps_nan=False):
        self.total, self.best, self.missing = 0.0, math.inf, math.nan if keeps_nan else 0.0

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.total += outputs["loss"].item()

    def state_dict(self):
        return {"total": self.total, "best": self.best, "missing": self.missing}


@pytest.mark.parametrize("keeps_nan", [False, True])
def test_a_callbacks_state_is_put_back_if_a_bad_step_spoiled_it(keeps_nan):
    train(Regressor(), data(bad=[2]), GradWatch(on_nonfinite="skip"), MeanLoss(keeps_nan), saver())
    totals = [saved["callbacks"]["MeanLoss"]["total"] for saved in checkpoints()]
    assert (len(totals), is_finite(totals), totals[2]) == (6, True, totals[1])


def out_of_reach(where):
    """It keeps a sum of its losses where no snapshot looks."""

    class Hidden(Regressor):
        def training_step(self, batch, batch_idx):
            total[0] += (loss := super().training_step(batch, batch_idx)).item()
            return loss

    class Extra(Hidden):
        def get_extra_state(self):
            return total[0]

    class Key(Hidden):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = {"total": total[0]}

    total = [0.0]
    return {"_extra_state": Extra, "mine": Key}[where]()


@pytest.mark.parametrize("where", ["_extra_state", "mine"])
def test_what_cannot_be_put_back_raises_before_it_is_written(where):
    with pytest.raises(NonFiniteError, match=rf"(?s)Non-finite saved state at step 2.*Bad saved state: .*'{where}'"):
        train(out_of_reach(where), data(bad=[2]), GradWatch(on_nonfinite="skip"), saver())
    assert [saved["global_step"] for saved in checkpoints()] == [1, 2]


def test_nor_is_it_written_during_the_exception_or_returned():
    class SaveOnError(L.Callback):
        def on_exception(self, trainer, *_):
            trainer.save_checkpoint("saved/last.ckpt")

    with pytest.raises(NonFiniteError), pytest.warns(GradWatchWarning, match="was not written.*mine"):
        fit(out_of_reach("mine"), data(bad=[2]), GradWatch(), SaveOnError())
    assert checkpoints() == []
    with pytest.raises(NonFiniteError, match="_extra_state"):
        fit(out_of_reach("_extra_state"), data(bad=[2]), GradWatch(on_nonfinite="skip"))


def test_weights_that_the_last_hook_hands_to_the_model_are_checked():
    class ByLoss(L.Callback):
        weight = 0.0

        def on_train_batch_end(self, trainer, module, outputs, *_):
            self.weight += outputs["loss"].item()

        def on_train_end(self, trainer, module):
            module.net[0].bias.data.div_(self.weight)

    with pytest.raises(NonFiniteError, match=r"net\.0\.bias"):
        fit(Regressor(), data(bad=[2]), GradWatch(on_nonfinite="skip"), ByLoss())


@needs_ema
def test_values_that_are_not_finite_by_design_do_not_end_a_run_that_skipped():
    module = Regressor()
    module.register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))
    module.hparams["limit"] = math.nan
    callbacks = stock.EMAWeightAveraging(use_buffers=False), stock.ModelCheckpoint("saved"), MeanLoss()
    train(module, data(bad=[2]), GradWatch(on_nonfinite="skip"), *callbacks)
    assert len(checkpoints()) == 1
