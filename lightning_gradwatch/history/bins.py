"""The one set of histogram bins that every layer and step shares.

Bins are spaced evenly in the logarithm of the magnitude, so that they fit a gradient of 1e-12 as well as an activation
of 1e4. In order: the negative bins, one bin around zero, the positive bins, and one that counts NaN and infinities.
The outermost finite bins also take whatever lies beyond them. These numbers are part of the stored format.
"""

import numpy as np

PER_OCTAVE = 4
LOWEST_EXPONENT = -80
HIGHEST_EXPONENT = 48

PER_SIGN = (HIGHEST_EXPONENT - LOWEST_EXPONENT) * PER_OCTAVE
ZERO_BIN = PER_SIGN
NONFINITE_BIN = 2 * PER_SIGN + 1
BIN_COUNT = NONFINITE_BIN + 1

_POSITIVE_EDGES = 2.0 ** (LOWEST_EXPONENT + np.arange(PER_SIGN + 1) / PER_OCTAVE)
EDGES = np.concatenate([-_POSITIVE_EDGES[::-1], _POSITIVE_EDGES])


def occupied(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The finite part of one histogram as counts and edges, with each run of empty bins joined into one."""
    full = np.flatnonzero(counts[:NONFINITE_BIN])
    kept_edges = np.union1d(full, full + 1)
    return counts[kept_edges[:-1]], EDGES[kept_edges]
