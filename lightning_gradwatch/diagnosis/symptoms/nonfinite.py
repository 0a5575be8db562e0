"""Non-finite values that are no incident, because no training step fails. The guard words them itself."""

from typing import Any

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected


class Reported(NoteRule):
    """A note that holds a whole ``message``, with ``layers``, ``file`` and ``line``."""

    remedy = ""

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        return detected(step, facts, facts["message"]) if "message" in facts else None

    def why_unchecked(self) -> str | None:
        """The guard is always on, and speaks only when it has something to say."""
        return self.seen.obstacles.get(self.kind)

    def message(self, sign: Detection, advice: str) -> str:
        return sign.evidence


class NonfiniteInValidation(Reported):
    kind = "nonfinite_in_validation"
    title = "Non-finite values in validation"


class OverflowsHideNan(Reported):
    kind = "overflows_hide_nan"
    title = "Overflows that hide a NaN"
