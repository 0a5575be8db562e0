"""``watch_trainer``."""

from typing import TYPE_CHECKING, Any

from lightning_gradwatch.history.options import show_options
from lightning_gradwatch.integrations.builder import checked_options
from lightning_gradwatch.runtime.modules import is_a

if TYPE_CHECKING:
    from lightning_gradwatch.integrations.hugging_face.callback import TrainerWatch


def watch_trainer(trainer: Any, **options: Any) -> "TrainerWatch":
    """Watch each ``train()`` of a Hugging Face ``Trainer``. The keyword arguments are those of ``GradWatch``.

    A step is numbered by ``trainer.state.global_step`` while it runs, so from 0. The numbers go wherever ``report_to``
    sends the Trainer's, and the history to ``_gradwatch`` in its ``output_dir``.

    Returns:
        The ``TrainerCallback`` that it has added, with ``history``, ``incidents``, ``findings`` and ``dirpath``.

    Raises:
        TypeError: If it is no such Trainer.
        ValueError: If an argument has a wrong value, or the Trainer is watched already or uses DeepSpeed.

    Example::

        watch = watch_trainer(trainer, on_nonfinite="skip")
        trainer.train()
    """
    checked = checked_options(options)
    if not (is_a(trainer, "Trainer") and hasattr(trainer, "callback_handler")):
        advice = " For Lightning's, use Trainer(callbacks=[GradWatch()])." if is_a(trainer, "Trainer") else ""
        raise TypeError(f"`trainer` must be a Hugging Face Trainer, but got a {type(trainer).__name__}.{advice}")
    if trainer.is_deepspeed_enabled:
        raise ValueError("`watch_trainer` cannot guard DeepSpeed, which updates the weights inside the backward pass.")
    from lightning_gradwatch.integrations.hugging_face.callback import TrainerWatch

    if any(isinstance(callback, TrainerWatch) for callback in trainer.callback_handler.callbacks):
        raise ValueError("This Trainer is watched already. To change the options, first call remove_callback(watch).")
    trainer.add_callback(watch := TrainerWatch(trainer, checked))
    return watch


show_options(watch_trainer)
