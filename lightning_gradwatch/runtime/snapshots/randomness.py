"""The state of the random number generators."""

import ctypes
import random
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

# Threads of these packages neither draw from the global generators nor touch a module's attributes.
_BYSTANDERS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "tqdm", "rich", "tensorboard", "tensorboardX"}
    | {"wandb", "mlflow", "comet_ml", "litlogger", "sentry_sdk", "fsspec", "ipykernel", "IPython", "debugpy", "execnet"}
    | {"zmq", "pytest_timeout"}
)
# These only call the code of others. IPython 8 runs its history's thread through `decorator`.
_CALLERS = sys.stdlib_module_names | {"decorator"}

RandomState = dict[str, Any]
"""By generator: ``"python"``, ``"numpy"``, ``"cpu"``, and the type of an accelerator."""

# How long the generators are watched, before a replay, for draws of other threads.
_WATCH_S = 0.05
_MT19937_BYTES = 4 * 625  # its 624 words, and its place among them


# Generators that a module keeps for itself, each with how to read and write its state.
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
}


def user_threads_are_running() -> bool:
    """Whether another thread is in the user's code. An idle worker of a pool is not, and nor is a logger's thread."""
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    return any(_owner(frame) not in (None, *_BYSTANDERS) for frame in others)


def _owner(top: FrameType) -> str | None:
    """The package of a thread's outermost frame that is not the standard library's."""
    packages = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in traceback.walk_stack(top)]
    return next((package for package in reversed(packages) if package not in _CALLERS), None)


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


class _NumpyState:
    """NumPy's ``get_state`` takes as long as all else that is kept of a small batch, and few steps draw from it."""

    def __init__(self) -> None:
        self._memory = b""
        self._state: Any = None

    def get(self) -> Any:
        generator, owner = np.random.get_bit_generator(), np.random.mtrand._rand  # type: ignore[attr-defined]
        if type(generator) is not np.random.MT19937:
            return np.random.get_state()
        # The owner's fields hold the second of two normal draws, which is made and taken without moving the generator.
        fields = ctypes.string_at(id(owner) + object.__basicsize__, type(owner).__basicsize__ - object.__basicsize__)
        if (memory := fields + ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)) != self._memory:
            self._memory, self._state = memory, np.random.get_state()
        return self._state


class RandomNumbers:
    """The global generators, as a part of a snapshot, but for those in ``leave``."""

    def __init__(self, device: torch.device, leave: Iterable[str] = ()) -> None:
        self._generators = {name: own for name, own in _global_generators(device).items() if name not in leave}
        self._state = self.get()

    def get(self) -> RandomState:
        """Their present state. It reads nothing from an accelerator."""
        return {name: generator.get() for name, generator in self._generators.items()}

    def changed(self, state: RandomState | None = None) -> list[str]:
        """The generators whose state is no longer the saved one, or the given one."""
        state = self._state if state is None else state
        return [
            name for name, own in self._generators.items() if name in state and not _is_same(own.get(), state[name])
        ]

    def set(self, state: RandomState) -> None:
        """Only what differs is set: on CUDA, even setting the present state makes cuDNN reseed its dropout."""
        for name in self.changed(state):
            self._generators[name].set(state[name])

    def restore(self) -> None:
        self.set(self._state)


class OwnDraws(RandomNumbers):
    """Undoes what a library that we call draws on the host, unless another thread may have drawn meanwhile."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._was_alone = not user_threads_are_running()

    def restore(self) -> None:
        if self._was_alone and self.changed() and not user_threads_are_running():
            super().restore()


def drawn_by_other_threads(device: torch.device) -> list[str]:
    """The generators that move while this thread waits."""
    if not user_threads_are_running():
        return []
    before = RandomNumbers(device)
    time.sleep(_WATCH_S)
    return before.changed()


def _global_generators(device: torch.device) -> dict[str, _Generator]:
    on_host = {
        "python": _Generator(random.getstate, random.setstate),
        "numpy": _Generator(_NumpyState().get, np.random.set_state),
        "cpu": _Generator(torch.get_rng_state, torch.set_rng_state),
    }
    module: Any = getattr(torch, device.type, None)  # XLA has none
    if device.type == "cpu" or not hasattr(module, "get_rng_state"):
        return on_host
    own = _Generator(lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device))
    return on_host | {device.type: own}


def _is_same(a: Any, b: Any) -> bool:
    if isinstance(a, torch.Tensor):
        return a.numpy().tobytes() == b.numpy().tobytes()
    if isinstance(a, tuple) and isinstance(a[1], np.ndarray):
        return a is b or (a[2:] == b[2:] and np.array_equal(a[1], b[1]))
    return not isinstance(a, dict) and a == b


def is_generator(value: object) -> bool:
    return type(value) in _GENERATORS


def get_generator_state(generator: object) -> Any:
    return _GENERATORS[type(generator)][0](generator)


def set_generator_state(generator: object, state: Any) -> None:
    _GENERATORS[type(generator)][1](generator, state)
