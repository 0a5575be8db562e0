"""Turns the guard's symptoms into an incident that is the same on every rank."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_gradwatch.guard import message
from lightning_gradwatch.guard.failure import Symptoms
from lightning_gradwatch.guard.policy import Spike
from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.events import Action, Incident, Origin
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.row import Note, Position
from lightning_gradwatch.origin import repro
from lightning_gradwatch.origin.batch_cache import Window
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.samples import Suspects
from lightning_gradwatch.origin.search import NOT_AGAIN, Account, Inquiry, first_traced
from lightning_gradwatch.runtime.adapter import Host
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.snapshots.untouched import untouched
from lightning_gradwatch.step import Reading

# A replay costs several steps, and later incidents mostly repeat the first ones.
MOST_REPLAYS = 3
# A spike is put down to the fewest layers that hold this share of the squared norm.
_SPIKE_SHARE = 0.9
_LISTS_OF_ALL_RANKS = (
    *("bad_parameters", "spoiled_buffers", "weights_put_back", "weights_moved"),
    *("bad_from_start", "arrived_spoiled"),
)


class Explanation(NamedTuple):
    """What the ranks have found out about a bad step together, and the rank on which it began, if that is known."""

    account: Account
    rank: int | None


class Investigator:
    """Replays, words and saves an incident.

    Every rank must make the same calls, except for those about an exception.

    Args:
        rewound: Gives the model's tensors the values that the step began with, for the length of a block.
        from_start: The parameters and buffers that were not finite when training began.
        folder: Gives the folder for reproductions, if the run has one.
    """

    def __init__(
        self,
        host: Host,
        options: Options,
        window: Window,
        rewound: Callable[[], AbstractContextManager[None]],
        from_start: list[str],
        failures: Failures,
        folder: Callable[[], str | None],
    ) -> None:
        self._host, self._options, self._window, self._failures, self._folder = host, options, window, failures, folder
        self._rewound, self._from_start = rewound, from_start
        self._inquiry = Inquiry(host, window, rewound, from_start, failures)
        self._count = 0
        self._public_messages: dict[str, str] = {}

    def for_the_record(self, incident: Incident) -> Incident:
        """The latest incident as loggers and the history get it: without an exception's words, which may be data."""
        return replace(incident, message=self._public_messages.get(incident.message, incident.message))

    def explain(self, symptoms: Symptoms) -> Explanation:
        """Replay the step where that can tell something. It reports a broken replay, and never changes the action."""
        ranks = self._host.layout.ranks
        self._count += not symptoms.too_large
        shared = ranks.share(symptoms)
        for field in _LISTS_OF_ALL_RANKS:
            setattr(symptoms, field, list(dict.fromkeys(item for own in shared for item in getattr(own, field))))
        symptoms.warning_signs = shared[0].warning_signs
        accounts = self._inquiry.accounts(self._obstacle(symptoms), next(iter(symptoms.bad_loss_ranks), None))
        with_samples = [rank for rank, account in enumerate(accounts) if account.suspects.guilty]
        candidates = first_traced(accounts), *with_samples, *symptoms.bad_loss_ranks, 0 if ranks.size == 1 else None
        rank = next((candidate for candidate in candidates if candidate is not None), None)
        suspects = [accounts[at].suspects for at in with_samples or (range(ranks.size) if rank is None else [rank])]
        account = replace(accounts[rank or 0], suspects=sum(suspects, Suspects()))
        return Explanation(account, rank)

    def nonfinite(self, symptoms: Symptoms, explanation: Explanation) -> Incident:
        """Save the step if that is due, and word the incident."""
        ranks, (account, rank) = self._host.layout.ranks, explanation
        saved: tuple[Path | None, list[str]] = None, []
        if self._saves(symptoms):
            saved = ranks.share(self._save(symptoms) if ranks.rank == (rank or 0) else saved)[rank or 0]
        return self._incident_of(symptoms, account, rank, *saved)

    def look_into_error(self, error: Exception, state_is_finite: Callable[[], bool]) -> Account | None:
        """``None`` unless a non-finite value made the training step raise."""
        return self._inquiry.account_of_error(error, state_is_finite) if self._options.explain else None

    def error(self, symptoms: Symptoms, account: Account) -> Incident:
        self._count += 1
        saved = self._save(symptoms) if self._saves(symptoms) else (None, [])
        return self._incident_of(symptoms, account, self._host.layout.ranks.rank, *saved)

    def hidden_overflow(self, position: Position, overflows: int, scale: float) -> Note | None:
        """Replay a step that the scaler dropped, without the scale. ``None`` if it is finite then."""
        accounts = self._inquiry.accounts(None if self._options.explain else "explain=False")
        if accounts[0].has_broken_the_run:
            raise RuntimeError(
                f"GradWatch replayed step {position.step}, and {accounts[0].why_unknown}. {message.BROKEN}"
            )
        if (rank := first_traced(accounts)) is None:
            return None
        account = replace(accounts[rank], rank=rank if len(accounts) > 1 else None)
        return message.note(
            "overflows_hide_nan", position, message.overflow_heading(position, overflows, scale), account
        )

    def mending(self, position: Position, first_bad_rank: int | None) -> str:
        """The warning about gradients that the user's code made finite. It must not put the run at risk."""
        obstacle = "a sharded model is replayed only for an incident" if is_sharded(self._host.module) else None
        accounts = self._inquiry.accounts(obstacle if self._options.explain else "explain=False", first_bad_rank)
        return message.mending_message(position, accounts[first_traced(accounts) or first_bad_rank or 0])

    def spike(self, position: Position, spike: Spike, reading: Reading, layers: Layers) -> Incident:
        shares = (reading.norms / reading.total) ** 2
        largest = np.argsort(-shares)
        slots = largest[: np.searchsorted(shares[largest].cumsum(), _SPIKE_SHARE) + 1]
        names = [layers.entries[slot].name for slot in slots if slot != layers.outside]
        ranks = self._host.layout.ranks
        text = message.spike_message(position, spike, names, sum(ranks.share(self._inquiry.samples()), Suspects()))
        return replace(_incident(position, "skipped", names, text, 0 if ranks.size == 1 else None), kind="spike")

    def _incident_of(
        self, symptoms: Symptoms, account: Account, rank: int | None, folder: Path | None, remarks: list[str]
    ) -> Incident:
        account = _settled(symptoms, account)
        account.rank, account.remarks = rank if self._host.layout.ranks.size > 1 else None, remarks
        poisoned = [p.layer for p in (*symptoms.spoiled_buffers, *symptoms.poison) if p.layer is not None]
        layers = list(dict.fromkeys(poisoned if symptoms.poison else symptoms.bad_layers + poisoned))
        if symptoms.error and not layers and account.origin and account.origin.layer:
            layers = [account.origin.layer]
        text = message.nonfinite_message(symptoms, account)
        self._public_messages = {
            text: message.nonfinite_message(replace(symptoms, error_words=""), replace(account, error_words=""))
        }
        incident = _incident(symptoms.position, symptoms.action, layers, text, rank, account.origin, folder)
        return replace(incident, samples=tuple(sorted(account.suspects.guilty)))

    def _obstacle(self, symptoms: Symptoms) -> str | None:
        obstacles = {
            "the state was spoiled": bool(symptoms.poison) and not _is_written_in_the_step(symptoms),
            "every value was finite": bool(symptoms.too_large),
            self._inquiry.obstacle(): True,
            "explain=False": not self._options.explain,
            "the gradients were finite after the backward, and were spoiled later, by clipping or a hook": (
                symptoms.spoiled_after_backward
            ),
            f"only the first {MOST_REPLAYS} incidents and the one that ends the run are replayed": (
                self._count > MOST_REPLAYS and not symptoms.is_grave
            ),
        }
        return next((reason for reason, holds in obstacles.items() if reason and holds), None)

    def _saves(self, symptoms: Symptoms) -> bool:
        return self._options.save_repro and not symptoms.too_large and (self._count == 1 or symptoms.is_grave)

    def _save(self, symptoms: Symptoms) -> tuple[Path | None, list[str]]:
        """The folder, and what the message says about it."""
        host, microbatches = self._host, self._window.microbatches
        if (folder := self._folder()) is None or not microbatches or (symptoms.poison and not symptoms.error):
            return None, []
        sharded = host.layout.hides_weights or is_sharded(host.module)
        setting: dict[str, Any] = host.setting() | {"bad_from_start": self._from_start}
        with self._failures.contained("save the failing step"):
            try:
                with self._rewound(), untouched(host.module, self._window.device):
                    saved = repro.save(
                        Path(folder), symptoms.position.step, host.module, microbatches, setting, sharded
                    )
            except repro.UnsafeBatchError as error:
                return None, [
                    f"The batch was not saved: it holds {error}, which cannot be loaded with weights_only=True. "
                    "Tensors, numbers and strings in lists, tuples and dicts can."
                ]
            return saved.folder, message.saved_lines(saved, sharded)
        return None, []


