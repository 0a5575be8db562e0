"""One file for each thing that is measured."""

from lightning_gradwatch.measure.probes.attention import Attention
from lightning_gradwatch.measure.probes.dead_units import DeadUnits
from lightning_gradwatch.measure.probes.float16 import Float16
from lightning_gradwatch.measure.probes.moments import Moments, NearZero
from lightning_gradwatch.measure.probes.networks import Networks
from lightning_gradwatch.measure.probes.overshoot import Overshoot
from lightning_gradwatch.measure.probes.probe import Probe
from lightning_gradwatch.measure.probes.roles import Roles
from lightning_gradwatch.measure.probes.saturation import Saturation
from lightning_gradwatch.measure.probes.skill import Skill
from lightning_gradwatch.measure.probes.spread import Spread
from lightning_gradwatch.measure.probes.updates import Updates

PROBES: list[type[Probe]] = [
    Moments,
    NearZero,
    Saturation,
    DeadUnits,
    Attention,
    Spread,
    Float16,
    Skill,
    Updates,
    Roles,
    Networks,
    Overshoot,
]


def declared_stats() -> list[str]:
    """The statistics that can be logged."""
    return [stat for probe in PROBES for stat in probe.stats if not stat.startswith("_")]
