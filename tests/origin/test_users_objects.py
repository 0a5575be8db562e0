"""Samplers, batches and simulators stay the user's: none is stood in for, copied, called or used up."""

import collections
import copy
import itertools
import queue
import weakref
from collections import Counter, OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from lightning_gradwatch import GradWatch, GradWatchWarning, watch_loop
from lightning_gradwatch.origin import batch_cache
from tests.origin.test_samples import rows
from tests.runtime.snapshots.test_no_harm import in_background
from tests.support.runs import Regressor, assert_identical, data, fit, state_of, watched

pytestmark = pytest.mark.filterwarnings("ignore:Non-finite")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_is_asked_what_torch_asks_and_keeps_its_place(workers):
    class Batches:
        def __len__(self):
            return calls.update(["len"]) or 8

        def __iter__(self):
            self.left = torch.randperm(64).view(8, 8).tolist()
            return calls.update(["iter"]) or self

        def __next__(self):
            calls.update(["next", type(loader.batch_sampler).__name__])
            if not self.left:
                raise StopIteration
            return self.left.pop()

    def run(*callbacks):
        calls.clear()
        return state_of(fit(Regressor(), loader, *callbacks, max_epochs=2)), calls.copy()

    calls, loader = Counter(), DataLoader(rows(()), batch_sampler=Batches(), num_workers=workers)
    (state, asked), (plain_state, plain_asked) = run(GradWatch(diagnose=False)), run()
    assert asked == plain_asked
    assert_identical(state, plain_state)


def test_a_resumable_loader_resumes_where_it_stopped():
    class Batches:
        start = done = 0

        def __len__(self):
            return 8

        def __iter__(self):
            start, self.start = self.start, 0
            for self.done in range(start + 1, 9):
                yield list(range(8 * self.done - 8, 8 * self.done))

    class Resumable(DataLoader):
        def state_dict(self):
            return {"done": self.batch_sampler.done}

        def load_state_dict(self, state):
            self.batch_sampler.start = state["done"]

    def run(*callbacks, bad=(), **settings):
        return fit(Regressor(), Resumable(rows(bad), batch_sampler=Batches()), *callbacks, **settings)

    run(ModelCheckpoint("saved", "{step}", every_n_train_steps=3, save_top_k=-1), enable_checkpointing=True)
    resume = {"ckpt_path": "saved/step=3.ckpt"}
    assert_identical(state_of(run(GradWatch(), **resume)), state_of(run(**resume)))
    run(watch := GradWatch(on_nonfinite="skip"), bad=[42], **resume)
    assert [incident.samples for incident in watch.incidents] == [(42,)]


CALLS = Counter()


class Record(collections.abc.MutableMapping):
    """A mapping around an OrderedDict, which counts every call that it gets."""

    def __new__(cls, **items):
        CALLS["new"] += 1
        return super().__new__(cls)

    def __init__(self, **items):
        self.inner = OrderedDict(items)

    def __getattribute__(self, name):
        CALLS[name] += 1
        return super().__getattribute__(name)

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)

    def to(self, *args, **kwargs):
        return self


class Subclassed(dict):
    def __iter__(self):
        CALLS["iter"] += 1
        return super().__iter__()

    def items(self):
        CALLS["items"] += 1
        return super().items()

    def to(self, *args, **kwargs):
        return self


class Store:
    def __init__(self, whole, items):
        self.whole, self.items = weakref.ref(whole), items


class Graph:
    """Its parts refer to the whole weakly, as PyTorch Geometric's do."""

    __slots__ = ("__weakref__", "store")

    def __init__(self, **items):
        self.store = Store(self, items)

    def __getitem__(self, key):
        CALLS["item"] += 1
        return self.store.whole().store.items[key]

    def __copy__(self):
        raise AssertionError("copied")


class Roots(Regressor):
    def training_step(self, batch, batch_idx):
        batch["counts"][:] += 1
        return super().training_step((batch["x"].sqrt_(), batch["y"]), batch_idx)


def objects_of(cls):
    return [cls(x=x.abs(), y=y, id=torch.arange(8), counts=np.zeros(8)) for x, y in data(4)]


@pytest.mark.parametrize("cls", [Record, Subclassed, Graph])
@pytest.mark.parametrize("hooks", [False, True])
def test_a_healthy_step_runs_none_of_a_batchs_code(cls, hooks):
    def calls(*callbacks):
        module, batches = Roots(), objects_of(cls)
        if hooks:
            module.on_after_batch_transfer, module.on_train_batch_start = lambda batch, _: batch, lambda *_: None
        CALLS.clear()
        fit(module, iter(batches), *callbacks)
        return CALLS.copy()

    assert calls(GradWatch(every_n_steps=1)) == calls()


@pytest.mark.parametrize("cls", [Record, Subclassed, Graph])
def test_a_replay_gets_the_batch_as_it_came_and_leaves_the_users_alone(cls):
    batches = objects_of(cls)
    batches[2]["x"][5, 0] = -1
    held = [batches[2][key] for key in ("x", "id")]
    (incident,) = watched(Roots(), iter(batches), on_nonfinite="skip", extra_pass=True).incidents
    assert incident.origin.op == "sqrt"
    assert all(batches[2][key] is tensor for key, tensor in zip(("x", "id"), held, strict=True))
    assert [(batch["id"].tolist(), set(batch["counts"])) for batch in batches] == [(list(range(8)), {1})] * 4


@dataclass(slots=True)
class Simulator:
    source: np.random.Generator
    visits: np.ndarray

    def step(self):
        self.visits[:1] += 1
        return torch.from_numpy(self.source.normal(self.visits[0], size=(8, 6))).float()


