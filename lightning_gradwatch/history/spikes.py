"""Finite steps that stood far out."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from lightning_gradwatch.pickles import pickled_by_name

MOST_SPIKES = 500
"""How many a history keeps. The smallest go first."""


@pickled_by_name
@dataclass(frozen=True, kw_only=True)
class Spike:
    """A finite step whose loss or gradient norm stood far out. It is recorded, and is no incident.

    Attributes:
        loss: The step's loss, beside the median of the steps before it. Both are ``None`` if no loss was seen.
        grad_l2: The total gradient norm before clipping, beside its median.
        layers: The fewest layers that hold 90% of the squared norm, largest first.
        samples: The data-set indices of the step's batches on all ranks, if they are known.
    """

    step: int
    loss: float | None
    usual_loss: float | None
    grad_l2: float | None
    usual_grad_l2: float | None
    layers: tuple[str, ...]
    samples: tuple[int, ...]


class SpikeRecord(NamedTuple):
    """A spike as it is stored.

    Attributes:
        size: By how many robust standard deviations it stood out.
        is_aftershock: Whether it came right after another, which may have upset the model.
        calm_steps: For each of its samples that was in an earlier spike: in how many other steps it has been since.
    """

    spike: Spike
    epoch: int
    size: float
    is_aftershock: bool
    calm_steps: dict[int, int]

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"spike": asdict(self.spike), "calm_steps": list(self.calm_steps.items())}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "SpikeRecord":
        fields = data["spike"] | {name: tuple(data["spike"][name]) for name in ("layers", "samples")}
        return cls(Spike(**fields), data["epoch"], data["size"], data["is_aftershock"], dict(data["calm_steps"]))
