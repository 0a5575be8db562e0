"""What a host does when a training step raises because of a non-finite value, or a kernel's check fails."""

import math
import sys

from torch import Tensor, nn

from lightning_gradwatch.origin.message import device_assert_message
from lightning_gradwatch.records.problems import is_device_assert, warn
from lightning_gradwatch.records.row import Position
from lightning_gradwatch.watcher.watcher import Watcher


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
