"""Follows an extra pass, so that any of its values can be differentiated by what the model was given."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.hooks import changing_hooks
from lightning_gradwatch.runtime.modules import called_modules
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.patching import replaced
from lightning_gradwatch.runtime.snapshots.values import is_plain


class Vertex(NamedTuple):
    """A value's place in the autograd graph. Later writes to its tensor do not move it."""

    edge: GradientEdge
    shape: tuple[int, ...]
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Vertex":
        return cls(get_gradient_edge(tensor), tuple(tensor.shape), tensor.device)

    @classmethod
    def made_by(cls, node: Any, device: torch.device) -> "Vertex":
        return cls(GradientEdge(node, 0), private.node_shape(node), device)

    @property
    def node(self) -> Any:
        return self.edge.node


class ModelInput(NamedTuple):
    """Where data enter the model: a module's input, or the vectors of token ids."""

    vertex: Vertex
    data: Tensor


class Output(NamedTuple):
    """What a module returned."""

    name: str
    module: nn.Module
    vertex: Vertex


class Influence:
    """Records an extra pass, for differentiating its values by its inputs.

    Inputs are made to want gradients, and BatchNorm's statistics are held constant.

    Attributes:
        outputs: In the order in which the modules returned.
    """

    def __init__(self, root: nn.Module) -> None:
        self.inputs: list[ModelInput] = []
        self.outputs: list[Output] = []
        chains = called_modules(root).items()
        self._modules = {name: c[-1] for name, c in chains if not isinstance(c[-1], torch.jit.ScriptModule)}
        self._names = {id(module): name for name, module in self._modules.items()}
        self._generator = torch.Generator("cpu").manual_seed(0)

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(replaced(F, "torch.nn.functional.batch_norm", _with_constant_statistics(F.batch_norm)))
            for module in self._modules.values():
                if isinstance(module, nn.SyncBatchNorm):
                    undo.enter_context(replaced(module, "SyncBatchNorm.training", False))
            with_weights = [module for module in self._modules.values() if next(module.parameters(), None) is not None]
            undo.enter_context(changing_hooks(with_weights, self._before, is_pre_hook=True))
            undo.enter_context(changing_hooks(self._modules.values(), self._after, is_pre_hook=False))
            yield

    def gradient(self, of: Vertex, chosen: Tensor, by: Vertex, along: int | None = None) -> Tensor | None:
        """The gradient of a random sum of chosen values. ``None`` if they do not depend on ``by``, or it is NaN.

        Args:
            chosen: A mask that broadcasts to their shape.
            along: The only axis along which the weights of the sum differ, which spares a large draw.
        """
        shape = [size if along is None or at == along else 1 for at, size in enumerate(of.shape)]
        dtype, device = private.node_dtype(of.node, of.edge.output_nr), of.device
        weights = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(device, dtype)
        weights = (weights * chosen.to(device)).expand(of.shape).contiguous()
        (found,) = torch.autograd.grad([of.edge], [by.edge], [weights], retain_graph=True, allow_unused=True)
        return found.float() if found is not None and found.any() and found.isfinite().all() else None

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key, first = next(((k, v) for k, v in (*enumerate(args), *kwargs.items()) if isinstance(v, Tensor)), (0, None))
        if first is None or first.ndim < 2 or not _can_want_gradients(first):
            return None
        data = _wanting_gradients(first)
        if not private.in_backward():
            self.inputs.append(ModelInput(Vertex.of(data), first.clone()))
        if isinstance(key, int):
            return (*args[:key], data, *args[key + 1 :]), kwargs
        return args, kwargs | {key: data}

    def _after(self, module: nn.Module, args: tuple[Any, ...], _: dict[str, Any], output: Any) -> Any:
        is_lookup = isinstance(module, nn.Embedding) and bool(args) and isinstance(output, Tensor)
        is_lookup = is_lookup and output.shape[:-1] == getattr(args[0], "shape", None)
        if is_lookup and _can_want_gradients(output):
            output = _wanting_gradients(output)
        first = next((tensor for tensor in tensors_in(output) if tensor.ndim and tensor.grad_fn is not None), None)
        if first is not None and is_plain(first) and not (first.is_complex() or private.in_backward()):
            self.outputs.append(Output(self._names[id(module)], module, Vertex.of(first)))
            if is_lookup:
                self.inputs.append(ModelInput(Vertex.of(output), args[0].clone()))
        return output


def downstream(node: Any, nodes: Sequence[Any]) -> set[Any]:
    """Those of a graph's nodes that depend on one of them, with that one."""
    users: dict[Any, list[Any]] = {}
    for user in nodes:
        for parent, _ in user.next_functions:
            users.setdefault(parent, []).append(user)
    stack, seen = [node] if node in users else [], set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += users.get(node, ())
    return seen


def sizes_along(gradient: Tensor, axis: int) -> Tensor:
    """The norm of each slice, on the host."""
    rows = gradient.movedim(axis, 0).reshape(gradient.shape[axis], -1)
    return torch.linalg.vector_norm(rows / rows.abs().max(), dim=1).cpu()


def mask_at(shape: Sequence[int], axis: int, index: int) -> Tensor:
    """A mask that chooses one slice."""
    mask = torch.arange(shape[axis], device="cpu") == index
    return mask.view([-1 if at == axis else 1 for at in range(len(shape))])


def _can_want_gradients(tensor: Tensor) -> bool:
    return torch.is_grad_enabled() and is_plain(tensor) and tensor.is_floating_point() and not tensor.requires_grad


def _wanting_gradients(tensor: Tensor) -> Tensor:
    """It is no leaf, since the model may write to it."""
    return tensor.detach().requires_grad_().clone()


def _with_constant_statistics(batch_norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Eval mode would do, but a new layer's running statistics would then not normalise."""

    def replacement(
        input: Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if training:
            values = input.detach().to(next(t for t in (weight, running_mean, input) if t is not None).dtype)
            running_var, running_mean = torch.var_mean(values, [0, *range(2, input.ndim)], correction=0)
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)

    return replacement