def _is_written_in_the_step(symptoms: Symptoms) -> bool:
    return any(poison.name in symptoms.weights_moved for poison in symptoms.poison)


def _settled(symptoms: Symptoms, account: Account) -> Account:
    """Weigh what the replay found against what the guard knows."""
    was_there = account.trace is None or account.trace.birth.reason.cause in (Cause.WEIGHT, Cause.CARRIED)
    if symptoms.too_large and not symptoms.poison:
        suspects = Suspects(present=account.suspects.present)
        return Account(message.squaring_origin(symptoms.too_large[0]), suspects=suspects)
    if any(poison.part == "checkpoint" for poison in symptoms.poison):
        return Account(why_unknown="this state was out of reach when a bad step was undone")
    if arrived := [poison for poison in symptoms.poison if poison.name in symptoms.arrived_spoiled]:
        return Account(message.arrival_origin(arrived[0]))
    if symptoms.poison and was_there:
        if symptoms.warned_at is not None:
            return Account(why_unknown=f"the state has been spoiled since step {symptoms.warned_at} was let through")
        origin = None if _is_written_in_the_step(symptoms) else message.optimizer_origin(symptoms.poison)
        why = "the state was already spoiled when it was checked, and no optimizer step explains it"
        return Account(origin, why_unknown=why, is_late=True)
    trend = symptoms.past.trend
    if not was_there and len(account.suspects.present) == 1 and trend is not None and trend.shape == "steady":
        account.suspects.guilty = account.suspects.present
    if account.why_unknown == NOT_AGAIN:
        if symptoms.spoiled_buffers and not (symptoms.bad_loss_ranks or symptoms.bad_layers):
            account.why_unknown = "the bad values reached only buffers, and the replay follows the loss and gradients"
        elif symptoms.earlier_steps_stand:
            account.why_unknown += ", such as the weights before this batch's earlier optimizer step"
    return account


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
