"""Runs a healthy step once more, eagerly and leaving no trace, for what its real run cannot show."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from lightning_gradwatch.history.errors import Failures, describe_error, pass_on_if_not_ours
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.origin.batch_cache import fresh
from lightning_gradwatch.origin.invocation import used_by
from lightning_gradwatch.origin.replay_mode import Lockstep, NeedsOtherRanks, ReplayMode
from lightning_gradwatch.runtime.adapter import Adapter, NoReplay
from lightning_gradwatch.runtime.graph import leaves_of
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.modules import is_real
from lightning_gradwatch.runtime.nested import put_together, take_apart
from lightning_gradwatch.runtime.patching import replaced
from lightning_gradwatch.runtime.snapshots.randomness import user_threads_are_running
from lightning_gradwatch.runtime.snapshots.untouched import obstacles_in, untouched
from lightning_gradwatch.runtime.snapshots.values import alias_of

_NOT_ALLOWED = "the extra pass is off, which extra_pass=True turns on"
_OUT_OF_MEMORY = "the extra pass ran out of memory"


class ExtraPass:
    """Runs the extra pass, or knows why it cannot.

    The pass comes before the step's real forward, and so meets the same weights and draws the same numbers.

    Attributes:
        why_not: Why there is none in this run, in words that follow "because". It is the same on every rank.
        has_given_up: Whether that reason came up in mid-run, and the user has been told.
    """

    def __init__(self, adapter: Adapter, options: Options, failures: Failures) -> None:
        self._adapter, self._failures = adapter, failures
        self._scale: Tensor | None = None
        self.why_not: str | None = None
        self.has_given_up = False
        if isinstance(adapter.replay, NoReplay):
            self.why_not = adapter.replay.reason
        elif is_sharded(adapter.module):
            self.why_not = "a sharded model cannot have an extra pass"
        elif not (adapter.is_dev_run if options.extra_pass is None else options.extra_pass):
            self.why_not = _NOT_ALLOWED

    @property
    def ran_out_of_memory(self) -> bool:
        return self.has_given_up

    @property
    def is_ready(self) -> bool:
        """False also while a lazy module waits for its first forward, which draws its weights."""
        module = self._adapter.module
        return self.why_not is None and all(map(is_real, chain(module.parameters(), module.buffers())))

    def run(
        self,
        task: str,
        arguments: tuple[Any, ...],
        around: Callable[[], AbstractContextManager[Any]] = nullcontext,
        backward: Callable[..., None] | None = None,
    ) -> bool:
        """Returns whether the pass ran to its end on all ranks. Every rank must call it. It never raises.

        Args:
            task: What the pass is for, in words that follow "could not".
            arguments: Those of the training step. It gets copies.
            around: Is entered around the step. What it changes on the model, such as a mode, is put back too.
            backward: Is called with the loss in place of each backward pass. By default, it is ``differentiate``.
        """
        if not self.is_ready:
            return False
        ranks, problem, is_out_of_memory = self._adapter.layout.ranks, None, False
        if reason := next(filter(None, ranks.all_gather_object(self._why_it_would_leave_a_trace(arguments))), None):
            self.why_not, self.has_given_up = f"the extra pass would change the run: {reason}", True
            self._failures.report(task, self.why_not)
            return False
        lockstep = Lockstep(ranks)
        try:
            self._run(arguments, around, backward or self.differentiate, lockstep)
        except NeedsOtherRanks:
            pass
        except Exception as error:
            pass_on_if_not_ours(error)
            problem, is_out_of_memory = describe_error(error), _is_out_of_memory(error)
        if ranks.size > 1:
            lockstep.finish(failed=problem is not None)
        if problem is None and not lockstep.has_broken:
            return True
        problems, shortages = zip(*ranks.all_gather_object((problem, is_out_of_memory)), strict=True)
        if any(shortages):
            self.why_not, self.has_given_up = _OUT_OF_MEMORY, True
            self._failures.report(task, f"{_OUT_OF_MEMORY}, and will not be tried again")
        else:
            cause = next(filter(None, problems), None)
            self._failures.report(task, f"the extra pass raised {cause}" if cause else "the ranks' collectives differ")
        return False

    def differentiate(
        self,
        loss: Tensor,
        gradient: Any = None,
        retain_graph: Any = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        """Stands in for ``loss.backward``, under the loss scale, without waking DDP or an optimizer that hooks it."""
        if not loss.requires_grad or not (leaves := leaves_of(loss) if inputs is None else inputs):
            return
        leaves = [leaves] if isinstance(leaves, Tensor) else list(leaves)
        scaled = loss if self._scale is None else loss * self._scale
        # A part of the graph may have been made before the step, and must outlive this.
        gradients = torch.autograd.grad(scaled, leaves, gradient, True, create_graph, allow_unused=True)
        own = set(map(id, self._adapter.module.parameters()))
        for leaf, found in zip(leaves, gradients, strict=True):
            if found is not None and id(leaf) in own:  # the step's own code may go on to read them
                found = found if self._scale is None else found / self._scale
                leaf.grad = found if leaf.grad is None else leaf.grad + found

    def _why_it_would_leave_a_trace(self, arguments: tuple[Any, ...]) -> str | None:
        if user_threads_are_running():
            return "another thread of yours is running, so what the step changes cannot be put back"
        if not self._adapter.is_dev_run and any(map(_has_cudnn_dropout, self._adapter.module.modules())):
            return "cuDNN keeps the random state of a recurrent layer's dropout, and that cannot be put back"
        for name, kind in obstacles_in(self._adapter.module, used_by(arguments)):
            return f"the step uses {name!r}, which holds {kind}, and that cannot be put back"
        return None

    def _run(
        self,
        arguments: tuple[Any, ...],
        around: Callable[[], AbstractContextManager[Any]],
        backward: Callable[..., None],
        lockstep: Lockstep,
    ) -> None:
        adapter = self._adapter
        assert not isinstance(adapter.replay, NoReplay)
        self._scale, copies = adapter.loss_scale(), put_together(take_apart(alias_of, arguments, objects=True), fresh)
        without_reentry = SimpleNamespace(apply=_checkpoint_without_reentry)
        with (
            untouched(adapter.module, adapter.layout.ranks.device, used_by(arguments)),
            self._other_gradients_hidden(),
            torch.compiler.set_stance("force_eager"),
            torch.autograd.set_detect_anomaly(False),  # a NaN is for the real step to meet
            torch.enable_grad(),
            replaced(checkpoint, "torch.utils.checkpoint.CheckpointFunction", without_reentry),
            ReplayMode(adapter.module, lockstep).active(sys._getframe()),
            around(),
            adapter.replay() as rerun,
        ):
            rerun(copies, backward)

    @contextmanager
    def _other_gradients_hidden(self) -> Iterator[None]:
        """The step's ``zero_grad`` also reaches what an optimizer holds outside the model."""
        with ExitStack() as undo:
            for parameter in chain.from_iterable(map(self._adapter.layout.parameters, self._adapter.optimizers())):
                if parameter.grad is not None:
                    undo.callback(setattr, parameter, "grad", parameter.grad)
                    parameter.grad = None
            yield


def _checkpoint_without_reentry(function: Callable[..., Any], keeps_random_state: bool, *args: Any) -> Any:
    """Reentrant checkpointing refuses ``autograd.grad``. Like it, this gives no gradient unless an input wants one."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args)):
        return checkpoint.checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_random_state)


def _has_cudnn_dropout(module: nn.Module) -> bool:
    if not (isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1):
        return False
    return torch.backends.cudnn.is_acceptable(next(module.parameters()))


def _is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's allocator has a class of its own for it."""
    says_so = re.search(r"out of memory|(can't|cannot) allocate memory|not enough memory", str(error), re.IGNORECASE)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or says_so is not None
