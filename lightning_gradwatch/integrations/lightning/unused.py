"""Names the parameters behind DDP's error about unused ones, which Lightning leaves unnamed."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_gradwatch.model.names import named_state
from lightning_gradwatch.records.problems import warn
from lightning_gradwatch.records.wording import listing


class UnusedParameters:
    """Adds the names of unused parameters to DDP's error."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._sentence = ""
        self._model = trainer.strategy.model

    def look(self) -> None:
        """Called before an update. DDP fails on its next forward, or hangs first, so a warning goes out at once."""
        model = self._model
        if not isinstance(model, DistributedDataParallel) or model.find_unused_parameters or model.static_graph:
            return
        module = self._trainer.lightning_module
        if unused := {id(p) for p in module.parameters() if p.requires_grad and p.grad is None}:
            names = [n for n, t in named_state(module) if id(t) in unused and n not in model.parameters_to_ignore]
            is_first, rank = not self._sentence, self._trainer.global_rank
            self._sentence = f"These parameters got no gradient on rank {rank}: {listing(names, 20)}." if names else ""
            if names and is_first and len(self._trainer.optimizers) == 1:
                warn(f"{self._sentence} DDP needs one for each, unless find_unused_parameters=True.")

    def explain(self, on_exception: Callable[[BaseException], None], error: BaseException) -> None:
        """Wraps the strategy's ``on_exception``, which rewrites the text of that error."""
        is_ddp_error = "Expected to have finished reduction" in str(error)
        on_exception(error)
        if is_ddp_error and self._sentence:
            error.args = (f"{error.args[0]}\n{self._sentence}", *error.args[1:])
