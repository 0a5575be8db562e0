"""Where each node of an autograd graph was made."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_gradwatch.diagnosis.setup.losses import WITH_TARGETS
from lightning_gradwatch.origin.sites import Line, is_users
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import inner_modules
from lightning_gradwatch.runtime.patching import replaced

_set_mode = torch.set_anomaly_enabled

# The forward runs below these, so nothing further out can be its line.
_CALLERS_OF_THE_STEP = (
    "lightning.pytorch.strategies",
    "pytorch_lightning.strategies",
    "lightning_gradwatch.integrations",
)


class _UsersMode:
    """The setting that the user's code reads and writes while ours is in force.

    Code that saves the setting and puts it back would otherwise leave the whole run in anomaly mode.
    """

    def __init__(self) -> None:
        self.is_enabled = False
        self.checks_nan = True
        self.holders = 0
        self.undo = ExitStack()

    def set(self, enabled: bool, check_nan: bool = True) -> None:
        self.is_enabled, self.checks_nan = enabled, check_nan
        _set_mode(True, enabled and check_nan)

    def take_over(self) -> None:
        self.undo.callback(lambda: _set_mode(self.is_enabled, self.checks_nan))
        self.set(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        self.undo.enter_context(replaced(torch, "torch.set_anomaly_enabled", self.set))
        self.undo.enter_context(replaced(torch, "torch.is_anomaly_enabled", lambda: self.is_enabled))
        self.undo.enter_context(replaced(torch, "torch.is_anomaly_check_nan_enabled", lambda: self.checks_nan))


_users_mode = _UsersMode()


@contextmanager
def nodes_keep_their_stacks() -> Iterator[None]:
    """Have autograd keep a stack with each new node. Several watches may ask for that, and end in any order."""
    _users_mode.holders += 1
    try:
        if _users_mode.holders == 1:
            _users_mode.take_over()
        yield
    finally:
        _users_mode.holders -= 1
        if not _users_mode.holders:
            _users_mode.undo.close()


class LossCall(NamedTuple):
    """A call of one of torch's loss functions. It has the scores, the targets and the settings until it is released."""

    name: str
    operands: list[Tensor]
    settings: dict[str, Any]

    def release(self) -> None:
        self.operands.clear()
        self.settings.clear()


class NodeSite(NamedTuple):
    """Where one node was made."""

    line: Line | None = None
    layer: str = ""
    call: LossCall | None = None
    is_derivative: bool = False
    """Whether a backward pass made the node, as ``create_graph=True`` does."""

    def facts(self) -> dict[str, Any]:
        return {"file": self.line.file, "line": self.line.number} if self.line else {}

    def facts_with_layer(self) -> dict[str, Any]:
        return self.facts() | {"layers": [self.layer] if self.layer else []}


class _Traceback(list[str]):
    """What autograd keeps with a node, and prints if its backward raises."""

    site: NodeSite


def site_of(node: Any) -> NodeSite:
    return getattr(private.recorded_stack(node), "site", NodeSite())


class NodeSites:
    """Records the site of each node that a forward makes.

    Uses anomaly mode without its checks, which changes no operator. A node costs one short walk up the stack.

    Attributes:
        saw_compile: Whether ``torch.compile`` traced something meanwhile.
    """

    def __init__(self, root: nn.Module) -> None:
        self.saw_compile = False
        self._names = {id(module): name for name, module in inner_modules(root).items()}
        self._calls: list[LossCall] = []
        self._is_compiling = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            private.around_node_stacks(torch.compiler.disable(self._stack)),
            private.around_compiles(self._before_compile, self._after_compile),
            nodes_keep_their_stacks(),
        ):
            try:
                yield
            finally:
                while self._calls:
                    self._calls.pop().release()

    def here(self, frame: FrameType | None = None) -> NodeSite:
        """From this frame outwards, or from the present one."""
        line = layer = call = None
        frame = frame or sys._getframe()
        while frame is not None and (line is None or layer is None):
            if private.is_module_call(frame):
                layer = self._names.get(id(frame.f_locals["self"])) if layer is None else layer
            elif frame.f_globals is vars(F) and frame.f_code.co_name in WITH_TARGETS:
                call = call or self._call_in(frame)
            elif (frame.f_globals.get("__name__") or "").startswith(_CALLERS_OF_THE_STEP):
                break
            elif line is None and is_users(frame):
                line = Line(frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        return NodeSite(line, layer or "", call, private.in_backward())

    def _stack(self, format_stack: Callable[[], list[str]]) -> list[str]:
        if self._is_compiling:
            return format_stack()
        site = self.here()
        if torch.is_anomaly_enabled():  # by the user, who wants the whole stack
            stack = _Traceback(format_stack())
        else:
            stack = _Traceback([f'  File "{site.line.file}", line {site.line.number}\n'] if site.line else [])
        stack.site = site
        return stack

    def _call_in(self, frame: FrameType) -> LossCall:
        operands = [frame.f_locals[name] for name in frame.f_code.co_varnames[:2]]
        if not self._calls or list(map(id, self._calls[-1].operands)) != list(map(id, operands)):
            self._calls.append(LossCall(frame.f_code.co_name, operands, dict(frame.f_locals)))
        return self._calls[-1]

    def _before_compile(self, *_: object) -> None:
        self.saw_compile = self._is_compiling = True

    def _after_compile(self, *_: object) -> None:
        self._is_compiling = False
