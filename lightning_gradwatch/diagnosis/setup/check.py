"""What a check of the set-up is, what it is shown, and how it keeps a few values of a tensor."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.history.errors import Failures, pass_on_if_not_ours
from lightning_gradwatch.history.row import UNCHECKED, Note, Position
from lightning_gradwatch.history.wording import printable
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.distributed import Ranks
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.readable import local_part
from lightning_gradwatch.runtime.snapshots.values import is_plain, unexpanded

T = TypeVar("T")

# What is collected stays on the device for this many batches, and is then read at once. The rules of symptoms need 30
# steps, so their causes are known by then.
FIRST_BATCHES = 24


def excerpt(tensor: Tensor, most: int = 256) -> Tensor:
    """A float32 copy of evenly spaced values. It is empty for a tensor whose values cannot be indexed."""
    values = unexpanded(local_part(tensor))
    if not is_plain(values):
        return torch.zeros(0, dtype=torch.float32, device="cpu")
    stride = values.numel() // most | 1  # an odd one does not stay in one column
    values = values.reshape(-1)[::stride][:most]
    return (values.real if values.is_complex() else values).to(torch.float32, copy=True)


def spread_over(items: Sequence[T], most: int = 8) -> list[T]:
    """Evenly spaced items, with the first and the last."""
    return list(items) if len(items) <= most else [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


class Baseline:
    """Remembers excerpts of some tensors, without reading from the device."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._kept = [(tensor, excerpt(tensor)) for tensor in spread_over(tensors)]

    def has_moved(self) -> bool:
        return any(not torch.equal(excerpt(tensor).cpu(), then.cpu()) for tensor, then in self._kept)


def optimizer_in(facts: dict[str, Any]) -> str:
    """What a message calls the optimizer of a note."""
    name = printable(facts["optimizer"])
    return name if facts["index"] is None else f"optimizer {facts['index']} ({name})"


@dataclass
class Batch:
    """One batch as the training step gets it.

    Attributes:
        number: How many batches came before it in this run.
        arguments: Those of the training step, or ``None`` if they are not known.
        is_compiled: Whether the step is known to run compiled code.
        around_step: Takes contexts that end when the training step has returned.
    """

    number: int
    position: Position
    arguments: Any
    is_compiled: bool
    around_step: ExitStack

    @cached_property
    def tensors(self) -> list[Tensor]:
        found = tensors_in(self.arguments, objects=True)
        return [t for t in found if is_plain(t) and t.ndim and t.numel() and not isinstance(t, nn.Parameter)]


class SetupCheck:
    """One look at the set-up. Its methods are called in the order in which they stand, until it is done.

    It changes nothing, runs none of the user's code, and waits for the device only a few times in a run.

    Attributes:
        step: The open step, or the last.
    """

    kinds: ClassVar[tuple[str, ...]]
    """The topics of its notes."""
    needs_batches: ClassVar[bool] = True
    """Whether it waits until the adapter shows a batch."""
    needs_sites: ClassVar[bool] = False
    """Whether autograd nodes must know where they were made, for as long as it is not done."""

    def __init__(self, adapter: Adapter, layers: Layers, failures: Failures, notes: list[Note]) -> None:
        self.adapter, self.layers, self._failures, self._notes = adapter, layers, failures, notes
        self.ranks: Ranks = adapter.layout.ranks
        self.is_done = False
        self.step = 0
        self._noted: set[str] = set()

    def begin(self) -> None:
        """Before training."""

    def on_training_start(self) -> None:
        """After the user's hooks for the start of training."""

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        """Before the forward. The hooks come off after it."""

    def on_loss(self, graph: LossGraph) -> None:
        """Just before a backward pass."""

    def on_update(self, optimizer: int) -> None:
        """After an optimizer's step."""

    def on_refusal(self, optimizer: int) -> None:
        """In place of that, if the step was called and the guard left it out."""

    def on_step_end(self) -> None:
        """All ranks are here, so a check may send collectives."""

    def on_norms(self, readings: Sequence[GradNormResult]) -> None:
        """After each of the first steps and each measured one, also if it is done. It may take up its work again."""

    def around_validation_step(self, loader: int) -> AbstractContextManager[None]:
        """It is left out where the step runs compiled code, which a function mode would have compiled again."""
        return nullcontext()

    def on_validation_end(self) -> None:
        pass

    def on_run_end(self) -> None:
        """Say what can be said of a run that was over before the check was."""

    def on_last_look(self) -> None:
        """After that, also if it is done."""

    def note(self, kind: str, step: int | None = None, **facts: Any) -> None:
        """Without facts, it says that nothing is wrong."""
        if facts or kind not in self._noted:
            self._notes.append(Note(kind, self.step if step is None else step, facts))
        self._noted.add(kind)

    def cannot_judge(self, kind: str, reason: str) -> None:
        """``reason`` follows "because". A kind that has been judged stays so."""
        if kind not in self._noted:
            self._notes.append(Note(kind, self.step, {UNCHECKED: reason}))

    def layers_of(self, parameters: Sequence[Tensor]) -> list[str]:
        owners = (self.layers.owners.get(id(parameter)) for parameter in parameters)
        return list(dict.fromkeys(self.layers.entries[index].name for index in owners if index is not None))

    def isolated(self, method: Callable[..., None], *args: Any) -> None:
        """Call it where its operators leave no graph, and meet no autocast and no mode of the user's."""
        with private.outside_modes(), private.no_grad_no_autocast():
            method(*args)

    def attempt(self, method: Callable[..., None], *args: Any) -> None:
        """Call one of its methods. A failure costs one warning and ends the check."""
        try:
            self.isolated(method, *args)
        except Exception as error:
            pass_on_if_not_ours(error)
            self.is_done = True
            for kind in self.kinds:
                self.cannot_judge(kind, f"its check failed with {type(error).__name__}")
            self._failures.report(f"check for {' and '.join(self.kinds)}", error)