class Wrapper:
    def __init__(self, inner):
        self.parts = {"inner": [inner]}

    def step(self):
        return self.parts["inner"][0].step()


def simulator():
    wrapped = Simulator(np.random.default_rng(0), np.zeros(4)[1:])
    for _ in range(12):
        wrapped = Wrapper(wrapped)
    return wrapped


@pytest.mark.parametrize("place", ["attribute", "method", "closure", "data module"])
def test_the_extra_pass_does_not_step_a_simulator(place):
    def state(*callbacks):
        class Player(Regressor):
            def training_step(self, batch, batch_idx):
                return super().training_step((self.observe(), batch[1]), batch_idx)

            observe = {
                "attribute": lambda self: self.world.step(),
                "method": lambda self: self.act(),
                "closure": lambda self: world.step(),
                "data module": lambda self: self.trainer.datamodule.world.step(),
            }[place]

        class Data(L.LightningDataModule):
            def train_dataloader(self):
                return data(3)

        world, module, source = simulator(), Player(), Data()
        module.world, module.act, source.world = simulator(), simulator().step, simulator()
        return state_of(fit(module, source, *callbacks))

    assert_identical(state(watch := GradWatch(extra_pass=True)), state())
    assert "samples_mixed" not in watch.history.unchecked


def test_nor_one_that_a_loops_function_is_given():
    def weights(watching):
        module, world = Regressor(), simulator()
        optimizer = module.configure_optimizers()
        with watch_loop(module, optimizer, extra_pass=True) if watching else nullcontext() as watch:
            for _, y in data(2):
                call = watch.call if watching else lambda function, *args: function(*args)
                call(lambda y, world: module.training_step((world.step(), y), 0), y, world).backward()
                optimizer.step()
        return module.state_dict()

    assert_identical(weights(True), weights(False))


def filled_queue():
    source = queue.Queue()
    for item in range(3):
        source.put(item)
    return source.get


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: itertools.count().__next__, "an iterator"),
        (lambda: (n for n in range(3)).__next__, "an iterator"),
        (lambda: iter(DataLoader(range(3), generator=torch.Generator())).__next__, "an iterator"),
        (filled_queue, "a queue"),
    ],
)
def test_it_does_not_run_where_it_would_use_something_up(make, kind):
    class Drawing(Regressor):
        def training_step(self, batch, batch_idx):
            return super().training_step((batch[0] + self.draw(), batch[1]), batch_idx)

    def state(*callbacks):
        module = Drawing()
        module.draw, module.unused = make(), make()
        return state_of(fit(module, data(3), *callbacks))

    with pytest.warns(GradWatchWarning, match=f"would change the run: the step uses 'draw', which holds {kind}"):
        assert_identical(state(watch := GradWatch(extra_pass=True)), state())
    assert kind in watch.history.unchecked["samples_mixed"]


def test_nor_while_another_thread_of_the_users_runs():
    with in_background(lambda: None), pytest.warns(GradWatchWarning, match="another thread of yours is running"):
        watched(Regressor(), data(2), extra_pass=True)


def test_nor_where_cudnn_keeps_a_recurrent_layers_dropout(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    (module := Regressor()).recurrent = nn.GRU(2, 2, num_layers=2, dropout=0.1).requires_grad_(False)
    with pytest.warns(GradWatchWarning, match="would change the run: cuDNN keeps the random state"):
        watched(module, data(2), extra_pass=True)


def test_a_member_of_a_compiled_enum_is_no_obstacle():
    class Choosing(Regressor):
        def forward(self, x):
            with sdpa_kernel(self.backend):
                return self.net(x)

    (module := Choosing()).backend = SDPBackend.MATH
    assert "samples_mixed" not in watched(module, data(2), extra_pass=True).history.unchecked


def test_a_step_may_copy_its_model_and_add_to_buffers_in_the_extra_pass():
    class Meta(Regressor):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.first += loss
            self.second[1:] += loss
            return loss + 0 * copy.deepcopy(self.net)(batch[0]).detach().sum()

    def state(*callbacks):
        module = Meta()
        module.register_buffer("first", torch.zeros(())), module.register_buffer("second", torch.zeros(2))
        fit(module, data(3), *callbacks)
        return module.state_dict()

    assert_identical(state(watch := GradWatch(extra_pass=True)), state())
    assert "samples_mixed" not in watch.history.unchecked


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("bad", [0, 7, 22, 39])
def test_accumulation_keeps_few_batches_and_the_bad_one_among_them(bad, where, monkeypatch):
    class Root(nn.Linear):
        def forward(self, x):
            return (super().forward(x) * x[:, :1]).abs().sqrt()

    monkeypatch.setattr(batch_cache, "MOST_EARLIER_BYTES", 2**18)
    counts, keep = [], batch_cache.BatchCache.keep
    monkeypatch.setattr(
        batch_cache.BatchCache, "keep", lambda w, *args: keep(w, *args) or counts.append(len(w.microbatches))
    )
    dataset = rows([4 * bad + 1], {"forward": torch.nan, "backward": 0.0}[where])
    settings = {"accumulate_grad_batches": 40}
    (incident,) = watched(Regressor(Root(6, 3)), DataLoader(dataset, 4), settings, on_nonfinite="skip").incidents
    assert (len(counts), max(counts) <= 5) == (40, True)
    assert (incident.origin.phase, incident.samples) == ({"forward": "input"}.get(where, where), (4 * bad + 1,))
    assert bad == 39 or f"It happened in batch {bad}," in incident.message
