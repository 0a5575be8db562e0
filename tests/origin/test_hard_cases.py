"""Failures that raise first, hide, or begin outside the training step."""

import json
import linecache
import math
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn

from lightning_gradwatch import GradWatch, NonFiniteError, diagnose, reproduce, watch_loop
from tests.support.hard_cases import CASES
from tests.support.runs import Manual, Regressor, data, fit, scaler

pytestmark = pytest.mark.filterwarnings("ignore::lightning_gradwatch.GradWatchWarning", "error:GradWatch could not")
TRACED = [
    *("normal_rejects_observation", "matcher_cost_overflows", "box_assert_after_overflow", "gamma_after_transfer"),
    *("codebook_empty_cluster", "parameter_never_initialised", "forces_through_norm"),
    pytest.param("nothing_masked_in_bert", marks=pytest.mark.heavy),
]


def run(name, **options):
    case, watch = CASES[name](), GradWatch(**options)
    try:
        fit(case.module, case.loader, watch, **{"max_epochs": None} | case.trainer_kwargs)
    except (NonFiniteError, ValueError, AssertionError) as error:
        assert isinstance(error, NonFiniteError) == (case.kind != "crash")
    return case, watch


def incident_of(module, loader, trainer=None, **options):
    with pytest.raises(NonFiniteError) as caught:
        fit(module, loader, GradWatch(**options), **trainer or {})
    return caught.value.incident


def source_of(place):
    return linecache.getline(place.file, place.line).strip()


@pytest.mark.parametrize("name", TRACED)
def test_the_origin_is_the_labelled_one_and_reproduces(name):
    case, watch = run(name)
    (incident,) = watch.incidents
    origin = incident.origin
    assert (incident.step, incident.action, origin.phase, origin.layer) == (case.step, "raised", case.phase, case.layer)
    assert origin.op in (case.ops or {""})
    assert ("# culprit" in incident.message) == (case.phase not in ("input", "setup"))
    assert reproduce(incident.repro, CASES[name]().module) == origin


@pytest.mark.parametrize(
    ("name", "kind"),
    [("fast_path_in_eval", "nonfinite_in_validation"), ("clipped_kl_drains_scaler", "overflows_hide_nan")],
)
def test_what_halts_nothing_is_one_finding_with_the_line(name, kind):
    case, watch = run(name)
    (finding,) = [finding for finding in watch.findings if finding.kind == kind]
    assert source_of(finding).endswith("# culprit")
    assert any(f"Origin: {op} gave" in finding.message for op in case.ops)
    assert not watch.incidents
    assert finding in diagnose(watch.history)


def test_the_attribute_that_carried_it_is_named():
    _, watch = run("running_variance_of_one")
    (incident,) = watch.incidents
    assert "the attribute 'scale.variance' held NaN before the step began" in incident.message
    assert "one bad batch" not in incident.message
    assert reproduce(incident.repro, CASES["running_variance_of_one"]().module) == incident.origin


@pytest.mark.parametrize("in_place", [False, True])
def test_an_attribute_that_this_step_spoiled_is_not_called_an_earlier_ones(in_place):
    class Meter:
        def __init__(self):
            self.spread = torch.ones(())

    class Scaled(Regressor):
        def training_step(self, batch, batch_idx):
            spread = batch[1][: 1 if batch_idx == 3 else 8, 0].std()
            self.meter.spread = (self.meter.spread.lerp_ if in_place else self.meter.spread.lerp)(spread, 0.1)
            return super().training_step(batch, batch_idx) / self.meter.spread

    (module := Scaled()).meter = Meter()
    assert incident_of(module, data()).origin.op == "std"


def test_a_write_that_torch_cannot_see_is_not_blamed_on_the_next_operator():
    class Foreign(nn.Module):
        def forward(self, x):
            out = torch.empty_like(x)
            out.numpy()[:] = x.numpy() / (x.numpy() > -2)  # culprit
            return out

    origin = incident_of(Regressor(nn.Sequential(Foreign(), nn.Linear(6, 3))), data(8)).origin
    assert (origin.layer, origin.op) == ("net.0", "kernel")
    assert source_of(origin).endswith("# culprit")


def test_a_data_modules_hook_that_writes_in_place():
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            loader = data()
            loader.dataset[4][0][3] = 1.0
            return loader

        def on_before_batch_transfer(self, batch, dataloader_idx):
            x = batch[0]
            x -= x.mean(1, keepdim=True)
            x /= x.std(1, keepdim=True)  # culprit
            return batch

    origin = incident_of(Regressor(), Data()).origin
    assert (origin.phase, origin.op) == ("transfer", "div")
    assert source_of(origin).endswith("# culprit")


