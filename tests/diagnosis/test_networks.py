"""Rules judge the layers that belong together, and wait for a model that is still learning."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.reader import Moment, read_rows, read_timeline
from tests.support.cases import batches, mlp
from tests.support.histories import row
from tests.support.mistakes import Stepper, kinds, labelled, watch_of

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
OFTEN = {"every_n_steps": 5}


def groups_in(history, stat):
    *_, last = read_rows(history, [stat])
    groups = {}
    for layer, number, is_known in zip(last.layers, *last.stats[stat], strict=True):
        if is_known:
            groups.setdefault(number, set()).add(layer.name)
    return sorted(map(sorted, groups.values()))


def two_heads(module, x, y):
    hidden = module.trunk(x)
    return F.cross_entropy(module.a(hidden), y) + module.b(hidden).square().mean()


def adversaries(module, x, _):
    fake = module.trunk(x)
    return module.a(fake.detach()).mean() - module.a(x[:, :5]).mean() - module.a(fake).mean()


def penalised(module, x, y):
    return F.cross_entropy(module.a(module.trunk(x)), y) + sum(p.square().sum() for p in module.parameters())


def taking_turns(module, x, y):
    hidden = module.trunk(x)
    return F.cross_entropy(module.a(hidden), y) if module.batch_idx % 2 else module.b(x[:, :5]).square().mean()


def stochastic_depth(module, x, y):
    hidden = module.trunk(x)
    if module.batch_idx % 3:
        hidden = hidden + module.b(hidden).repeat(1, 3)[:, :5]
    return F.cross_entropy(module.a(hidden), y)


TRUNK = ["trunk.0", "trunk.2"]


@pytest.mark.parametrize(
    ("step", "networks", "families", "outputs"),
    [
        (two_heads, [["a"], ["b"], TRUNK], [["a", "b", *TRUNK]], ["a", "b"]),
        (adversaries, [["a"], TRUNK], [["a", *TRUNK]], ["a"]),
        (penalised, [["a", *TRUNK]], [["a", *TRUNK]], ["a"]),
        (stochastic_depth, [["a", "b", *TRUNK]], [["a", "b", *TRUNK]], ["a"]),
        (taking_turns, [["a", *TRUNK], ["b"]], [["a", *TRUNK], ["b"]], ["a", "b"]),
    ],
)
def test_the_graph_shows_which_layers_belong_together(step, networks, families, outputs):
    module = Stepper(step, trunk=mlp(6, 8, 5), a=nn.Linear(5, 4), b=nn.Linear(5, 2))
    history = watch_of(module, batches(*labelled(48)), {"every_n_steps": 1}).history
    found = [groups_in(history, stat) for stat in (stats.NETWORK, stats.FAMILY, stats.IS_OUTPUT)]
    assert found == [networks, families, [outputs]]


def agent(optimizers, hidden=(32, 32), act=nn.ReLU, reward=100, order=("actor", "critic")):
    """The critic's gradients are far larger than the actor's."""

    def step(module, state, _):
        outputs = {name: getattr(module, name)(state) for name in order}
        policy = torch.distributions.Categorical(logits=outputs["actor"])
        action = policy.sample()
        gain = reward * (1 + 0.1 * (action == (state[:, 0] > 0)).float())
        advantage = (gain - gain.mean()) / (gain.std() + 1e-8)
        losses = -(policy.log_prob(action) * advantage).mean(), F.mse_loss(outputs["critic"][:, 0], gain)
        if optimizers == 1:
            return sum(losses)
        for optimizer, loss in zip(module.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            module.manual_backward(loss)
            optimizer.step()
        return None

    def configure(module):
        parts = [module] if optimizers == 1 else [module.actor, module.critic]
        return [optim.Adam(part.parameters(), 1e-3) for part in parts]

    torch.manual_seed(0)
    module = Stepper(step, configure, actor=mlp(6, *hidden, 2, act=act), critic=mlp(6, *hidden, 1))
    module.automatic_optimization = optimizers == 1
    return watch_of(module, batches(*labelled(32 * 60), size=32), OFTEN)


@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("order", [("actor", "critic"), ("critic", "actor")], ids="-".join)
def test_an_actor_and_its_critic_are_not_one_chain(optimizers, order):
    watch = agent(optimizers, reward=3000, order=order)
    assert watch.findings == []
    assert "vanishing_gradients" not in watch.history.unchecked


def test_gradients_that_vanish_in_one_of_two_networks_are_found_there():
    watch = agent(2, hidden=[16] * 8, act=nn.Sigmoid, reward=0.01)
    (finding,) = (finding for finding in watch.findings if finding.kind == "vanishing_gradients")
    assert {name.partition(".")[0] for name in finding.layers} == {"actor"}

    older = Diagnoser([RULES["vanishing_gradients"]])
    assert not any(map(older.update, read_timeline(watch.history, ["grad_l2", "grad_rms"])))
    assert "it is not known which layers share a loss" in older.unchecked["vanishing_gradients"]


def test_a_head_whose_term_has_no_weight_yet_is_unchecked():
    def step(module, x, y):
        return F.cross_entropy(module.net(x), y) + 0 * module.later(x).square().mean()

    watch = watch_of(Stepper(step, net=mlp(6, 8, 4), later=mlp(6, 8, 2)), batches(*labelled(16 * 40)), OFTEN)
    assert watch.findings == []
    assert "'later.0' and 'later.2' is zero from the loss on" in watch.history.unchecked["no_gradient"]


def collapsed(losses, families=(0, 0)):
    """The first layer tells samples apart a hundred times less than at first, and the outputs are alike."""
    diagnoser = Diagnoser([RULES["outputs_collapsed"]])
    for step, loss in enumerate(losses):
        spread = {stats.SPREAD: [0.01 if step else 1, 1], stats.RELATIVE_SPREAD: [1, 0.01 if step else 1]}
        measured = row(step, ["a", "b"], act_l2=[1, 1], **spread, **{stats.FAMILY: families})
        diagnoser.update(Moment(step, {"loss": loss}, row=None if step % 10 else measured))
    return kinds(diagnoser.findings + diagnoser.finish()), diagnoser.unchecked.get("outputs_collapsed")


def test_outputs_that_are_alike_have_collapsed_once_the_loss_has_stopped_falling():
    falling = [2 - step / 5000 + step % 2 / 20 for step in range(600)]
    assert collapsed(falling) == ([], "the outputs are alike, but the loss is still falling")
    assert collapsed(falling + falling[-2:] * 300) == (["outputs_collapsed"], None)


def test_another_networks_layer_is_no_evidence_of_a_collapse():
    assert collapsed([1, 2] * 150) == (["outputs_collapsed"], None)
    assert collapsed([1, 2] * 150, families=(0, 1)) == ([], None)
