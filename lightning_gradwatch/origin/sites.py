"""Where an operator was called: under which name, in which layer, on which of the user's lines."""

import os
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_gradwatch.model.names import called_modules

_NOT_THE_USERS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "lightning_gradwatch"}
)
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
}


class Line(NamedTuple):
    file: str
    number: int


class Site(NamedTuple):
    op: str
    layer: str
    line: Line | None
    outer_line: Line | None
    """Inside a custom ``autograd.Function``, the line that applied it; otherwise ``line``."""
    in_derivative: bool
    """Whether autograd is running it. A forward that checkpointing repeats is not a derivative."""


class Sites(TorchFunctionMode):
    """Follows the running modules and torch function. ATen only knows ``addmm`` where users say ``linear``."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()
        self.modules = called_modules(root)
        self._layers = [""]
        self._function = ""
        self._boundary: FrameType | None = None

    @contextmanager
    def following(self, boundary: FrameType) -> Iterator[None]:
        """Frames from ``boundary`` outwards, such as the line that called ``fit``, are never a site."""
        self._boundary = boundary
        with ExitStack() as undo:
            undo.callback(setattr, self, "_boundary", None)
            for name, chain in self.modules.items():
                if not hasattr(chain[-1], "_c"):  # a ScriptModule refuses hooks
                    undo.enter_context(chain[-1].register_forward_pre_hook(self._entering(name), prepend=True))
                    undo.enter_context(chain[-1].register_forward_hook(self._leave, always_call=True))
            undo.enter_context(self)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outer, self._function = self._function, getattr(func, "__name__", "")
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._function = outer

    def here(self, operator: Any, in_backward: bool) -> Site:
        # A function such as `multi_head_attention_forward` is a whole layer, and the operator inside it says more.
        is_whole_pass = self._function in ("", "backward", "grad") or self._function.endswith("_forward")
        name = operator.overloadpacket.__name__ if is_whole_pass else self._function.partition(".")[0]
        line = outer_line = None
        repeated = past_engine = False
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._boundary:
            module, function = frame.f_globals.get("__name__") or "", frame.f_code.co_name
            past_engine |= function == "_engine_run_backward"
            repeated |= module == "torch.utils.checkpoint" and not past_engine
            if outer_line is None and not past_engine and _is_users(module, frame.f_code.co_filename):
                outer_line = Line(frame.f_code.co_filename, frame.f_lineno)
                line = line or outer_line
            if function == "forward" and frame.f_code.co_varnames[:1] != ("self",):  # static, so a Function's
                outer_line = None
            frame = frame.f_back
        return Site(spelling(name), self._layers[-1], line, outer_line, in_backward and not repeated)

    def _entering(self, name: str) -> Callable[..., None]:
        return lambda *_: self._layers.append(name)

    def _leave(self, *_: Any) -> None:
        if len(self._layers) > 1:
            self._layers.pop()


def spelling(name: str) -> str:
    name = name.lower().strip("_").removeprefix("native_").removeprefix("linalg_").removeprefix("special_")
    name = name.removesuffix("_forward")
    return _SPELLINGS.get(name, name)


@cache
def _is_users(module: str, file: str) -> bool:
    package = module.partition(".")[0]
    in_stdlib = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen"))
    return package not in _NOT_THE_USERS and not (package in sys.stdlib_module_names and in_stdlib)
