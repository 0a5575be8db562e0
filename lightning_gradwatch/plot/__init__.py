"""Pictures of a history. Each function returns a matplotlib ``Figure``; none needs a display or calls ``show``.

Those that draw layers take ``include`` and ``exclude``: regular expressions searched in layer names.
"""

from lightning_gradwatch.plot.figures import curves, flow, near_zero, overview, stats, updates
from lightning_gradwatch.plot.histograms import distributions
from lightning_gradwatch.plot.side_by_side import compare
from lightning_gradwatch.plot.stacks import blocks

__all__ = ["blocks", "compare", "curves", "distributions", "flow", "near_zero", "overview", "stats", "updates"]
