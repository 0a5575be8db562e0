"""Runs a step again under the tracer."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.model.hooks import hooks_muted
from lightning_gradwatch.model.host import Replay
from lightning_gradwatch.model.names import device_of, require_module
from lightning_gradwatch.origin.tracer import Found, Trace, Tracer
from lightning_gradwatch.origin.window import Moment
from lightning_gradwatch.records.events import Origin
from lightning_gradwatch.state.randomness import RandomNumbers
from lightning_gradwatch.state.untouched import untouched


def find_origin(compute_loss: Callable[[], Any], module: nn.Module) -> Origin | None:
    """Run ``compute_loss()`` and its backward, and say where the value that spoils them is born.

    The module's weights, gradients, buffers and attributes, and the random state, are left as they were.

    Args:
        compute_loss: Takes no arguments and returns the loss. If the model is random, seed it in there.
        module: The model, from which layers take their names.

    Returns:
        The origin, or ``None`` if the loss and the gradients are finite.

    Example::

        find_origin(lambda: F.mse_loss(model(x), y), model)
    """
    if not callable(compute_loss):
        raise TypeError(
            f"`compute_loss` must be a function that returns the loss, but got a {type(compute_loss).__name__}."
        )

    def run(tracer: Tracer) -> None:
        result = compute_loss()
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(result).__name__}"
            raise TypeError(f"`compute_loss` must return the loss as a tensor with one value, but returned {got}.")
        tracer.backward(loss)

    with untouched(require_module(module), device_of(module)):
        found = _trace(module, run, strangers_are_inputs=True)
    return found.origin if found else None


def replay(
    module: nn.Module, moments: Sequence[Moment], replaying: Replay, generators: RandomNumbers
) -> tuple[Trace, int] | None:
    """The trace of the first batch that fails, with its index. The caller must keep the module ``untouched``."""
    for moment in moments:
        moment.rewind(generators)
        arguments = moment.fresh_arguments()

        def run(tracer: Tracer, arguments: tuple[Any, ...] = arguments) -> None:
            tracer.note_batch(arguments[0])
            with replaying() as rerun:
                rerun(arguments, tracer.backward)
            tracer.check_gradients()

        if found := _trace(module, run, strangers_are_inputs=False):
            return found, moment.batch_idx
    return None


def _trace(module: nn.Module, run: Callable[[Tracer], None], strangers_are_inputs: bool) -> Trace | None:
    tracer = Tracer(module, strangers_are_inputs)
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_detect_anomaly(False),  # it would raise before we have seen where the value goes
            torch.enable_grad(),
            hooks_muted(),
            tracer.tracing(sys._getframe()),
        ):
            run(tracer)
    except Found as found:
        return found.trace
    return None
