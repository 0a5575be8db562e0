"""Counts what an accelerator pays for: operators, host reads, collectives and memory."""

import traceback
import weakref
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MEASURING = "lightning_gradwatch.measure"


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = self.reads = self.collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators += 1
        self.reads += func.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "masked_select", "equal")
        self.collectives += "c10d" in func.namespace
        return func(*args, **kwargs or {})

    @contextmanager
    def counting(self):
        """A dispatch mode misses `cpu` and `tolist`. On an accelerator, `numpy` can only follow one of them."""

        def counted(original):
            def method(tensor, *args, **kwargs):
                self.reads += 1
                return original(tensor, *args, **kwargs)

            return method

        with pytest.MonkeyPatch.context() as patch, self:
            for name in ("cpu", "tolist"):
                patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
            yield


class Allocations(TorchDispatchMode):
    """The most bytes that were alive at once, of the storage that our measuring made."""

    def __init__(self):
        super().__init__()
        self.peak, self.alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        callers = (frame.f_globals["__name__"] for frame, _ in traceback.walk_stack(None))
        if any(name.startswith(MEASURING) for name in callers):
            self.alive |= dict.fromkeys(_storages(result) - _storages((args, kwargs)))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


def _storages(value):
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}


def added_per_step(train, watch):
    """What `train(watch)` counts more than `train()`, in each step but the last."""

    def count(*callbacks):
        counter, marks = Counter(), []

        class Mark(L.Callback):
            def on_train_batch_start(self, *_):
                marks.append((counter.operators, counter.reads, counter.collectives))

        with counter.counting():
            train(Mark(), *callbacks)
        return torch.tensor(marks).diff(dim=0)

    return dict(zip(("operators", "reads", "collectives"), (count(watch) - count()).T.tolist(), strict=True))
