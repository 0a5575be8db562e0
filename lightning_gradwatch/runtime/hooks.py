"""Where a forward hook can go without changing the run, and how it is attached."""

import itertools
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.devices import is_capturing
from lightning_gradwatch.runtime.nested import tensors_in

# A class that is defined in a function keeps that function's data alive, so it is held weakly.
_has_compiled: WeakKeyDictionary[type, bool] = WeakKeyDictionary()

_keys = itertools.count(-2, -1)  # torch numbers its hooks from 0
OBSERVE, LOSS_TERMS = "observe", "loss_terms"
_observers: dict[str, list[Callable[..., None]]] = {OBSERVE: [], LOSS_TERMS: []}


def opaque_kind(chain: Sequence[nn.Module]) -> str | None:
    """Why hooks cannot see beneath this module, if they cannot.

    A hook in compiled code either never fires or changes the generated kernels, and with them the results.
    """
    for module in chain:
        if isinstance(module, torch.jit.ScriptModule):
            return "scripted"
        if private.is_compiled_module(module) or _has_compiled_method(module):
            return "compiled"
    return None


def takes_hooks(module: nn.Module) -> bool:
    """Whether a hook on this module itself runs eagerly.

    ``module.compile()`` compiles the call with its hooks, and ``torch.compile(module)`` leaves the wrapper's outside.
    """
    compiled_in_place = private.is_compiled_module(module) and "_orig_mod" not in private.own_children(module)
    return not (compiled_in_place or isinstance(module, torch.jit.ScriptModule))


def _has_compiled_method(module: nn.Module) -> bool:
    cls: Any = type(module)
    overriding = (value for name, value in vars(module).items() if callable(value) and hasattr(cls, name))
    return _class_has_compiled_method(cls) or any(map(private.is_compiled_function, overriding))


def _class_has_compiled_method(cls: type) -> bool:
    if cls not in _has_compiled:
        methods = (value for base in cls.__mro__ for value in vars(base).values() if callable(value))
        _has_compiled[cls] = any(map(private.is_compiled_function, methods))
    return _has_compiled[cls]


class _Hook:
    """A hook that does nothing while its module is compiled, traced, captured or replayed.

    Quantization registers a module's hooks again on the module that replaces it, but without the keyword arguments.
    Called with fewer than ``arguments``, it is such a copy, and takes itself off.
    """

    muted = False

    def __init__(self, function: Callable[..., None], arguments: int = 0) -> None:
        self._function, self._call, self._arguments = function, _uncompiled_call(), arguments

    def __call__(self, *args: Any) -> None:
        if torch.compiler.is_compiling() or _Hook.muted or private.is_tracing() or is_capturing():
            return
        with private.outside_subclasses():
            self._call(self._leave if len(args) < self._arguments else self._function, *args)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        for table, _with_kwargs in (private.hook_tables(module, pre) for pre in (False, True)):
            for key in [key for key, hook in table.items() if hook is self]:
                del table[key]


@cache
def _uncompiled_call() -> Callable[..., None]:
    """Between two compiled graphs a hook does run, and must not become a third. Making this for each hook is slow."""
    return torch.compiler.disable(lambda function, *args: function(*args))


def _without_our_hooks(table: dict[int, Any], _protocol: int) -> tuple[Any, ...]:
    """How a table of hooks is pickled and deep-copied while ours are in it."""
    return OrderedDict, (), None, None, iter([item for item in table.items() if item[0] >= 0])


