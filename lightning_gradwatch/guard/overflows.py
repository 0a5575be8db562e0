"""Tells a scaler that is finding its scale from one that is being drained."""

# A healthy scaler settles within a few overflows of its first good step, and then pays for each one with a growth.
_MOST_UNPAID = 4
_MOST_CHECKS = 3


class Overflows:
    """Follows the steps that a scaler drops."""

    def __init__(self) -> None:
        self._unpaid = self._checks = 0
        self._scale: float | None = None
        """That of the last step, once one has been good."""

    def is_worth_a_check(self, overflowed: bool, scale: float | None) -> bool:
        """Count a step, and say whether it is one to run again without the scale."""
        if scale is None or (self._scale is None and overflowed):
            return False
        has_grown, self._scale = scale > (self._scale or scale), scale
        self._unpaid = max(self._unpaid - has_grown, 0) + overflowed
        if not overflowed or self._unpaid <= _MOST_UNPAID or self._checks >= _MOST_CHECKS:
            return False
        self._checks += 1
        return True

    def settle(self) -> None:
        """The cause has been found."""
        self._checks = _MOST_CHECKS
