"""Turns the facts of a bad step into an incident that is the same on every rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gradwatch.guard import message
from lightning_gradwatch.guard.bad_step import BadStep
from lightning_gradwatch.guard.policy import Spike
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.events import Action, Incident, Origin
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import Note, Position
from lightning_gradwatch.measure.gradients import GradNormResult
from lightning_gradwatch.measure.spikes import carrying_layers
from lightning_gradwatch.origin import repro
from lightning_gradwatch.origin.batch_cache import BatchCache
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.samples import Suspects
from lightning_gradwatch.origin.search import NOT_AGAIN, OriginSearch, ReplayResult, first_traced
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.snapshots.untouched import untouched

# A replay costs several steps, and later incidents mostly repeat the first ones.
MOST_REPLAYS = 3
_LISTS_OF_ALL_RANKS = (
    *("bad_parameters", "spoiled_buffers", "weights_put_back", "weights_moved"),
    *("bad_from_start", "arrived_spoiled"),
)


class Explanation(NamedTuple):
    """What the ranks have found out about a bad step together, and the rank on which it began, if that is known."""

    result: ReplayResult
    rank: int | None


class IncidentBuilder:
    """Replays, words and saves an incident.

    Every rank must make the same calls, except for those about an exception.

    Args:
        rewound: Gives the model's tensors the values that the step began with, for the length of a block.
        from_start: The parameters and buffers that were not finite when training began.
        folder: Gives the folder for reproductions, if the run has one.
    """

    def __init__(
        self,
        adapter: Adapter,
        options: Options,
        batch_cache: BatchCache,
        rewound: Callable[[], AbstractContextManager[None]],
        from_start: list[str],
        failures: Failures,
        folder: Callable[[], str | None],
    ) -> None:
        self._adapter, self._options, self._batch_cache, self._failures, self._folder = (
            adapter,
            options,
            batch_cache,
            failures,
            folder,
        )
        self._rewound, self._from_start = rewound, from_start
        self._search = OriginSearch(adapter, batch_cache, rewound, from_start, failures)
        self._count = self._spikes = 0
        self._public_messages: dict[str, str] = {}

    def for_the_record(self, incident: Incident) -> Incident:
        """The latest incident as loggers and the history get it: without an exception's words, which may be data."""
        return replace(incident, message=self._public_messages.get(incident.message, incident.message))

    def explain(self, step_facts: BadStep) -> Explanation:
        """Replay the step where that can tell something. It reports a broken replay, and never changes the action."""
        ranks = self._adapter.layout.ranks
        self._count += not step_facts.too_large
        shared = ranks.all_gather_object(step_facts)
        for field in _LISTS_OF_ALL_RANKS:
            setattr(step_facts, field, list(dict.fromkeys(item for own in shared for item in getattr(own, field))))
        step_facts.warning_signs = shared[0].warning_signs
        results = self._search.results(self._obstacle(step_facts), next(iter(step_facts.bad_loss_ranks), None))
        with_samples = [rank for rank, result in enumerate(results) if result.suspects.guilty]
        candidates = first_traced(results), *with_samples, *step_facts.bad_loss_ranks, 0 if ranks.size == 1 else None
        rank = next((candidate for candidate in candidates if candidate is not None), None)
        suspects = [results[at].suspects for at in with_samples or (range(ranks.size) if rank is None else [rank])]
        result = replace(results[rank or 0], suspects=sum(suspects, Suspects()))
        return Explanation(result, rank)

    def nonfinite(self, step_facts: BadStep, explanation: Explanation) -> Incident:
        """Save the step if that is due, and word the incident."""
        ranks, (result, rank) = self._adapter.layout.ranks, explanation
        saved: tuple[Path | None, list[str]] = None, []
        if self._saves(step_facts):
            saved = ranks.all_gather_object(self._save(step_facts) if ranks.rank == (rank or 0) else saved)[rank or 0]
        return self._incident_of(step_facts, result, rank, *saved)

    def look_into_error(self, error: Exception, state_is_finite: Callable[[], bool]) -> ReplayResult | None:
        """``None`` unless a non-finite value made the training step raise."""
        return self._search.result_of_error(error, state_is_finite) if self._options.explain else None

    def error(self, step_facts: BadStep, result: ReplayResult) -> Incident:
        self._count += 1
        saved = self._save(step_facts) if self._saves(step_facts) else (None, [])
        return self._incident_of(step_facts, result, self._adapter.layout.ranks.rank, *saved)

    def hidden_overflow(self, position: Position, overflows: int, scale: float) -> Note | None:
        """Replay a step that the scaler dropped, without the scale. ``None`` if it is finite then."""
        results = self._search.results(None if self._options.explain else "explain=False")
        if results[0].has_broken_the_run:
            raise RuntimeError(
                f"GradWatch replayed step {position.step}, and {results[0].why_unknown}. {message.BROKEN}"
            )
        if (rank := first_traced(results)) is None:
            return None
        result = replace(results[rank], rank=rank if len(results) > 1 else None)
        return message.note(
            "overflows_hide_nan", position, message.overflow_heading(position, overflows, scale), result
        )

    def mending(self, position: Position, first_bad_rank: int | None) -> str:
        """The warning about gradients that the user's code made finite. It must not put the run at risk."""
        obstacle = "a sharded model is replayed only for an incident" if is_sharded(self._adapter.module) else None
        results = self._search.results(obstacle if self._options.explain else "explain=False", first_bad_rank)
        return message.mending_message(position, results[first_traced(results) or first_bad_rank or 0])

    def spike(self, position: Position, spike: Spike, reading: GradNormResult, layers: Layers) -> Incident:
        ranks, names, self._spikes = self._adapter.layout.ranks, carrying_layers(reading, layers), self._spikes + 1
        own = self._search.samples()
        if self._options.explain and self._spikes <= MOST_REPLAYS:
            own += self._search.rows_of_spike(reading.reduced[0].parameters, spike.norm, spike.usual)
        by_rank = ranks.all_gather_object(own)
        suspects = sum(by_rank, Suspects())
        rank = next((at for at, each in enumerate(by_rank) if each.guilty or each.quotes or ranks.size == 1), None)
        incident = _incident(position, "skipped", names, message.spike_message(position, spike, names, suspects), rank)
        return replace(incident, kind="spike", samples=tuple(sorted(suspects.guilty)))

    def _incident_of(
        self, step_facts: BadStep, result: ReplayResult, rank: int | None, folder: Path | None, remarks: list[str]
    ) -> Incident:
        result = _settled(step_facts, result)
        result.rank, result.remarks = rank if self._adapter.layout.ranks.size > 1 else None, remarks
        spoiled_layers = [p.layer for p in (*step_facts.spoiled_buffers, *step_facts.nonfinite) if p.layer is not None]
        layers = list(dict.fromkeys(spoiled_layers if step_facts.nonfinite else step_facts.bad_layers + spoiled_layers))
        if step_facts.error and not layers and result.origin and result.origin.layer:
            layers = [result.origin.layer]
        text = message.nonfinite_message(step_facts, result)
        self._public_messages = {
            text: message.nonfinite_message(replace(step_facts, error_words=""), replace(result, error_words=""))
        }
        incident = _incident(step_facts.position, step_facts.action, layers, text, rank, result.origin, folder)
        return replace(incident, samples=tuple(sorted(result.suspects.guilty)))

    def _obstacle(self, step_facts: BadStep) -> str | None:
        obstacles = {
            "the state was spoiled": bool(step_facts.nonfinite) and not _is_written_in_the_step(step_facts),
            "every value was finite": bool(step_facts.too_large),
            self._search.obstacle(): True,
            "explain=False": not self._options.explain,
            "the gradients were finite after the backward, and were spoiled later, by clipping or a hook": (
                step_facts.spoiled_after_backward
            ),
            f"only the first {MOST_REPLAYS} incidents and the one that ends the run are replayed": (
                self._count > MOST_REPLAYS and not step_facts.is_grave
            ),
        }
        return next((reason for reason, holds in obstacles.items() if reason and holds), None)

    def _saves(self, step_facts: BadStep) -> bool:
        return self._options.save_repro and not step_facts.too_large and (self._count == 1 or step_facts.is_grave)

    def _save(self, step_facts: BadStep) -> tuple[Path | None, list[str]]:
        """The folder, and what the message says about it."""
        adapter, microbatches = self._adapter, self._batch_cache.microbatches
        if (folder := self._folder()) is None or not microbatches or (step_facts.nonfinite and not step_facts.error):
            return None, []
        sharded = adapter.layout.hides_weights or is_sharded(adapter.module)
        setting: dict[str, Any] = adapter.setting() | {"bad_from_start": self._from_start}
        with self._failures.contained("save the failing step"):
            try:
                with self._rewound(), untouched(adapter.module, self._batch_cache.device):
                    saved = repro.save(
                        Path(folder), step_facts.position.step, adapter.module, microbatches, setting, sharded
                    )
            except repro.UnsafeBatchError as error:
                return None, [
                    f"The batch was not saved: it holds {error}, which cannot be loaded with weights_only=True. "
                    "Tensors, numbers and strings in lists, tuples and dicts can."
                ]
            return saved.folder, message.saved_lines(saved, sharded)
        return None, []


