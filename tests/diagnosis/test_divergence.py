"""A rise of the loss counts only with a second sign, for the rollback and for the finding alike."""

import math

import numpy as np
import pytest
import torch

from lightning_gradwatch import GradWatch, diagnose, watch_loop
from lightning_gradwatch.diagnosis.checkup import CHECKUP_STATS, Checkup
from lightning_gradwatch.diagnosis.diagnoser import Diagnoser
from lightning_gradwatch.diagnosis.divergence import SHORTEST_RISE, DivergenceDetector
from lightning_gradwatch.diagnosis.kinds import RULES
from lightning_gradwatch.history import stats
from lightning_gradwatch.history.reader import read_rows, read_timeline
from tests.support.cases import digits, mlp
from tests.support.dynamics import train
from tests.support.ranks import run_on_loopback, torchrun
from tests.support.rising import CHANGE, DIVERGING, HEALTHY_RISES
from tests.support.runs import Regressor, assert_identical, data, state_of, trainer_for, watched

pytestmark = pytest.mark.filterwarnings(r"ignore:.*(from|at) step \d+")
ROLLBACK = {"on_nonfinite": "skip", "rollback": True, "log_figures": False}
QUICK = {
    *("a heavy term joins, by hand", "a large reward is found, by hand", "far noisier targets"),
    *("a second task takes over", "a classifier at a rate of 1, by hand", "a regression that climbs its loss, by hand"),
}
HOT = DIVERGING["a classifier at a rate of 1"]


def heavy_unless_quick(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.heavy) for name in names]


def final_state(make, *callbacks):
    torch.manual_seed(0)
    module, loader, steps, _ = make()
    trainer = trainer_for(*callbacks, max_epochs=None, max_steps=steps)
    trainer.fit(module, loader)
    return state_of(trainer), torch.get_rng_state()


@pytest.mark.parametrize("name", heavy_unless_quick(HEALTHY_RISES))
def test_a_healthy_rise_leaves_the_run_bit_identical_and_gets_no_finding(name):
    watch = GradWatch(**ROLLBACK)
    assert_identical(final_state(HEALTHY_RISES[name], watch), final_state(HEALTHY_RISES[name]))
    assert (watch.incidents, watch.findings) == ([], [])


@pytest.mark.parametrize("name", heavy_unless_quick(DIVERGING))
@pytest.mark.filterwarnings("ignore:Non-finite")
def test_a_diverging_run_is_found_live_and_from_its_history(name):
    # Rounding decides whether the hottest of them overflows before its end.
    watch = train(DIVERGING[name], every_n_steps=50, log_figures=False, on_nonfinite="stop")
    (finding,) = (finding for finding in watch.findings if finding.kind == "loss_diverged")
    assert CHANGE <= finding.step < CHANGE + 50
    assert " have grown by a factor of " in finding.message
    diagnoser = Diagnoser()
    diagnoser.catch_up(watch.history)
    diagnoser.finish()
    assert diagnoser.findings == watch.findings


@pytest.mark.parametrize("name", heavy_unless_quick(DIVERGING))
def test_a_diverging_run_is_rolled_back_although_nothing_is_measured_for_the_history(name):
    watch = train(DIVERGING[name], steps=250, every_n_steps=0, **ROLLBACK)
    assert (watch.incidents[0].kind, watch.incidents[0].action) == ("divergence", "rolled_back")
    assert (watch.history.stats, watch.findings) == ([], [])


def test_the_rollback_does_not_depend_on_what_else_is_measured():
    settings = ({"every_n_steps": 0}, {"every_n_steps": 3, "sources": "grad", "diagnose": False})
    (first,), (second,) = (train(HOT, steps=185, **ROLLBACK, **each).incidents for each in settings)
    assert first == second
    assert "The outputs no longer fit their targets, and the weights have grown by a factor of" in first.message


def test_a_plain_loop_is_rolled_back():
    torch.manual_seed(0)
    net, (x, y) = mlp(64, 32, 32, 10), digits()
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    with watch_loop(net, optimizer, every_n_steps=0, **ROLLBACK) as watch:
        for step, rows in enumerate(torch.randint(len(x), (190, 32))):
            optimizer.param_groups[0]["lr"] = 1e-2 if step < CHANGE else 1.0
            optimizer.zero_grad()
            watch.call(lambda x, y: torch.nn.functional.cross_entropy(net(x), y), x[rows], y[rows]).backward()
            optimizer.step()
    assert [incident.kind for incident in watch.incidents] == ["divergence"]


@pytest.mark.heavy
def test_all_ranks_go_back_together(tmp_path):
    run_on_loopback(tmp_path, *torchrun(), "-m", "tests.diagnosis.diverging_ranks")
    found = [torch.load(tmp_path / f"incidents.{rank}.pt", weights_only=False) for rank in (0, 1)]
    assert found[0] == found[1]
    assert {name: [each.kind for each in incidents[:1]] for name, incidents in found[0].items()} == {
        name: ["divergence"] for name in found[0]
    }


def test_every_n_steps_0_leaves_only_the_guard():
    watch = train(HOT, steps=220, every_n_steps=0)
    assert (watch.findings, watch.history.unchecked["loss_diverged"]) == ([], "no step was measured")


def test_a_run_that_ends_soon_after_and_a_history_without_the_newer_statistics():
    history = train(HOT, steps=CHANGE + 35, diagnose=False).history
    assert "loss_diverged" in [finding.kind for finding in diagnose(history)]
    older = [stat for stat in CHECKUP_STATS if not stat.startswith("_")]
    diagnoser = Diagnoser([RULES["loss_diverged"]])
    assert not any(map(diagnoser.update, read_timeline(history, [stats.FLAGS, *older])))
    assert [finding.kind for finding in diagnoser.finish()] == ["loss_diverged"]


