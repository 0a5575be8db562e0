"""The record of where non-finite values first appeared."""

from dataclasses import dataclass, replace

from torch import Tensor

from lightning_gradwatch.model.nested import Path
from lightning_gradwatch.origin import reasons
from lightning_gradwatch.origin.reasons import Cause, Reason
from lightning_gradwatch.origin.sites import Site
from lightning_gradwatch.records.events import Phase

# No batch has more rows than this, even with its positions folded in.
_LONGEST_AXIS = 2**20


@dataclass(frozen=True)
class Birth:
    """Where and why some values became non-finite.

    Attributes:
        gave: ``NaN``, ``inf`` or ``-inf``.
        mask: For a constant infinity that is there on purpose, its value.
        spread: For each axis of the tensor, its length and the indices at which there are bad values.
        order: How many operators the replay had run.
        derivative: For a birth in the backward, 1 in a first derivative and 2 in a second.
        unkept: The order of the forward call that the reason would have quoted, had that been kept.
        path: For a birth in the batch, the keys that lead to its tensor.
    """

    phase: Phase
    site: Site | None
    gave: str
    reason: Reason
    dtype: str = ""
    mask: float | None = None
    spread: tuple[tuple[int, tuple[int, ...]], ...] = ()
    order: int = 0
    derivative: int = 0
    unkept: int | None = None
    path: Path | None = None

    @classmethod
    def of(cls, values: Tensor, bad: Tensor, phase: Phase, site: Site | None, reason: Reason) -> "Birth":
        return cls(phase, site, reasons.kind_of(values, bad), reason, str(values.dtype).removeprefix("torch."))

    @property
    def claim(self) -> tuple[bool, bool, int]:
        """Sorts the births that meet in one value: the earliest first, then another rank's, and masks last."""
        return self.mask is not None, self.reason.cause is Cause.OTHER_RANK, self.order

    def spread_over(self, bad: Tensor) -> "Birth":
        spread = []
        for axis, length in enumerate(bad.shape if self.mask is None else ()):
            others = [other for other in range(bad.ndim) if other != axis]
            along = bad.any(others) if others else bad
            spread.append((length, tuple(along.nonzero().flatten().tolist()) if length <= _LONGEST_AXIS else ()))
        return replace(self, spread=tuple(spread))
