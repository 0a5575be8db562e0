"""The checks in a plain loop, what they cost, and what is said where they cannot run."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F

from lightning_gradwatch import GradWatch, GradWatchWarning, diagnose, watch_loop
from lightning_gradwatch.diagnosis.setup.check import FIRST_BATCHES
from tests.support.cases import batches
from tests.support.mistakes import Stepper, classifier, classify, found_in, kinds, labelled, watch_of
from tests.support.runs import fit, scaler
from tests.support.silent_cases import CASES

pytestmark = pytest.mark.filterwarnings(r"ignore:.*from step \d+")
IN_A_LOOP = [
    *("softmax_before_cross_entropy", "loss_broadcasts", "attention_across_batch", "future_visible"),
    *("layers_in_plain_list", "left_in_eval_mode", "sorted_by_class", "pixels_not_scaled"),
]


def looped(module, loader, calls="z b s", through_call=True, **options):
    optimizer = module.configure_optimizers()
    with watch_loop(module, optimizer, every_n_steps=5, log_figures=False, **options) as watch:
        for _, batch in zip(range(45), loader, strict=False):
            loss = watch.call(module.training_step, batch, 0) if through_call else module.training_step(batch, 0)
            for call in calls.split():
                {"z": optimizer.zero_grad, "b": loss.backward, "s": optimizer.step}[call]()
    assert diagnose(watch.history) == watch.findings
    return watch


@pytest.mark.parametrize("name", IN_A_LOOP)
@pytest.mark.parametrize("fixed", [False, True])
def test_a_loop_gets_what_a_trainer_gets(name, fixed):
    case = CASES[name](fixed)
    findings = looped(case.module, case.loader, extra_pass=True).findings
    assert kinds(findings)[:1] == ([] if fixed else [case.finding])


@pytest.mark.parametrize(("calls", "kind"), [("b s", "gradients_not_cleared"), ("z b", "optimizer_never_steps")])
@pytest.mark.parametrize("through_call", [True, False])
def test_a_loop_that_leaves_a_call_out(calls, kind, through_call):
    watch = looped(Stepper(classify, net=classifier()), batches(*labelled()), calls, through_call)
    assert kinds(watch.findings) == [kind]
    assert through_call or "watch.call" in watch.history.unchecked["squashed_twice"]


@pytest.mark.parametrize("watched", [0, 1])
def test_a_loop_may_train_another_network_that_it_does_not_show(watched):
    nets = maker, critic = classifier(6), classifier(1)
    maker.critic = [critic]
    optimizers = [torch.optim.Adam(net.parameters()) for net in nets]
    losses = (
        lambda x: F.softplus(-critic(maker(x))).mean(),
        lambda x: (F.softplus(critic(maker(x))) + F.softplus(-critic(x))).mean(),
    )
    with watch_loop(nets[watched], optimizers[watched], log_figures=False, extra_pass=True) as watch:
        for x in labelled(512)[0].split(16):
            for at in (1, 0):
                optimizers[at].zero_grad(set_to_none=False)
                (watch.call(losses[at], x) if at == watched else losses[at](x)).backward()
                optimizers[at].step()
    assert watch.findings == []
    assert "unregistered_parameters" not in watch.history.unchecked


def test_a_loop_may_use_a_batch_twice():
    x, y = labelled()
    twice = [batch for batch in zip(x.split(16), y.split(16), strict=True) for _ in range(2)]
    assert looped(Stepper(classify, net=classifier()), twice).findings == []


@pytest.mark.parametrize(
    ("options", "steps", "reasons"),
    [
        ({}, 60, {"squashed_twice": None, "schedule_misfit": None, "samples_mixed": "extra_pass=True"}),
        ({"extra_pass": True}, 2, {"samples_mixed": None, "batches_repeat": "too few", "schedule_misfit": "too few"}),
        ({"diagnose": False}, 2, {"squashed_twice": "diagnose=False"}),
        ({"every_n_steps": 0}, 2, {"batches_sorted": "every_n_steps=0"}),
    ],
)
def test_it_says_which_checks_could_not_be_made(options, steps, reasons):
    unchecked = watch_of(Stepper(classify, net=classifier()), batches(*labelled(16 * steps)), options).history.unchecked
    for kind, words in reasons.items():
        assert words in unchecked[kind] if words else kind not in unchecked


@pytest.mark.usefixtures("on_the_stand_in")
def test_the_checks_read_only_at_their_start_and_end_and_then_cost_nothing(accelerator):
    def counted(diagnose):
        class Mark(L.Callback):
            def on_train_batch_start(self, *_):
                marks.append((accelerator.launches, accelerator.reads))

        marks, watch = [], GradWatch(diagnose=diagnose, log_figures=False)
        torch.manual_seed(0)
        fit(Stepper(classify, net=classifier()), batches(*labelled(16 * (FIRST_BATCHES + 6))), Mark(), watch)
        return torch.tensor(marks).diff(dim=0)

    counted(False)  # what is worked out once for a device is then known
    launches, reads = (counted(True) - counted(False)).T
    assert launches[:FIRST_BATCHES].all()
    assert not launches[FIRST_BATCHES:].any()
    assert reads.nonzero().flatten().tolist() == [0, FIRST_BATCHES - 1]


@pytest.mark.usefixtures("on_the_stand_in")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", [*IN_A_LOOP[:4], *IN_A_LOOP[5:], "zero_grad_missing", "step_missing"])
def test_the_checks_on_a_device_without_float64(name, precision, accelerator):
    accelerator.like_mps, case = True, CASES[name]()
    options = {"extra_pass": True, "every_n_steps": 5}
    findings = found_in(case.module, case.loader, options, limit_train_batches=40, precision=precision)
    assert kinds(findings)[:1] == [case.finding]


def test_nothing_is_left_hooked_or_switched_on_after_the_first_steps():
    def step(module, x, y):
        hooked = any(part._forward_pre_hooks or part._forward_hooks for part in module.modules())
        states.append((hooked, torch.is_anomaly_enabled(), torch.fx.traceback.format_stack is format_stack))
        return classify(module, x, y)

    states, format_stack = [], torch.fx.traceback.format_stack
    watch_of(Stepper(step, net=classifier()), batches(*labelled()))
    assert states[0] == (True, False, False)
    assert set(states[4:]) == {(False, False, True)}


@pytest.mark.filterwarnings("ignore:Non-finite")
@pytest.mark.parametrize("cause", ["skips", "overflows"])
def test_an_optimizer_whose_steps_are_left_out_is_not_said_to_be_idle(cause):
    x, y = labelled()
    module, watch = Stepper(classify, net=classifier()), GradWatch(on_nonfinite="skip", max_skips=99, explain=False)
    if cause == "skips":
        fit(module, batches(x * torch.nan, y), watch)
    else:
        fit(module, batches(x, y), watch, plugins=scaler(init_scale=2.0**60))
    assert not module.trainer.optimizers[0].state
    assert watch.findings == []


def test_the_users_step_runs_once_more_only_with_the_extra_pass():
    def step(module, x, y):
        calls.append(module.batch_idx)
        return classify(module, x, y)

    for extra_pass, expected in ((None, [0, 1, 2]), (True, [0, 0, 1, 2])):
        calls = []
        watch_of(Stepper(step, net=classifier()), batches(*labelled(48)), {"extra_pass": extra_pass})
        assert calls == expected


def test_a_check_that_fails_costs_one_warning_and_no_other_check(monkeypatch):
    monkeypatch.setattr("lightning_gradwatch.diagnosis.setup.batches_repeat.excerpt", lambda _: 1 / 0)
    module = Stepper(lambda m, x, y: F.cross_entropy(m.net(x).softmax(1), y), net=classifier())
    with pytest.warns(GradWatchWarning) as warned:
        fit(module, batches(*labelled()), watch := GradWatch())
    assert sum("could not check for batches_repeat" in str(each.message) for each in warned) == 1
    assert kinds(watch.findings) == ["squashed_twice"]
    assert "ZeroDivisionError" in watch.history.unchecked["batches_repeat"]
