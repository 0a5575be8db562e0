"""Words an incident for the person who meets it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from lightning_gradwatch.diagnosis.divergence import Divergence
from lightning_gradwatch.guard.bad_step import BadStep, RollbackTarget
from lightning_gradwatch.guard.hints import blames_the_rate, hint_for, origin_hint
from lightning_gradwatch.guard.policy import Spike, Trend
from lightning_gradwatch.guard.squares import TooLarge
from lightning_gradwatch.history.events import Origin
from lightning_gradwatch.history.row import Note, Position
from lightning_gradwatch.history.wording import counted, listing, printable, short_path
from lightning_gradwatch.origin.reasons import Cause
from lightning_gradwatch.origin.repro import Saved
from lightning_gradwatch.origin.samples import Suspects
from lightning_gradwatch.origin.search import ReplayResult
from lightning_gradwatch.origin.tracer import Trace
from lightning_gradwatch.step import NonFiniteTensor

_PARTS = {"weight": "weights", "buffer": "buffers", "optimizer": "optimizer state", "checkpoint": "saved state"}
BROKEN = "FSDP cannot go on after a replay that was left in its middle. Resume with explain=False."
_MOST_LISTED_SAMPLES, _MOST_LISTED_ATTRIBUTES = 32, 8
_LONGEST_LISTING = 140


def nonfinite_message(step_facts: BadStep, result: ReplayResult) -> str:
    lines = [
        f"Non-finite {_subject(step_facts)} {_when(step_facts.position, result.rank)}. {_outcome(step_facts, result)}",
        *([f"The exception was {step_facts.error}{step_facts.error_words}"] if step_facts.error else []),
        *([f"There was no rollback, because {step_facts.why_no_rollback}."] if step_facts.why_no_rollback else []),
        *_origin(step_facts.position, result),
        *[BROKEN] * result.has_broken_the_run,
        *_victims(step_facts, result),
        *_context(step_facts, result),
    ]
    if hint := hint_for(step_facts, result):
        lines.append(f"Try: {hint}")
    return "\n".join(map(printable, [*lines, *result.remarks]))


def device_assert_message(position: Position, trend: Trend | None) -> str:
    """Only what the host knew before can be told."""
    lines = [
        f"A check inside a CUDA kernel failed, and was noticed {_when(position, None)}. The device is unusable after "
        "that, so GradWatch cannot replay the step.",
        "CUDA reports this late, so the traceback may show a later line than the one at fault, even in GradWatch.",
        "The usual causes are an index or a label out of range, and NaN that reached BCELoss or multinomial.",
    ]
    if trend is not None and trend.shape == "climbing":
        lines.append(f"The gradient norm had been climbing, from {trend.usual:.3g} to {trend.latest:.3g}.")
    lines.append(
        "Try: run again with CUDA_LAUNCH_BLOCKING=1 to get the line. If it is BCELoss, use BCEWithLogitsLoss, which "
        "lets a NaN through to where GradWatch can trace it."
    )
    return "\n".join(lines)


def note(topic: str, position: Position, heading: str, result: ReplayResult) -> Note:
    """What becomes a finding of the kind ``topic``."""
    hint, origin = origin_hint(result), result.origin
    lines = [heading + (f" It began on rank {result.rank}." if result.rank is not None else "")]
    lines += [*_origin(position, replace(result, error_words="")), *([f"Try: {hint}"] if hint else [])]
    place = {"file": origin and origin.file, "line": origin and origin.line}
    layers = [origin.layer] if origin and origin.layer else []
    return Note(topic, position.step, {"message": "\n".join(map(printable, lines)), "layers": layers, **place})


def mending_message(position: Position, result: ReplayResult) -> str:
    heading = (
        f"The backward left non-finite gradients at step {position.step}, and your code made them finite before the "
        "update. That is no incident, and is said only once."
    )
    return "\n".join(map(printable, [heading, *_origin(position, result)]))


def overflow_heading(position: Position, overflows: int, scale: float) -> str:
    return (
        f"The GradScaler hides a NaN. It has dropped {counted(overflows, 'step')}, and its scale is down to "
        f"{scale:g}. Step {position.step} fails at a scale of 1 too, so no lower scale will help."
    )


def spike_message(position: Position, spike: Spike, layers: list[str], suspects: Suspects) -> str:
    facts = (
        f"The gradient norm was {spike.norm:.3g}, where {spike.usual:.3g} is usual: {spike.sigmas:.1f} robust standard "
        "deviations above it." + (f" Most of it is in {listing(layers)}." if layers else "")
    )
    return "\n".join([f"Gradient spike {_when(position, None)}. The step was not applied.", facts, *_samples(suspects)])


def divergence_message(position: Position, rise: Divergence, plan: RollbackTarget | None, why_not: str | None) -> str:
    was = "had fallen to" if rise.lowest < rise.start else "was at"
    facts = f"The loss {was} {rise.lowest:.3g}, rose at step {rise.step}, and is now {rise.latest:.3g}."
    outcome = _way_back(position, plan) if plan else f"There was no rollback, because {why_not}. Training goes on."
    return f"Divergence {_when(position, None)}. {facts} {rise.sign}\n{outcome}"


def _way_back(position: Position, plan: RollbackTarget) -> str:
    rate = "" if math.isnan(plan.rate) else f"{plan.rate:.3g}, "
    return (
        f"Rolled back from step {position.step} to the start of step {plan.step} (rollback {plan.number} of at most "
        f"{plan.most}). Training goes on with a learning rate of {rate}{plan.lr_factor:.3g} times the scheduled one."
    )


def saved_lines(saved: Saved, sharded: bool) -> list[str]:
    weights, contents = " and the weights" if saved.has_weights else "", saved.contents
    sentence = f"Saved the batch (your training data){weights} to {short_path(saved.folder)}."
    extras = ["the random state", "the settings of the layers and the run"]
    if attributes := [*contents.tensors, *contents.numbers]:
        named = listing(attributes, max(len(contents.tensors), _MOST_LISTED_ATTRIBUTES))
        extras.append(f"the attribute{'s' * (len(attributes) > 1)} {named}")
    if contents.arguments:
        extras.append(f"the call's argument{'s' * (len(contents.arguments) > 1)} {listing(contents.arguments)}")
    if not saved.has_weights:
        why = "sharded" if sharded else "over 1 GB, or not all of them can be read"
        sentence += f" The weights were left out, since they are {why}."
    if contents.too_large:
        sentence += f" Too large to save, so the module must bring them: {listing(contents.too_large)}."
    return [f"{sentence} With that went {', '.join(extras[:-1])}{',' * (len(extras) > 2)} and {extras[-1]}."]


def optimizer_origin(nonfinite: list[NonFiniteTensor]) -> Origin | None:
    """The optimizer is to blame only if nothing else is known to write to what it spoiled."""
    suspects = [p for p in nonfinite if p.part == "optimizer"] or [p for p in nonfinite if p.part == "weight"]
    if not suspects or any(p.optimizer is None for p in suspects):
        return None
    first = suspects[0]
    holder = f"its state {first.name!r}" if first.part == "optimizer" else repr(first.name)
    reason = (
        f"{holder} became {'NaN' if first.nan else 'infinite'} ({first.nan + first.infinite:,} of "
        f"{counted(first.size, 'value')}, in {first.dtype}), in an update whose gradients were finite"
    )
    return Origin(phase="optimizer", op=str(first.optimizer).lower(), layer="", file=None, line=None, reason=reason)


def squaring_origin(gradient: TooLarge) -> Origin:
    reason = (
        f"the gradient of {gradient.name!r} reached {gradient.peak:.3g}, which is too large to square for its state "
        f"{gradient.state!r} in {gradient.dtype}"
    )
    return Origin(phase="optimizer", op=gradient.optimizer.lower(), layer="", file=None, line=None, reason=reason)


def arrival_origin(nonfinite: NonFiniteTensor) -> Origin:
    reason = (
        f"the optimizer's state {nonfinite.name!r} held {'NaN' if nonfinite.nan else 'inf'} "
        f"({nonfinite.nan + nonfinite.infinite:,} of {counted(nonfinite.size, 'value')}) before training began"
    )
    return Origin(phase="setup", op="", layer=nonfinite.layer or "", file=None, line=None, reason=reason)


def _when(position: Position, rank: int | None) -> str:
    where = "" if rank is None else f", rank {rank}"
    if position.batch_idx < 0:  # a plain loop has neither epochs nor batches
        return f"at step {position.step}" + (f" ({where[2:]})" if where else "")
    return f"at step {position.step} (epoch {position.epoch}, batch {position.batch_idx}{where})"


def _subject(step_facts: BadStep) -> str:
    if step_facts.nonfinite:
        return " and ".join(name for part, name in _PARTS.items() if any(p.part == part for p in step_facts.nonfinite))
    if step_facts.too_large:
        return "squares of finite gradients"
    if step_facts.error:
        return "values made the training step fail"
    found = {"loss": step_facts.bad_loss_ranks, "gradients": step_facts.bad_layers or step_facts.bad_parameters}
    return " and ".join(name for name, bad in found.items() if bad) or (
        "buffers" if step_facts.spoiled_buffers else "gradients"
    )


def _outcome(step_facts: BadStep, result: ReplayResult) -> str:
    if step_facts.action == "warned":
        return "Nothing was changed, since on_nonfinite='warn', so the weights may now be spoiled."
    if step_facts.goes_back is not None:
        why = "Skipping cannot repair this."
        if step_facts.skips_in_a_row is not None and not step_facts.nonfinite:
            why = f"No more steps can be skipped: max_skips={step_facts.skips_in_a_row} in a row have been."
        return f"{why} {_way_back(step_facts.position, step_facts.goes_back)}"
    if step_facts.nonfinite:
        return "Skipping cannot repair this, so training ends before a checkpoint stores it."
    if step_facts.update_under_way:
        return "The optimizer was in the middle of its step, which cannot be undone; the weights are finite but moved."
    has_bad_weights = step_facts.bad_from_start or result.cause is Cause.WEIGHT
    outcome = "The step was not applied." if has_bad_weights else "The step was not applied; the weights are clean."
    if step_facts.weights_put_back or step_facts.weights_moved:
        outcome = "The update was left out, but weights had moved before it, by other code or by the optimizer itself."
    if step_facts.weights_put_back:
        outcome += f" Put back: {listing(step_facts.weights_put_back)}."
    if step_facts.weights_moved:
        outcome += f" Finite, but not put back: {listing(step_facts.weights_moved)}."
    if step_facts.earlier_steps_stand:
        outcome += " The batch's earlier optimizer steps stand."
    if step_facts.skips_in_a_row is not None:
        outcome += f" No more can be skipped: max_skips={step_facts.skips_in_a_row} in a row have been."
    return outcome + {"stopped": " Training stops here.", "skipped": " Training goes on."}.get(step_facts.action, "")


def _origin(position: Position, result: ReplayResult) -> Iterator[str]:
    if result.origin is None:
        yield f"The origin is not known, because {result.why_unknown}{result.error_words}."
    elif result.trace is None:
        holder = "the set-up" if result.origin.phase == "setup" else f"the optimizer ({result.origin.op})"
        yield f"Origin: {holder}: {result.origin.reason}.{' That happened at or before this step.' * result.is_late}"
    else:
        yield from _trace(result.trace)
    if result.batch_idx not in (None, position.batch_idx):
        yield f"It happened in batch {result.batch_idx}, whose gradients were accumulated into this step."
    elif position.batch_idx < 0 and result.call:
        yield f"It happened in call {result.call + 1} of `watch.call` in this step."
    if sentences := [*_operand(result), *_samples(result.suspects)]:
        yield " ".join(sentences)


def _operand(result: ReplayResult) -> Iterator[str]:
    """What is known of the values that the operator had no answer for."""
    if result.trace is not None and result.trace.passes_in_float32:
        yield "The same step passes in float32."
    if result.suspects.others_come_close:
        yield "The other samples come close to that limit too, so none of them is at fault."
    operand = result.trace and result.trace.source.operand
    if operand is None or result.cause is not Cause.UNDEFINED:
        return
    subject = "Those inputs come" if operand.name == "inputs" else f"That {operand.name} comes"
    if operand.ancestry.has_weights:
        yield f"That {operand.name} depends on the model's weights."
    elif operand.ancestry.is_data:
        yield f"{subject} from {operand.ancestry.spell_batch()}, through no weight."
    elif operand.ancestry.is_random:
        yield f"{subject} from a random draw{' and the batch' * bool(operand.ancestry.batch)}."


def _trace(trace: Trace) -> Iterator[str]:
    origin, source = trace.origin, trace.source
    if origin.phase in ("input", "setup"):
        yield f"Origin: the {'input' if origin.phase == 'input' else 'set-up'}: {origin.reason}."
        return
    if source.reason.cause in (Cause.WEIGHT, Cause.CARRIED):
        yield f"Origin: {origin.reason}. This is where the step first read it:"
    elif source.reason.cause is Cause.NUMPY:
        yield f"Origin: {source.gave} entered torch through {origin.op}: {origin.reason}."
    elif source.reason.cause is Cause.KERNEL:
        yield f"Origin: {source.gave} came from no operator of torch: {origin.reason}."
    else:
        derivative = "the second derivative of " if source.derivative > 1 else "the backward of "
        hook = "in a batch-transfer hook, " * (origin.phase == "transfer")
        operator = derivative * (source.phase == "backward") + origin.op
        yield f"Origin: {hook}{operator} gave {source.gave}, because {origin.reason}."
    layer = f"in layer {origin.layer!r} ({trace.layer_type})" if origin.layer else f"in {trace.layer_type}"
    yield f"  {short_path(origin.file)}:{origin.line}, {layer}" if origin.file else f"  {layer}"
    if trace.code:
        yield f"    {trace.code}"
    if trace.caller is not None:
        (file, number), code = trace.caller
        yield f"  called from {short_path(file)}:{number}"
        yield from [f"    {code}"] * bool(code)
    if trace.only_in_gradient:
        yield "That value was kept out of the loss, but the backward still goes through it, and 0 times it is NaN."


def _samples(suspects: Suspects) -> Iterator[str]:
    quotes = "; ".join(suspects.quotes)
    if guilty := sorted(suspects.guilty):
        subject = f"sample{' is' if len(guilty) == 1 else 's are'} {_numbers(guilty)}"
        yield f"The guilty {subject} of the data set{quotes and ': '}{quotes}."
    elif quotes:
        yield f"In the guilty rows, {quotes}."
    elif suspects.present:
        yield f"The batch held sample{'s' * (len(suspects.present) > 1)} {_numbers(suspects.present)} of the data set."


def _numbers(indices: list[int]) -> str:
    """``3, 8 to 15 and 40``."""
    parts: list[list[int]] = []
    for _, pairs in groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        parts += [run] if len(run) > 2 else [[index] for index in run]
    words = [f"{part[0]} to {part[-1]}" if part[1:] else str(part[0]) for part in parts[:_MOST_LISTED_SAMPLES]]
    if left_out := sum(map(len, parts[_MOST_LISTED_SAMPLES:])):
        words.append(f"{left_out:,} more")
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _victims(step_facts: BadStep, result: ReplayResult) -> Iterator[str]:
    """The bad gradients are named only where they add to the origin. ``Incident.layers`` always has them."""
    is_local = len(step_facts.bad_layers) == 1 and not step_facts.bad_loss_ranks
    if step_facts.bad_parameters and not step_facts.nonfinite and (result.trace is None or is_local):
        layers = f"in {_briefly(list(filter(None, step_facts.bad_layers)))}, " if any(step_facts.bad_layers) else ""
        yield f"Bad gradients: {layers}for {_briefly(step_facts.bad_parameters)}."
    if step_facts.spoiled_buffers:
        put_back = "" if step_facts.action == "warned" else " They were put back."
        yield f"Bad buffers: {listing(dict.fromkeys(p.name for p in step_facts.spoiled_buffers))}.{put_back}"
    for part, name in _PARTS.items():
        if names := dict.fromkeys(p.name for p in step_facts.nonfinite if p.part == part):
            yield f"Bad {name}: {listing(names)}."


def _briefly(names: list[str]) -> str:
    """Of long names, the first says enough."""
    return listing(names) if len(listing(names)) <= _LONGEST_LISTING else listing(names, 1)


def _context(step_facts: BadStep, result: ReplayResult) -> Iterator[str]:
    if not step_facts.nonfinite:
        loss = [] if step_facts.loss is None else [f"the loss was {step_facts.loss:.4g}".replace("nan", "NaN")]
        clauses = [*loss, *_past(step_facts, result)]
        if sentence := ", and ".join(filter(None, [", ".join(clauses[:-1]), *clauses[-1:]])):
            yield f"{sentence[0].upper()}{sentence[1:]}."
    if step_facts.rate < 0:
        yield f"The learning rate is negative ({step_facts.rate:.3g}), so each update raises the loss."
    if step_facts.warning_signs:
        yield step_facts.warning_signs


def _past(step_facts: BadStep, result: ReplayResult) -> Iterator[str]:
    """What the steps before say. A conclusion is drawn only where nothing else that is known speaks against it."""
    steps, failures, trend = step_facts.past
    if result.cause in (Cause.WEIGHT, Cause.CARRIED):
        return
    is_in_the_batch = result.origin is not None and result.origin.phase in ("input", "transfer")
    if failures:
        yield f"{failures + 1} of the last {steps + 1} steps have failed"
    if trend is None:
        if not failures and not is_in_the_batch and not result.suspects.others_come_close:
            yield "too few steps came before to tell one bad batch from divergence"
    elif trend.shape == "climbing":
        is_in_the_hint = step_facts.rate < 0 or blames_the_rate(step_facts, result)
        advice = "" if is_in_the_hint else ", so lower the learning rate"
        conclusion = "" if is_in_the_batch else f": this looks like divergence{advice}"
        yield f"the gradient norm had been climbing, from {trend.usual:.3g} to {trend.latest:.3g}{conclusion}"
    elif trend.shape == "steady":
        is_alone = not (failures or step_facts.warning_signs or step_facts.rate < 0) and _stands_out(result)
        yield f"the gradient norm was steady (last {trend.latest:.3g}){': this looks like one bad batch' * is_alone}"
    else:
        yield f"the last finite gradient norm was {trend.latest:.3g}"


def _stands_out(result: ReplayResult) -> bool:
    """Whether the failure is this batch's own. Values that creep up to a limit would overflow in any batch."""
    if result.suspects.guilty or result.suspects.quotes:
        return True
    if result.trace is None:
        return result.origin is not None
    return result.cause is not Cause.OVERFLOW and result.trace.source.may_be_in_the_batch
