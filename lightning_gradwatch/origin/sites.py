"""Where an operator was called: under which name, in which layer, on which of the user's lines."""

import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from traceback import walk_stack, walk_tb
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, get_testing_overrides

from lightning_gradwatch.origin.calls import operator_name
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import called_modules
from lightning_gradwatch.runtime.nested import tensors_in
from lightning_gradwatch.runtime.patching import replaced

_NOT_THE_USERS = frozenset(
    {"torch", "triton", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities"}
    | {"lightning_gradwatch"}
)
_SHARDING = ("torch.distributed.fsdp", "torch.distributed._composable.fsdp")
# These methods hand a tensor's memory to code that torch cannot see.
_EXPOSING = ("numpy", "data_ptr", "__array__", "__dlpack__")
# Spellings of operators, to the one that people use for them.
_SPELLINGS = {
    "truediv": "div",
    "true_divide": "div",
    "rdiv": "div",
    "rtruediv": "div",
    "itruediv": "div",
    "idiv": "div",
    **{f"{side}{name}": name for side in "ri" for name in ("add", "sub", "mul", "pow", "matmul")},
    "addmm": "linear",
    "baddbmm": "matmul",
    "safe_softmax": "softmax",
    "to_copy": "to",
    "lift_fresh": "from_numpy",
}


class Line(NamedTuple):
    """A line of a source file."""

    file: str
    number: int


class Site(NamedTuple):
    """Where one operator was called."""

    op: str
    layer: str
    line: Line | None
    outer_line: Line | None
    """Inside a custom ``autograd.Function``, the line that applied it; otherwise ``line``."""
    own_line: Line | None
    """The innermost line that is in no installed package."""
    in_derivative: bool
    """Whether autograd is running it. A forward that checkpointing repeats is not a derivative."""
    is_sharding: bool
    """Whether FSDP calls it, to gather weights or to reduce gradients."""


class Sites(TorchFunctionMode):
    """Gives the site of the running operator.

    Reads sites from the Python stack, since hooks would change which kernels torch chooses.

    It follows the running torch function too, because ATen only knows ``addmm`` where users say ``linear``.

    Args:
        on_exposure: Is given each tensor whose memory is handed to foreign code, and where that happened.
    """

    def __init__(self, root: nn.Module, on_exposure: Callable[[Tensor, Site], None]) -> None:
        super().__init__()
        self.modules = called_modules(root)
        self._names = {id(chain[-1]): name for name, chain in self.modules.items()}
        self._on_exposure, self._function = on_exposure, ""
        self._call: tuple[Any, Any, Any] = None, (), {}
        self._boundary: FrameType | None = None

    @contextmanager
    def following(self, boundary: FrameType) -> Iterator[None]:
        """Frames from ``boundary`` outwards, such as the line that called ``fit``, are never a site."""
        self._boundary = boundary
        try:
            with keeping_fused_kernels(), self:
                yield
        finally:
            self._boundary = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outer = self._function, self._call
        self._function, self._call = getattr(func, "__name__", ""), (func, args, kwargs or {})
        try:
            if self._function in _EXPOSING:
                self._on_exposure(args[0], self._site(""))
            return func(*args, **(kwargs or {}))
        finally:
            self._function, self._call = outer

    def here(self, operator: Any) -> Site:
        is_whole_pass = self._is_whole_pass()
        name = operator_name(operator) if is_whole_pass else self._function.partition(".")[0]
        is_private = not is_whole_pass and name[0] == "_" and hasattr(torch, name) and not _has_public_twin(name)
        return self._site(name if is_private else spelling(name))

    def written_arguments(self, operator: Any) -> dict[str, Any] | None:
        """By name, the arguments of the function that the user called, if the operator is only a part of that."""
        function, args, kwargs = self._call
        if not self._is_part_of_a_function(operator):
            return None
        # torch's compiled functions have no signature, and their stubs for testing do.
        stub = function if isinstance(function, FunctionType) else get_testing_overrides().get(function)
        parameters = inspect.signature(stub).parameters.values() if stub else ()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        names += [f"argument {at + 1}" for at in range(len(names), len(args))]
        return dict(zip(names, args, strict=False)) | kwargs

    def written_tensors(self, operator: Any) -> list[Tensor] | None:
        """The tensors among those arguments."""
        return tensors_in(self._call[1:]) if self._is_part_of_a_function(operator) else None

    def is_given_an_array(self) -> bool:
        """Whether the running function converts a NumPy array. ``from_numpy`` alone is not seen as a function."""
        _, args, kwargs = self._call
        return not self._function or any(isinstance(value, np.ndarray) for value in (*args, *kwargs.values()))

    def is_in_kl_divergence(self) -> bool:
        """Whether the caller is that of ``torch.distributions``, which writes an infinity where it is undefined."""
        frames = (frame for frame, _ in walk_stack(sys._getframe()))
        return any(frame.f_code is torch.distributions.kl_divergence.__code__ for frame in frames)

    def _is_part_of_a_function(self, operator: Any) -> bool:
        is_the_operator = spelling(operator_name(operator)) == spelling(self._function) or self._function[:2] == "__"
        # The tensors that `torch.func` wraps cannot be read from below it.
        return not (is_the_operator or self._is_whole_pass()) and all(
            map(private.has_storage, tensors_in(self._call[1:]))
        )

    def _is_whole_pass(self) -> bool:
        """A function such as ``multi_head_attention_forward`` is a whole layer, and the operator inside says more."""
        return self._function in ("", "backward", "grad") or self._function.endswith("_forward")

    def _site(self, op: str) -> Site:
        layer = line = outer_line = own_line = None
        repeated = past_engine = is_sharding = past_a_call = False
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._boundary:
            module, code = frame.f_globals.get("__name__") or "", frame.f_code
            past_engine |= private.is_backward_call(frame)
            repeated |= module == "torch.utils.checkpoint" and not past_engine
            is_sharding |= module.startswith(_SHARDING) and not (past_a_call or past_engine or line)
            if private.is_module_call(frame):
                past_a_call = True
                layer = self._names.get(id(frame.f_locals["self"])) if layer is None else layer
            elif not past_engine and is_users(frame):
                here = Line(code.co_filename, frame.f_lineno)
                line, outer_line = line or here, outer_line or here
                own_line = own_line or (None if is_installed(here.file) else here)
            if code.co_name == "forward" and code.co_varnames[:1] != ("self",):  # static, so a Function's
                outer_line = None
            frame = frame.f_back
        return Site(op, layer or "", line, outer_line, own_line, private.in_backward() and not repeated, is_sharding)


def spelling(name: str) -> str:
    name = name.lower().strip("_").removeprefix("native_").removeprefix("linalg_").removeprefix("special_")
    name = name.removesuffix("_forward")
    return _SPELLINGS.get(name, name)


def _has_public_twin(name: str) -> bool:
    return name.startswith("__") or any(hasattr(owner, spelling(name)) for owner in (torch, torch.nn.functional))


def failing_line(error: BaseException) -> Line | None:
    """The innermost of the user's lines that an exception passed through."""
    frames = walk_tb(error.__traceback__)
    return next((Line(f.f_code.co_filename, number) for f, number in reversed(list(frames)) if is_users(f)), None)


def keeping_fused_kernels() -> AbstractContextManager[None]:
    """Around a function mode, which would make torch's attention layers take their slow path."""
    return replaced(torch.overrides, "torch.overrides.has_torch_function", _has_subclass)


def _has_subclass(values: Iterable[Any]) -> bool:
    """What torch's attention layers ask before they take their fused kernel, answered as if we were not there."""
    return any(map(private.has_own_functions, values))


def is_users(frame: FrameType) -> bool:
    return _is_users_file(frame.f_globals.get("__name__") or "", frame.f_code.co_filename)


@cache
def _is_users_file(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    in_stdlib = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
    return package not in _NOT_THE_USERS and not (package in sys.stdlib_module_names and in_stdlib)


def is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file
