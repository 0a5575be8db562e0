"""Activations inside compiled code, which come from one more pass."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from lightning_gradwatch import GradWatch, GradWatchWarning
from tests.integrations.test_compile import (
    Middle,
    free_function,
    method,
    net,
    outcome,
    part,
    part_in_place,
    whole,
    whole_and_manual,
)
from tests.support.reference import Reference
from tests.support.runs import (
    Regressor,
    assert_identical,
    assert_no_hooks,
    data,
    fit,
    random_state,
    scaler,
    small_net,
    state_of,
)

HOOKED = ["act", "act_grad"]


def watch_all(**options):
    return GradWatch(every_n_steps=1, extra_pass=True, **options)


@pytest.mark.parametrize("make", [whole, whole_and_manual, part, part_in_place, method, free_function])
def test_true_activations_from_the_same_graphs_and_with_the_same_results(make):
    (state, graphs), (plain_state, plain_graphs) = outcome(make, "eager", watch := watch_all()), outcome(make, "eager")
    assert_identical(state, plain_state)
    assert 0 < graphs <= plain_graphs
    fit(Regressor(net()), data(12), reference := Reference())
    if make is free_function:  # nothing shows that a function is compiled until it has run
        for source in HOOKED:
            del reference.seen[source][0]
    reference.check(watch.history, HOOKED)
    hidden = {kind for kind, reason in watch.history.unchecked.items() if "compiled" in reason}
    assert hidden <= {"inputs_constant", "inputs_not_scaled"}


def stateful(backend):
    """It has running statistics and dropout, and changes its batch and an attribute."""

    class Counting(Regressor):
        calls = 0

        def training_step(self, batch, batch_idx):
            self.calls += 1
            batch[0].mul_(1 + 1 / self.calls)
            return super().training_step(batch, batch_idx)

    return Counting(torch.compile(small_net(), backend=backend, fullgraph=True))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_no_trace_in_state_or_random_numbers(backend, precision):
    def run(*callbacks):
        return outcome(stateful, backend, *callbacks, precision=precision, accumulate_grad_batches=2), random_state()

    assert_identical(run(watch := watch_all()), run())
    assert watch.history["act_grad_l2"].present.all()


def test_float16_gradients_are_taken_under_the_loss_scale():
    def small(make):
        def build(backend):
            module = make(backend)
            module.loss = lambda output, target: nn.functional.mse_loss(output, target) * 1e-7
            return module

        return build

    outcome(small(part), "eager", watch := watch_all(), plugins=scaler(init_scale=2.0**24))
    fit(
        small(lambda _: Regressor(net()))(None),
        data(12),
        reference := Reference(scale=2.0**24),
        plugins=scaler(init_scale=2.0**24),
    )
    reference.check(watch.history, HOOKED, measures=["l2"])


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_count_once(reentrant):
    class Checkpointed(Middle):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    def make(backend):
        module = Regressor(net(Checkpointed))
        module.net[2].compile(backend=backend)
        return module

    assert_identical(outcome(make, "eager", watch := watch_all()), outcome(make, "eager"))
    fit(Regressor(net()), data(12), reference := Reference())
    reference.check(watch.history, HOOKED)


def test_a_lazy_module_draws_its_weights_in_the_real_step():
    def make(backend):
        torch.manual_seed(0)
        return Regressor(nn.Sequential(nn.LazyLinear(6), nn.Dropout(), torch.compile(small_net(), backend=backend)))

    assert_identical(outcome(make, "eager", watch := watch_all()), outcome(make, "eager"))
    assert watch.history["act_l2"].present[1:].all()


def test_out_of_memory_warns_once_and_ends_the_passes():
    tries = []

    class Hungry(Middle):
        def forward(self, x):
            if not torch.compiler.is_compiling():
                tries.append(self[0](x))
                torch.empty(2**60, dtype=torch.uint8)
            return super().forward(x)

    def make(backend):
        module = Regressor(net(Hungry))
        module.net[1] = torch.compile(module.net[1], backend=backend)
        return module

    with pytest.warns(GradWatchWarning, match="ran out of memory") as warned:
        result = outcome(make, "eager", watch := watch_all())
    assert_identical(result, outcome(make, "eager"))
    assert len(tries) == sum(w.category is GradWatchWarning for w in warned) == 1
    assert watch.history["act_l2"].layers == ["net.0", "net.2"]
    assert watch.history["act_l2"].present.all(axis=1).tolist() == [True] * 12
    assert "ran out of memory" in watch.history.unchecked["dead_units"]


@pytest.mark.parametrize("make", [part, free_function])
def test_without_it_the_user_learns_how_to_turn_it_on(make):
    with pytest.warns(GradWatchWarning, match="extra_pass=True"):
        outcome(make, "eager", watch := GradWatch(every_n_steps=1))
    assert "compiled code" in watch.history.unchecked["no_gradient"]


def test_a_model_that_is_not_compiled_needs_none_on_measured_steps():
    module, calls = Regressor(), []
    module.net.register_forward_hook(lambda *_: calls.append(module.global_step))
    fit(module, data(4), watch_all())
    assert [step for step in calls if step] == [1, 2, 3]


def test_a_detached_layer_is_found_inside_compiled_code():
    class Cut(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).detach())

    module = Regressor(torch.compile(Cut(nn.Linear(6, 6), nn.Linear(6, 3)), backend="eager"))
    with pytest.warns(GradWatchWarning, match="No gradient"):
        fit(module, data(42), watch := GradWatch(every_n_steps=10, extra_pass=True))
    assert [(finding.kind, finding.layers) for finding in watch.findings] == [("no_gradient", ("net.0",))]
    assert_no_hooks(module)


class SharpnessAware(torch.optim.Optimizer):
    """In its usual form, it steps an optimizer inside it, and never its own `step`."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base = torch.optim.SGD(self.param_groups, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def climb(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["before"] = parameter.data.clone()
            parameter.add_(0.05 * parameter.grad)

    def descend(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = self.state[parameter]["before"]
        self.base.step()


class WithSharpness(Regressor):
    def __init__(self):
        super().__init__(optimizer=SharpnessAware)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for move in (self.optimizers().climb, self.optimizers().descend):
            self.manual_backward(super().training_step(batch, batch_idx))
            move()
            self.zero_grad()


class Meddling(Regressor):
    """Its first step does something to itself or to its optimizer, and each step draws quasi-random numbers."""

    def __init__(self, meddle):
        super().__init__()
        self.meddle, self.engine = meddle, torch.quasirandom.SobolEngine(6, scramble=True, seed=0)
        self.scale = nn.Parameter(torch.ones(()))
        self.own = torch.optim.Adam([self.scale], 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.own, 0.5)
        parametrizations.weight_norm(self.net[-1])

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.meddle(self)
        return super().training_step((batch[0] + self.engine.draw(len(batch[0])), batch[1]), batch_idx)


def step_its_own(module):
    module.scale.square().backward()
    module.own.step()
    module.schedule.step()
    module.own.zero_grad()


def halve_the_rate(module):
    module.optimizers().param_groups[0]["lr"] /= 2


MEDDLING = {
    "its own optimizer": step_its_own,
    "the rate": halve_the_rate,
    "a group": lambda module: module.optimizers().add_param_group({"params": nn.Parameter(torch.ones(2))}),
    "a hook": lambda module: module.net[0].weight.register_hook(lambda gradient: gradient / 2),
    "adds a parametrization": lambda module: parametrizations.spectral_norm(module.net[0]),
    "adds a second": lambda module: parametrize.register_parametrization(module.net[-1], "bias", nn.Tanh()),
    "removes one": lambda module: parametrize.remove_parametrizations(module.net[-1], "weight"),
}


@pytest.mark.parametrize("name", ["SAM", *MEDDLING])
@pytest.mark.filterwarnings(r"ignore:.*from step \d+")
def test_no_trace_in_optimizers_schedulers_hooks_or_parametrizations(name):
    def run(*callbacks):
        torch.manual_seed(0)
        module = WithSharpness() if name == "SAM" else Meddling(MEDDLING[name])
        trainer = fit(module, data(3), *callbacks)
        own = [] if name == "SAM" else module.schedule.get_last_lr()
        return state_of(trainer), own, [group["lr"] for group in trainer.optimizers[0].param_groups]

    assert_identical(run(watch := GradWatch(extra_pass=True)), run())
    assert "samples_mixed" not in watch.history.unchecked
