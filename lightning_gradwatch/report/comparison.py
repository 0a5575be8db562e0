"""Where two runs first part by more than their noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.diagnosis.diagnoser import diagnosis_of
from lightning_gradwatch.history.reader import HistoryReader, as_history, last_step_of, read_layers, read_steps
from lightning_gradwatch.history.stats import meaning_of, shown_name
from lightning_gradwatch.history.wording import Shown, listing
from lightning_gradwatch.pickles import pickled_by_name
from lightning_gradwatch.report.loss_jump import Jump, first_jump
from lightning_gradwatch.report.pairs import NONFINITE, ZERO, Pair, curve_pairs, layer_pairs
from lightning_gradwatch.report.verdict import verdict_of

ALIKE = "The runs do not part by more than their noise."

# All of these are natural logarithms of ratios.
_SEED_GAP = np.log(3)  # what another seed alone can do to a layer, beyond its noise from step to step
_DRIFT_GAP = np.log(10)  # the same for a few layers of many, if they get there slowly
_TWIN_GAP = np.log(1.2)  # the same for runs that had been equal until just then
_SEED_SPIKE_GAP, _TWIN_SPIKE_GAP = np.log(100), np.log(30)  # what counts without lasting
_EQUAL = 1e-4
# Seeds go through the same phases at other times. So a layer may lag by this share of the span that it covers in both.
_OUT_OF_PHASE = 0.5
# Layers say more than the loss does, so they are named if they part at most this many steps after it.
_AS_EARLY = 2
# A difference lasts if most of this many compared steps show it.
_WINDOW, _MOST, _FEWEST = 9, 0.75, 3
# Seeds stray and come back, so for them it takes this share of the run, or all that is left of it.
_SEED_WINDOW = 1 / 3
_FEW_LAYERS = 0.25


@pickled_by_name
@dataclass(frozen=True, kw_only=True, repr=False)
class Difference(Shown):
    """Where two runs first part.

    Attributes:
        step: The first step that shows it.
        stat: The statistic that shows it, or a curve such as ``"loss"`` if no layer does as early.
        layers: The layers that part at that step, in the order in which they run.
        message: All of this in words; also ``str(difference)``.
    """

    step: int
    stat: str
    layers: tuple[str, ...]
    message: str

    def __str__(self) -> str:
        return self.message

    def _heading(self) -> str:
        return f"{self.stat} at step {self.step}"


class _Parting(NamedTuple):
    pair: Pair
    at: int
    columns: np.ndarray

    @property
    def step(self) -> int:
        return int(self.pair.steps[self.at])


def compare(a: HistoryReader, b: HistoryReader) -> Difference | None:
    """Where two runs first part by more than their noise, or ``None`` if they never do.

    It compares the layers that both have, over the steps that both cover. They may be measured at different intervals.

    Raises:
        ValueError: If the runs have no layer or no step in common.

    Example::

        print(compare("lightning_logs/version_0", "lightning_logs/version_1"))
    """
    a, b = as_history(a), as_history(b)
    stats, curves = layer_pairs(a, b), curve_pairs(a, b)
    if not stats and (not curves or (a.stats and b.stats)):
        raise ValueError(_why_not(a, b))
    equal_until = _equal_until(stats)
    whole_curves = a.curves, b.curves
    has_scaler = any(name.startswith("loss_scale") for own in whole_curves for name in own)
    found = [parting for pair in stats or curves if (parting := _parting(pair, equal_until, has_scaler))]
    if stats:  # after the last step that was measured, only the total norm can show it
        norms = [pair for pair in curves if pair.stat.partition("/")[0] == "grad_l2"]
        measured_until = max(pair.steps[-1] for pair in stats)
        late = filter(None, (_parting(pair, equal_until, has_scaler) for pair in norms))
        found += [parting for parting in late if parting.step > measured_until]
    first = min(found, key=lambda parting: parting.step, default=None)
    if first is not None and equal_until is not None:
        first = _first_break(stats, equal_until, first)
    difference = first and _worded(first, equal_until, curves)
    losses = [own.get("loss") for own in whole_curves]
    jump = first_jump(losses[0], losses[1]) if losses[0] and losses[1] else None
    if jump and (first is None or jump.step < first.step - _AS_EARLY):
        difference = _jump_in_words(jump, first, curves)
    last_steps = [
        last_step_of(read_steps(run), own, run.incidents) or 0 for run, own in zip((a, b), whole_curves, strict=True)
    ]
    lone = _lone_incident(a, b, min(last_steps))
    if lone is not None and (difference is None or lone.step <= difference.step):
        difference = lone
    return _with_late_failure(difference, a, b, last_steps)


def left_out(a: HistoryReader, b: HistoryReader) -> Iterator[str]:
    """A sentence for each run that has layers of its own."""
    first, second = (dict.fromkeys(layer.name for layer in read_layers(history)) for history in (a, b))
    for which, names, others in (("first", first, second), ("second", second, first)):
        if own := [shown_name(name) for name in names if name not in others]:
            yield f"Not compared, because only the {which} run has them: {listing(own)}."


def _equal_until(pairs: list[Pair]) -> int | None:
    """For runs with the same seed and data: the last step up to which they are equal, or -1 if the first began so."""
    starts = [np.abs(pair.gap[pair.exact][0]) for pair in pairs if pair.exact.any() and pair.stat != "weight_rms"]
    if not any((gaps <= _EQUAL).mean() > 0.5 for gaps in starts):
        return None
    breaks = [pair.steps[rows].min() for pair in pairs if (rows := _unequal(pair).any(axis=1)).any()]
    exact = np.concatenate([pair.steps[pair.exact] for pair in pairs])
    return int(exact[exact < min(breaks, default=np.inf)].max(initial=-1))


def _unequal(pair: Pair) -> np.ndarray:
    return pair.exact[:, None] & ((np.abs(pair.gap) > _EQUAL) | (np.isnan(pair.first) != np.isnan(pair.second)))


def _noise(levels: np.ndarray) -> np.ndarray:
    """Each column's robust standard deviation from step to step. Second differences leave a trend out."""
    wiggles = np.ma.masked_invalid(np.abs(np.diff(np.where(np.abs(levels) < NONFINITE, levels, np.nan), 2, axis=0)))
    if not len(wiggles):
        return np.zeros(levels.shape[1])
    return np.ma.median(wiggles[:: -(-len(wiggles) // 1000)], axis=0).filled(0) * 1.4826 / 6**0.5


def _travel(levels: np.ndarray) -> np.ndarray:
    """The span that each column covers in the course of its run, without the values of single steps."""
    levels = np.where(np.abs(levels) < NONFINITE, levels, np.nan)
    if len(levels) < _FEWEST:
        return np.zeros(levels.shape[1])
    before, now, after = levels[:-2], levels[1:-1], levels[2:]
    medians = np.maximum(np.minimum(before, now), np.minimum(np.maximum(before, now), after))
    return np.nan_to_num(np.fmax.reduce(medians) - np.fmin.reduce(medians))


def _drift(gap: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """How far apart a layer may have wandered by chance: its gap just before, unless many layers are apart."""
    so_far = np.pad(np.nan_to_num(gap).clip(-_DRIFT_GAP, _DRIFT_GAP).cumsum(axis=0), ((2 * _WINDOW, 0), (0, 0)))
    # The mean of the window before the last, so that a change has shown that it lasts before it enters here.
    before = (so_far[_WINDOW:-_WINDOW] - so_far[: -2 * _WINDOW]) / _WINDOW
    are_few = (np.abs(gap) > _SEED_GAP + noise).mean(axis=1, keepdims=True) < _FEW_LAYERS
    before *= np.sign(np.nan_to_num(gap))
    before[1 : 2 * _WINDOW] = np.inf  # in a run's first steps, wandering cannot be told from a change
    return before.clip(0, _DRIFT_GAP - _SEED_GAP) * are_few


def _parting(pair: Pair, equal_until: int | None, has_scaler: bool) -> _Parting | None:
    gap, count = pair.gap, len(pair.steps)
    noise = np.hypot(_noise(pair.first), _noise(pair.second))
    # A layer that one run no longer has counts as zero there. An overflow under a scaler is no difference.
    gap = np.where(np.isnan(pair.first) == np.isnan(pair.second), gap, np.where(np.isnan(pair.first), NONFINITE, ZERO))
    if has_scaler:
        gap[(pair.first == NONFINITE) | (pair.second == NONFINITE)] = np.nan
    lag = _OUT_OF_PHASE * np.minimum(_travel(pair.first), _travel(pair.second))
    # For a few steps after runs were equal, little is needed. After that they are as unlike as two seeds.
    places = np.arange(count)[:, None]
    are_twins = places < (0 if equal_until is None else pair.steps.searchsorted(equal_until, "right") + _WINDOW)
    twin_limit = _TWIN_GAP + noise * np.where(pair.exact[:, None], 0.5, 1.5)
    to_open = np.where(are_twins, twin_limit, np.maximum(_SEED_GAP + _drift(gap, noise), lag) + noise)
    to_stay = np.where(are_twins, twin_limit, np.maximum(_SEED_GAP, lag) + noise)
    to_spike = np.maximum(np.where(are_twins, _TWIN_SPIKE_GAP, _SEED_SPIKE_GAP + lag), 8 * noise)
    is_spike = (np.abs(pair.gap) > to_spike) & pair.exact[:, None] & ~np.isnan(gap)
    parted = is_spike & (np.minimum(pair.first, pair.second) > ZERO)
    long = max(_WINDOW, int(_SEED_WINDOW * count))
    for signed in (gap, -gap):
        beyond = signed > to_open
        opens = beyond & np.r_[beyond[1:], beyond[-1:]] & _lasts(beyond, _WINDOW, _FEWEST)
        parted |= opens & (are_twins | _lasts(signed > to_stay, long, long // _FEWEST))
    rows = np.flatnonzero(parted.any(axis=1))
    return _Parting(pair, int(rows[0]), np.flatnonzero(parted[rows[0]])) if rows.size else None


def _lasts(beyond: np.ndarray, window: int, fewest: int) -> np.ndarray:
    """Whether most of the next ``window`` steps are beyond the limit. At the run's end, ``fewest`` must still be."""
    count = len(beyond)
    ends, so_far = np.minimum(np.arange(count) + window, count), np.pad(beyond.cumsum(axis=0), ((1, 0), (0, 0)))
    return so_far[ends] - so_far[:-1] >= np.maximum(_MOST * (ends - np.arange(count)), min(fewest, count))[:, None]


def _first_break(pairs: list[Pair], equal_until: int, parting: _Parting) -> _Parting:
    """Where equal runs part soon after their first unequal step, that step and its layers are the cause."""
    if parting.at - parting.pair.steps.searchsorted(equal_until, "right") > _WINDOW:
        return parting
    return min([*_breaks(pairs), parting], key=lambda each: each.step)


def _breaks(pairs: list[Pair]) -> Iterator[_Parting]:
    for pair in pairs:
        sizes = np.where(_unequal(pair), np.nan_to_num(np.abs(pair.gap), nan=NONFINITE), 0)
        if (rows := np.flatnonzero((sizes > _TWIN_GAP).any(axis=1))).size:
            yield _Parting(pair, int(rows[0]), np.flatnonzero(sizes[rows[0]] > _TWIN_GAP))


def _lone_incident(a: HistoryReader, b: HistoryReader, last_step: int) -> Difference | None:
    """The first incident that only one run had, or was halted by, up to the last step that both reached."""
    runs = {which: {each.step: each for each in run.incidents} for which, run in (("first", a), ("second", b))}
    for step in sorted(step for step in runs["first"] | runs["second"] if step <= last_step):
        had = {which: incidents[step] for which, incidents in runs.items() if step in incidents}
        halted = {which: each for which, each in had.items() if each.action in ("raised", "stopped")}
        lone, what = (had, "had an incident") if len(had) == 1 else (halted, "was halted")
        if len(lone) == 1:
            ((which, incident),) = lone.items()
            layers = (incident.origin.layer,) if incident.origin and incident.origin.layer else incident.layers
            opening = incident.message.partition("\n")[0]
            message = f"The runs part at step {step}, where only the {which} {what}: {opening}"
            return Difference(step=step, stat="grad_l2", layers=layers, message=message)
    return None


def _with_late_failure(
    difference: Difference | None, a: HistoryReader, b: HistoryReader, last_steps: list[int]
) -> Difference | None:
    """Add what went wrong in the longer run after the other had ended."""
    end = min(last_steps)
    longer, history, shorter = ("first", a, "second") if last_steps[0] > end else ("second", b, "first")
    incidents = [incident for incident in history.incidents if incident.step > end]
    findings = [finding for finding in diagnosis_of(history).findings if finding.step > end]
    if not (steps := [event.step for events in (incidents, findings) for event in events]):
        return difference
    opening = f"The {shorter} run ended at step {end}, and the {longer} failed after that."
    late = " ".join([opening, *verdict_of(findings, incidents)])
    if difference is not None:
        return replace(difference, message=f"{difference.message} {late}")
    message = f"The runs do not part while both go on. {late}"
    return Difference(step=min(steps), stat="grad_l2" if incidents else "loss", layers=(), message=message)


def _jump_in_words(jump: Jump, later: _Parting | None, curves: list[Pair]) -> Difference:
    own, other = ("first", "second") if jump.run == 0 else ("second", "first")
    move = f"{'jumps' if jump.after > jump.before else 'drops'} from {jump.before:.3g} to {jump.after:.3g}"
    sentences = [
        f"The runs part at step {jump.step}, where the loss of the {own} {move}.",
        f"That lasts, while the loss of the {other} is {jump.other:.3g}.",
    ]
    if later is not None and later.pair.layers:
        layers = listing((shown_name(later.pair.layers[column]) for column in later.columns), 2)
        sentences.append(f"At step {later.step} it shows in {later.pair.stat} of {layers}.")
    return Difference(step=jump.step, stat="loss", layers=(), message=" ".join(sentences + _rates(curves, jump.step)))


def _rates(curves: list[Pair], until: int) -> list[str]:
    rates = [each for each in curves if each.stat.partition("/")[0] == "lr"]
    changes = [int(step) for each in rates for step in each.steps[_unequal(each)[:, 0]][:1] if step <= until]
    return [f"Their learning rates differ from step {min(changes)}."] if changes else []


def _worded(parting: _Parting, equal_until: int | None, curves: list[Pair]) -> Difference:
    pair, at, columns = parting
    widest = columns[np.nan_to_num(np.abs(pair.gap[at, columns]), nan=NONFINITE).argmax()]
    layers = tuple(pair.layers[column] for column in columns) if pair.layers else ()
    what = f"{pair.stat} ({meaning_of(pair.stat)}) of {listing(map(shown_name, layers))}" if layers else pair.stat
    where = f"In {shown_name(pair.layers[widest])!r} it" if len(layers) > 1 else "It"
    first, second = (_value(levels[at, widest]) for levels in (pair.first, pair.second))
    about = "" if pair.exact[at] else "about "
    sentences = [
        f"The runs part at step {parting.step}, in {what}.",
        f"{where} is {about}{first} in the first run and {second} in the second.",
    ]
    if equal_until is not None and 0 <= equal_until < parting.step:
        sentences.append(f"Up to step {equal_until} they are equal.")
    elif at > 0:
        sentences.append(f"Up to step {pair.steps[at - 1]} they are within their noise.")
    sentences += _rates([each for each in curves if each.stat != pair.stat], parting.step)
    return Difference(step=parting.step, stat=pair.stat, layers=layers, message=" ".join(sentences))


def _value(level: float) -> str:
    return "absent" if np.isnan(level) else {ZERO: "0", NONFINITE: "not finite"}.get(level) or f"{np.exp(level):.3g}"


def _why_not(a: HistoryReader, b: HistoryReader) -> str:
    for which, history in (("first", a), ("second", b)):
        if not history.stats and not history.curves:
            return f"The runs cannot be compared, because the {which} has recorded no step."
    if not (shared := [stat for stat in a.stats if stat in b.stats]):
        return "The runs cannot be compared, because they recorded no statistic at the same steps."
    first, second = a[shared[0]], b[shared[0]]
    if set(first.layers).isdisjoint(second.layers):
        names = f"The first has {listing(first.layers)}, and the second {listing(second.layers)}."
        return f"The runs have no layer in common. {names}"
    spans = " and ".join(f"{series.steps[0]} to {series.steps[-1]}" for series in (first, second))
    return f"The runs have no step in common. They cover the steps {spans}."
