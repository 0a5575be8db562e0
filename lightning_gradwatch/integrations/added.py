"""The callback that ``gradwatch run`` adds to each Lightning Trainer."""

import sys
from traceback import walk_stack
from typing import Any

from typing_extensions import override

from lightning_gradwatch.integrations.lightning.callback import GradWatch
from lightning_gradwatch.runtime.modules import is_a


class AddedWatch(GradWatch):
    """It gives way to a ``GradWatch`` of the script's own, whenever that is added."""

    @classmethod
    def unless_there_is_one(cls, options: dict[str, Any]) -> list["AddedWatch"]:
        """The entry point is not given the Trainer, which refuses two callbacks that share their state's key."""
        owners = (frame.f_locals.get("self") for frame, _ in walk_stack(sys._getframe()))
        callbacks = getattr(next((owner for owner in owners if is_a(owner, "Trainer")), None), "callbacks", ())
        return [] if any(isinstance(callback, GradWatch) for callback in callbacks) else [cls(**options)]

    @property
    @override
    def state_key(self) -> str:
        return GradWatch.__name__

    @override
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if any(isinstance(other, GradWatch) and other is not self for other in trainer.callbacks):
            trainer.callbacks = [other for other in trainer.callbacks if other is not self]
        else:
            super().setup(trainer, pl_module, stage)
