from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_gradwatch import GradWatch, GradWatchWarning, NonFiniteError, watch_loop
from tests.integrations.loop.test_steps import train
from tests.support.reference import Reference
from tests.support.runs import Manual, Regressor, assert_identical, data, fit, needs_torchscript, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.*inside (a )?compiled")


class Middle(nn.Sequential):
    def forward(self, x):
        return self[2](self[1](self[0](x)))


class Broken(Middle):
    def forward(self, x):
        x = self[0](x)
        torch._dynamo.graph_break()
        return self[2](self[1](x))


def net(middle=Middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), middle(nn.LayerNorm(8), nn.GELU(), nn.Linear(8, 8)), nn.Linear(8, 3))


def whole(backend, cls=Regressor):
    return torch.compile(cls(net()), backend=backend, fullgraph=cls is Regressor)


def whole_and_manual(backend):
    return whole(backend, Manual)


def part(backend):
    module = Regressor(net())
    module.net[1] = torch.compile(module.net[1], backend=backend, fullgraph=True)
    return module


def part_in_place(backend):
    module = Regressor(net())
    module.net[1].compile(backend=backend, fullgraph=True)
    return module


def method(backend):
    module = Regressor(net())
    module.net[1].forward = torch.compile(module.net[1].forward, backend=backend, fullgraph=True)
    return module


def free_function_with_a_break(backend):
    return free_function(backend, Broken)


def free_function(backend, middle=Middle):
    call = torch.compile(lambda layers, x: layers[2](layers[1](layers[0](x))), backend=backend)

    class Hidden(Regressor):
        def forward(self, x):
            return call(self.net, x)

    return Hidden(net(middle))


def free_function_over_a_replaced_forward(backend):
    """As Accelerate leaves a module. Newer versions of torch then guard a graph on its table of hooks."""
    module = free_function(backend)
    for layer in (module.net[0], module.net[1]):
        layer.forward = layer.forward
    return module


def outcome(make, backend, *callbacks, **settings):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    return state_of(fit(make(counter), data(12), *callbacks, **settings)), counter.frame_count


@pytest.mark.parametrize(
    "make",
    [
        whole,
        whole_and_manual,
        part,
        part_in_place,
        method,
        free_function,
        free_function_with_a_break,
        free_function_over_a_replaced_forward,
    ],
)
def test_the_same_results_from_the_same_graphs(make):
    watch = GradWatch(every_n_steps=2)
    (state, graphs), (plain_state, plain_graphs) = outcome(make, "aot_eager", watch), outcome(make, "aot_eager")
    assert_identical(state, plain_state)
    assert 0 < graphs <= plain_graphs
    fit(Regressor(net()), data(12), reference := Reference())
    for source in ("grad", "weight"):
        reference.seen[source] = {step: reference.seen[source][step] for step in (0, *range(1, 12, 2))}
    reference.check(watch.history, ["grad", "weight"], measures=["l2", "inf"], rel=1e-4)


@pytest.mark.heavy
def test_with_inductor_in_bf16():
    settings = {"precision": "bf16-mixed"}
    assert_identical(
        outcome(part, "inductor", GradWatch(every_n_steps=2), **settings), outcome(part, "inductor", **settings)
    )


@pytest.mark.parametrize("make", [part, part_in_place, method])
def test_what_hooks_cannot_see_is_named_once(make):
    watch = GradWatch(every_n_steps=2)
    with pytest.warns(GradWatchWarning, match=r"inside compiled code.*: 'net\.1'\.") as warned:
        outcome(make, "eager", watch)
    assert sum(w.category is GradWatchWarning for w in warned) == 1
    assert watch.history["act_grad_l2"].layers == ["net.0", "net.2"]
    assert watch.history["grad_l2"].layers == ["net.0", "net.1.0", "net.1.2", "net.2"]


def test_what_a_compiled_function_hides_is_named_too():
    with pytest.warns(GradWatchWarning, match=r"inside a compiled function \('net\.0', 'net\.1\.0'"):
        outcome(free_function, "eager", GradWatch())