def test_a_nan_that_only_passes_through_a_hook_is_the_inputs():
    class Renaming(Regressor):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[1] * 2, batch[0][:, :3]

    origin = incident_of(Renaming(nn.Linear(3, 3)), data(bad_labels=[2])).origin
    assert (origin.phase, origin.reason[:17]) == ("input", "batch[1] held NaN")


def test_the_second_derivative_of_a_gradient_penalty():
    class Penalised(Regressor):
        def training_step(self, batch, batch_idx):
            x = (batch[0] * (batch_idx != 2)).requires_grad_()
            score = self.net(x).abs().pow(1.5).sum()  # culprit
            return torch.autograd.grad(score, x, create_graph=True)[0].square().mean()

    incident = incident_of(Penalised(nn.Linear(6, 3, bias=False)), data())
    assert "the second derivative of pow" in incident.message
    assert source_of(incident.origin).endswith("# culprit")


class TestValidation:
    @staticmethod
    def findings(step, *callbacks, **methods):
        module = type("Validated", (Regressor,), {"validation_step": step, **methods})()
        fit(module, data(3), watch := GradWatch(), *callbacks, validate_on=data(3), max_epochs=2)
        assert not watch.incidents
        return [finding for finding in watch.findings if finding.kind == "nonfinite_in_validation"]

    def test_a_logged_python_number(self):
        def step(module, batch, batch_idx):
            calls.append(module.trainer.sanity_checking)
            hits = (batch[1] > (9 if batch_idx == 1 else 0)).sum()
            module.log_dict({"fine": 1.0, "precision": (hits / hits).item()})  # culprit

        calls = []
        (finding,) = self.findings(step)
        assert "the logged 'precision' was NaN in batch 1" in finding.message
        assert source_of(finding).endswith("# culprit")
        assert calls.count(False) == 2 * 3 + 1

    def test_a_monitored_value_from_the_epochs_end(self):
        def end(module):
            module.log_dict({"score": math.nan, "absent_class": math.nan})

        stopping = EarlyStopping("score", check_finite=False)
        (finding,) = self.findings(lambda *_: None, stopping, on_validation_epoch_end=end)
        assert "the monitored 'score' was NaN" in finding.message

    def test_nan_in_returned_targets_and_in_the_sanity_check_is_normal(self):
        def step(module, batch, batch_idx):
            loss = torch.tensor(math.nan if module.trainer.sanity_checking else 1.0)
            return {"loss": loss, "targets": batch[1] / 0}

        assert self.findings(step) == []


def test_a_healthy_scaler_causes_no_replay():
    def loss(output, target):
        calls.append(None)
        return F.mse_loss(output, target)

    calls = []
    fit(Regressor(loss=loss), data(80), watch := GradWatch(), plugins=scaler(init_scale=2.0**22, growth_interval=4))
    assert watch.state_dict()["policy"]["counters"]["scaler_overflows"] > 12
    assert len(calls) == 80


class TestSentences:
    def test_many_bad_steps_are_not_one_bad_batch(self):
        message = incident_of(Regressor(), data(30, bad=range(8, 30)), on_nonfinite="skip").message
        assert "11 of the last 11 steps have failed" in message
        assert "one bad batch" not in message

    def test_weights_that_were_bad_from_the_start_are_not_clean(self):
        message = run("parameter_never_initialised")[1].incidents[0].message
        assert "clean" not in message
        assert "batch" not in message.partition("Origin")[2].partition("Saved")[0]

    def test_a_negative_rate_is_not_to_be_lowered(self):
        message = run("schedule_goes_negative")[1].incidents[0].message
        assert "The learning rate is negative" in message
        assert "lower the learning rate" not in message

    def test_an_optimizer_that_divides_a_zero_gradient_by_zero(self):
        net = nn.Sequential(nn.Linear(6, 3), nn.Hardtanh(5, 6))
        incident = incident_of(Regressor(net, partial(torch.optim.Adam, eps=0)), data())
        assert (incident.origin.op, "an epsilon above 0" in incident.message) == ("adam", True)
        assert "learning rate" not in incident.message

    @pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
    def test_one_that_cannot_do_so_is_not_blamed_for_a_write_through_data(self, optimizer):
        class Constrained(Regressor):
            def on_train_epoch_end(self):
                weight = self.net[0].weight.data
                weight[0] = 0
                weight /= weight.norm(dim=1, keepdim=True)

        incident = incident_of(Constrained(optimizer=optimizer), data())
        assert incident.origin is None
        assert "no optimizer step explains it" in incident.message

    def test_the_optimizer_is_not_blamed_above_a_list_of_bad_gradients(self):
        class Late(torch.optim.SGD):
            def step(self, closure):
                super().step(closure)
                self.steps = getattr(self, "steps", 0) + 1
                self.param_groups[0]["params"][0].data.div_(self.steps != 3)

        incident = incident_of(Regressor(optimizer=Late), data())
        assert (incident.step, incident.origin.phase) == (3, "optimizer")
        assert "Bad gradients" not in incident.message

    def test_a_climb_starts_from_a_norm_that_a_step_had(self):
        sizes = iter([1, 100, 1e4, 1e6, math.nan])
        module = Regressor(nn.Linear(6, 1), loss=lambda *_: module.net.bias.sum() * next(sizes, math.nan))
        assert "climbing, from 1 to 1e+06" in incident_of(module, data()).message


