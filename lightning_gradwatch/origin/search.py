"""Decides which ranks replay a step, alone or together, and gathers what they found."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import Tensor

from lightning_gradwatch.history.errors import Failures, describe_error, pass_on_if_not_ours
from lightning_gradwatch.history.events import Origin
from lightning_gradwatch.history.wording import printable
from lightning_gradwatch.origin.batch_cache import BatchCache, Microbatch
from lightning_gradwatch.origin.evidence import frames_hold_nonfinite, holds_nonfinite, names_nonfinite
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.replay import Replayer
from lightning_gradwatch.origin.replay_mode import Lockstep, NeedsOtherRanks
from lightning_gradwatch.origin.samples import RowFinder, Suspects
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.runtime.adapter import Adapter, NoReplay, Replay
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.snapshots.reachable import ITERATOR, QUEUE, Obstacle
from lightning_gradwatch.runtime.snapshots.untouched import obstacles_in

_LONGEST_ERROR = 200

NOT_AGAIN = "the replay did not fail: the step depends on something that is not replayed"
_ELSEWHERE = "it began on another rank"
_NO_CALL = (
    "the loop shows neither its batch nor its loss. With `loss = watch.call(compute_loss, batch)` it gets the "
    "operator, the line and a saved reproduction, as `find_origin(compute_loss, module)` gives the first two"
)


@dataclass
class ReplayResult:
    """What one rank found by replaying a step: a trace, or why there is none."""

    origin: Origin | None = None
    trace: Trace | None = None
    batch_idx: int | None = None
    call: int = 0
    """How many calls of the training step came before the failing one, in its step."""
    why_unknown: str = ""
    error_words: str = ""
    """Those of the exception that the replay raised. They may quote the user's data."""
    is_late: bool = False
    """The origin was inferred from a check of the state, which may come some steps after it."""
    needs_other_ranks: bool = False
    has_raised: bool = False
    has_broken_the_run: bool = False
    """A replay of all ranks was left in its middle, and the framework cannot go on from there."""
    suspects: Suspects = field(default_factory=Suspects)
    rank: int | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def cause(self) -> Cause | None:
        return None if self.trace is None else self.trace.source.reason.cause


def words_of(error: Exception) -> str:
    """What an incident's message quotes of an exception, after its class. It may be the user's data."""
    return printable(describe_error(error)[:_LONGEST_ERROR]).removeprefix(type(error).__name__)


