"""A learning-rate schedule that does not fit the run."""

from typing import Any

from lightning_gradwatch.diagnosis.rule import NoteRule, Sign, sign_of
from lightning_gradwatch.records.wording import counted

_BY_EPOCH = 'if the schedule counts epochs, step it once an epoch, with interval="epoch". Otherwise make it longer.'
_BY_STEP = 'if the schedule counts steps, step it on every step, with interval="step". Otherwise shorten the warm-up.'


class ScheduleMisfit(NoteRule):
    kind = "schedule_misfit"
    title = "A schedule that does not fit the run"
    remedy = "give the schedule the run's length, as trainer.estimated_stepping_batches, and keep its factor above 0."

    def judge(self, step: int, facts: dict[str, Any]) -> Sign | None:
        how, run = facts["how"], f" The run is planned for {facts['planned']:,} steps." if facts["planned"] else ""
        if how == "negative":
            evidence = f"The learning rate is negative, {facts['rate']:.2g} at step {facts['at']}, so steps climb."
            return sign_of(step, facts, evidence + run)
        if how == "gone":
            evidence = (
                f"The learning rate fell from {facts['peak']:.2g} to a hundredth of that or less, "
                f"and is {facts['rate']:.2g} at step {facts['at']}."
            )
            return sign_of(step, facts, evidence + run, _BY_EPOCH)
        if how == "cosine":
            evidence = (
                f"The cosine is as long as the number of epochs, {facts['length']}, but moves on every step. "
                "So it is over at once, and the rate then swings up and down."
            )
            return sign_of(step, facts, evidence + run, _BY_EPOCH)
        if how == "warm-up":
            evidence = (
                f"The warm-up takes {facts['length']:,} moves of the scheduler, which moves once each "
                f"{facts['interval']}, in a run of {counted(facts['moves'], facts['interval'])}. So it never ends."
            )
            return sign_of(step, facts, evidence, _BY_STEP if facts["interval"] == "epoch" else "shorten the warm-up.")
        evidence = (
            f"The warm-up never ended: the learning rate rose no higher than {facts['rate']:.2g}, "
            f"where {facts['configured']:.2g} is configured."
        )
        return sign_of(step, facts, evidence + run, _BY_STEP)
