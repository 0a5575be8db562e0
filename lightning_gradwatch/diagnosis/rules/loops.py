"""A training loop that leaves something out, or a part of the model that is in the wrong mode."""

from typing import Any

from lightning_gradwatch.diagnosis.rule import NoteRule, Sign, sign_of
from lightning_gradwatch.records.wording import counted, printable


class OptimizerNeverSteps(NoteRule):
    kind = "optimizer_never_steps"
    title = "An optimizer that never steps"
    remedy = "call optimizer.step() after the backward pass, and zero_grad() after that."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        name, passes = _optimizer(facts), f"{facts['backwards']:,} backward passes"
        evidence = {
            "cleared": f"Gradients were computed and cleared in {passes}, and {name} never stepped.",
            "kept": f"The parameters of {name} get gradients, but it did not step once in {passes}.",
            "empty": f"The gradients were gone each time that {name} stepped, in {passes}, so it applied none.",
        }[facts["how"]]
        return sign_of(step, facts, f"{evidence} Its weights have not moved.")


class GradientsNotCleared(NoteRule):
    kind = "gradients_not_cleared"
    title = "Gradients that are not cleared"
    remedy = "call optimizer.zero_grad() after each step, or before the next backward pass."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        evidence = (
            f"Nothing cleared the gradients between the first {facts['updates']} updates of {_optimizer(facts)}, "
            "so each applied the sum of all before it."
        )
        return sign_of(step, facts, evidence)


class ReplicasDiffer(NoteRule):
    kind = "replicas_differ"
    title = "Replicas that differ"
    remedy = (
        "do not convert, move or replace parameters after DDP has wrapped the model, call the model through that "
        "wrapper, and change weights by hand on all ranks alike."
    )

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        evidence = (
            f"The weights of {len(facts['layers'])} of {counted(facts['of'], 'layer')} have differed between ranks for "
            f"{counted(facts['steps'], 'step')}, now by up to {facts['gap']:.2g} of their size. "
            "So each rank trains a model of its own."
        )
        return sign_of(step, facts, evidence)


class WrongMode(NoteRule):
    kind = "wrong_mode"
    title = "The wrong mode"
    remedy = "call train() on it before training, since nothing else will. To keep it fixed, set requires_grad=False."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        if "norms" in facts:
            evidence = (
                f"{counted(facts['norms'], 'norm layer')} in eval mode trained without any running statistics: "
                "with a mean of 0 and a variance of 1, nothing is normalised."
            )
            return sign_of(step, facts, evidence)
        evidence = f"Dropout of {facts['rate']:.2g} is active in validation, which makes its results noisy and worse."
        if facts["is_training"]:
            return sign_of(step, facts, evidence, "leave the module in eval mode while it validates.")
        return sign_of(step, facts, evidence, "pass training=self.training, or a rate of 0 in eval mode.")


def _optimizer(facts: dict[str, Any]) -> str:
    name = printable(facts["optimizer"])
    return name if facts["index"] is None else f"optimizer {facts['index']} ({name})"
