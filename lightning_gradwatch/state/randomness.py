"""The state of the random number generators."""

import random
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def get_random_state(device: torch.device) -> RandomState:
    """The global generators of Python, NumPy and torch. It reads nothing from an accelerator."""
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type not in ("cpu", "meta"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(state: RandomState, device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


class RandomNumbers:
    """The global generators, as a part of a snapshot."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._state = device, get_random_state(device)

    def restore(self) -> None:
        set_random_state(self._state, self._device)


# Generators that a module keeps for itself, each with how to read and write its state.
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
}


def is_generator(value: object) -> bool:
    return type(value) in _GENERATORS


def get_generator_state(generator: object) -> Any:
    return _GENERATORS[type(generator)][0](generator)


def set_generator_state(generator: object, state: Any) -> None:
    _GENERATORS[type(generator)][1](generator, state)
