"""What one step shows of layers that are cut off from the loss, or that no optimizer holds.

A longer run is judged from its measured steps, which are more certain, so this is only for the check before one.
Of every run it notes which modules are a library's.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.diagnosis.setup.check import Baseline, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.loss_graph import FLAT, LossGraph, upstream
from lightning_gradwatch.diagnosis.symptoms.no_gradient import LIBRARIES, without_spare_layers
from lightning_gradwatch.origin.sites import is_installed
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.layers import Entry
from lightning_gradwatch.runtime.layout import Layout
from lightning_gradwatch.runtime.modules import inner_modules, is_real

_MOSTLY_FROZEN = 0.5


class WiringCheck(SetupCheck):
    """Looks for layers that are cut off or left out.

    A gradient of zero is no sign in one step: behind a layer that starts at zero, all are.
    """

    kinds = ("no_gradient", "not_in_optimizer")

    def begin(self) -> None:
        self.is_done = not self.adapter.is_dev_run or type(self.adapter.layout) is not Layout
        self._libraries = _libraries_in(self.adapter.module)
        if self._libraries["borders"]:
            self.note(LIBRARIES, **self._libraries)
        self._ran: dict[int, bool] = {}
        """The modules that ran, unless in eval mode without gradients, with whether gradients were on."""
        self._reached: set[int] = set()
        self._blocked: set[int] = set()
        self._stepped: set[int] = set()
        self._left_out: dict[str, Baseline] = {}
        entries = [] if self.is_done else self._trainable()
        self._first_weights = {entry.name: Baseline(list(filter(is_real, entry.parameters))) for entry in entries}

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        hooks.before((m for m in map(self._target, self._trainable()) if m is not None), self._before_layer)

    def on_loss(self, graph: LossGraph) -> None:
        nodes = upstream(graph.loss.grad_fn, stopping=FLAT)
        self._reached |= {id(node.variable) for node in nodes if hasattr(node, "variable")}
        self._blocked |= graph.leaves.keys()
        held = {id(p) for optimizer in self.adapter.optimizers() for p in self.adapter.layout.parameters(optimizer)}
        for entry in self._trainable():
            if left_out := [p for p in entry.parameters if id(p) in graph.leaves and id(p) not in held]:
                self._left_out.setdefault(entry.name, Baseline(left_out))

    def on_update(self, optimizer: int) -> None:
        parameters = self.adapter.layout.parameters(self.adapter.optimizers()[optimizer])
        self._stepped.update(map(id, parameters))
        # Reentrant checkpointing, and a backward pass that the step calls itself, show in no loss's graph.
        self._reached.update(id(p) for p in parameters if p.grad is not None and id(p) not in self._blocked)

    def on_run_end(self) -> None:
        if not self._stepped:
            return
        entries = self._trainable()
        fed = [entry for entry in entries if any(id(p) in self._reached for p in entry.parameters)]
        cut_off = [
            entry
            for entry in entries
            if id(self._target(entry)) in self._ran
            and not any(id(p) in self._reached for p in entry.parameters)
            and any(id(p) in self._stepped for p in entry.parameters)
            and not self._follows_by_other_means(entry)
            and not any(self._is_teacher(entry, student) for student in fed)
        ]
        kept = without_spare_layers([entry.name for entry in cut_off], [entry.name for entry in fed], self._libraries)
        if kept:
            self.note("no_gradient", layers=kept)
        elif not self.layers.opaque:
            self.note("no_gradient")
        forgotten = [name for name, baseline in self._left_out.items() if not baseline.has_moved()]
        self.note("not_in_optimizer", None, **{"layers": forgotten} if forgotten else {})

    def _trainable(self) -> list[Entry]:
        return [e for e in self.layers.entries if e.selected and any(p.requires_grad for p in e.parameters)]

    def _target(self, entry: Entry) -> nn.Module | None:
        return self.layers.targets[entry.name].usual

    def _before_layer(self, module: nn.Module, *_: Any) -> None:
        if (wanted := private.gradients_wanted()) or module.training:
            self._ran[id(module)] = self._ran.get(id(module), False) or wanted

    def _follows_by_other_means(self, entry: Entry) -> bool:
        """As a codebook follows an average. Weight decay moves only what has a gradient, if one of zeros."""
        first = self._first_weights.get(entry.name)
        return first is not None and self._blocked.isdisjoint(map(id, entry.parameters)) and first.has_moved()

    def _is_teacher(self, entry: Entry, student: Entry) -> bool:
        """Whether it is the same layer in a copy of a network, which follows that by other means."""
        ours, theirs = entry.name.split("."), student.name.split(".")
        if _shapes(entry.parameters) != _shapes(student.parameters) or type(entry.module) is not type(student.module):
            return False
        is_same_part = len(ours) > 1 and ours[-1] == theirs[-1] and _without_numbers(ours) != _without_numbers(theirs)
        return is_same_part or (len(ours) == 1 and not self._ran[id(self._target(entry))])


def _libraries_in(root: nn.Module) -> dict[str, Any]:
    """The facts of the note on libraries."""
    borders, modules = _library_borders(root), inner_modules(root)
    picked = {
        name: [part for part, child in _children(name, modules[name]) if _trainable_share(child) == 1]
        for name, begins in borders.items()
        if begins and _trainable_share(modules[name]) < _MOSTLY_FROZEN
    }
    return {"borders": borders, "mostly_frozen": picked}


def _children(name: str, module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(f"{name}.{part}".removeprefix("."), child) for part, child in module.named_children()]


def _trainable_share(module: nn.Module) -> float:
    sizes = [(p.numel(), p.requires_grad) for p in module.parameters() if is_real(p)]
    return sum(size for size, is_trainable in sizes if is_trainable) / max(sum(size for size, _ in sizes), 1)


def _library_borders(root: nn.Module) -> dict[str, bool]:
    """The modules at which an installed library's code begins (true) or ends (false). torch's go with a parent."""
    inside: dict[str, bool] = {}
    borders = {}
    for name, module in inner_modules(root).items():
        inherited, home = inside.get(name.rpartition(".")[0], False), type(module).__module__
        file = getattr(sys.modules.get(home), "__file__", None) or ""
        inside[name] = inherited if home.partition(".")[0] == "torch" else is_installed(file)
        if inside[name] != inherited:
            borders[name] = inside[name]
    return borders


def _shapes(parameters: list[Tensor]) -> list[torch.Size]:
    return [parameter.shape for parameter in parameters]


def _without_numbers(parts: list[str]) -> list[str]:
    return [part for part in parts if not part.isdigit()]
