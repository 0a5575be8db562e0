"""Finds out, without a collective or a clock, whether every rank has entered a loop's watch."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from lightning_gradwatch.history.options import Options
from lightning_gradwatch.integrations.loop.adapter import LoopAdapter
from lightning_gradwatch.runtime import private


class Rendezvous:
    """Each rank signs in at the process group's store, and works alone until it knows that all the others have.

    It knows after the first backward that exchanged gradients, since every rank has come into the loop by then.

    Args:
        sync_ranks: Is called once, when it is known who is there. It may use collectives.
        tell: Warns the user.
    """

    _open = 0
    """How many watches this process is in. One that is inside another has keys of its own."""

    def __init__(
        self, adapter: LoopAdapter, options: Options, sync_ranks: Callable[[], None], tell: Callable[[str], None]
    ) -> None:
        self._adapter, self._options, self._sync_ranks, self._tell = adapter, options, sync_ranks, tell
        self._ranks = adapter.layout.ranks
        self._rank, self._size = self._ranks.rank, self._ranks.size
        self._all, self._lead = (f"gradwatch/{Rendezvous._open}/{who}" for who in ("all", "lead"))
        self._has_met, self._sign_out = False, ExitStack()

    @property
    def has_peers(self) -> bool:
        return self._size > 1

    def sign_in(self, undo: ExitStack) -> None:
        if self.has_peers:
            self._ranks.go_alone()
            Rendezvous._open += 1
            undo.callback(lambda: setattr(Rendezvous, "_open", Rendezvous._open - 1))
            undo.push(self._sign_out)
            store = private.process_group_store()
            for key in [self._lead] * (self._rank == 0) + [self._all]:
                store.add(key, 1)
                self._sign_out.callback(_take_back, store, key)

    def after_backward(self) -> None:
        if all(wrapper.require_backward_grad_sync for wrapper in self._adapter.replicas):
            self.settle()

    def settle(self) -> None:
        """Before anything that needs the other ranks, at a point that no rank passes until all have reached it."""
        has_met, self._has_met = self._has_met, True
        if self.has_peers and not has_met and not self._is_uneven():
            self._count()
        if (self._ranks.size > 1 or (self.has_peers and not has_met)) and self._is_uneven():
            self._work_alone("DDP's `join` lets the ranks take different numbers of steps", "Give them equal inputs")
        if not has_met:
            self._sync_ranks()

    def before_leaving(self) -> None:
        """A rank that had no batch in this ``join`` has not yet seen it."""
        if self._is_uneven():
            self._ranks.go_alone()

    def _is_uneven(self) -> bool:
        return any(map(private.is_in_join, self._adapter.replicas))

    def _count(self) -> None:
        torch.zeros((), device=self._ranks.device).item()  # an accelerator's all-reduce has only been launched
        store = private.process_group_store()
        if (present := store.add(self._all, 0)) >= self._size:
            self._ranks.rejoin()
            return
        cause, remedy = f"only {present} of the {self._size} ranks entered it", "Enter it on all of them"
        if self._rank != 0 and not store.add(self._lead, 0):
            raise RuntimeError(
                f"`watch_loop` was entered on rank {self._rank}, but not on rank 0, which is the one that writes and "
                "logs. Enter it on every rank."
            )
        self._work_alone(cause, f"{remedy}; only rank 0 writes and logs")

    def _work_alone(self, cause: str, remedy: str) -> None:
        self._ranks.go_alone()
        options = self._options
        obstacles = {
            "the model is sharded": self._adapter.is_sharded,
            'on_nonfinite="skip" on one rank would make the replicas differ': options.on_nonfinite == "skip",
            "`spike_threshold` on one rank would make the replicas differ": options.spike_threshold is not None,
        }
        if obstacle := next((text for text, holds in obstacles.items() if holds), None):
            raise RuntimeError(f"`watch_loop` cannot work across the ranks, because {cause}, and {obstacle}. {remedy}.")
        self._tell(
            f"`watch_loop` works on each rank alone, because {cause}. The gradients and weights are those of all "
            f"ranks, but the activations, the loss and a replay are those of rank 0's own batches. {remedy}."
        )


def _take_back(store: torch.distributed.Store, key: str) -> None:
    if torch.distributed.is_initialized():  # the loop may have ended the group, and with it the store
        store.add(key, -1)
