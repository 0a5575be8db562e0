"""Where the user's own code runs in a Trainer's step. A step pays only for the places where there is some."""

from typing import Any, NamedTuple

from lightning_gradwatch.integrations.internals import overrides


class UserHooks(NamedTuple):
    """What the module and the other callbacks do around a step.

    Attributes:
        see_the_batch: Whether one has ``on_train_batch_start``.
        run_before_the_step: Whether any of their code may write to the model before the training step.
        see_gradients_first: Whether one gets the gradients before our ``on_before_optimizer_step`` does.
        may_alter_gradients: Whether one gets them at all.
    """

    see_the_batch: bool
    run_before_the_step: bool
    see_gradients_first: bool
    may_alter_gradients: bool

    @classmethod
    def of(cls, trainer: Any, callback: object) -> "UserHooks":
        module, callbacks = trainer.lightning_module, trainer.callbacks
        place = callbacks.index(callback) if callback in callbacks else len(callbacks)
        earlier, later = callbacks[:place], [*callbacks[place + 1 :], module]

        def have(owners: list[Any], hook: str) -> bool:
            return any(overrides(owner, hook) for owner in owners)

        see_the_batch = have(earlier + later, "on_train_batch_start")
        # An optimizer's step begins before the closure that runs the training step.
        has_own_optimizer = any(not type(own).__module__.startswith("torch.optim.") for own in trainer.optimizers)
        run_before_the_step = see_the_batch or has_own_optimizer or have([module], "optimizer_step")
        come_first = have(earlier, "on_before_optimizer_step") or have(earlier + later, "on_after_backward")
        come_later = have(later, "on_before_optimizer_step") or have([module], "configure_gradient_clipping")
        is_automatic = module.automatic_optimization
        return cls(
            see_the_batch,
            run_before_the_step,
            see_gradients_first=is_automatic and come_first,
            may_alter_gradients=come_first or come_later or not is_automatic,
        )