def test_a_buffer_that_the_first_forward_fills_is_reproduced_and_left_empty():
    class Caching(Regressor):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", None, persistent=False)

        def training_step(self, batch, batch_idx):
            self.cache = torch.arange(6.0).cos() if self.cache is None else self.cache
            return super().training_step((batch[0] * self.cache, batch[1]), batch_idx)

    incident = incident_of(Caching(), data(bad=[2]))
    assert reproduce(incident.repro, fresh := Caching()) == incident.origin
    assert fresh.cache is None


@pytest.mark.parametrize("precision", ["bf16-true", "64-true", "bf16-mixed"])
def test_a_step_under_fabric_is_reproduced_in_its_precision(precision):
    def loss(module, batch):
        return (module(batch[0]) - batch[1]).sqrt().mean()

    fabric = L.Fabric(accelerator="cpu", precision=precision)
    module, optimizer = fabric.setup(net := nn.Linear(6, 3), torch.optim.SGD(net.parameters()))
    with watch_loop(module, optimizer, on_nonfinite="skip") as watch:
        fabric.backward(watch.call(loss, module, next(iter(data()))))
        optimizer.step()
    (incident,) = watch.incidents
    assert reproduce(incident.repro, fabric.setup(nn.Linear(6, 3)), loss) == incident.origin
    with pytest.warns(UserWarning, match="that `fabric.setup` gives"), suppress(RuntimeError):
        reproduce(incident.repro, nn.Linear(6, 3), loss)


class TestReproduce:
    class Asking(Regressor):
        def training_step(self, batch, batch_idx):
            rate, trainer = self.optimizers().param_groups[0]["lr"], self.trainer
            known = rate, self.lr_schedulers().get_last_lr(), trainer.max_epochs, trainer.estimated_stepping_batches
            return super().training_step(batch, batch_idx) / (known != (0.125, [0.125], 2, 12) or not trainer.training)

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 12 / self.trainer.estimated_stepping_batches)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def test_a_step_that_reads_its_trainer_optimizer_and_schedule(self):
        incident = incident_of(self.Asking(), data(), {"max_epochs": 2})
        assert (incident.step, incident.origin.op) == (3, "div")
        assert reproduce(incident.repro, self.Asking()) == incident.origin

    def test_any_damage_is_a_value_error(self):
        whole = incident_of(Manual(), data(bad=[1])).repro
        setting, (stored,) = json.loads((whole / "repro.json").read_text()), torch.load(whole / "batches.pt")
        damages = [("repro.json", {k: v for k, v in setting.items() if k != key}) for key in ("weights", "epoch")]
        damages += [("repro.json", setting | {key: "?"}) for key in setting if key != "precision"] + [
            ("repro.json", [])
        ]
        damages += [("batches.pt", [{k: v for k, v in stored.items() if k != key}]) for key in ("random", "arguments")]
        damages += [(name, value) for name in ("batches.pt", "weights.pt") for value in ([], 3, {"a": 1}, None)]
        for number, (name, value) in enumerate(damages):
            folder = Path(shutil.copytree(whole, str(number)))
            if name.endswith(".json"):
                (folder / name).write_text(json.dumps(value))
            else:
                (folder / name).unlink() if value is None else torch.save(value, folder / name)
            with pytest.raises(ValueError, match=r"damaged|not the one that was saved"):
                reproduce(folder, Manual())
