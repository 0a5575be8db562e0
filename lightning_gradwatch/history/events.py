"""What a run reports: incidents with their origins, and findings."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from lightning_gradwatch.history.wording import Shown, counted, listing
from lightning_gradwatch.pickles import pickled_by_name

Phase = Literal["input", "forward", "backward", "optimizer", "setup", "transfer"]
Action = Literal["raised", "stopped", "skipped", "warned", "rolled_back"]

_MOST_SAMPLES = 8


@pickled_by_name
@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where the non-finite value that did the harm was born.

    Attributes:
        phase: ``"input"``, ``"forward"``, ``"backward"``, ``"optimizer"``, ``"transfer"`` (a batch hook made it) or
            ``"setup"`` (it was there before training).
        op: The operator as a user would write it, the optimizer's name, or ``""`` for an input.
        layer: The innermost module whose forward ran the operator, or ``""`` for the root's own code.
        file: The file of the innermost frame outside torch, Lightning and this package, if there is one.
        line: The line in that file. For ``"backward"`` it is the line of the forward operator.
        reason: Which value was at fault, how many there were, and where.
    """

    phase: Phase
    op: str
    layer: str
    file: str | None
    line: int | None
    reason: str


@pickled_by_name
@dataclass(frozen=True, kw_only=True, repr=False)
class Incident(Shown):
    """A non-finite step, a gradient spike, or a divergence that was rolled back. It is the same on every rank.

    Attributes:
        step: The step at which it was seen, with its ``epoch`` and ``batch_idx``.
        rank: The rank on which it began, if that is known.
        kind: ``"nonfinite"``, ``"spike"`` or ``"divergence"``.
        action: ``"raised"``, ``"stopped"``, ``"skipped"``, ``"warned"`` or ``"rolled_back"``.
        layers: The layers that hold the bad values.
        origin: Where they were born, if that was found.
        repro: The folder to give to ``reproduce``, if one was saved.
        message: All of this in words; also ``str(incident)``.
        samples: The data-set indices of the guilty rows of the batch, if they could be singled out.
    """

    step: int
    epoch: int
    batch_idx: int
    rank: int | None
    kind: Literal["nonfinite", "spike", "divergence"]
    action: Action
    layers: tuple[str, ...]
    origin: Origin | None
    repro: Path | None
    message: str
    samples: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.message

    def _heading(self) -> str:
        return f"{self.kind} at step {self.step}, {self.action}"


@pickled_by_name
@dataclass(frozen=True, kw_only=True, repr=False)
class Finding(Shown):
    """One reason why a run does not learn.

    Attributes:
        kind: The name of the rule, such as ``"vanishing_gradients"``.
        layers: The layers that are affected.
        step: The first step that showed it.
        message: The evidence in numbers, and what to try; also ``str(finding)``.
        file: The file of the line that is at fault, if one is known.
        line: The line in that file.
        samples: The data-set indices of the samples that it is about, if it is about any.
    """

    kind: str
    layers: tuple[str, ...]
    step: int
    message: str
    file: str | None = None
    line: int | None = None
    samples: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.message

    def _heading(self) -> str:
        return f"{self.kind} from step {self.step}"


@pickled_by_name
class NonFiniteError(RuntimeError):
    """Training met a NaN or an infinity. ``incident`` has the details."""

    def __init__(self, incident: Incident) -> None:
        super().__init__(incident.message)
        self.incident = incident

    def __reduce__(self) -> tuple[type, tuple[Incident]]:
        return type(self), (self.incident,)


def incident_to_json(incident: Incident) -> dict[str, Any]:
    return asdict(incident) | {"repro": incident.repro and str(incident.repro)}


def incident_from_json(data: dict[str, Any]) -> Incident:
    restored: dict[str, Any] = {
        "layers": tuple(data["layers"]),
        "samples": tuple(data.get("samples", ())),
        "origin": data["origin"] and Origin(**data["origin"]),
        "repro": data["repro"] and Path(data["repro"]),
    }
    return Incident(**(data | restored))


def nonfinite_subject(incident: Incident) -> str:
    """What was not finite, such as "loss and gradients". Stored incidents of every release have it in these words."""
    opening = re.match(r"Non-finite (.+?)( made the training step fail)? at step ", incident.message)
    return opening[1] if opening else "values"


def rollback_target(incident: Incident) -> int | None:
    """The step to which the run went back. The same holds for these words."""
    words = re.search(r"Rolled back from step \d+ to the start of step (\d+)", incident.message)
    return int(words[1]) if words else None


def failing_samples(incidents: Sequence[Incident]) -> Counter[int]:
    """How many incidents each sample of the data set was guilty of."""
    return Counter(sample for incident in incidents for sample in set(incident.samples))


def tally_of_samples(incidents: Sequence[Incident]) -> str | None:
    """Such as "Of the data set, samples 7, 33 and 70 failed 12 times." Of many, the most frequent are named."""
    if not (counts := failing_samples(incidents)):
        return None
    named = sorted(sample for sample, _ in counts.most_common(_MOST_SAMPLES))
    samples = listing([*named, *counts.keys() - set(named)], _MOST_SAMPLES)
    times = sum(bool(incident.samples) for incident in incidents)
    sentence = f"Of the data set, sample{'s' * (len(counts) > 1)} {samples} failed "
    sentence += "once." if times == 1 else f"{times:,} times."
    if others := len(incidents) - times:
        sentence += f" In {counted(others, 'other incident')}, no sample was singled out."
    return sentence
