"""Adds what we know to a run's exception: a non-finite value, a device-side assert, or DDP's unused parameters."""

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_gradwatch.guard.message import device_assert_message
from lightning_gradwatch.history.errors import is_device_assert, warn
from lightning_gradwatch.history.row import Position
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.runtime.modules import named_state
from lightning_gradwatch.watcher import Watcher


def survives(error: Exception, watcher: Watcher, can_go_on: bool = True) -> bool:
    """Whether the step was dropped and training goes on. If not, the exception has our message, where there is one."""
    if (incident := watcher.on_forward_error(error, can_go_on)) is None:
        return False
    if incident.action != "raised":
        return True
    _add_note(error, incident.message)
    return False


def note_device_assert(error: BaseException | None, position: Position, watcher: Watcher) -> None:
    """For the exception that ends a run. The guard's read is often the first to meet it, far from its cause."""
    if error is not None and is_device_assert(error):
        _add_note(error, device_assert_message(position, watcher.policy.past(0).trend))


def _add_note(error: BaseException, message: str) -> None:
    vars(error).setdefault("__notes__", []).append(message)
    if sys.version_info < (3, 11):  # which prints no notes
        warn(message)


def lost_loss(module: nn.Module) -> Tensor:
    """A NaN with zero gradients, since the code after a step expects a loss, and gradients once it has used that."""
    terms = [parameter.flatten()[:0].sum().real.float() for parameter in module.parameters() if parameter.requires_grad]
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0]) + math.nan


class UnusedParameters:
    """Adds the names of unused parameters to DDP's error."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sentence = ""
        self._model = trainer.strategy.model

    def look(self) -> None:
        """Called before an update. DDP fails on its next forward, or hangs first, so a warning goes out at once."""
        model = self._model
        if not isinstance(model, DistributedDataParallel) or model.find_unused_parameters or model.static_graph:
            return
        module = self._trainer.lightning_module
        if unused := {id(p) for p in module.parameters() if p.requires_grad and p.grad is None}:
            names = [n for n, t in named_state(module) if id(t) in unused and n not in model.parameters_to_ignore]
            is_first, rank = not self._sentence, self._trainer.global_rank
            self._sentence = f"These parameters got no gradient on rank {rank}: {listing(names, 20)}." if names else ""
            if names and is_first and len(self._trainer.optimizers) == 1:
                warn(f"{self._sentence} DDP needs one for each, unless find_unused_parameters=True.")

    def explain(self, on_exception: Callable[[BaseException], None], error: BaseException) -> None:
        """Wraps the strategy's ``on_exception``, which rewrites the text of that error."""
        is_ddp_error = "Expected to have finished reduction" in str(error)
        on_exception(error)
        if is_ddp_error and self._sentence:
            error.args = (f"{error.args[0]}\n{self._sentence}", *error.args[1:])
