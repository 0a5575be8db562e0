"""Decides which ranks replay a step, alone or together, and gathers what they found."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from lightning_gradwatch.model.host import Host, NoReplay
from lightning_gradwatch.model.layout import is_sharded
from lightning_gradwatch.origin.lockstep import Lockstep, NeedsOtherRanks
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.replay import Replayer
from lightning_gradwatch.origin.samples import RowFinder, Suspects
from lightning_gradwatch.origin.symptoms import Account
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.origin.window import Microbatch, Window
from lightning_gradwatch.records.problems import Failures, describe_error

NOT_AGAIN = "the replay did not fail: the step depends on something that is not replayed"
_ELSEWHERE = "it began on another rank"
_NO_CALL = (
    "the loop shows neither its batch nor its loss. With `loss = watch.call(compute_loss, batch)` it gets the "
    "operator, the line and a saved reproduction, as `find_origin(compute_loss, module)` gives the first two"
)


class Inquiry:
    """Looks into the step that is in the window.

    Args:
        rewound: Gives the model's tensors the values that the step began with, for the length of a block.
        from_start: The parameters and buffers that were not finite when training began.
    """

    def __init__(
        self,
        host: Host,
        window: Window,
        rewound: Callable[[], AbstractContextManager[Any]],
        from_start: Collection[str],
        failures: Failures,
    ) -> None:
        self._host, self._window, self._failures = host, window, failures
        self._rewound, self._from_start, self._rows = rewound, from_start, RowFinder()

    def accounts(self, obstacle: str | None, first_bad_rank: int | None = None) -> list[Account]:
        """Every rank's account. Every rank must call it.

        A rank that may be guilty tries alone first. All replay together only if the step needs their collectives.

        Args:
            obstacle: Why there is to be no replay, if that is so.
            first_bad_rank: The first whose loss is not finite. Without one, any rank may be guilty.
        """
        ranks = self._host.layout.ranks
        obstacle = obstacle or self.obstacle()
        if obstacle or first_bad_rank not in (None, ranks.rank):
            own = Account(why_unknown=obstacle or _ELSEWHERE)
        elif is_sharded(self._host.module):
            own = Account(why_unknown="another rank could not join the replay", needs_other_ranks=True)
        else:
            own = self._attempt(lambda replayer: replayer.trace(self._window.microbatches))
        reports = ranks.share((self._with_suspects(own, is_alone=True), obstacle))
        accounts = [account for account, _ in reports]
        is_needed = any(a.needs_other_ranks for a in accounts) and not any(a.trace for a in accounts)
        if is_needed and not any(obstacle for _, obstacle in reports):
            accounts = ranks.share(self._with_suspects(self._together(), is_alone=False))
            failed = [account.why_unknown for account in accounts if account.has_raised]
            return [replace(account, why_unknown=next(iter(failed), account.why_unknown)) for account in accounts]
        return accounts

    def account_of_error(self, error: Exception) -> Account | None:
        """``None`` unless a non-finite value made the last batch raise. It takes no collective."""
        if self.obstacle() or is_sharded(self._host.module):
            return None
        account = self._attempt(lambda replayer: replayer.trace_failure(self._window.microbatches, error))
        return account.trace and self._with_suspects(account, is_alone=True)

    def samples(self) -> Suspects:
        """The samples of this rank's batches, with none singled out."""
        return Suspects(
            present=[
                i for microbatch in self._window.microbatches if microbatch.samples for i in microbatch.samples.indices
            ]
        )

    def obstacle(self) -> str | None:
        if isinstance(self._host.replay, NoReplay):
            return self._host.replay.reason
        is_unseen = not (self._host.sees_batches or self._window.microbatches)
        return self._window.incomplete or (_NO_CALL if is_unseen else None)

    def _together(self) -> Account:
        host, lockstep = self._host, Lockstep(self._host.layout.ranks)

        def trace(replayer: Replayer) -> Trace | None:
            return replace(replayer, rewound=self._rewound_with_gradients).trace_together(
                self._window.microbatches, lockstep
            )

        account = self._attempt(trace)
        if lockstep.has_broken:
            if account.needs_other_ranks:
                account = Account(why_unknown="the ranks replayed it together, and one of them took another path")
            account.has_broken_the_run = not host.layout.recover()
        return account

    @contextmanager
    def _rewound_with_gradients(self) -> Iterator[None]:
        with self._rewound(), self._host.layout.keeping_gradients():
            yield

    def _replayer(self) -> Replayer:
        host: Any = self._host
        return Replayer(host.module, self._window.device, host.replay, self._rewound, self._from_start, host.transfer)

    def _attempt(self, replay: Callable[[Replayer], Trace | None]) -> Account:
        account = attempt(lambda: replay(self._replayer()))
        if account.trace is not None:
            account.batch_idx = self._window.microbatches[account.trace.microbatch].batch_idx
        return account

    def _with_suspects(self, account: Account, is_alone: bool) -> Account:
        def passes(microbatch: Microbatch) -> bool:
            with suppress(NeedsOtherRanks):
                return is_alone and self._replayer().passes(microbatch)
            return False

        microbatches, trace = self._window.microbatches, account.trace
        with self._failures.contained("name the samples of a failing step"):
            if trace is None or trace.birth.reason.cause is Cause.OTHER_RANK:
                account.suspects = self._rows.from_batches(microbatches)
            elif trace.origin.phase != "setup" and trace.birth.reason.cause not in (Cause.WEIGHT, Cause.CARRIED):
                account.suspects = self._rows.from_trace(microbatches, trace, passes)
        return account


def attempt(replay: Callable[[], Trace | None]) -> Account:
    """The account of a replay, however that ends. The policy must apply even if it runs out of memory."""
    try:
        trace = replay()
    except NeedsOtherRanks:
        return Account(
            why_unknown="the step calls a collective, which one rank cannot replay alone", needs_other_ranks=True
        )
    except Exception as error:
        return Account(why_unknown=f"the replay itself raised {describe_error(error)}", has_raised=True)
    return Account(why_unknown=NOT_AGAIN) if trace is None else Account(trace.origin, trace)


def first_traced(accounts: list[Account]) -> int | None:
    """The rank on which it began. One that was sent the value, or met it later, did not begin it."""
    claims = [(a.trace.microbatch, a.trace.birth.claim, rank) for rank, a in enumerate(accounts) if a.trace is not None]
    return min(claims)[-1] if claims else None