class OriginSearch:
    """Looks for the origin in the step whose batches are in the cache.

    Args:
        rewound: Gives the model's tensors the values that the step began with, for the length of a block.
        from_start: The parameters and buffers that were not finite when training began.
    """

    def __init__(
        self,
        adapter: Adapter,
        batch_cache: BatchCache,
        rewound: Callable[[], AbstractContextManager[Any]],
        from_start: Collection[str],
        failures: Failures,
    ) -> None:
        self._adapter, self._batch_cache, self._failures = adapter, batch_cache, failures
        self._rewound, self._from_start, self._rows = rewound, from_start, RowFinder(self._without_trace)

    def results(self, obstacle: str | None, first_bad_rank: int | None = None) -> list[ReplayResult]:
        """Every rank's result. Every rank must call it.

        A rank that may be guilty tries alone first. All replay together only if the step needs their collectives.

        Args:
            obstacle: Why there is to be no replay, if that is so.
            first_bad_rank: The first whose loss is not finite. Without one, any rank may be guilty.
        """
        ranks = self._adapter.layout.ranks
        obstacle = obstacle or self.obstacle()
        if obstacle or first_bad_rank not in (None, ranks.rank):
            own = ReplayResult(why_unknown=obstacle or _ELSEWHERE)
        elif is_sharded(self._adapter.module):
            own = ReplayResult(why_unknown="another rank could not join the replay", needs_other_ranks=True)
        else:
            own = self._attempt(lambda replayer: replayer.trace(self._batch_cache.microbatches))
        reports = ranks.all_gather_object(
            (self._with_suspects(own, is_alone=True), obstacle, len(self._batch_cache.microbatches))
        )
        results, obstacles, counts = map(list[Any], zip(*reports, strict=True))
        is_needed = any(a.needs_other_ranks for a in results) and not any(a.trace for a in results)
        if is_needed and not any(obstacles):
            results = ranks.all_gather_object(self._with_suspects(self._together(max(counts)), is_alone=False))
            if failed := next((result for result in results if result.has_raised), None):
                return [replace(a, why_unknown=failed.why_unknown, error_words=failed.error_words) for a in results]
        return results

    def result_of_error(self, error: Exception, state_is_finite: Callable[[], bool]) -> ReplayResult | None:
        """``None`` unless a non-finite value made the last batch raise. It takes no collective."""
        if is_sharded(self._adapter.module) or not self._has_evidence(error, state_is_finite) or self.obstacle():
            return None
        result = self._attempt(lambda replayer: replayer.trace_failure(self._batch_cache.microbatches, error))
        return result.trace and self._with_suspects(result, is_alone=True)

    def samples(self) -> Suspects:
        """The samples of this rank's batches, with none singled out."""
        return Suspects(present=list(self._batch_cache.indices))

    def rows_of_spike(self, parameters: Sequence[Tensor], norm: float, usual: float) -> Suspects:
        """The row without which the norm of these parameters' gradients is nearer the usual one. No collective."""
        if is_sharded(self._adapter.module) or self.obstacle():
            return Suspects()
        with self._failures.contained("name the samples of a spike"), suppress(NeedsOtherRanks):
            replayer, microbatches = self._replayer(), self._batch_cache.microbatches
            norms = [replayer.gradient_norm(microbatch, parameters) for microbatch in microbatches]
            if (largest := max(norms)) >= norm / 2:
                bound = largest * math.sqrt(usual / norm)
                microbatch = microbatches[norms.index(largest)]
                return self._rows.by_trial(microbatch, set(), lambda m: replayer.gradient_norm(m, parameters) < bound)
        return Suspects()

    def obstacle(self) -> str | None:
        if isinstance(self._adapter.replay, NoReplay):
            return self._adapter.replay.reason
        is_unseen = not (self._adapter.sees_batches or self._batch_cache.microbatches)
        if reason := self._batch_cache.incomplete or (_NO_CALL if is_unseen else None):
            return reason
        queues = [obstacle.name for obstacle in self._unrestorable() if obstacle.kind == QUEUE]
        return f"the step uses {queues[0]!r}, which holds {QUEUE}, and a replay might wait on it" if queues else None

    def _unrestorable(self) -> list[Obstacle]:
        with self._failures.contained("see what a step uses"):
            return obstacles_in(
                self._adapter.module, [o for each in self._batch_cache.microbatches[-1:] for o in each.others]
            )
        return []

    def _has_evidence(self, error: Exception, state_is_finite: Callable[[], bool]) -> bool:
        """Whether to run a step that raised again. One that draws from an iterator would lose a batch to that."""
        if names_nonfinite(error):
            return True
        with self._failures.contained("look for non-finite values behind an exception"):
            batches = [microbatch.arguments for microbatch in self._batch_cache.microbatches[-1:]]
            if any(map(holds_nonfinite, batches)) or frames_hold_nonfinite(error) or not state_is_finite():
                return all(obstacle.kind != ITERATOR for obstacle in self._unrestorable())
        return False

    def _without_trace(self, function: Callable[[], Any], start: Microbatch, others: Sequence[Any]) -> Any:
        replayer = self._replayer()
        if isinstance(self._adapter.replay, NoReplay):
            replayer = replace(replayer, replaying=cast(Replay, nullcontext))
        return replayer.without_trace(function, start, others)

    def _together(self, count: int) -> ReplayResult:
        """A rank that has kept fewer than ``count`` batches repeats its last, for the others' collectives."""
        adapter, lockstep, kept = self._adapter, Lockstep(self._adapter.layout.ranks), self._batch_cache.microbatches

        def trace(replayer: Replayer) -> Trace | None:
            replayer = replace(replayer, rewound=self._rewound_with_gradients)
            found = replayer.trace_together(kept + kept[-1:] * (count - len(kept)), lockstep)
            return found and found._replace(microbatch=min(found.microbatch, len(kept) - 1))

        result = self._attempt(trace)
        if lockstep.has_broken:
            if result.needs_other_ranks:
                result = ReplayResult(why_unknown="the ranks replayed it together, and one of them took another path")
            result.has_broken_the_run = not adapter.layout.recover()
        return result

    @contextmanager
    def _rewound_with_gradients(self) -> Iterator[None]:
        with self._rewound(), self._adapter.layout.keeping_gradients():
            yield

    def _replayer(self) -> Replayer:
        adapter: Any = self._adapter
        return Replayer(
            adapter.module, self._batch_cache.device, adapter.replay, self._rewound, self._from_start, adapter.transfer
        )

    def _attempt(self, replay: Callable[[Replayer], Trace | None]) -> ReplayResult:
        result = attempt(lambda: replay(self._replayer()))
        if result.trace is not None:
            microbatch = self._batch_cache.microbatches[result.trace.microbatch]
            result.batch_idx, result.call = microbatch.batch_idx, microbatch.number
        return result

    def _with_suspects(self, result: ReplayResult, is_alone: bool) -> ReplayResult:
        def passes(microbatch: Microbatch) -> bool:
            with suppress(NeedsOtherRanks):
                return is_alone and self._replayer().passes(microbatch)
            return False

        microbatches, trace = self._batch_cache.microbatches, result.trace
        with self._failures.contained("name the samples of a failing step"):
            if trace is None or trace.source.reason.cause is Cause.OTHER_RANK:
                result.suspects = self._rows.from_batches(microbatches)
            elif trace.origin.phase != "setup" and trace.source.reason.cause not in (Cause.WEIGHT, Cause.CARRIED):
                result.suspects = self._rows.from_trace(microbatches, trace, passes)
        return result


def attempt(replay: Callable[[], Trace | None]) -> ReplayResult:
    """The result of a replay, however that ends. The policy must apply even if it runs out of memory."""
    try:
        trace = replay()
    except NeedsOtherRanks:
        return ReplayResult(
            why_unknown="the step calls a collective, which one rank cannot replay alone", needs_other_ranks=True
        )
    except Exception as error:
        pass_on_if_not_ours(error)
        cause = f"the replay itself raised {type(error).__name__}"
        return ReplayResult(why_unknown=cause, error_words=words_of(error), has_raised=True)
    return ReplayResult(why_unknown=NOT_AGAIN) if trace is None else ReplayResult(trace.origin, trace)


def first_traced(results: list[ReplayResult]) -> int | None:
    """The rank on which it began. One that was sent the value, or met it later, did not begin it."""
    claims = [(a.call, a.trace.source.claim, rank) for rank, a in enumerate(results) if a.trace is not None]
    return min(claims)[-1] if claims else None
