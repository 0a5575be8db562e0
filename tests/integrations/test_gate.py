"""`assert_trains`, on the broken set-ups that a few steps can show and on their twins."""

import copy
import inspect
import os

import pytest
import torch.nn.functional as F
from torch import nn, optim

from lightning_gradwatch import assert_trains
from tests.support import cases, not_learning, silent_cases
from tests.support.mistakes import Stepper, classifier, classify, labelled
from tests.support.runs import Regressor, TwoOptimizers, assert_identical, data, random_state

SILENT = {
    "softmax_before_cross_entropy": "squashed twice",
    "loss_broadcasts": "A loss that broadcasts",
    "attention_across_batch": "Samples mixed",
    "future_visible": "Labels that leak",
    "zero_grad_missing": "not cleared",
    "step_missing": "are not updated",
    "layers_in_plain_list": "does not hold",
    "left_in_eval_mode": "The wrong mode",
    "sorted_by_class": "sorted by class",
    "workers_repeat_batches": "Batches that repeat",
}
PUBLIC = {"relu_on_logits": "remove the ReLU", "ctc_on_raw_scores": "log_softmax"}
LOADER = cases.batches(*labelled())


def fault_of(module, data=LOADER, **options):
    with pytest.raises(AssertionError) as error:
        assert_trains(module, data, **options)
    return str(error.value)


@pytest.mark.parametrize("name", SILENT | PUBLIC)
def test_a_broken_set_up_fails_and_its_twin_passes(name):
    make = (silent_cases.CASES | not_learning.CASES)[name]
    broken, twin = make(False), make(True)
    assert (SILENT | PUBLIC)[name] in fault_of(broken.module, broken.loader)
    assert_trains(twin.module, twin.loader)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["checkpointing_blocks_lora", "adapter_loaded_frozen", "eos_masked_as_padding"])
def test_a_broken_fine_tune_fails_and_its_twin_passes(name):
    broken, twin = (not_learning.CASES[name](fixed) for fixed in (False, True))
    frozen = "^(?!.*lora_)" if "eos" not in name else ()
    fault_of(broken.module, broken.loader, frozen=frozen)
    assert_trains(twin.module, twin.loader, frozen=frozen)


@pytest.mark.parametrize(
    "name", [n for n, make in silent_cases.CASES.items() if not inspect.signature(make).parameters]
)
def test_a_healthy_look_alike_passes(name):
    case = silent_cases.CASES[name]()
    frozen = [name for name, parameter in case.module.named_parameters() if not parameter.requires_grad]
    assert_trains(case.module, case.loader, frozen=frozen)


def test_each_parameter_is_judged_and_every_fault_is_named():
    def step(m, x, y):
        return F.cross_entropy(m.head(m.fixed(m.left_out(x) + m.cut(x).detach())), y)

    parts = {name: nn.Linear(6, 6) for name in ("fixed", "cut", "spare", "left_out")} | {"head": nn.Linear(6, 4)}
    module = Stepper(step, lambda m: optim.AdamW([p for n, p in m.named_parameters() if "left_out" not in n]), **parts)
    module.fixed.requires_grad_(False)
    message = fault_of(module)
    assert "- These are frozen: 'fixed.weight' and 'fixed.bias'." in message
    assert "- The layers of these are never called: 'spare.weight' and 'spare.bias'." in message
    assert "- These get no gradient from the loss: 'cut.weight' and 'cut.bias'." in message
    assert "- These get gradients, and are not updated: 'left_out.weight' and 'left_out.bias'." in message
    assert "cut by detach" in message
    assert "head" not in message
    assert_trains(module, LOADER, frozen=["fixed", "^(cut|spare)", "left_out"])
    assert "frozen:" not in fault_of(module, frozen="fixed")


def test_an_incident_fails_and_a_finding_can_be_ignored():
    case = cases.CASES["sqrt_zero_distance"]()
    assert "Origin: " in fault_of(Stepper(lambda m, x, y: (-m.net(x).abs()).log().mean(), net=classifier()))
    squashed = Stepper(lambda m, x, y: F.cross_entropy(m.net(x).softmax(1), y), net=classifier())
    assert_trains(squashed, LOADER, ignore="squashed_twice")
    assert "no batch" in fault_of(case.module, [])


def zero_start():
    net = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.LazyLinear(8), nn.Tanh(), nn.Linear(8, 4))
    nn.init.zeros_(net[-1].weight)
    return Stepper(classify, lambda m: optim.SGD(m.parameters(), 0.1), net=net)


X, Y = labelled(16)


@pytest.mark.parametrize(
    "given", [LOADER, (X, Y), [X, Y], [(X, Y), (-X, Y)]], ids=["loader", "tuple", "list", "batches"]
)
def test_data_come_in_any_form_and_nothing_is_left_behind(given):
    module = Stepper(classify, net=classifier())
    before = copy.deepcopy(module.state_dict()), random_state()
    assert_trains(module, given)
    assert_identical((module.state_dict(), random_state()), before)
    assert os.listdir() == []
    assert_trains(zero_start(), given)


def test_two_optimizers_pass_and_a_plain_module_is_refused():
    assert_trains(TwoOptimizers(second_every=3, toggle=True), data())
    with pytest.raises(TypeError, match="must be a LightningModule, but got a Linear"):
        assert_trains(nn.Linear(1, 1), LOADER)


def test_a_list_of_tensors_that_are_alike_is_what_the_step_takes_it_for():
    class Autoencoder(Regressor):
        def training_step(self, batch, batch_idx):
            return F.mse_loss(self(batch), batch)

    assert_trains(Regressor(nn.Linear(6, 6)), [X, X.flip(1)])
    assert_trains(Autoencoder(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 6))), [X, -X])
    assert "These are frozen" in fault_of(
        Regressor(nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 6))), [X, -X]
    )


def test_a_step_that_fails_on_such_a_batch_raises_its_own_error():
    with pytest.raises(AttributeError, match="mse_los"):
        assert_trains(Regressor(nn.Linear(6, 6), loss=lambda *both: F.mse_los(*both)), [X, -X])
