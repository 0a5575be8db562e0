"""`watch.call`, which shows a loop's batch and loss."""

import linecache
from contextlib import nullcontext
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.fabric.plugins import MixedPrecision
from lightning_utilities import apply_to_collection
from torch import nn

from lightning_gradwatch import GradWatchWarning, NonFiniteError, Rollback, reproduce, watch_loop
from tests.support.cases import CASES
from tests.support.runs import assert_identical, assert_no_hooks, data, random_state, small_net

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")
AUTOMATIC = [
    n for n, make in CASES.items() if (case := make()).kind == "nonfinite" and case.module.automatic_optimization
]
UNWATCHED = SimpleNamespace(call=lambda function, *args, **kwargs: function(*args, **kwargs))


def compute_loss(model, batch, weight=1.0):
    return weight * F.mse_loss(model(batch[0]), batch[1])


def train(model, loader, step=lambda watch, model, batch: watch.call(compute_loss, model, batch), **options):
    optimizer = torch.optim.Adam(model.parameters())
    with watch_loop(model, optimizer, **options) as watch:
        for batch in loader:
            loss = step(watch, model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return watch


def as_a_loop(case):
    """What a Trainer with the case's settings does."""
    module, settings = case.module, case.trainer_kwargs
    optimizer, batches = module.configure_optimizers(), settings.get("accumulate_grad_batches", 1)
    scaler = settings["plugins"][0].scaler if "plugins" in settings else torch.amp.GradScaler("cpu", enabled=False)
    dtype = torch.half if settings.get("precision") == "16-true" else torch.float
    module.to(dtype)
    with watch_loop(module, optimizer, scaler=scaler, diagnose=False) as watch:
        module.on_train_start()
        for _ in range(20):
            for at, batch in enumerate(case.loader):
                batch = apply_to_collection(batch, torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t)
                with torch.autocast("cpu", torch.half, enabled=scaler.is_enabled()):
                    loss = watch.call(module.training_step, batch, at)
                scaler.scale(loss / batches).backward()
                if (at + 1) % batches == 0:
                    scaler.unscale_(optimizer)
                    if "gradient_clip_val" in settings:
                        nn.utils.clip_grad_norm_(module.parameters(), settings["gradient_clip_val"])
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()


@pytest.mark.parametrize("name", AUTOMATIC)
def test_the_origin_is_the_labelled_one_as_in_a_trainer(name):
    with pytest.raises(NonFiniteError) as caught:
        as_a_loop(case := CASES[name]())
    incident, origin = caught.value.incident, caught.value.incident.origin
    assert (origin.phase, origin.layer) == (case.phase, case.layer)
    assert origin.op in (case.ops or {""})
    if case.phase != "optimizer":
        assert reproduce(incident.repro, CASES[name]().module) == origin
    if case.phase in ("forward", "backward"):
        assert linecache.getline(origin.file, origin.line).strip().endswith("# culprit")


@pytest.mark.parametrize("how", ["plain", "scaler", "fabric", "fabric with a scaler", "extra pass"])
def test_a_healthy_loop_is_bit_identical_and_its_loss_is_the_mean_of_each_step(how):
    def outcome(watching):
        model, losses = small_net(), []
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=256, enabled=how == "scaler")
        backward = lambda loss: scaler.scale(loss).backward()  # noqa: E731
        if how.startswith("fabric"):
            plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))
            fabric = L.Fabric(accelerator="cpu", plugins=plugin if "scaler" in how else None)
            (model, optimizer), backward = fabric.setup(model, optimizer), fabric.backward
        with watching(model, optimizer) as watch:
            for at, batch in enumerate(data(8)):
                with torch.autocast("cpu", torch.float16, enabled=how in ("scaler", "extra pass")):
                    loss = watch.call(compute_loss, model, batch)
                losses.append(loss.item())
                loss /= 2
                backward(loss)
                if at % 2:
                    scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                    with torch.no_grad():
                        watch.call(compute_loss, model.eval(), batch, 100.0), model.train()
        assert_no_hooks(model)
        return (model.state_dict(), optimizer.state_dict()["state"], random_state()), losses, watch

    state, losses, watch = outcome(lambda *both: watch_loop(*both, every_n_steps=2, extra_pass=how == "extra pass"))
    assert_identical(state, outcome(lambda *_: nullcontext(UNWATCHED))[0])
    assert watch.history.curves["loss"].values == pytest.approx(torch.tensor(losses).view(4, 2).mean(1).tolist())


def test_a_replay_under_fabric_and_its_scaler():
    fabric = L.Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1.0)))
    net = small_net()
    model, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters()))
    with pytest.raises(NonFiniteError) as caught, watch_loop(model, optimizer) as watch:
        fabric.backward(watch.call(lambda x: (model(x) * 0).sqrt().sum(), torch.ones(2, 6)))
        optimizer.step()
    assert (caught.value.incident.origin.phase, caught.value.incident.origin.op) == ("backward", "sqrt")


