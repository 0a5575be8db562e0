"""The range of an axis or a colour bar, chosen so that noise looks flat and an outlier hides nothing."""

from typing import Literal, NamedTuple

import numpy as np

from lightning_gradwatch.history.stats import SHARES, SIGNED

# Beyond this, the arithmetic of a log axis overflows.
_WIDEST = 100.0
# In decades. A scale spans at least the first, so that a steady value does not fill it with its noise.
_LEAST_SPAN = 1.0
_REACH_BELOW, _REACH_ABOVE, _MOST_BELOW = 3.0, 6.0, 14.0
_MOST_SIGNED_SPAN = 4.0
_SAMPLE = 100_000


class Scale(NamedTuple):
    """A range and how values are spread over it.

    Attributes:
        kind: A ``"signed"`` scale is linear up to ``knee`` on both sides of zero, and logarithmic beyond it.
        least, most: The extremes of the values, which may lie outside ``low`` and ``high``.
    """

    kind: Literal["log", "linear", "signed"]
    low: float
    high: float
    least: float
    most: float
    knee: float = 0.0

    @classmethod
    def of(cls, stat: str, values: np.ndarray, least_reach: float = 0.0) -> "Scale":
        """For a statistic of many layers. NaN is ignored. A signed scale reaches at least ``least_reach``."""
        if stat in SHARES:
            return cls("linear", 0.0, 1.0, 0.0, 1.0)
        if stat == "term_cosine":
            return cls("signed", -1.0, 1.0, -1.0, 1.0, knee=100.0)  # and so linear
        least, most = (float(pick.reduce(values, axis=None, initial=0)) for pick in (np.fmin, np.fmax))
        sizes = np.abs(values) if least < 0 else values
        if not (sizes := sizes[sizes > 0]).size:
            sizes = np.array([least_reach or 1.0])
        low, high = _without_outliers(sizes)
        if is_mean(stat) or least < 0:
            reach = max(float(10**high), least_reach)
            knee = max(float(np.median(_sample(sizes))), reach / 10**_MOST_SIGNED_SPAN, least_reach)
            return cls("signed", -reach, reach, least, most, min(knee, reach))
        return cls("log", *_at_least_a_decade(low, high), float(sizes.min()), float(sizes.max()))

    @classmethod
    def of_curve(cls, values: np.ndarray, kind: Literal["linear"] | None = None) -> "Scale":
        """For one number over a run. All of it is on the scale, which by default is logarithmic if it spans decades."""
        values = values[np.isfinite(values)]
        values = np.sign(values) * np.abs(values).clip(10**-_WIDEST, 10**_WIDEST)
        least, most = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        if not kind and least >= 0 and most > 30 * (smallest := float(values[values > 0].min(initial=most))):
            return cls("log", smallest, most, smallest, most)
        slack = max((max(abs(least), abs(most)) / 5 or 2) - (most - least), 0) / 2
        return cls("linear", least - slack, most + slack, least, most)

    @property
    def beyond(self) -> str:
        """What lies outside the range, in words."""
        ends = [f"down to {self.least:.2g}"] * (self.least < self.low * (0.99 if self.low > 0 else 1.01))
        return " and ".join(ends + [f"up to {self.most:.2g}"] * (self.most > self.high * 1.01))


def is_mean(stat: str) -> bool:
    """A mean is drawn around zero even where it keeps to one side, since its sign is part of what it says."""
    return stat in SIGNED and stat.endswith("_mean")


def _sample(values: np.ndarray) -> np.ndarray:
    return values if values.size <= _SAMPLE else np.random.default_rng(0).choice(values, _SAMPLE)


def _without_outliers(sizes: np.ndarray) -> tuple[float, float]:
    """In decades. Tiny outliers share the lowest colour. Large ones matter more, so the scale stretches for them."""
    logs = np.log10(_sample(sizes)).clip(-_WIDEST, _WIDEST)
    lowest, highest = np.log10([sizes.min(), sizes.max()]).clip(-_WIDEST, _WIDEST)
    lower, upper = np.quantile(logs, 0.25, method="higher"), np.quantile(logs, 0.75, method="higher")
    spread = 3 * (upper - lower)
    if lowest < (fence := max(lower - max(spread, _REACH_BELOW), upper - _MOST_BELOW)):
        lowest = logs[logs >= fence].min() - 1
    return float(lowest), float(min(highest, upper + max(spread, _REACH_ABOVE)))


def _at_least_a_decade(low: float, high: float) -> tuple[float, float]:
    # The slack keeps rounding from leaving an extreme just outside.
    slack = max(_LEAST_SPAN - (high - low), 1e-9) / 2
    return 10 ** (low - slack), 10 ** (high + slack)
