"""A loss that is given the wrong thing."""

from typing import Any

from lightning_gradwatch.diagnosis.rule import NoteRule, Sign, sign_of
from lightning_gradwatch.records.wording import counted, listing


class SquashedTwice(NoteRule):
    kind = "squashed_twice"
    title = "Probabilities squashed twice"
    remedy = "give the loss the raw scores, and apply the softmax or sigmoid only where you predict."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        given = f"The output of a {facts['maker']} goes" if facts["maker"] else "Values that sum to 1 in each row go"
        evidence = f"{given} into {facts['taker']}, which expects {facts['wanted']}."
        if facts["wanted"] == "logits":
            return sign_of(step, facts, f"{evidence} Scores between 0 and 1 can never make a confident prediction.")
        return sign_of(step, facts, evidence, "use log_softmax in place of softmax, or take the logarithm first.")


class LossBroadcasts(NoteRule):
    kind = "loss_broadcasts"
    title = "A loss that broadcasts"
    remedy = "give both sides the same shape, with squeeze or unsqueeze."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        evidence = (
            f"An output of shape {facts['output']} meets a target or weight of another shape, and the result has the "
            f"shape {facts['table']}. So each of the {facts['count']} samples is paired with every sample's target, "
            "and not only with its own."
        )
        return sign_of(step, facts, evidence)


class UnregisteredParameters(NoteRule):
    kind = "unregistered_parameters"
    title = "Parameters that the module does not hold"
    remedy = (
        "keep layers in an nn.ModuleList or nn.ModuleDict, and tensors as an nn.Parameter. "
        "If they are meant to stay fixed, set requires_grad=False."
    )

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        if names := facts["names"]:
            evidence = (
                f"The loss depends on {listing(names)}, which parameters() does not list and no optimizer holds. "
                "They are neither trained nor saved."
            )
            return sign_of(step, facts, evidence)
        evidence = (
            f"The loss depends on {counted(facts['temporary'], 'parameter')} that the step makes and throws away, "
            "so nothing that they learn is kept."
        )
        return sign_of(step, facts, evidence, "create the layer once, in __init__, and assign it to the module.")
