"""Private names of torch that have no fast public equivalent. A test fails when one moves."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.checkpoint import CheckpointFunction

from lightning_gradwatch.history.errors import pass_on_if_not_ours, tolerated
from lightning_gradwatch.runtime.patching import wrapped

__all__ = ["TorchDispatchMode"]

CONVOLUTION = nn.modules.conv._ConvNd
NORM_WITH_STATISTICS = nn.modules.batchnorm._NormBase
MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
"""Those that every module has, such as its tables of hooks."""
GLOBAL_FORWARD_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
_CHECKPOINT_FORWARD = CheckpointFunction.forward.__code__
_NO_CONTEXT = nullcontext()
_version = attrgetter("_version")
_OUR_KEY = -1  # torch numbers its hooks from 0


# A module's own tables: 20 times faster than `named_parameters(recurse=False)`, and they can be written to.
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
own_children: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")

# These run on every step or in every hook, where their public forms would cost several Python calls each.
inference_mode: Callable[[bool], AbstractContextManager[Any]] = torch._C._InferenceMode
is_tracing: Callable[[], bool] = torch._C._is_tracing
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
"""False for a sparse tensor, and for one inside ``vmap``."""
outside_subclasses: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass
"""Keeps a tensor subclass's ``__torch_function__`` from being called. Operators then give plain tensors."""


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in getattr(module, "_non_persistent_buffers_set", ())


def hook_tables(module: nn.Module, pre: bool) -> tuple[dict[int, Any], dict[int, bool]]:
    """The module's forward hooks or pre-hooks, and which of them take keyword arguments."""
    if pre:
        return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs
    return module._forward_hooks, module._forward_hooks_with_kwargs


def hook_gradient(tensor: Tensor, hook: Callable[..., None]) -> None:
    """``register_hook`` on a tensor that is no leaf, without the handle, which is half of the cost."""
    if type(tensor) is Tensor and tensor._backward_hooks is None:
        tensor._backward_hooks = hooks = OrderedDict()
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
        hooks[_OUR_KEY] = hook
    else:
        Tensor.register_hook(tensor, hook)


@contextmanager
def gradient_hooks_set_aside(leaves: Iterable[Tensor]) -> Iterator[None]:
    """Inside, the hooks that ``register_hook`` has put on these tensors do not run."""
    kept = [(hooks, hooks.copy()) for leaf in leaves if (hooks := leaf._backward_hooks)]
    try:
        for hooks, _ in kept:
            hooks.clear()
        yield
    finally:
        for hooks, entries in kept:
            hooks.update(entries)


def gradient_hook_tables(leaf: Tensor) -> list[dict[int, Any]]:
    """Those of ``register_hook`` and of ``register_post_accumulate_grad_hook``, as far as they exist."""
    return [table for table in (leaf._backward_hooks, leaf._post_accumulate_grad_hooks) if table is not None]


def foreach_norm(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order, dtype=dtype)


def foreach_copy(pairs: Iterable[tuple[list[Tensor], list[Tensor]]]) -> None:
    """Copy each list of sources into its list of targets."""
    with inference_mode(True):  # which alone may write to a tensor that was made in it
        for targets, sources in pairs:
            torch._foreach_copy_(targets, sources)


def is_zero_tensor(tensor: Tensor) -> bool:
    """True for a tensor of zeros that has no memory, as the derivative of ``sgn`` is."""
    return tensor._is_zerotensor()


def tensor_versions(tensors: Sequence[Tensor]) -> list[int]:
    """How often each tensor has been changed in place. Writes through ``.data`` are not counted."""
    with torch._C.DisableTorchFunctionSubclass():
        try:
            return list(map(_version, tensors))
        except RuntimeError as error:  # a tensor that was made in inference mode keeps no count
            pass_on_if_not_ours(error)
        return [0 if Tensor.is_inference(tensor) else tensor._version for tensor in tensors]


