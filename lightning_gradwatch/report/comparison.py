"""Where two runs first part by more than their noise."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_gradwatch.history.curves import Curve
from lightning_gradwatch.history.reader import HistoryReader, Series, as_history
from lightning_gradwatch.history.stats import meaning_of, shown_name
from lightning_gradwatch.history.wording import Shown, listing
from lightning_gradwatch.pickles import pickled_by_name

# In the order in which one causes the next within a step, which settles a tie.
COMPARED = ("weight_rms", "act_rms", "grad_l2", "act_grad_rms", "weight_update_ratio")
_FALLBACKS = {"weight_rms": "weight_l2", "act_rms": "act_l2", "act_grad_rms": "act_grad_l2", "grad_l2": "grad_rms"}
# What stands for the logarithm of these values.
ZERO, NONFINITE = -700.0, 700.0

# All of these are natural logarithms of ratios.
_SEED_GAP = np.log(3)  # what another seed alone can do to a layer, beyond its noise from step to step
_DRIFT_GAP = np.log(10)  # the same for a few layers of many, if they get there slowly
_TWIN_GAP = np.log(1.2)  # the same for runs that had been equal until just then
_SPIKE_GAP = np.log(30)  # what counts without lasting
_EQUAL = 1e-4
# A difference lasts if most of this many compared steps show it.
_WINDOW, _MOST, _FEWEST = 9, 0.75, 3
_FEW_LAYERS = 0.25


class Pair(NamedTuple):
    """One statistic of two runs at the same steps, as logarithms of magnitudes by step and layer. NaN is absent.

    Attributes:
        layers: Those that both runs have. A curve has one column and no layers.
        exact: Whether both runs measured the step. At the others, one run is interpolated.
    """

    stat: str
    steps: np.ndarray
    layers: list[str]
    first: np.ndarray
    second: np.ndarray
    exact: np.ndarray

    @property
    def gap(self) -> np.ndarray:
        return self.second - self.first


def layer_pairs(a: HistoryReader, b: HistoryReader) -> list[Pair]:
    shared = [stat for stat in a.stats if stat in b.stats]
    wanted = [stat if stat in shared else _FALLBACKS.get(stat) for stat in COMPARED]
    stats = [stat for stat in shared if stat in wanted] or shared
    stats.sort(key=lambda stat: wanted.index(stat) if stat in wanted else 0)
    return [pair for stat in stats if (pair := pair_of(stat, a[stat], b[stat]))]


def curve_pairs(a: HistoryReader, b: HistoryReader) -> list[Pair]:
    def as_series(curve: Curve) -> Series:
        return Series(curve.steps, curve.steps, [""], curve.values[:, None], np.ones((len(curve.steps), 1), bool))

    first, second = a.curves, b.curves
    names = [name for name in first if name in second and not name.startswith("loss_scale")]
    pairs = (pair_of(name, as_series(first[name]), as_series(second[name])) for name in names)
    return [pair._replace(layers=[]) for pair in pairs if pair]


def pair_of(stat: str, a: Series, b: Series) -> Pair | None:
    """At the steps of the run that has fewer, as far as the other covers them."""
    known = set(b.layers)
    layers = [name for name in a.layers if name in known]
    start, end = max(a.steps[0], b.steps[0]), min(a.steps[-1], b.steps[-1])
    covered = [steps for run in (a, b) if len(steps := run.steps[(run.steps >= start) & (run.steps <= end)])]
    if not layers or not covered:
        return None
    steps = min(covered, key=len)
    exact = np.isin(steps, a.steps) & np.isin(steps, b.steps)
    return Pair(stat, steps, layers, _levels(a, layers, steps), _levels(b, layers, steps), exact)


def _levels(series: Series, layers: list[str], steps: np.ndarray) -> np.ndarray:
    places = {name: at for at, name in enumerate(series.layers)}

    def at(rows: np.ndarray) -> np.ndarray:
        cells = np.ix_(rows, np.array([places[name] for name in layers]))
        with np.errstate(divide="ignore"):
            logs = np.nan_to_num(np.log(np.abs(series.values[cells])), nan=NONFINITE).clip(ZERO, NONFINITE)
        return np.where(series.present[cells], logs, np.nan)

    before, after = series.steps.searchsorted(steps, "right") - 1, series.steps.searchsorted(steps)
    if (before == after).all():
        return at(before)
    share = ((steps - series.steps[before]) / np.maximum(series.steps[after] - series.steps[before], 1))[:, None]
    early, late = at(before), at(after)
    ordinary = (np.abs(early) < NONFINITE) & (np.abs(late) < NONFINITE)
    return np.where(ordinary, early + share * (late - early), np.where(share <= 0.5, early, late))


@pickled_by_name
@dataclass(frozen=True, kw_only=True, repr=False)
class Difference(Shown):
    """Where two runs first part.

    Attributes:
        step: The first compared step that shows it.
        stat: The statistic that shows it, or a curve such as ``"loss"`` if no layer does.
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
    has_scaler = any(name.startswith("loss_scale") for history in (a, b) for name in history.curves)
    found = [parting for pair in stats or curves if (parting := _parting(pair, equal_until, has_scaler))]
    first = min(found, key=lambda parting: parting.step, default=None)
    if first is not None and equal_until is not None:
        first = _first_break(stats, equal_until, first)
    lone = _lone_incident(a, b, max(int(pair.steps[-1]) for pair in stats + curves))
    if lone is not None and (first is None or lone.step <= first.step):
        return lone
    return first and _worded(first, equal_until, curves)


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


