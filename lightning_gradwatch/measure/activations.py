"""The hooks that hand module outputs and their gradients to a step's accumulators and probes."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.measure.accumulator import Accumulator
from lightning_gradwatch.measure.observations import Observations
from lightning_gradwatch.measure.probes.probe import Probe, Run
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.hooks import OBSERVE, Hooks, are_muted, running_modules, takes_hooks
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.private import view_base
from lightning_gradwatch.runtime.readable import PLAIN, is_partial_sum, local_part, why_unreadable


def floating_outputs(output: Any) -> list[Tensor]:
    """Each floating-point or complex tensor of an output, once."""
    if isinstance(output, Tensor):
        return [output] if output.dtype.is_floating_point or output.dtype.is_complex else []
    return list({id(t): t for t in tensors_in(output) if t.dtype.is_floating_point or t.dtype.is_complex}.values())


def gradient_carrier(tensor: Tensor, outputs: Sequence[Tensor], inputs: Any) -> Tensor:
    """The tensor to hook for the gradient of ``tensor``.

    A hook on a view never fires if the view is later changed in place, as a Linear's 3-D output is by an in-place ReLU.
    One on its base does. But the base's gradient is the view's only if nothing else can use the base.
    """
    base = view_base(tensor)
    if base is None or base.is_leaf or base.shape.numel() != tensor.shape.numel() or base.dtype != tensor.dtype:
        return tensor
    if not Tensor.is_contiguous(base) or 0 in Tensor.stride(tensor):
        return tensor
    args, kwargs = inputs
    for other in args if not kwargs and PLAIN.issuperset(map(type, args)) else tensors_in(inputs):
        # An input that was itself changed in place has no other use left: all its aliases now hold this output.
        was_overwritten = other is tensor and base.grad_fn is not None and base.grad_fn.name().endswith("CopySlices")
        if not was_overwritten and (other is base or view_base(other) is base):
            return tensor
    for other in outputs:
        if other is not tensor and (other is base or view_base(other) is base):
            return tensor
    return base


def view_geometry(tensor: Tensor, carrier: Tensor) -> tuple[Any, Any] | None:
    return None if carrier is tensor else (tensor.shape, Tensor.stride(tensor))


def as_view(gradient: Tensor, geometry: tuple[Any, Any] | None) -> Tensor:
    """The carrier's gradient in the shape of the output."""
    return gradient if geometry is None else gradient.contiguous().as_strided(*geometry)


