"""Pictures of a history. Each function returns a matplotlib ``Figure``; none needs a display or calls ``show``.

All take ``include`` and ``exclude``: regular expressions searched in layer names.
"""

from lightning_gradwatch.plot.figures import flow, near_zero, overview, stats, updates
from lightning_gradwatch.plot.histograms import distributions

__all__ = ["distributions", "flow", "near_zero", "overview", "stats", "updates"]