def _drift(gap: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """How far apart a layer may have wandered by chance: its gap just before, unless many layers are apart."""
    so_far = np.pad(np.nan_to_num(gap).clip(-_DRIFT_GAP, _DRIFT_GAP).cumsum(axis=0), ((2 * _WINDOW, 0), (0, 0)))
    # The mean of the window before the last, so that a change has shown that it lasts before it enters here.
    before = (so_far[_WINDOW:-_WINDOW] - so_far[: -2 * _WINDOW]) / _WINDOW
    are_few = (np.abs(gap) > _SEED_GAP + noise).mean(axis=1, keepdims=True) < _FEW_LAYERS
    return (before * np.sign(np.nan_to_num(gap))).clip(0, _DRIFT_GAP - _SEED_GAP) * are_few


def _parting(pair: Pair, equal_until: int | None, has_scaler: bool) -> _Parting | None:
    gap, count = pair.gap, len(pair.steps)
    noise = np.hypot(_noise(pair.first), _noise(pair.second))
    # A layer that one run no longer has counts as zero there. An overflow under a scaler is no difference.
    gap = np.where(np.isnan(pair.first) == np.isnan(pair.second), gap, np.where(np.isnan(pair.first), NONFINITE, ZERO))
    if has_scaler:
        gap[(pair.first == NONFINITE) | (pair.second == NONFINITE)] = np.nan
    limit = _SEED_GAP + noise + _drift(gap, noise)
    if equal_until is not None:
        just_then = pair.steps.searchsorted(equal_until, "right") + _WINDOW
        limit[:just_then] = _TWIN_GAP + noise * np.where(pair.exact[:just_then, None], 0.5, 1.5)
    ends = np.minimum(np.arange(count) + _WINDOW, count)
    needed = np.maximum(_MOST * (ends - np.arange(count)), min(_FEWEST, count))[:, None]
    is_spike = (np.abs(pair.gap) > np.maximum(_SPIKE_GAP, 8 * noise)) & pair.exact[:, None] & ~np.isnan(gap)
    parted = is_spike & (np.minimum(pair.first, pair.second) > ZERO)
    for beyond in (gap > limit, gap < -limit):
        so_far = np.pad(beyond.cumsum(axis=0), ((1, 0), (0, 0)))
        parted |= beyond & (so_far[ends] - so_far[:-1] >= needed) & np.r_[beyond[1:], beyond[-1:]]
    rows = np.flatnonzero(parted.any(axis=1))
    return _Parting(pair, int(rows[0]), np.flatnonzero(parted[rows[0]])) if rows.size else None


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
    """The first incident that only one run had, at a step that the other reached."""
    runs = {"first": a.incidents, "second": b.incidents}
    steps = [{incident.step for incident in incidents} for incidents in runs.values()]
    lone = [
        (incident, which)
        for which, incidents in runs.items()
        for incident in incidents
        if (incident.step in steps[0]) != (incident.step in steps[1])
        and incident.step <= max(last_step, _last_step(b if which == "first" else a))
    ]
    if not lone:
        return None
    incident, which = min(lone, key=lambda each: each[0].step)
    layers = (incident.origin.layer,) if incident.origin and incident.origin.layer else incident.layers
    what = incident.message.partition("\n")[0]
    message = f"The runs part at step {incident.step}, where only the {which} had an incident: {what}"
    return Difference(step=incident.step, stat="grad_l2", layers=layers, message=message)


def _last_step(history: HistoryReader) -> int:
    return max((int(curve.steps[-1]) for curve in history.curves.values()), default=-1)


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
    rates = [each for each in curves if each.stat.partition("/")[0] == "lr" and each.stat != pair.stat]
    changes = [int(step) for each in rates for step in each.steps[_unequal(each)[:, 0]][:1] if step <= parting.step]
    if changes:
        sentences.append(f"Their learning rates differ from step {min(changes)}.")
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
