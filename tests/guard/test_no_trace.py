"""A dropped step is dropped from everything: logged means, metrics, and whatever the batch wrote."""

import math
from functools import partial

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

from lightning_gradwatch import GradWatch, NonFiniteError, find_nonfinite
from tests.support.runs import Manual, Memory, Regressor, States, TwoOptimizers, assert_identical, data, fit, watched

pytestmark = pytest.mark.filterwarnings("ignore:(Non-finite|Gradient spike)")
SKIP = {"on_nonfinite": "skip", "every_n_steps": 50}


def linear():
    torch.manual_seed(0)
    return nn.Linear(6, 3)


class Outputs(torchmetrics.Metric):
    """A metric whose state is a list. Unlike `CatMetric`, it keeps NaN in every version."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], "cat")

    def update(self, value):
        self.values.append(value)

    def compute(self):
        return torch.cat(self.values)


class Logging(Regressor):
    def __init__(self):
        super().__init__(linear(), partial(torch.optim.Adam, lr=0.3))
        self.error, self.outputs = torchmetrics.MeanSquaredError(), Outputs()
        self.scores = torchmetrics.MetricCollection(
            {"a": torchmetrics.MeanAbsoluteError(), "b": torchmetrics.MeanAbsoluteError()}
        )
        self.in_a_dict = {"late": torchmetrics.MeanSquaredError()}
        self.epochs = []

    def training_step(self, batch, batch_idx):
        loss = self.loss(output := self(batch[0]), batch[1])
        self.error(output, batch[1]), self.scores.update(output, batch[1]), self.outputs.update(output.detach())
        self.log("both", loss, on_epoch=True)
        self.log("latest", loss)
        for how in ("mean", "max", "sum"):
            self.log(how, loss, on_step=False, on_epoch=True, reduce_fx=how)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return {"loss": loss, "output": output.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.in_a_dict["late"].update(outputs["output"], batch[1])
        self.log("after", outputs["loss"], on_step=False, on_epoch=True)

    def on_train_epoch_end(self):
        kept = self.scores.compute() | {"all": self.outputs.compute(), "late": self.in_a_dict["late"].compute()}
        monitored = {key: value for key, value in self.trainer.callback_metrics.items() if "gradwatch" not in key}
        self.epochs.append(kept | monitored)
        self.scores.reset(), self.outputs.reset()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": "mean"}}


@pytest.mark.parametrize("monitor", ["mean", "latest"])
@pytest.mark.parametrize(("accumulate", "bad", "dropped"), [(1, [0, 3, 7], [0, 3, 7]), (2, [2, 7], [2, 3, 6, 7])])
def test_a_run_with_bad_batches_logs_and_decides_as_its_good_ones_alone_do(monitor, accumulate, bad, dropped):
    def run(batches, *callbacks):
        module, saver = Logging(), ModelCheckpoint(f"saved{len(callbacks)}", "{epoch}", monitor=monitor)
        settings = {"max_epochs": 12, "enable_checkpointing": True, "accumulate_grad_batches": accumulate}
        loader = torch.utils.data.DataLoader(batches, batch_size=None)
        trainer = fit(module, loader, *callbacks, EarlyStopping(monitor, patience=2), saver, **settings)
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        return module.epochs, rate, saver.best_model_score, int(saver.best_model_path[:-5].rpartition("=")[2])

    batches = data(8, bad=bad).dataset
    expected = run([batch for at, batch in enumerate(batches) if at not in dropped])
    assert len(expected[0]) > 2
    assert_identical(run(batches, GradWatch(**SKIP)), expected)


def test_the_steps_own_value_reaches_the_logger():
    logger = Memory()
    watched(Logging(), data(4, bad=[2]), {"logger": logger, "log_every_n_steps": 1}, **SKIP)
    assert [math.isnan(value) for value in logger.series("latest").values()] == [False, False, True, False]


@pytest.mark.parametrize("policy", ["raise", "warn"])
def test_a_spike_and_a_callbacks_metric(policy):
    class Counting(L.Callback):
        def __init__(self):
            self.seen = torchmetrics.SumMetric()

        def on_train_batch_end(self, *_):
            self.seen.update(1)

    loader, counting = data(50), Counting()
    loader.dataset[40][1].mul_(1e4)
    trainer = fit(Logging(), loader, GradWatch(spike_threshold=10, on_nonfinite=policy), counting)
    assert counting.seen.compute() == 49
    assert trainer.callback_metrics["max"] < 100


@pytest.mark.parametrize("length", [3, 2000])
def test_a_metric_keeps_a_long_list_and_a_reset_that_the_step_made(length):
    class Windowed(Regressor):
        def on_train_start(self):
            for _ in range(length):
                self.kept.update(1.0), self.cleared.update(1.0)

        def training_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.cleared.reset()
            self.kept.update(2.0), self.cleared.update(2.0)
            return super().training_step(batch, batch_idx)

    module = Windowed()
    module.kept, module.cleared = torchmetrics.CatMetric(), torchmetrics.CatMetric()
    watched(module, data(3, bad=[1]), **SKIP)
    assert module.kept.compute().tolist() == [1] * length + [2, 2]
    assert module.cleared.compute().tolist() == 2


@pytest.mark.parametrize(("policy", "steps"), [("skip", 9), ("warn", 10)])
def test_buffers_stay_where_they_are(policy, steps):
    class Counting(Regressor):
        def forward(self, x):
            self.row += 1
            self.swapped.data = self.swapped + 1
            return self.net(x)

    module = Counting()
    module.register_buffer("bank", torch.zeros(2, 4).share_memory_())
    module.register_buffer("swapped", torch.zeros(()))
    module.row, address = module.bank[0], module.bank.data_ptr()
    watched(module, data(10, bad=[2]), on_nonfinite=policy)
    assert (module.bank[0, 0].item(), module.swapped.item(), module.bank.data_ptr()) == (steps, steps, address)


@pytest.mark.parametrize("where", ["on_train_batch_start", "on_train_batch_end", "forward"])
@pytest.mark.parametrize("bad", [2, 5])
def test_a_module_added_in_mid_run_is_guarded(where, bad):
    class Growing(Regressor):
        def grow(self, here, batch_idx):
            if here == where and batch_idx == 2 and not hasattr(self, "norm"):
                self.norm = nn.BatchNorm1d(6, affine=False)

        def on_train_batch_start(self, batch, batch_idx):
            self.grow("on_train_batch_start", batch_idx)

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.grow("on_train_batch_end", batch_idx)

        def forward(self, x):
            self.grow("forward", self.global_step)
            return self.net(self.norm(x) if hasattr(self, "norm") else x)

    assert len(watched(module := Growing(), data(8, bad=[bad]), **SKIP).incidents) == 1
    assert find_nonfinite(module) == []
    assert module.norm.running_mean.any()


def test_buffers_written_around_the_step_are_guarded_also_from_a_checkpoint():
    class Around(Regressor):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return self.norm(batch[0]), batch[1]

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.by_module.lerp_(outputs["loss"], 0.1)

    class Writing(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, *_):
            module.by_callback.lerp_(outputs["loss"], 0.1)

    module, watch, saver = Around(), GradWatch(**SKIP), ModelCheckpoint("saved", every_n_train_steps=1, save_top_k=-1)
    module.norm = nn.BatchNorm1d(6, affine=False)
    for name in ("by_module", "by_callback"):
        module.register_buffer(name, torch.zeros(()))
    fit(module, data(8, bad=[4]), watch, Writing(), saver, enable_checkpointing=True)
    assert len(watch.incidents) == 1
    assert find_nonfinite(module) == []
    assert module.norm.num_batches_tracked == 7


def test_the_replay_sees_what_a_hook_wrote_before_the_step():
    class Annealed(Regressor):
        def on_train_batch_start(self, batch, batch_idx):
            self.temperature.data.fill_(3 - batch_idx)

        def forward(self, x):
            return self.net(x) / self.temperature

    module = Annealed()
    module.register_buffer("temperature", torch.ones(()))
    assert [incident.origin.op for incident in watched(module, data(5), **SKIP).incidents] == ["div"]


@pytest.mark.parametrize("kind", ["frozen", "idle", "trained", "large"])
@pytest.mark.parametrize(("start", "bad"), [(0, 0), (0, 4), (4, 4)])
def test_a_parameter_that_the_forward_writes_is_guarded(kind, start, bad):
    class Codebook(Regressor):
        def forward(self, x):
            if self.global_step >= start:
                self.codes.data.lerp_(x.mean(0).expand_as(self.codes), 0.01)
            return self.net(x - (self.codes if kind == "trained" else self.codes.detach())[0])

    module = Codebook()
    module.codes = nn.Parameter(torch.zeros(10**6 if kind == "large" else 1, 6), requires_grad=kind != "frozen")
    if start == bad and (kind == "large" or (kind == "trained" and start)):  # no copy is kept before a first write
        with pytest.raises(NonFiniteError, match="Skipping cannot repair this"):
            watched(module, data(8, bad=[bad]), **SKIP)
        return
    (incident,) = watched(module, data(8, bad=[bad]), **SKIP).incidents
    assert incident.origin.phase == "input"
    assert "Put back: 'codes'." in incident.message
    assert find_nonfinite(module) == []


class SharpnessAware(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(self(batch[0]), batch[1]))
        norm = torch.cat([p.grad.flatten() for p in self.parameters()]).norm()
        moves = [0.05 * p.grad / (norm + 1e-12) for p in self.parameters()]
        torch._foreach_add_([p.data for p in self.parameters()], moves)
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(self(batch[0]), batch[1]))
        torch._foreach_sub_([p.data for p in self.parameters()], moves)
        self.optimizers().step()
        self.optimizers().zero_grad()


@pytest.mark.parametrize("bad", [0, 4])
@pytest.mark.parametrize("is_copied", [True, False])
def test_gradients_that_are_used_before_any_optimizer_step(bad, is_copied, monkeypatch):
    for limit in () if is_copied else ("WRITTEN_PARAMETERS", "ON_TRIAL"):
        monkeypatch.setattr(f"lightning_gradwatch.runtime.snapshots.tensors.{limit}", 0)
    watch, states = GradWatch(**SKIP), States()
    fit(SharpnessAware(linear()), data(8, bad=[bad]), watch, states)
    assert [(incident.step, incident.origin.phase) for incident in watch.incidents] == [(bad, "input")]
    assert_identical(
        states.after[bad]["model"], states.after[bad - 1]["model"] if bad else Regressor(linear()).state_dict()
    )
    assert states.after[-1]["optimizers"][0][0]["step"] == 7


@pytest.mark.parametrize("bad", [0, 2])
def test_a_dropped_batch_of_two_optimizers_costs_neither_a_later_step(bad):
    trainer = fit(TwoOptimizers(), data(5, bad=[bad]), GradWatch(**SKIP))
    assert [int(next(iter(optimizer.state.values()))["step"]) for optimizer in trainer.optimizers] == [4, 4]


@pytest.mark.parametrize("first", [0, 1])
def test_max_skips_holds_under_manual_accumulation(first):
    with pytest.raises(NonFiniteError, match="max_skips=3"):
        watched(Manual(every=2), data(40, bad=range(2 + first, 40, 2)), max_skips=3, **SKIP)


class LooksAhead(torch.optim.SGD):
    def step(self, closure):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)
        return super().step(closure)


class StepsInTheBackward(Regressor):
    def on_train_start(self):
        for parameter in self.parameters():
            optimizer = torch.optim.SGD([parameter], 0.1)
            parameter.register_post_accumulate_grad_hook(lambda _, own=optimizer: (own.step(), own.zero_grad())[0])


class HasASecretOptimizer(Regressor):
    def training_step(self, batch, batch_idx):
        secret = torch.optim.SGD([self.net.bias], 0.1)
        self.net.bias.square().sum().backward()
        secret.step(), secret.zero_grad()
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("make", [partial(Regressor, optimizer=LooksAhead), StepsInTheBackward, HasASecretOptimizer])
def test_weights_that_did_move_are_never_called_clean(make, is_copied, monkeypatch):
    for limit in () if is_copied else ("WRITTEN_PARAMETERS", "ON_TRIAL"):
        monkeypatch.setattr(f"lightning_gradwatch.runtime.snapshots.tensors.{limit}", 0)
    module, states = make(linear()), States()
    with pytest.raises(NonFiniteError) as caught:
        fit(module, data(bad=[3]), GradWatch(), states)
    message, is_as_before = str(caught.value), torch.equal(module.net.bias, states.after[2]["model"]["net.bias"])
    assert "clean" not in message.partition("\n")[0]
    assert is_as_before == is_copied == ("Put back" in message)
    assert "moved" in message or "Non-finite weights" in message


def test_an_update_that_stands_is_not_undone_with_the_writes_around_it():
    class Clamped(TwoOptimizers):
        def training_step(self, batch, batch_idx):
            self.first.bias.data.mul_(0.9)
            super().training_step(batch, batch_idx)

    fit(Clamped(), data(4, bad_labels=[2]), GradWatch(**SKIP), states := States())
    assert not torch.equal(states.after[2]["model"]["first.bias"], states.after[1]["model"]["first.bias"])


def test_a_large_buffer_is_put_back_if_steps_write_to_it(monkeypatch):
    class Queue(Regressor):
        def forward(self, x):
            self.queue.data[self.global_step] = x[2]
            return self.net(x)

    monkeypatch.setattr("lightning_gradwatch.runtime.snapshots.tensors.ON_SUSPICION", 100)
    module = Queue()
    module.register_buffer("queue", torch.zeros(1000, 6))
    watched(module, data(6, bad=[0, 3]), **SKIP)
    assert module.queue[:6].any(1).tolist() == [False, True, True, False, True, True]


@pytest.mark.parametrize("bad_epoch", [0, 1])
@pytest.mark.parametrize("on_step", [False, True])
def test_a_key_that_only_a_skipped_step_logged_is_as_if_it_had_not_been(on_step, bad_epoch):
    class Rarely(Regressor):
        def training_step(self, batch, batch_idx):
            is_bad = (self.current_epoch, batch_idx) == (bad_epoch, 0)
            loss = super().training_step(batch, batch_idx) * (torch.nan if is_bad else 1)
            if batch_idx == 0:
                self.mean(loss.detach())
                self.log_dict({"loss": loss, "mean": self.mean}, on_step=on_step, on_epoch=True, prog_bar=True)
            return loss

    module, logger = Rarely(), Memory()
    module.mean = torchmetrics.MeanMetric(nan_strategy="ignore")
    trainer = fit(module, data(3), GradWatch(on_nonfinite="skip"), logger=logger, max_epochs=bad_epoch + 1)
    for shown in (trainer.callback_metrics, trainer.progress_bar_metrics):
        values = [float(value) for key, value in shown.items() if key.startswith(("loss", "mean"))]
        assert (bool(values), torch.tensor(values).isfinite().all()) == (bool(bad_epoch), True)
    assert [len(logger.series(key + "_epoch" * on_step)) for key in ("loss", "mean")] == [bad_epoch] * 2