def stored_sparse_values(tensor: Tensor) -> Tensor:
    """The values as they are stored. ``values()`` refuses an uncoalesced tensor."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def in_backward() -> bool:
    """True in a forward that activation checkpointing runs for the second time."""
    return torch._C._current_graph_task_id() != -1


def current_node() -> Node | None:
    return torch._C._current_autograd_node()


def in_function_transform() -> bool:
    """True under ``vmap`` or ``torch.func.grad``, whose tensors must not leave the transform."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def gradients_wanted() -> bool:
    """Like ``is_grad_enabled``, but also true in the first pass of reentrant checkpointing.

    That pass runs inside an ``autograd.Function``, which unlike ``no_grad`` switches forward-mode gradients off too.
    """
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def outside_modes() -> AbstractContextManager[Any]:
    """Hide our operators from selective checkpointing, which expects both passes to run the same ones."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else _NO_CONTEXT


def has_own_operators(cls: type[Tensor]) -> bool:
    return cls.__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_own_functions(value: object) -> bool:
    """Whether torch would call its ``__torch_function__`` now. A parameter and a fake tensor have that switched off."""
    off = torch._C._disabled_torch_function_impl
    has_one = type(value) is not Tensor and getattr(type(value), "__torch_function__", off) is not off
    return has_one and torch._C._is_torch_function_enabled()


def local_tensor(distributed: Any) -> Tensor:
    """``to_local`` without its autograd node."""
    return distributed._local_tensor


def as_subclass(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """A leaf of that class on the same memory. None of the class's own code runs."""
    return Tensor._make_subclass(cls, tensor, tensor.requires_grad)


def outside_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


class no_grad_no_autocast:
    """No graph, no autocast and no subclass's code. Hooks enter it often, and it costs a fifth of ``torch.no_grad``.

    The garbage collector waits too. Thousands of short-lived tuples would otherwise count as survivors, and bring on
    full collections that take longer than a step.
    """

    def __enter__(self) -> None:
        self._before, self._no_autocast = (torch.is_grad_enabled(), gc.isenabled()), torch._C._DisableAutocast()
        self._no_autocast.__enter__()
        self._no_subclasses = torch._C.DisableTorchFunctionSubclass()
        self._no_subclasses.__enter__()
        torch._C._set_grad_enabled(False)
        if self._before[1]:  # otherwise another thread may switch it on, and this one would leave it off
            gc.disable()

    def __exit__(self, *error: Any) -> None:
        had_gradients, was_collecting = self._before
        if was_collecting:
            gc.enable()
        torch._C._set_grad_enabled(had_gradients)
        self._no_subclasses.__exit__(*error)
        self._no_autocast.__exit__(*error)


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: Any) -> bool:
    """Whether ``unscale_`` has been called for this optimizer since the last ``update``."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def found_overflow(scaler: torch.amp.GradScaler, optimizer: Any) -> bool:
    """Whether ``unscale_`` met a non-finite gradient. It reads from the device."""
    return any(scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"].values())


def process_group_store() -> Any:
    """The key-value store that the ranks met at. Using it waits for no other rank."""
    return torch.distributed.distributed_c10d._get_default_store()


def is_in_join(wrapper: Any) -> bool:
    """Whether a DDP wrapper has entered ``join``. It stays true afterwards."""
    return bool(wrapper._join_config.enable)


def is_compiled_module(module: nn.Module) -> bool:
    """True for what ``torch.compile(module)`` returns, and after ``module.compile()``."""
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None


def is_compiled_function(value: object) -> bool:
    marks = getattr(value, "__dict__", {})
    return "_torchdynamo_orig_callable" in marks and not marks.get("_torchdynamo_disable")


@contextmanager
def around_compiles(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Call these whenever ``torch.compile`` traces a frame."""
    from torch._dynamo.callback import callback_handler

    callback_handler.register_start_callback(before)
    callback_handler.register_end_callback(after)
    try:
        yield
    finally:
        with tolerated(ValueError):  # `torch.compiler.reset()` has removed them
            callback_handler.remove_start_callback(before)
            callback_handler.remove_end_callback(after)


def around_traced_modules(note: Callable[[nn.Module], object]) -> AbstractContextManager[None]:
    """Call this with each module that ``torch.compile`` takes into a graph."""
    from torch._dynamo.variables.builder import VariableBuilder

    def wrap_module(original: Callable[..., Any], builder: Any, module: nn.Module) -> Any:
        note(module)
        return original(builder, module)

    return wrapped(VariableBuilder, "VariableBuilder.wrap_module", wrap_module)


