"""What a resume changed, beside resumes that changed nothing."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn, optim

from lightning_gradwatch import GradWatch, diagnose
from tests.support.cases import batches, digits, mlp
from tests.support.dynamics import shuffled
from tests.support.mistakes import Stepper, classify, kinds
from tests.support.runs import ROOT, fit

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
X, Y = digits()


def scheduled(make, interval="step"):
    def configure(module):
        optimizer = optim.Adam(module.parameters(), 1e-2)
        return [optimizer], [{"scheduler": make(optimizer, module.trainer), "interval": interval}]

    return configure


def linear(optimizer, trainer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (trainer.max_steps + 1))


def train(steps, *callbacks, path=None, optimizer=None, loader=None, **settings):
    module = Stepper(classify, optimizer or (lambda m: optim.Adam(m.parameters(), 1e-2)), net=mlp(64, 32, 32, 10))
    watch = GradWatch(dirpath="run")
    settings |= {"ckpt_path": path, "max_epochs": -1, "max_steps": steps}
    trainer = fit(module, loader or shuffled(X, Y), watch, *callbacks, **settings)
    trainer.save_checkpoint("last.ckpt")
    assert diagnose(watch.history) == watch.findings
    return watch.findings


def edited(change):
    checkpoint = torch.load("last.ckpt", weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, "last.ckpt")


def at_the_start(function):
    class Hook(L.Callback):
        def on_train_start(self, trainer, module):
            function(trainer.optimizers[0], module)

    return Hook()


def swap_moments(optimizer, module):
    a, b = (optimizer.state[layer.bias] for layer in module.net[:3:2])
    a["exp_avg_sq"], b["exp_avg_sq"] = b["exp_avg_sq"], a["exp_avg_sq"]


CHANGES = {
    "Adam has lost its moments": lambda optimizer, module: optimizer.state.clear(),
    "rate was 0.01, and is now 0.003.": lambda optimizer, module: optimizer.param_groups[0].update(lr=3e-3),
    "The step count of Adam was 150, and is now 0.": lambda o, module: [s["step"].zero_() for s in o.state.values()],
    "are not the ones that those parameters had": swap_moments,
    "in 'net.0', from step 150. Layers that were being trained": lambda o, module: module.net[0].requires_grad_(False),
    "The weights are not the ones that were saved. The loss jumped": lambda o, m: m.net[4].reset_parameters(),
}


@pytest.mark.parametrize("words", CHANGES)
def test_one_finding_says_what_differs(words):
    assert train(150) == []
    (finding,) = train(160, at_the_start(CHANGES[words]), path="last.ckpt")
    assert (finding.kind, finding.step) == ("resume_changed", 150)
    assert words in finding.message


def test_a_checkpoint_without_its_optimizer_and_schedule_is_told_of_both():
    schedule = scheduled(lambda optimizer, _: optim.lr_scheduler.ExponentialLR(optimizer, 0.99))
    train(150, optimizer=schedule)
    edited(lambda checkpoint: checkpoint.update(optimizer_states=[], lr_schedulers=[]))
    (finding,) = train(152, path="last.ckpt", optimizer=schedule)
    for words in ("lost its moments", "was 0.00221, and is now 0.01", "at its step 150, and is now at 0"):
        assert words in finding.message


def test_a_schedule_that_follows_the_length_of_the_run_jumps_when_that_grows():
    train(150, optimizer=scheduled(linear))
    (finding,) = train(300, path="last.ckpt", optimizer=scheduled(linear))
    assert "The run has a new length" in finding.message


def test_other_labels_make_the_loss_jump_and_each_resume_is_judged_anew():
    train(150)
    (finding,) = train(300, path="last.ckpt", loader=shuffled(X, (Y + 1) % 10))
    assert "The loss jumped at the resume" in finding.message
    assert "Try: check that the data are the same" in finding.message
    slower = at_the_start(lambda optimizer, module: optimizer.param_groups[0].update(lr=1e-3))
    (finding,) = train(310, slower, path="last.ckpt", loader=shuffled(X, (Y + 1) % 10))
    assert (finding.step, "jumped" in finding.message) == (300, False)


def plateau(module):
    optimizer = optim.SGD(module.parameters(), 0.1, momentum=0.9)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "gradwatch/skipped_steps"}


def by_hand(trainer, module):
    trainer.optimizers[0].param_groups[0]["lr"] = 1e-2 * 0.3**trainer.current_epoch
    module.net[0].requires_grad_(trainer.current_epoch >= 2)


HARD_FIRST = batches(X + torch.linspace(1, 0, len(X))[:, None] * torch.randn(X.shape), Y, size=32)
ORDINARY = {
    "constant": {},
    "by step": {"optimizer": scheduled(lambda optimizer, _: optim.lr_scheduler.StepLR(optimizer, 56, 0.1))},
    "by epoch": {"optimizer": scheduled(lambda optimizer, _: optim.lr_scheduler.StepLR(optimizer, 1, 0.3), "epoch")},
    "planned": {"optimizer": scheduled(linear)},
    "on a plateau": {"optimizer": plateau},
    "hard samples first": {"loader": HARD_FIRST},
    "bfloat16": {"precision": "bf16-true"},
}


@pytest.mark.parametrize("name", [*ORDINARY, "by hand"])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 56}, {"every_n_train_steps": 75}, {"every_n_epochs": 1}])
def test_an_ordinary_resume_from_any_checkpoint_gets_no_finding(name, when, tmp_path):
    hooks, settings = [LambdaCallback(on_train_epoch_start=by_hand)] * (name == "by hand"), ORDINARY.get(name, {})
    train(175, *hooks, ModelCheckpoint("all", "{step}", save_top_k=-1, **when), enable_checkpointing=True, **settings)
    path = sorted(tmp_path.glob("all/step=1*"))[0]
    assert "resume_changed" not in kinds(train(175, *hooks, path=path, **settings))


def test_a_second_fit_and_a_checkpoint_of_an_earlier_release_are_no_changed_resume():
    module, watch = Stepper(classify, net=nn.Linear(64, 10)), GradWatch()
    trainer = fit(module, shuffled(X, Y), watch)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, shuffled(X, Y))
    assert watch.findings == []
    train(150)
    older = torch.load(ROOT / "tests/samples/callback-state-2.pt") | {"history": None}
    edited(lambda checkpoint: checkpoint.update(optimizer_states=[], callbacks={"GradWatch": older}))
    assert train(160, path="last.ckpt") == []
