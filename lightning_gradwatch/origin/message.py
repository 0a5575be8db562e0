"""Words an incident for the person who meets it."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_gradwatch.guard.divergence import Rise
from lightning_gradwatch.guard.policy import Spike, Trend
from lightning_gradwatch.guard.state import Poison
from lightning_gradwatch.origin.hints import hint_for
from lightning_gradwatch.origin.repro import Saved
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.records.events import Action, Origin
from lightning_gradwatch.records.row import Position
from lightning_gradwatch.records.wording import counted, listing, printable

_PARTS = {"weight": "weights", "buffer": "buffers", "optimizer": "optimizer state"}


class Return(NamedTuple):
    """Where a rollback goes, and with which rate."""

    step: int
    lr_factor: float
    rate: float
    number: int
    most: int


@dataclass
class Evidence:
    """What the guard knows of a non-finite step before it is looked into."""

    position: Position
    action: Action
    loss: float | None = None
    bad_loss_ranks: list[int] = field(default_factory=list)
    bad_layers: list[str] = field(default_factory=list)
    bad_parameters: list[str] = field(default_factory=list)
    spoiled_after_backward: bool = False
    """The gradients were finite at first, and were not when the optimizer got them."""
    spoiled_buffers: list[Poison] = field(default_factory=list)
    """Spoiled by this step, and put back."""
    poison: list[Poison] = field(default_factory=list)
    """Beyond repair."""
    warned_at: int | None = None
    """The first non-finite step that was let through."""
    trend: Trend | None = None
    skips_in_a_row: int | None = None
    """Set if it is raised because no more may be skipped."""
    earlier_steps_stand: bool = False
    update_under_way: bool = False
    goes_back: Return | None = None
    why_no_rollback: str | None = None
    weights_put_back: list[str] = field(default_factory=list)
    """Moved in this step by something other than an admitted update, and put back."""
    weights_moved: list[str] = field(default_factory=list)
    """Moved in the same way, with no copy to go back to."""


@dataclass
class Account:
    """What looking into it gave."""

    origin: Origin | None = None
    trace: Trace | None = None
    batch_idx: int | None = None
    why_unknown: str = ""
    rank: int | None = None
    remarks: list[str] = field(default_factory=list)


def nonfinite_message(evidence: Evidence, account: Account) -> str:
    lines = [
        f"Non-finite {_subject(evidence)} {_when(evidence.position, account.rank)}. {_outcome(evidence)}",
        *([f"There was no rollback, because {evidence.why_no_rollback}."] if evidence.why_no_rollback else []),
        *_origin(evidence, account),
        *_victims(evidence),
        *_context(evidence, account),
    ]
    if account.origin is not None and (hint := hint_for(account.origin)):
        lines.append(f"Try: {hint}")
    return "\n".join(map(printable, [*lines, *account.remarks]))


def spike_message(position: Position, spike: Spike, layers: list[str]) -> str:
    return (
        f"Gradient spike {_when(position, None)}. The step was not applied.\n"
        f"The gradient norm was {spike.norm:.3g}, where {spike.usual:.3g} is usual: {spike.sigmas:.1f} robust standard "
        "deviations above it." + (f" Most of it is in {listing(layers)}." if layers else "")
    )


def divergence_message(position: Position, rise: Rise, plan: Return | None, why_not: str | None) -> str:
    facts = f"The loss had fallen to {rise.lowest:.3g}, rose {rise.steps} steps ago, and is now {rise.latest:.3g}."
    outcome = _way_back(position, plan) if plan else f"There was no rollback, because {why_not}. Training goes on."
    return f"Divergence {_when(position, None)}. {facts}\n{outcome}"


def _way_back(position: Position, plan: Return) -> str:
    rate = "" if math.isnan(plan.rate) else f"{plan.rate:.3g}, "
    return (
        f"Rolled back from step {position.step} to the start of step {plan.step} (rollback {plan.number} of at most "
        f"{plan.most}). Training goes on with a learning rate of {rate}{plan.lr_factor:.3g} times the scheduled one."
    )


def saved_sentence(saved: Saved, sharded: bool) -> str:
    weights = " and the weights" if saved.has_weights else ""
    sentence = f"Saved the batch (your training data){weights} to {short_path(saved.folder)}."
    if not saved.has_weights:
        sentence += f" The weights were left out, since they are {'sharded' if sharded else 'over 1 GB'}."
    if saved.large_attributes:
        sentence += f" Too large to save, so the module must bring them: {listing(saved.large_attributes)}."
    return sentence


def optimizer_origin(poison: list[Poison]) -> Origin | None:
    """The optimizer is to blame only if nothing else is known to write to what it spoiled."""
    suspects = [p for p in poison if p.part == "optimizer"] or [p for p in poison if p.part == "weight"]
    if not suspects or any(p.optimizer is None for p in suspects):
        return None
    first = suspects[0]
    holder = f"its state {first.name!r}" if first.part == "optimizer" else repr(first.name)
    reason = (
        f"{holder} became {'NaN' if first.nan else 'infinite'} ({first.nan + first.infinite:,} of "
        f"{counted(first.size, 'value')}, in {first.dtype}), although every gradient that it was given was finite"
    )
    return Origin(phase="optimizer", op=str(first.optimizer).lower(), layer="", file=None, line=None, reason=reason)


def _when(position: Position, rank: int | None) -> str:
    where = "" if rank is None else f", rank {rank}"
    if position.batch_idx < 0:  # a plain loop has neither epochs nor batches
        return f"at step {position.step}" + (f" ({where[2:]})" if where else "")
    return f"at step {position.step} (epoch {position.epoch}, batch {position.batch_idx}{where})"


def _subject(evidence: Evidence) -> str:
    if evidence.poison:
        return " and ".join(name for part, name in _PARTS.items() if any(p.part == part for p in evidence.poison))
    found = {"loss": evidence.bad_loss_ranks, "gradients": evidence.bad_layers or evidence.bad_parameters}
    return " and ".join(name for name, bad in found.items() if bad) or (
        "buffers" if evidence.spoiled_buffers else "gradients"
    )


def _outcome(evidence: Evidence) -> str:
    if evidence.action == "warned":
        return "Nothing was changed, since on_nonfinite='warn', so the weights may now be spoiled."
    if evidence.goes_back is not None:
        why = "Skipping cannot repair this."
        if evidence.skips_in_a_row is not None and not evidence.poison:
            why = f"No more steps can be skipped: max_skips={evidence.skips_in_a_row} in a row have been."
        return f"{why} {_way_back(evidence.position, evidence.goes_back)}"
    if evidence.poison:
        return "Skipping cannot repair this, so training ends before a checkpoint stores it."
    if evidence.update_under_way:
        return "The optimizer was in the middle of its step, which cannot be undone; the weights are finite but moved."
    outcome = "The step was not applied; the weights are clean."
    if evidence.weights_put_back or evidence.weights_moved:
        outcome = "The update was left out, but weights had moved before it, by other code or by the optimizer itself."
    if evidence.weights_put_back:
        outcome += f" Put back: {listing(evidence.weights_put_back)}."
    if evidence.weights_moved:
        outcome += f" Finite, but not put back: {listing(evidence.weights_moved)}."
    if evidence.earlier_steps_stand:
        outcome += " The batch's earlier optimizer steps stand."
    if evidence.skips_in_a_row is not None:
        outcome += f" No more can be skipped: max_skips={evidence.skips_in_a_row} in a row have been."
    return outcome + {"stopped": " Training stops here.", "skipped": " Training goes on."}.get(evidence.action, "")


def _origin(evidence: Evidence, account: Account) -> Iterator[str]:
    origin, trace = account.origin, account.trace
    if origin is None:
        yield f"The origin is not known, because {account.why_unknown}."
    elif trace is None:
        yield f"Origin: the optimizer ({origin.op}): {origin.reason}. That happened at or before this step."
    elif origin.phase == "input":
        yield f"Origin: the input: {origin.reason}."
    else:
        derivative = "the backward of " if origin.phase == "backward" and not trace.only_in_gradient else ""
        yield f"Origin: {derivative}{origin.op} gave {trace.gave}, because {origin.reason}."
        layer = f"in layer {origin.layer!r} ({trace.layer_type})" if origin.layer else f"in {trace.layer_type}"
        yield f"  {short_path(origin.file)}:{origin.line}, {layer}" if origin.file else f"  {layer}"
        if trace.source:
            yield f"    {trace.source}"
        if trace.only_in_gradient:
            yield "That value was kept out of the loss, but the backward still goes through it, and 0 times it is NaN."
    if account.batch_idx not in (None, evidence.position.batch_idx):
        yield f"It happened in batch {account.batch_idx}, whose gradients were accumulated into this step."


def _victims(evidence: Evidence) -> Iterator[str]:
    if evidence.bad_parameters:
        layers = f"in {listing(evidence.bad_layers)}, " if evidence.bad_layers else ""
        yield f"Bad gradients: {layers}for {listing(evidence.bad_parameters)}."
    if evidence.spoiled_buffers:
        put_back = "" if evidence.action == "warned" else " They were put back."
        yield f"Bad buffers: {listing(dict.fromkeys(p.name for p in evidence.spoiled_buffers))}.{put_back}"
    for part, name in _PARTS.items():
        if names := dict.fromkeys(p.name for p in evidence.poison if p.part == part):
            yield f"Bad {name}: {listing(names)}."


def _context(evidence: Evidence, account: Account) -> Iterator[str]:
    if evidence.poison:
        return
    facts = []
    if evidence.loss is not None:
        facts.append(f"the loss was {evidence.loss:.4g}".replace("nan", "NaN"))
    if (trend := evidence.trend) is None:
        facts.append("too few steps came before to tell one bad batch from divergence")
    elif trend.climbing:
        climb = f"from {trend.usual:.3g} to {trend.latest:.3g}"
        facts.append(
            f"the gradient norm had been climbing, {climb}: this looks like divergence, so lower the learning rate"
        )
    else:
        facts.append(f"the gradient norm was steady (last {trend.latest:.3g}): this looks like one bad batch")
    sentence = ", and ".join(facts)
    yield f"{sentence[0].upper()}{sentence[1:]}."


def short_path(path: object) -> str:
    return str(path).removeprefix(os.getcwd() + os.sep)