class Activations:
    """Watches the forward and backward passes of one measured step. Its hooks may fire on several threads at once."""

    def __init__(
        self,
        run: Run,
        probes: Sequence[Probe],
        outputs: Accumulator | None,
        gradients: Accumulator | None,
        observations: Observations,
        failures: Failures,
    ) -> None:
        self._layers, self._nonlinearities, self._failures = run.layers, run.nonlinearities, failures
        self._adapter = run.adapter
        self._is_on_meta = run.adapter.layout.ranks.device.type == "meta"
        self._sees_batches = self._step_is_a_call = False
        self._outputs, self._gradients, self._observations = outputs, gradients, observations
        self._for_calls, self._for_outputs, self._for_gradients, self._for_returns = (
            [probe for probe in probes if getattr(type(probe), event) is not getattr(Probe, event)]
            for event in ("on_call", "on_output", "on_gradient", "on_return")
        )
        self._called: set[int] = set()
        self._last_called = -1
        self._first_nodes: dict[int, int] = {}
        """For each module that a probe waits for, the number of the first autograd node of its latest call."""
        self._waiting: dict[int, tuple[str, list[Probe]]] = {}
        self._in_backward = False
        self._root_depth = 0
        self._hooks = self._usual_hooks = Hooks(run.layers.traced)
        self._lock = threading.Lock()
        self._indices: dict[int, int] = {}
        self._undo: ExitStack | None = None

    @contextmanager
    def attached(self, is_extra_pass: bool = False) -> Iterator[None]:
        """An extra pass is eager, shows its loss, and goes to the training step past DDP and its like."""
        self._sees_batches = self._adapter.sees_batches or is_extra_pass
        self._step_is_a_call = self._adapter.step_is_a_call and not is_extra_pass
        self._hooks = Hooks() if is_extra_pass else self._usual_hooks
        with ExitStack() as self._undo:
            self._undo.callback(setattr, self, "_undo", None)
            self._undo.callback(self._hooks.close)
            with self._failures.contained("watch the activations"):
                self._attach(is_extra_pass)
            yield

    @contextmanager
    def backward(self) -> Iterator[None]:
        """The loss's own backward. Other gradients, such as a gradient penalty's, are no activation gradients."""
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False

    def unseen(self) -> list[int]:
        """The layers with parameters that a compiled function has hidden from the hooks in this step."""
        if not self._hooks.in_graphs or (self._outputs is None and self._gradients is None):
            return []
        entries = self._layers.entries
        seen = {entries[index].name for index in self._called}
        targets = self._layer_targets(is_eager=False)
        traced = (at for at, target in targets.items() if id(target) in self._hooks.in_graphs)
        hooked = {at: entries[at].name for at in traced if entries[at].parameters}
        return [at for at, name in hooked.items() if name and seen.isdisjoint({name, name.rpartition(".")[0]} - {""})]

    def _targets(self, is_eager: bool) -> dict[str, nn.Module]:
        targets = {name: both.eager if is_eager else both.usual for name, both in self._layers.targets.items()}
        return {name: target for name, target in targets.items() if target is not None}

    def _layer_targets(self, is_eager: bool) -> dict[int, nn.Module]:
        targets, entries = self._targets(is_eager), enumerate(self._layers.entries)
        return {at: targets[e.name] for at, e in entries if e.selected and e.module is not None and e.name in targets}

    def _attach(self, is_eager: bool) -> None:
        targets = self._layer_targets(is_eager)
        self._indices = {id(target): index for index, target in targets.items()}
        modules = list(targets.values())
        self._hooks.after(modules, self._on_output)
        # These are called before the layers inside them, and return after them.
        self._hooks.before((m for m in modules if private.own_children(m) or m is self._layers.root), self._on_call)
        if not self._sees_batches and takes_hooks(self._layers.root):  # a loop has no loss from which to walk the graph
            self._hooks.after([self._layers.root], self._on_result)
        if self._outputs is not None or self._gradients is not None:
            self._hooks.on_observe(OBSERVE, self._on_observed)
        self._attach_for_returns(self._targets(is_eager))
        self._hooks.keep_fast_paths(self._layers.modules)

    def _attach_for_returns(self, targets: dict[str, nn.Module]) -> None:
        self._waiting, modules = {}, []
        for probe in self._for_returns:
            for name in filter(targets.__contains__, probe.wanted_modules()):
                self._waiting.setdefault(id(targets[name]), (name, []))[1].append(probe)
                modules.append(targets[name])
        self._hooks.before(modules, self._on_entry)
        self._hooks.after(modules, self._on_return)

    def _counts(self) -> bool:
        return (self._sees_batches or private.gradients_wanted()) and not private.in_function_transform()

    def _on_call(self, module: nn.Module, *_: Any) -> None:
        self._root_depth += module is self._layers.root
        if self._step_is_a_call and module is self._layers.root and self._root_depth == 1:
            return
        if self._counts() and (index := self._indices.get(id(module))) is not None:
            with self._lock:
                self._note_call(index, is_held_still=False)

    def _note_call(self, index: int, is_held_still: bool) -> None:
        self._called.add(index)
        self._last_called = index
        for probe in self._for_calls:
            probe.on_call(index, is_held_still)

    def _on_entry(self, module: nn.Module, *_: Any) -> None:
        self._first_nodes[id(module)] = private.next_node_number()

    def _on_return(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._counts() and id(module) in self._waiting and id(module) in self._first_nodes:
            name, probes = self._waiting[id(module)]
            with self._failures.contained("measure an activation"), self._lock, private.outside_modes():
                for probe in probes:
                    probe.on_return(name, floating_outputs(output), self._first_nodes[id(module)])

    def _on_observed(self, own_name: str, tensor: Tensor) -> None:
        layers = self._layers
        caller = next((name for name in map(layers.name_of, running_modules()) if name is not None), "")
        name = f"{caller}.{own_name}" if caller else own_name
        while name in layers.targets:
            name += "_observed"
        if self._counts() and layers.is_selected(name):
            with self._failures.contained("measure an activation"), self._lock, private.outside_modes():
                if not private.in_backward() and (values := self._values(name, tensor)) is not None:
                    self._observations.add_values(name, values, behind=self._last_called)
                self._hook_gradient(tensor, _GradientHook(self, name, None))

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
                with self._lock, private.outside_modes():
                    self._take_output(index, module, (args, kwargs), floating_outputs(output))
        except Exception as error:
            self._failures.report("measure an activation", error)

    def _take_output(self, index: int, module: nn.Module, inputs: Any, tensors: list[Tensor]) -> None:
        if tensors and (tensors[0].is_meta or type(tensors[0]).__name__ == "FakeTensor") and not self._is_on_meta:
            return  # the step only asks for a shape
        # Checkpointing runs a forward twice. Its values count once, but either run may be the one to get gradients.
        first_run = not private.in_backward()
        if first_run and (not tensors or Tensor.numel(tensors[0])):  # an expert that was given no tokens did not run
            self._note_call(index, is_held_still=not module.training and not private.gradients_wanted())
        for tensor in tensors:
            if first_run and self._outputs is not None and (values := self._values(index, tensor)) is not None:
                self._nonlinearities.note_output(index, tensor)
                self._outputs.add(values, index)
                for probe in self._for_outputs:
                    probe.on_output(index, values)
            if self._gradients is not None and tensor.requires_grad:
                carrier = gradient_carrier(tensor, tensors, inputs)
                self._hook_gradient(carrier, _GradientHook(self, index, view_geometry(tensor, carrier)))

    def _values(self, index: int | str, tensor: Tensor) -> Tensor | None:
        """``None`` for one rank's term of a sum, since it would take a collective for each layer to add those up."""
        if type(tensor) is Tensor:
            return tensor
        if is_partial_sum(tensor):
            return None
        values = local_part(tensor)
        if reason := why_unreadable(values):
            name = index if isinstance(index, str) else self._layers.entries[index].name
            self._failures.note_unread(f"the output of {name or 'the model'}", reason)
        return None if reason else values

    def _hook_gradient(self, tensor: Tensor, hook: "_GradientHook") -> None:
        if self._gradients is None or not tensor.requires_grad or self._undo is None:
            return
        if tensor.is_leaf:
            self._undo.enter_context(Tensor.register_hook(tensor, hook))
        else:  # it ends with its graph
            private.hook_gradient(tensor, hook)

    def take_gradient(self, index: int | str, geometry: Any, gradient: Tensor | None) -> None:
        counts = self._in_backward if self._sees_batches else not (torch.is_grad_enabled() or are_muted())
        if not counts or gradient is None or self._undo is None or self._gradients is None:
            return
        try:
            if (values := self._values(index, gradient)) is not None:
                with self._lock, private.outside_modes():
                    if isinstance(index, str):
                        self._observations.add_gradient(index, values)
                        return
                    self._gradients.add(values, index)
                    for probe in self._for_gradients:
                        if probe.wants_gradient(index):
                            probe.on_gradient(index, as_view(values.detach(), geometry))
        except Exception as error:
            self._failures.report("measure an activation", error)


@dataclass(slots=True)
class _GradientHook:
    """Hands one output's gradient on. A ``partial`` is four objects, and those wake the garbage collector."""

    activations: Activations
    index: int | str
    """A layer's slot, or the name of an observed tensor."""
    geometry: Any

    __torch_unserializable__ = True  # or saving the activation would warn that its hook is left out

    def __call__(self, gradient: Tensor | None) -> None:
        self.activations.take_gradient(self.index, self.geometry, gradient)
