"""A tensor that cannot be read costs that tensor alone, and one warning."""

import math
import warnings
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from lightning_gradwatch import GradWatch, GradWatchWarning, Rollback, find_nonfinite
from tests.support.ranks import run_on_loopback
from tests.support.runs import ROOT, Memory, Regressor, assert_identical, data, fit, state_of, watched


class Codes(torch.Tensor):
    """As torchao's 8-bit state: it reports a float dtype, and has next to no operators."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.codes = (values * 100).to(torch.int8)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return cls(args[0].codes / 100)
        raise NotImplementedError(func)


class EightBit(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].setdefault("moment", Codes(torch.zeros_like(parameter))).codes += 1
        return loss


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def with_frozen(weight, **attributes):
    module = Regressor(net(), lambda parameters: torch.optim.Adam([p for p in parameters if p.requires_grad]))
    module.frozen = nn.Module()
    module.frozen.weight = nn.Parameter(weight, requires_grad=False)
    vars(module.frozen).update(attributes)
    return module


def packed():
    return with_frozen(torch.tensor([0x7FC1, 0x7F80, 3], dtype=torch.int16).view(torch.bfloat16), quant_state=object())


def freed():
    module = with_frozen(torch.ones(4000)[1000:])
    module.on_train_start = lambda: module.frozen.weight.untyped_storage().resize_(0)
    return module


def opaque_buffer():
    module = Regressor(net())
    module.register_buffer("table", Codes(torch.ones(4)))
    return module


CASES = {
    "'frozen.weight', because of packed quantization codes": packed,
    "'frozen.weight', because the storage has been freed": freed,
    "'frozen.weight', because the class Codes keeps": lambda: with_frozen(Codes(torch.ones(4))),
    "'table', because the class Codes keeps": opaque_buffer,
    "'net.0.weight: moment', ": lambda: Regressor(net(), EightBit),
}


@pytest.mark.parametrize("rollback", [False, True])
@pytest.mark.parametrize("words", CASES)
def test_the_other_layers_and_the_guard_go_on(words, rollback, either_backend):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        watch = watched(CASES[words](), data(bad=[3]), on_nonfinite="skip", rollback=rollback, histograms=True)
    said, told = (str(warning.message) for warning in caught if warning.category is GradWatchWarning)
    assert f"GradWatch cannot read {words}" in said
    (incident,) = watch.incidents
    assert (incident.message, incident.step, incident.origin.phase) == (told, 3, "input")
    weights = watch.history["weight_l2"]
    assert (weights.layers, weights.present.all()) == (["net.0", "net.2"], True)
    assert weights.values[0, 0] == pytest.approx(torch.cat([p.flatten() for p in net()[0].parameters()]).norm().item())
    assert watch.history["weight_update_ratio"].present[0].any()


def test_packed_codes_are_not_taken_for_nan():
    assert find_nonfinite(packed()) == find_nonfinite(opaque_buffer()) == []


@pytest.mark.filterwarnings("ignore:GradWatch cannot read", "ignore:Non-finite")
def test_a_rollback_puts_back_state_that_it_cannot_read():
    module = Regressor(net(), EightBit)
    watch = GradWatch(on_nonfinite="skip", max_skips=0, rollback=Rollback(2))
    trainer = fit(module, data(6, bad=[5]), watch)
    assert "to the start of step 2" in watch.incidents[0].message
    assert {state["moment"].codes.unique().item() for state in trainer.optimizers[0].state.values()} == {2}


class Counted(torch.Tensor):
    """Counts every call that reaches it."""

    calls = Counter()  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls[getattr(func, "__qualname__", "") + getattr(getattr(func, "__self__", None), "__name__", "")] += 1
        return super().__torch_function__(func, types, args, kwargs)

    def __getattribute__(self, name):
        if name in ("to", "detach", "clone", "float", "contiguous", "numel", "sum", "register_hook"):
            Counted.calls[name] += 1
        return super().__getattribute__(name)


@pytest.mark.parametrize("hooks", [False, True])
def test_no_method_of_a_subclass_runs_on_a_healthy_step(hooks, either_backend):
    def run(*callbacks):
        module = Regressor(net().insert(1, nn.ReLU()), loss=nn.functional.cross_entropy)
        if hooks:
            module.on_after_batch_transfer, module.on_train_batch_start = lambda batch, _: batch, lambda *_: None
        batches = [tree_map_only(torch.Tensor, lambda t: t.as_subclass(Counted), (x, y.argmax(1))) for x, y in data(3)]
        Counted.calls.clear()
        return state_of(fit(module, iter(batches), *callbacks)), Counted.calls.copy()

    (state, calls), (plain_state, plain_calls) = run(watch := GradWatch(every_n_steps=1)), run()
    assert calls == plain_calls
    assert_identical(state, plain_state)
    assert watch.history["act_l2"].present.all() and watch.history["act_grad_l2"].present.all()


@pytest.mark.filterwarnings("ignore:Non-finite")
def test_a_replay_gets_the_subclass_with_its_attributes():
    class Labelled(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * (batch[0].gain * torch.ones(())).log()

    batches = [(x.as_subclass(Counted), y) for x, y in data(2)]
    batches[0][0].gain, batches[1][0].gain = 2.0, -1.0
    (incident,) = watched(Labelled(net()), iter(batches), on_nonfinite="skip").incidents
    assert incident.origin.op == "log"


@pytest.mark.parametrize("settings", [{"fast_dev_run": True}, {"max_steps": 2}])
def test_tensors_can_be_swapped_when_the_model_is_moved(settings):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        fit(module := Regressor(), data(), watch := GradWatch(), **settings)
        assert math.isfinite(module.double()(torch.ones(2, 6).double()).sum().item()) and not watch.incidents
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs CUDA there")
def test_fsdp2_on_one_rank_with_a_frozen_root(tmp_path):
    run_on_loopback(tmp_path, ROOT / "tests/measure/frozen_root.py")


def test_a_trainer_that_logs_no_steps_still_has_a_history():
    fit(Regressor(), data(51), watch := GradWatch(diagnose=False), logger=(logger := Memory()), log_every_n_steps=0)
    assert (watch.history["grad_l2"].steps.tolist(), logger.calls) == ([0, 49], [])
