"""The hooks that feed module outputs and their gradients into a step's pools."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.measure.nonlinearities import RECTIFIERS, Nonlinearities
from lightning_gradwatch.measure.outputs import as_view, floating_outputs, gradient_carrier, view_geometry
from lightning_gradwatch.measure.pool import Pool
from lightning_gradwatch.measure.units import Activity, UnitKey, makes_maps, note_activity
from lightning_gradwatch.model import private
from lightning_gradwatch.model.hooks import Hooks, takes_hooks
from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.model.layout import is_partial_sum, local_part
from lightning_gradwatch.records.problems import Failures


class Activations:
    """Watches the forward and backward passes of one measured step.

    Attributes:
        calls: The layers, in the order in which they were called.
        held_still: The layers that ran in eval mode with gradients switched off.
        activity: Which units were ever on.
        in_backward: Set by a host that says when the loss's own backward runs. Other gradients, such as those of a
            gradient penalty, are not the activation gradients.
    """

    def __init__(
        self,
        host: Host,
        layers: Layers,
        nonlinearities: Nonlinearities,
        outputs: Pool | None,
        gradients: Pool | None,
        failures: Failures,
    ) -> None:
        self.calls: list[int] = []
        self.held_still: set[int] = set()
        self.activity: dict[UnitKey, Activity] = {}
        self.in_backward = False
        self._sees_batches, self._step_is_a_call = host.sees_batches, host.step_is_a_call
        self._root_depth = 0
        self._layers, self._nonlinearities, self._failures = layers, nonlinearities, failures
        self._outputs, self._gradients = outputs, gradients
        self._is_map: bool | None = None
        self._hooks = Hooks()
        self._indices: dict[int, int] = {}
        self._undo: ExitStack | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as self._undo:
            self._undo.callback(setattr, self, "_undo", None)
            self._undo.callback(self._hooks.close)
            with self._failures.contained("watch the activations"):
                self._attach()
            yield

    def unseen(self) -> list[str]:
        """The layers with parameters that a compiled function may have hidden from the hooks in this step."""
        if not self._hooks.saw_compile or (self._outputs is None and self._gradients is None):
            return []
        entries = self._layers.entries
        seen = {entries[index].name for index in self.calls}
        hooked = (
            entry.name for entry in entries if entry.hook_target is not None and entry.selected and entry.parameters
        )
        return [name for name in hooked if name and name not in seen and name.rpartition(".")[0] not in seen - {""}]

    def _attach(self) -> None:
        targets = [entry.hook_target if entry.selected else None for entry in self._layers.entries]
        self._indices = {id(target): index for index, target in enumerate(targets) if target is not None}
        modules = [target for target in targets if target is not None]
        self._hooks.after(modules, self._on_output)
        # These are called before the layers inside them, and return after them.
        self._hooks.before((m for m in modules if private.own_children(m) or m is self._layers.root), self._on_call)
        if not self._sees_batches and takes_hooks(self._layers.root):  # a loop has no loss from which to walk the graph
            self._hooks.after([self._layers.root], self._on_result)
        self._hooks.keep_fast_paths(self._layers.modules)

    def _counts(self) -> bool:
        return (self._sees_batches or private.gradients_wanted()) and not private.in_function_transform()

    def _on_call(self, module: nn.Module, *_: Any) -> None:
        self._root_depth += module is self._layers.root
        if self._step_is_a_call and module is self._layers.root and self._root_depth == 1:
            return
        if self._counts() and (index := self._indices.get(id(module))) is not None:
            self.calls.append(index)

    def _on_result(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        with self._failures.contained("measure an activation"):
            self._nonlinearities.learn(floating_outputs(output))

    def _on_output(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._root_depth -= module is self._layers.root
        if self._step_is_a_call and module is self._layers.root and self._root_depth == 0:
            return  # that was the training step, whose loss is no activation
        try:
            # A shallow copy of a module shares its table of hooks.
            if self._counts() and (index := self._indices.get(id(module))) is not None:
                with private.outside_modes():
                    self._take_output(index, module, (args, kwargs), floating_outputs(output))
        except Exception as error:
            self._failures.report("measure an activation", error)

    def _take_output(self, index: int, module: nn.Module, inputs: Any, tensors: list[Tensor]) -> None:
        cls: Any = type(self._layers.entries[index].module)
        is_map, rectifies = _traits(cls)
        self._is_map = self._is_map if is_map is None else is_map
        # Checkpointing runs a forward twice. Its values count once, but either run may be the one to get gradients.
        first_run = not private.in_backward()
        if first_run and (not tensors or tensors[0].numel()):  # an expert that was given no tokens did not run
            self.calls.append(index)
            if not module.training and not private.gradients_wanted():
                self.held_still.add(index)
        for tensor in tensors:
            if first_run and self._outputs is not None and (values := _local_values(tensor)) is not None:
                self._nonlinearities.note_output(index, tensor)
                self._outputs.add(index, values)
                if rectifies:
                    note_activity(self.activity, index, values, self._is_map, signed=False)
            if self._gradients is not None and tensor.requires_grad and self._undo is not None:
                carrier = gradient_carrier(tensor, tensors, inputs)
                hook = _GradientHook(self, index, view_geometry(tensor, carrier), self._is_map)
                if carrier.is_leaf:
                    self._undo.enter_context(carrier.register_hook(hook))
                else:  # it ends with its graph
                    private.hook_gradient(carrier, hook)

    def take_gradient(self, index: int, geometry: Any, is_map: bool | None, gradient: Tensor | None) -> None:
        counts = self.in_backward if self._sees_batches else not torch.is_grad_enabled()
        if not counts or gradient is None or self._undo is None or self._gradients is None:
            return
        try:
            if (values := _local_values(gradient)) is not None:
                self._gradients.add(index, values)
                if index in self._nonlinearities.feed_relu:
                    note_activity(self.activity, index, as_view(values, geometry), is_map, signed=True)
        except Exception as error:
            self._failures.report("measure an activation", error)


@dataclass(slots=True)
class _GradientHook:
    """Hands one output's gradient on. A ``partial`` is four objects, and those wake the garbage collector."""

    activations: Activations
    index: int
    geometry: Any
    is_map: bool | None

    __torch_unserializable__ = True  # or saving the activation would warn that its hook is left out

    def __call__(self, gradient: Tensor | None) -> None:
        self.activations.take_gradient(self.index, self.geometry, self.is_map, gradient)


@cache
def _traits(cls: type) -> tuple[bool | None, bool]:
    return makes_maps(cls), issubclass(cls, RECTIFIERS)


def _local_values(tensor: Tensor) -> Tensor | None:
    """``None`` for one rank's term of a sum, since it would take a collective for each layer to add those up."""
    if type(tensor) is Tensor:
        return tensor.detach()
    return None if is_partial_sum(tensor) else local_part(tensor)