def test_a_skipping_loop_is_the_same_with_and_without_the_replay():
    def outcome(explain):
        watch = train(model := small_net(), data(bad=[2, 3]), on_nonfinite="skip", explain=explain)
        assert [incident.origin is not None for incident in watch.incidents] == [explain] * 2
        return model.state_dict(), random_state()

    assert_identical(outcome(True), outcome(False))


@pytest.mark.parametrize(
    ("step", "where"),
    [
        (lambda watch, m, b: watch.call(compute_loss, m, batch=b), "batch['batch'][0]"),
        (lambda watch, m, b: watch.call(lambda x, y: (compute_loss(m, (x, y)), "more"), *b)[0], "batch[0]"),
        (lambda watch, m, b: watch.call(lambda **_: {"loss": compute_loss(m, _["b"])}, b=b)["loss"], "batch['b'][0]"),
    ],
)
def test_the_ways_to_pass_a_batch_and_to_return_a_loss(step, where):
    with pytest.raises(NonFiniteError) as caught:
        train(small_net(), data(bad=[1]), step)
    assert f"{where} held NaN" in str(caught.value)


def test_a_saved_step_needs_its_function():
    with pytest.raises(NonFiniteError) as caught:
        train(small_net(), data(bad=[1]))
    incident = caught.value.incident
    with pytest.raises(ValueError, match=r"came from 'compute_loss'.*pass that function"):
        reproduce(incident.repro, small_net())
    assert reproduce(incident.repro, small_net(), compute_loss) == incident.origin
    assert reproduce(incident.repro, small_net(), lambda model, batch: model(batch[1].repeat(1, 2)).sum()) is None


def test_an_object_among_the_arguments_is_not_saved_and_reproduce_says_so():
    def with_criterion(model, criterion, batch):
        return (criterion or F.mse_loss)(model(batch[0]), batch[1])

    with pytest.raises(NonFiniteError) as caught:
        train(small_net(), data(bad=[0]), lambda watch, m, b: watch.call(with_criterion, m, nn.MSELoss(), b))
    with pytest.warns(GradWatchWarning, match="MSELoss"):
        assert reproduce(caught.value.incident.repro, small_net(), with_criterion).phase == "input"


def sampling(model, batch):
    torch.multinomial(model(batch[0]).softmax(1), 1)
    return compute_loss(model, batch)


def test_an_exception_with_a_nan_behind_it():
    def step(watch, model, batch):
        return watch.call(sampling, model, batch)

    with pytest.raises(RuntimeError, match="probability tensor") as caught:
        train(small_net(), data(bad=[2]), step)
    assert "batch[0] held NaN" in caught.value.__notes__[0]
    watch = train(model := small_net(), data(bad=[2]), step, on_nonfinite="skip")
    assert [(incident.step, incident.action) for incident in watch.incidents] == [(2, "skipped")]
    assert model[1].num_batches_tracked == 10
    with pytest.raises(RuntimeError, match="probability tensor"):  # what the function returns is not known yet
        train(small_net(), data(bad=[0]), step, on_nonfinite="skip")


@pytest.mark.parametrize("looks_at", ["loss", "gradients", "zeroed gradients"])
def test_a_batch_that_the_loop_itself_passes_over_is_no_incident(looks_at):
    model, good = nn.Linear(6, 3), []
    optimizer = torch.optim.Adam(model.parameters())
    with watch_loop(model, optimizer) as watch:
        for batch in data(bad=[2]):
            loss = watch.call(compute_loss, model, batch)
            if looks_at == "loss" and not loss.isfinite():
                continue
            optimizer.zero_grad(set_to_none=looks_at != "zeroed gradients")
            loss.backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
                optimizer.step()
                good.append(loss.item())
    assert watch.history.curves["loss"].values == pytest.approx(good)


def test_the_message_names_the_call_that_failed():
    model = nn.Linear(6, 3)
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(NonFiniteError, match="in call 2 of"), watch_loop(model, optimizer) as watch:
        for batch in data(3, bad=[1]):
            watch.call(compute_loss, model, batch).backward()
        optimizer.step()


def test_a_function_with_its_own_backward_is_not_run_again():
    def whole(model, batch):
        (loss := compute_loss(model, batch)).backward(retain_graph=True)
        return loss

    with pytest.raises(NonFiniteError, match="a backward pass of its own"):
        train(small_net(), data(bad=[1]), lambda watch, model, batch: watch.call(whole, model, batch))


def test_a_loop_goes_back():
    model = small_net()
    watch = train(model, data(12, bad=range(7, 10)), on_nonfinite="skip", max_skips=2, rollback=Rollback(2))
    assert [incident.action for incident in watch.incidents] == ["skipped", "skipped", "rolled_back"]
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda watch, model, batch: watch.call(compute_loss(model, batch)), "takes the function"),
        (lambda watch, model, batch: watch.call(model, batch[0]), r"returned a tensor of shape \[8, 3\]"),
    ],
)
def test_wrong_calls(step, message):
    with pytest.raises(TypeError, match=message):
        train(small_net(), data(1), step)