def _is_written_in_the_step(step_facts: BadStep) -> bool:
    return any(nonfinite.name in step_facts.weights_moved for nonfinite in step_facts.nonfinite)


def _settled(step_facts: BadStep, result: ReplayResult) -> ReplayResult:
    """Weigh what the replay found against what the guard knows."""
    was_there = result.cause in (None, Cause.WEIGHT, Cause.CARRIED)
    if step_facts.too_large and not step_facts.nonfinite:
        suspects = Suspects(present=result.suspects.present)
        return ReplayResult(message.squaring_origin(step_facts.too_large[0]), suspects=suspects)
    if any(nonfinite.part == "checkpoint" for nonfinite in step_facts.nonfinite):
        return ReplayResult(why_unknown="this state was out of reach when a bad step was undone")
    if arrived := [nonfinite for nonfinite in step_facts.nonfinite if nonfinite.name in step_facts.arrived_spoiled]:
        return ReplayResult(message.arrival_origin(arrived[0]))
    if step_facts.nonfinite and was_there:
        if step_facts.warned_at is not None:
            return ReplayResult(
                why_unknown=f"the state has been spoiled since step {step_facts.warned_at} was let through"
            )
        origin = None if _is_written_in_the_step(step_facts) else message.optimizer_origin(step_facts.nonfinite)
        why = "the state was already spoiled when it was checked, and no optimizer step explains it"
        return ReplayResult(origin, why_unknown=why, is_late=True)
    trend = step_facts.past.trend
    is_in_the_batch = result.trace is not None and not was_there and result.trace.source.may_be_in_the_batch
    if is_in_the_batch and len(result.suspects.present) == 1 and trend is not None and trend.shape == "steady":
        result.suspects.guilty = result.suspects.present
    if result.why_unknown == NOT_AGAIN:
        if step_facts.spoiled_buffers and not (step_facts.bad_loss_ranks or step_facts.bad_layers):
            result.why_unknown = "the bad values reached only buffers, and the replay follows the loss and gradients"
        elif step_facts.earlier_steps_stand:
            result.why_unknown += ", such as the weights before this batch's earlier optimizer step"
    return result


def _incident(
    position: Position,
    action: Action,
    layers: list[str],
    text: str,
    rank: int | None,
    origin: Origin | None = None,
    folder: Path | None = None,
) -> Incident:
    return Incident(
        step=position.step,
        epoch=position.epoch,
        batch_idx=position.batch_idx,
        rank=rank,
        kind="nonfinite",
        action=action,
        layers=tuple(layers),
        origin=origin,
        repro=folder,
        message=text,
    )
