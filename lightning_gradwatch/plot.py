"""Pictures of a history. Each function returns a matplotlib ``Figure``; none needs a display or calls ``show``.

Those that draw layers take ``include`` and ``exclude``: regular expressions searched in layer names.
"""

from lightning_gradwatch.report.figures.distributions import distributions
from lightning_gradwatch.report.figures.over_time import curves, flow, near_zero, overview, stats, terms, updates
from lightning_gradwatch.report.figures.side_by_side import compare
from lightning_gradwatch.report.figures.stacks import blocks

__all__ = ["blocks", "compare", "curves", "distributions", "flow", "near_zero", "overview", "stats", "terms", "updates"]
