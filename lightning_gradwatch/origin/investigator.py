"""Turns the guard's evidence into an incident that is the same on every rank."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_gradwatch.guard.gradients import Reading
from lightning_gradwatch.guard.policy import Spike
from lightning_gradwatch.model.host import Host, NoReplay, Replay
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.origin import message, repro
from lightning_gradwatch.origin.message import Account, Evidence
from lightning_gradwatch.origin.replay import replay
from lightning_gradwatch.origin.tracer import NeedsOtherRanks
from lightning_gradwatch.origin.window import Window
from lightning_gradwatch.records.events import Action, Incident, Origin
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.problems import Failures, describe_error
from lightning_gradwatch.records.row import Position
from lightning_gradwatch.state.randomness import RandomNumbers
from lightning_gradwatch.state.untouched import untouched

# A replay costs several steps, and later incidents mostly repeat the first ones.
MOST_REPLAYS = 3
# A spike is put down to the fewest layers that hold this share of the squared norm.
_SPIKE_SHARE = 0.9


class Investigator:
    def __init__(
        self,
        host: Host,
        options: Options,
        window: Window,
        rewound: Callable[[], AbstractContextManager[None]],
        failures: Failures,
        folder: Path | None,
    ) -> None:
        """``rewound`` gives the model's tensors the values that the step began with, for the length of a block."""
        self._tensors_rewound = rewound
        self._host, self._options, self._window, self._failures, self._folder = host, options, window, failures, folder
        self._count = 0

    def nonfinite(self, evidence: Evidence) -> Incident:
        """Every rank must call it. Only those that may be guilty replay, and without collectives."""
        ranks = self._host.layout.ranks
        self._count += 1
        ends_run = evidence.action in ("raised", "stopped", "rolled_back")
        reports = ranks.share((evidence, self._look_into(evidence, ends_run)))
        for field in ("bad_parameters", "spoiled_buffers", "weights_put_back", "weights_moved"):
            setattr(evidence, field, list(dict.fromkeys(item for own, _ in reports for item in getattr(own, field))))
        accounts = [account for _, account in reports]
        traced = [rank for rank, account in enumerate(accounts) if account.trace is not None]
        rank = next(iter(traced + evidence.bad_loss_ranks), 0 if ranks.size == 1 else None)
        account = replace(accounts[rank or 0], rank=rank if ranks.size > 1 else None)
        folder = None
        if self._options.save_repro and (self._count == 1 or ends_run):
            mine = self._save(evidence) if ranks.rank == (rank or 0) else None
            saved: Any = ranks.share(mine)[rank or 0]
            folder, account.remarks = saved[0], account.remarks + saved[1]
        poisoned = [p.layer for p in (*evidence.spoiled_buffers, *evidence.poison) if p.layer is not None]
        layers = list(dict.fromkeys(poisoned if evidence.poison else evidence.bad_layers + poisoned))
        text = message.nonfinite_message(evidence, account)
        return _incident(evidence.position, evidence.action, layers, text, rank, account.origin, folder)

    def spike(self, position: Position, spike: Spike, reading: Reading, layers: Layers) -> Incident:
        shares = (reading.norms / reading.total) ** 2
        largest = np.argsort(-shares)
        slots = largest[: np.searchsorted(shares[largest].cumsum(), _SPIKE_SHARE) + 1]
        names = [layers.entries[slot].name for slot in slots if slot != layers.outside]
        rank = 0 if self._host.layout.ranks.size == 1 else None
        return replace(
            _incident(position, "skipped", names, message.spike_message(position, spike, names), rank), kind="spike"
        )

    def _look_into(self, evidence: Evidence, ends_run: bool) -> Account:
        account = Account()
        if evidence.poison and evidence.warned_at is not None:
            account.why_unknown = f"the state has been spoiled since step {evidence.warned_at} was let through"
        elif evidence.poison:
            account.origin = message.optimizer_origin(evidence.poison)
            account.why_unknown = "the state was already spoiled when it was checked, and no optimizer step explains it"
        elif isinstance(self._host.replay, NoReplay):
            account.why_unknown = self._host.replay.reason
        elif obstacle := self._obstacle(evidence, ends_run):
            account.why_unknown = obstacle
        else:
            self._replay(self._host.replay, evidence, account)
        return account

    def _obstacle(self, evidence: Evidence, ends_run: bool) -> str | None:
        obstacles = {
            "explain=False": not self._options.explain,
            "the gradients were finite after the backward, and were spoiled later, by clipping or a hook": (
                evidence.spoiled_after_backward
            ),
            self._window.incomplete: True,
            f"only the first {MOST_REPLAYS} incidents and the one that ends the run are replayed": (
                self._count > MOST_REPLAYS and not ends_run
            ),
            "it began on another rank": evidence.bad_loss_ranks[:1] not in ([], [self._host.layout.ranks.rank]),
        }
        return next((reason for reason, holds in obstacles.items() if reason and holds), None)

    def _replay(self, replaying: Replay, evidence: Evidence, account: Account) -> None:
        try:
            with self._rewound() as generators:
                found = replay(self._host.module, self._window.moments, replaying, generators)
        except NeedsOtherRanks:
            account.why_unknown = "the step calls a collective, which one rank cannot replay alone"
        except Exception as error:  # the policy must apply whatever the replay does, out of memory included
            account.why_unknown = f"the replay itself raised {describe_error(error)}"
        else:
            if found is not None:
                account.trace, account.batch_idx = found
                account.origin = account.trace.origin
            elif evidence.spoiled_buffers and not (evidence.bad_loss_ranks or evidence.bad_layers):
                account.why_unknown = (
                    "the bad values reached only buffers, and the replay follows the loss and gradients"
                )
            else:
                moved = (
                    "an earlier optimizer step of this batch has moved the weights, or " * evidence.earlier_steps_stand
                )
                account.why_unknown = (
                    f"the replay did not fail: {moved}the step depends on something that is not replayed"
                )

    def _save(self, evidence: Evidence) -> tuple[Path | None, list[str]]:
        """The folder, and what the message says about it."""
        if self._folder is None or not self._window.moments or evidence.poison:
            return None, []
        step, host = evidence.position.step, self._host
        sharded = isinstance(host.replay, NoReplay)
        with self._failures.contained("save the failing step"):
            try:
                with self._rewound():
                    saved = repro.save(self._folder, step, host.module, self._window.moments, host.setting(), sharded)
            except repro.UnsafeBatchError as error:
                return None, [
                    f"The batch was not saved: it holds {error}, which cannot be loaded with weights_only=True. "
                    "Tensors, numbers and strings in lists, tuples and dicts can."
                ]
            return saved.folder, [message.saved_sentence(saved, sharded)]
        return None, []

    @contextmanager
    def _rewound(self) -> Iterator[RandomNumbers]:
        with self._tensors_rewound(), untouched(self._host.module, self._window.device) as generators:
            yield generators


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
