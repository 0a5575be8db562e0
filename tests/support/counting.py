"""Counts what an accelerator pays for: launches, host reads, collectives and memory."""

import traceback
import weakref
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MEASURING = tuple(
    f"lightning_gradwatch.{folder}"
    for folder in ("measure", "guard.state", "guard.guard", "guard.squares", "runtime.distributed")
)


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.reads = self.collectives = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.launches += not func.is_view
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
        if _is_measuring():
            self.alive |= dict.fromkeys(_storages(result) - _storages((args, kwargs)))
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return result


class Launches(TorchDispatchMode):
    """The kernels that our measuring would launch on CUDA, and the bytes that they would read and write."""

    def __init__(self):
        super().__init__()
        self.count = self.bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if getattr(leaf, "is_meta", False)]
        name = func.overloadpacket.__name__
        if tensors and not func.is_view and "empty" not in name and _is_measuring():
            self.count += -(-len(args[0]) // 64) if name == "cat" else 1  # it takes 64 strided tensors at a time
            self.bytes += sum(tensor.nbytes for tensor in tensors)
        return result


def _is_measuring():
    return any(frame.f_globals["__name__"].startswith(MEASURING) for frame, _ in traceback.walk_stack(None))


def _storages(value):
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)}


def added_per_step(train, watch):
    """What `train(watch)` counts more than `train()`, in each step but the last."""

    def count(*callbacks):
        counter, marks = Counter(), []

        class Mark(L.Callback):
            def on_train_batch_start(self, *_):
                marks.append((counter.launches, counter.reads, counter.collectives))

        with counter.counting():
            train(Mark(), *callbacks)
        return torch.tensor(marks).diff(dim=0)

    return dict(zip(("launches", "reads", "collectives"), (count(watch) - count()).T.tolist(), strict=True))
