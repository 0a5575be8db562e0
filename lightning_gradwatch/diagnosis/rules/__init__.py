"""Every rule, one family to a file.

A false alarm is worse than a miss, so each bound lies far from the healthy runs whose figures the docs give.
"""

from lightning_gradwatch.diagnosis.rule import Rule
from lightning_gradwatch.diagnosis.rules import (
    collapse,
    data,
    dependence,
    float16,
    gradients,
    growth,
    loops,
    losses,
    nonfinite,
    progress,
    schedules,
    units,
    updates,
    wiring,
)

# Findings are listed in this order. A rule stands below every kind in its `caused_by` and `follows_from`.
_IN_ORDER: tuple[type[Rule], ...] = (
    nonfinite.OverflowsHideNan,
    nonfinite.NonfiniteInValidation,
    loops.OptimizerNeverSteps,
    loops.GradientsNotCleared,
    loops.ReplicasDiffer,
    schedules.ScheduleMisfit,
    losses.UnregisteredParameters,
    losses.SquashedTwice,
    losses.LossBroadcasts,
    dependence.SamplesMixed,
    dependence.TargetLeak,
    loops.WrongMode,
    data.BatchesRepeat,
    data.BatchesSorted,
    data.InputsConstant,
    data.InputsNotScaled,
    wiring.NotInOptimizer,
    gradients.ExplodingGradients,
    updates.UpdateTooLarge,
    growth.ActivationsGrowing,
    growth.AttentionCollapsed,
    float16.OverflowAhead,
    units.DeadRelus,
    units.SaturatedUnits,
    wiring.NoGradient,
    gradients.VanishingGradients,
    updates.UpdateTooSmall,
    progress.LossDiverged,
    collapse.OutputsCollapsed,
    progress.LossStalled,
)
RULES = {rule.kind: rule for rule in _IN_ORDER}
