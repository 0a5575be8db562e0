"""Every rule, one family to a file.

A false alarm is worse than a miss, so each bound lies far from the healthy runs whose figures the docs give.
"""

from lightning_gradwatch.diagnosis.rule import Rule
from lightning_gradwatch.diagnosis.rules import gradients, nonfinite, units, updates, wiring

# Findings are listed in this order. A rule stands below every kind in its `caused_by` and `follows_from`.
_IN_ORDER: tuple[type[Rule], ...] = (
    nonfinite.OverflowsHideNan,
    nonfinite.NonfiniteInValidation,
    wiring.NotInOptimizer,
    gradients.ExplodingGradients,
    updates.UpdateTooLarge,
    units.DeadRelus,
    units.SaturatedUnits,
    wiring.NoGradient,
    gradients.VanishingGradients,
    updates.UpdateTooSmall,
)
RULES = {rule.kind: rule for rule in _IN_ORDER}