def around_scripting(context: Callable[[], AbstractContextManager[None]]) -> AbstractContextManager[None]:
    """Enter this whenever ``torch.jit.script`` takes a module, since it would compile the module's hooks too."""

    def create(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    return wrapped(torch.jit._recursive, "torch.jit._recursive.create_script_module", create)


def operator_arguments(operator: Any) -> list[Any]:
    """The arguments in an ATen operator's schema, with their names and whether they are written to."""
    return list(operator._schema.arguments)


def is_higher_order(operator: Any) -> bool:
    """Whether it takes functions as arguments, as FlexAttention and ``torch.cond`` do. It then has no schema."""
    return isinstance(operator, torch._ops.HigherOrderOperator)


def has_fake_tensors() -> bool:
    """True while torch traces a function, as a higher-order operator does with those that it is given."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def next_node_number() -> int:
    """What this thread's next autograd node will be numbered."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def node_shape(node: Any, index: int = 0) -> tuple[int, ...]:
    """The shape of a result of a node's operator. It is empty for a nested tensor."""
    results = node._input_metadata
    return tuple(results[index].shape) if index < len(results) and not results[index].is_nested_tensor else ()


def is_module_call(frame: FrameType) -> bool:
    """Whether the frame is that of ``Module.__call__``, so that its ``self`` is a running module."""
    return frame.f_code is nn.Module._call_impl.__code__


def is_reentrant_checkpoint(frame: FrameType) -> bool:
    """Whether the frame is that of its first pass, so that its ``args`` are the inputs."""
    return frame.f_code is _CHECKPOINT_FORWARD


def is_custom_function(node: Any) -> bool:
    """Whether a node's backward is Python code."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def holds_tensors(node: Any) -> bool:
    """Whether the node of a custom function keeps any for its backward."""
    return bool(node._raw_saved_tensors) or any(isinstance(value, Tensor) for value in vars(node).values())


def is_static_ddp_sink(node: Any) -> bool:
    """With ``static_graph=True``, the first backward through DDP's outputs starts its all-reduce."""
    return hasattr(node, "ddp_weakref") and bool(node.ddp_weakref().static_graph)


def is_backward_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def around_node_stacks(around: Callable[[Callable[[], list[str]]], list[str]]) -> AbstractContextManager[None]:
    """In anomaly mode, each new autograd node keeps ``around(format_stack)`` in place of the formatted stack."""
    from torch.fx import traceback

    return wrapped(traceback, "torch.fx.traceback.format_stack", around)


def recorded_stack(node: Any) -> Any:
    return node.metadata.get("traceback_")


def node_dtype(node: Any, index: int) -> torch.dtype:
    return node._input_metadata[index].dtype


def left_out_by_ddp(root: nn.Module) -> set[int]:
    """The ``id`` of each parameter that DDP was told not to keep the same on all ranks."""
    ignored = {
        id(parameter)
        for module in root.modules()
        if (names := vars(module).get("_ddp_params_and_buffers_to_ignore"))
        for name, parameter in module.named_parameters()
        if name in names
    }
    return ignored | {id(parameter) for parameter in root.parameters() if getattr(parameter, "_ddp_ignored", False)}


def warm_up_length(scheduler: Any) -> float | None:
    """How often the scheduler must move to end its warm-up, if it is one of torch's or transformers' and has one."""
    kinds = torch.optim.lr_scheduler
    if isinstance(scheduler, kinds.SequentialLR | kinds.ChainedScheduler):
        length = warm_up_length(scheduler._schedulers[0])
        return length and min(length, *getattr(scheduler, "_milestones", ())[:1], length)
    if isinstance(scheduler, kinds.LinearLR) and scheduler.start_factor < scheduler.end_factor:
        return scheduler.total_iters
    if isinstance(scheduler, kinds.OneCycleLR):
        return scheduler._schedule_phases[0]["end_step"]
    factors = getattr(scheduler, "lr_lambdas", None) or [None]
    return getattr(factors[0], "keywords", {}).get("num_warmup_steps")