class _Attachment(NamedTuple):
    """One hook on many modules. An object for each would wake the garbage collector in a deep model."""

    key: int
    hook: Callable[..., Any]
    is_pre_hook: bool
    modules: dict[int, nn.Module]

    def put_on(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            hooks, with_kwargs = private.hook_tables(module, self.is_pre_hook)
            hooks[self.key], with_kwargs[self.key] = self.hook, True
            vars(hooks)["__reduce_ex__"] = MethodType(_without_our_hooks, hooks)
            vars(with_kwargs)["__reduce_ex__"] = MethodType(_without_our_hooks, with_kwargs)

    def take_off(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            for table in private.hook_tables(module, self.is_pre_hook):
                if table.pop(self.key, None) and (not table or min(table) >= 0):
                    vars(table).pop("__reduce_ex__", None)  # a replay may have put the table's attributes back

    def among(self, modules: Iterable[nn.Module]) -> list[nn.Module]:
        return [module for module in modules if id(module) in self.modules]


class Hooks:
    """Forward hooks that leave no trace in results, compiled graphs or copies of the model. ``close`` takes them off.

    Args:
        traced: The ``id`` of modules that get no hooks. ``leave_traced_modules`` adds to it.

    Attributes:
        in_graphs: The ``id`` of the modules that ``torch.compile`` traced while they were attached.
    """

    def __init__(self, traced: set[int] | None = None) -> None:
        self.in_graphs: set[int] = set()
        self._has_new_graph = False
        self._traced = set() if traced is None else traced
        self._with_own_forward: set[int] = set()
        self._called: set[int] = set()
        self._attachments: list[_Attachment] = []
        self._undo = ExitStack()

    def __len__(self) -> int:
        return sum(len(attachment.modules) for attachment in self._attachments)

    def after(self, modules: Iterable[nn.Module], function: Callable[..., None]) -> None:
        """Calls ``function(module, args, kwargs, output)``."""
        self._attach(modules, function, is_pre_hook=False)

    def before(self, modules: Iterable[nn.Module], function: Callable[..., None]) -> None:
        """Calls ``function(module, args, kwargs)``."""
        self._attach(modules, function, is_pre_hook=True)

    def on_observe(self, source: str, function: Callable[..., None]) -> None:
        """Calls ``function`` with what the user gives to ``observe`` or to ``loss_terms``."""
        _observers[source].append(hook := _Hook(function))
        self._undo.callback(_observers[source].remove, hook)

    def keep_fast_paths(self, modules: Sequence[nn.Module]) -> None:
        """Step aside when an encoder layer is about to run in eval mode without gradients.

        There torch uses a fused kernel, but only if the layer has no hooks, and that kernel rounds differently.
        """
        self.before((module for module in modules if isinstance(module, nn.TransformerEncoderLayer)), self._step_aside)

    def leave_traced_modules(self) -> None:
        """After a step, give up the modules with a replaced ``forward`` that a new graph has taken in.

        A graph is guarded on such a module's table of hooks, so each call with our hooks on would compile it again.
        """
        if self._has_new_graph and (traced := (self._with_own_forward & self.in_graphs) - self._called):
            self._traced |= traced
            for attachment in self._attachments:
                attachment.take_off([attachment.modules.pop(key) for key in traced & attachment.modules.keys()])
        self._has_new_graph = False
        self._called.clear()

    def close(self) -> None:
        self.leave_traced_modules()
        self._undo.close()
        self._take_all_off()
        self._attachments, self._with_own_forward = [], set()

    def _attach(self, modules: Iterable[nn.Module], function: Callable[..., None], is_pre_hook: bool) -> None:
        if chosen := {id(module): module for module in modules if id(module) not in self._traced}:
            if with_own_forward := {key for key, module in chosen.items() if "forward" in vars(module)}:
                self._with_own_forward |= with_own_forward
                function = partial(self._note_call, function)
            if not self._attachments:
                self._undo.enter_context(private.around_compiles(self._before_compile, self._put_all_on))
                self._undo.enter_context(private.around_traced_modules(lambda module: self.in_graphs.add(id(module))))
                self._undo.enter_context(private.around_scripting(self._all_off))
            hook = _Hook(function, arguments=3 if is_pre_hook else 4)
            self._attachments.append(_Attachment(next(_keys), hook, is_pre_hook, chosen))
            self._attachments[-1].put_on(chosen.values())

    def _note_call(self, function: Callable[..., None], module: nn.Module, *args: Any) -> None:
        self._called.add(id(module))
        function(module, *args)

    def _step_aside(self, layer: Any, args: Any, kwargs: Any) -> None:
        if layer.training or not layer.self_attn.batch_first:
            return
        inputs = (*tensors_in((args, kwargs)), *layer.parameters())
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return

        def come_back(module: nn.Module, *_: Any) -> None:
            if module is layer:
                handle.remove()
                for attachment in self._attachments:
                    attachment.put_on(attachment.among(layer.modules()))

        for attachment in self._attachments:
            attachment.take_off(attachment.among(layer.modules()))
        # The layer does not look at the hooks that all modules share.
        handle = self._undo.enter_context(register_module_forward_hook(come_back))

    @contextmanager
    def _all_off(self) -> Iterator[None]:
        self._take_all_off()
        try:
            yield
        finally:
            self._put_all_on()

    def _before_compile(self, *_: object) -> None:
        # Nothing on a module shows that a compiled function calls it. A graph that was traced with our hooks would be
        # guarded on them, and be compiled again when they are gone.
        self._has_new_graph = True
        self._take_all_off()

    def _take_all_off(self) -> None:
        for attachment in self._attachments:
            attachment.take_off(attachment.modules.values())

    def _put_all_on(self, *_: object) -> None:
        for attachment in self._attachments:
            attachment.put_on(attachment.modules.values())


@contextmanager
def changing_hooks(modules: Iterable[nn.Module], function: Callable[..., Any], is_pre_hook: bool) -> Iterator[None]:
    """For an extra pass: hooks with keyword arguments whose result counts, and that stay out of copies of the model."""
    attachment = _Attachment(next(_keys), function, is_pre_hook, {id(module): module for module in modules})
    try:
        attachment.put_on(attachment.modules.values())
        yield
    finally:
        attachment.take_off(attachment.modules.values())


def users_forward_hooks(modules: Iterable[nn.Module]) -> list[Any]:
    """The forward hooks and pre-hooks on these modules and those that all modules share, without ours."""
    tables = [private.hook_tables(module, pre)[0] for module in modules for pre in (False, True)]
    return [hook for table in (*tables, *private.GLOBAL_FORWARD_HOOKS) for key, hook in table.items() if key >= 0]


def tell_observers(source: str, *given: Any) -> None:
    for observer in tuple(_observers[source]):
        observer(*given)


def are_muted() -> bool:
    """For hooks on gradients, which outlast their forward."""
    return _Hook.muted


def running_modules() -> Iterator[nn.Module]:
    """The modules whose calls this thread is in, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if private.is_module_call(frame):
            yield frame.f_locals["self"]


@contextmanager
def hooks_muted() -> Iterator[None]:
    """For a replay or a backward pass of our own, which must not be measured."""
    before, _Hook.muted = _Hook.muted, True
    try:
        yield
    finally:
        _Hook.muted = before