def test_a_compiled_block_is_measured_from_outside():
    outcome(part, "eager", watch := GradWatch(blocks=r"net\.1$"))
    assert watch.history["act_l2"].layers == ["net.0", "net.1", "net.2"]


@needs_torchscript
def test_a_scripted_part_is_named_too():
    module = Regressor(net())
    module.net[1] = torch.jit.script(module.net[1])
    with (
        pytest.warns(GradWatchWarning, match=r"scripted code.*'net\.1'"),
        pytest.raises(NonFiniteError, match="held NaN"),
    ):
        fit(module, data(bad=[1]), GradWatch())


@pytest.mark.parametrize("make", [whole, part])
def test_a_failing_step_is_replayed_eagerly(make):
    torch.compiler.reset()
    module, loader = make(counter := CompileCounterWithBackend("aot_eager")), data()
    loader.dataset[2][0].mul_(1e30)
    with pytest.raises(NonFiniteError) as caught:
        fit(module, loader, GradWatch())
    assert (caught.value.incident.origin.op, caught.value.incident.origin.layer) == ("layer_norm", "net.1.0")
    assert counter.frame_count == 1


@pytest.mark.parametrize("shown", ["compiled", "original"])
def test_a_plain_loop_with_a_compiled_model_and_optimizer(shown):
    def run(watching):
        torch.compiler.reset()
        model, counter = net(), CompileCounterWithBackend("aot_eager")
        compiled, optimizer = torch.compile(model, backend=counter), torch.optim.Adam(model.parameters())
        step = torch.compile(lambda: optimizer.step(), backend=counter)
        stepper = type("Stepper", (), {"zero_grad": staticmethod(optimizer.zero_grad), "step": staticmethod(step)})
        if not watching:
            train(compiled, stepper, data())
        else:
            with watch_loop(compiled if shown == "compiled" else model, optimizer, every_n_steps=2) as watch:
                train(compiled, stepper, data())
            assert watch.history["grad_l2"].layers == ["0", "1.0", "1.2", "2"]
        return model.state_dict(), counter.frame_count

    assert_identical(run(True), run(False))


def test_a_plain_loop_whose_compiled_function_calls_a_replaced_forward():
    def run(watching):
        torch.compiler.reset()
        model, counter = net(), CompileCounterWithBackend("aot_eager")
        model.forward, optimizer = model.forward, torch.optim.Adam(model.parameters())
        with watch_loop(model, optimizer, every_n_steps=2) if watching else nullcontext():
            compute_loss = torch.compile(lambda x, y: (model(x) - y).square().mean(), backend=counter)
            for batch in data(12):
                optimizer.zero_grad()
                compute_loss(*batch).backward()
                optimizer.step()
        return model.state_dict(), counter.frame_count

    assert_identical(run(True), run(False))


def test_a_replaced_forward_beside_compiled_code_is_still_measured():
    def make(backend):
        module = part(backend)
        module.net[2].forward = module.net[2].forward
        return module

    outcome(make, "eager", watch := GradWatch(every_n_steps=4))
    assert watch.history["act_l2"].present.tolist() == [[True, True]] * 4


def test_the_extra_pass_measures_a_replaced_forward_that_is_traced():
    outcome(free_function_over_a_replaced_forward, "eager", watch := GradWatch(every_n_steps=4, extra_pass=True))
    assert watch.history["act_l2"].present[1:].tolist() == [[True] * 5] * 3


def test_a_layer_that_rests_while_something_else_compiles_is_measured_later():
    class Branching(Regressor):
        def training_step(self, batch, batch_idx):
            return self.loss(double(self(batch[0])) + (self.late(batch[0]) if batch_idx else 0), batch[1])

    double, module = torch.compile(lambda x: x * 2, backend="eager"), Branching(nn.Linear(6, 3))
    module.late = nn.Linear(6, 3)
    module.late.forward = module.late.forward  # as accelerate's hooks and adapters replace it
    fit(module, data(4), watch := GradWatch(every_n_steps=1))
    outputs = watch.history["act_l2"]
    assert (outputs.layers, outputs.present[:, 1].tolist()) == (["net", "late"], [False, True, True, True])
