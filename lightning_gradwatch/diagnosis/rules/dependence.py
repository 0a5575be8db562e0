"""Outputs that depend on what they must not. Both take the extra pass."""

from typing import Any

from lightning_gradwatch.diagnosis.rule import NoteRule, Sign, sign_of
from lightning_gradwatch.records.wording import printable


class SamplesMixed(NoteRule):
    kind = "samples_mixed"
    title = "Samples mixed across the batch"
    remedy = "check the axis of each softmax, mean, attention and reshape there."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        evidence = (
            "One sample's output depends on the other samples of its batch: "
            f"{100 * facts['share']:.2g}% of its gradient falls on them."
        ).replace("1e+02", "100")
        if name := facts["time_first"]:
            evidence += f" This {printable(name)} has batch_first=False, so it takes its first axis for time."
            return sign_of(step, facts, evidence, "pass batch_first=True, or transpose its input.")
        if facts["is_reshape"]:
            remedy = "swap axes with permute or transpose, which view and reshape do not do."
            return sign_of(step, facts, f"{evidence} A reshape moves values from one sample to another.", remedy)
        begins = f" It begins in the operator {facts['op'].lower()}." if facts["op"] else ""
        return sign_of(step, facts, evidence + begins)


class TargetLeak(NoteRule):
    kind = "target_leak"
    title = "Labels that leak or are misplaced"
    remedy = "shift the labels by exactly one. A Hugging Face model that is given `labels` shifts them itself."
    follows_from = ("samples_mixed",)

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        at, shift = facts["position"], facts["shift"]
        if facts["how"] == "future":
            evidence = (
                f"The label at position {at} is the input at position {at + shift}, and the prediction depends on that "
                "input. So the model can read its answer, which it will not have when it generates."
            )
            return sign_of(step, facts, evidence, "mask or pad it causally, so that no position sees a later one.")
        if facts["how"] == "unshifted":
            evidence = "The model is causal, but each label is a token that it has just read. So it learns to copy."
            return sign_of(step, facts, evidence)
        evidence = (
            f"The labels are the input shifted by {shift}: position {at} is trained to predict the token at "
            f"{at + shift}, and nothing predicts the next one."
        )
        return sign_of(step, facts, evidence)