@pytest.mark.parametrize(("name", "is_unchecked"), [("a heavy term joins", False), ("noisier targets, by hand", True)])
def test_a_rise_is_unchecked_unless_the_outputs_are_known_to_fit(name, is_unchecked):
    watch = train(HEALTHY_RISES[name], steps=230)
    reason = "the loss rose at step 150, and nothing showed whether the model had got worse"
    assert (watch.findings, watch.history.unchecked.get("loss_diverged")) == ([], reason if is_unchecked else None)


@pytest.mark.parametrize("clip", [None, 0.01])
def test_the_overshoot_is_the_slope_of_the_loss_against_the_size_of_the_outputs(clip):
    torch.manual_seed(0)
    net, loader = mlp(6, 8, 3), data(1)
    (x, y), size = loader.dataset[0], torch.ones((), requires_grad=True)
    (slope,) = torch.autograd.grad(torch.nn.functional.mse_loss(size * net(x), y).log(), size)
    history = watched(Regressor(net), loader, {"gradient_clip_val": clip}).history
    (row,) = read_rows(history, CHECKUP_STATS)
    values = {stat: column.values for stat, column in row.stats.items()}
    assert Checkup.of(0, row.layers, values, row.loss, math.nan).overshoot == pytest.approx(slope.item(), rel=1e-4)


STEPS = np.arange(1500)
FALLING = 0.2 + 2 * np.exp(-STEPS / 100)
SOUND = Checkup(0, {"a": 1.0, "b": 1.0}, {"a": 1.0}, {"b": 1.0}, update=1e-3, skill=math.nan, overshoot=0.0)


def divergence_of(losses, before=SOUND, after=SOUND, norm=1.0, at=500, competing=False):
    """From step `at` on, the checkups are like `after`, and the gradient norm is `norm`."""
    detector = DivergenceDetector(competing)
    for step, loss in enumerate(losses):
        if step % 10 == 0:
            detector.note_checkup((before if step < at else after)._replace(step=step))
        if detector.note_step(step, loss, 1.0 if step < at else norm) and (found := detector.divergence(SHORTEST_RISE)):
            return found
    return None


def grown(weights=1.0, activations=1.0, outputs=1.0, **others):
    sizes = {"weights": {"a": weights, "b": weights}, "activations": {"a": activations}, "outputs": {"b": outputs}}
    return SOUND._replace(**sizes, **others)


# The level to which the loss rises, how the model has changed, and the words of the sign.
SIGNS = {
    "none": (2.3, {}, None),
    "weights": (2.3, {"after": grown(weights=6)}, "The weights have grown by a factor of 6 since step 4"),
    "weights that the outputs explain": (2.3, {"after": grown(weights=6, outputs=30)}, None),
    "weights that the loss explains": (900, {"after": grown(weights=6)}, None),
    "activations": (2.3, {"after": grown(2, 50)}, "The activations have grown by a factor of 50"),
    "activations of larger inputs": (2.3, {"after": grown(1, 50)}, None),
    "one part": (
        2.3,
        {
            "before": SOUND._replace(activations={"a": 1.0, "c": 1.0}),
            "after": SOUND._replace(weights={"a": 9.0, "b": 1.0}, activations={"a": 500.0, "c": 1.0}),
        },
        "The largest activations have grown by a factor of 500",
    ),
    "outputs": (900, {"after": grown(3, 9, 30, overshoot=2)}, "The outputs have grown by a factor of 30"),
    "outputs that chase their targets": (900, {"after": grown(3, 9, 30, overshoot=-2)}, None),
    "the skill": (2.3, {"before": grown(skill=0.9), "after": grown(2, skill=0)}, "no longer fit their targets"),
    "the skill of the same model": (2.3, {"before": grown(skill=0.9), "after": grown(skill=0)}, None),
    "a skill that is kept": (2.3, {"before": grown(skill=0.9), "after": grown(6, 50, skill=0.8)}, None),
    "updates": (2.3, {"before": grown(skill=0.9), "after": grown(skill=0, update=0.02)}, "the updates have grown"),
    "gradients": (2.3, {"norm": 1e4}, "The total gradient norm has grown from 1 to 1e+04."),
    "gradients that the loss explains": (900, {"norm": 1e4}, None),
    "networks that compete": (2.3, {"after": grown(weights=60), "competing": True}, None),
    "networks that compete and blow up": (50, {"after": grown(weights=60), "competing": True}, "The weights"),
}


@pytest.mark.parametrize("name", SIGNS)
def test_the_second_sign(name):
    level, model, words = SIGNS[name]
    found = divergence_of([*FALLING[:500], *[level] * 40], **model)
    assert (found.step == 500 and words in found.sign) if words else found is None


@pytest.mark.parametrize(
    "losses",
    [
        lambda noise: FALLING * np.exp(0.6 * noise),
        lambda noise: 3 + 0.3 * noise,
        lambda noise: FALLING - 3 + 0.05 * noise,
        lambda noise: FALLING + 30 * (STEPS % 200 > 190),
        lambda noise: FALLING + 0.6 * np.exp(-(STEPS % 300) / 80) + 0.02 * noise,
        lambda noise: 0.1 + 3 * np.exp(-(STEPS % 500) / 20) + 0.02 * noise,
        lambda noise: FALLING + 3 * (STEPS > 200),
    ],
    ids=["noisy", "flat", "negative", "short spikes", "restarts", "a task that is learnt fast", "a rise long before"],
)
def test_a_second_sign_is_nothing_without_a_rise_that_lasts(losses):
    for seed in range(3):
        noise = np.random.default_rng(seed).normal(size=len(STEPS))
        assert divergence_of(losses(noise).tolist(), after=grown(weights=60)) is None
