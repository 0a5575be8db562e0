"""A new BatchNorm that trains in eval mode, and dropout that is active in validation."""

import linecache
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import SetupCheck
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSite, NodeSites
from lightning_gradwatch.history.wording import counted
from lightning_gradwatch.origin.sites import keeping_fused_kernels
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.modules import ancestors, inner_modules, is_real

# The place and the name of the argument that gives the rate, and of the one that switches it on.
_DROPOUTS = {
    **dict.fromkeys(
        ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"),
        ((1, "p"), (2, "training", "train")),
    ),
    "scaled_dot_product_attention": ((4, "dropout_p"),),
}
_WITH_WEIGHT = ("linear", "conv1d", "conv2d", "conv3d")
# Dropout that is meant to stay on says so in its line, as that of Tacotron's prenet does.
_ON_PURPOSE = re.compile(r"\btraining\s*=\s*True\b")


class ModeCheck(SetupCheck):
    """Looks for new norm layers that train in eval mode."""

    kinds = ("wrong_mode",)
    _has_looked = False

    def on_loss(self, graph: LossGraph) -> None:
        modules = inner_modules(self.adapter.module)
        idle = [
            name
            for name, module in modules.items()
            if isinstance(module, private.NORM_WITH_STATISTICS)
            and not module.training
            and _is_trained(module, modules[ancestors(name)[-1]] if name else module, graph)
            and _is_new(module)
        ]
        if idle:
            parts = [_outermost_in_eval(name, modules) for name in idle]
            self.note(self.kinds[0], layers=list(dict.fromkeys([*filter(None, parts), *idle])), norms=len(idle))
        self.note(self.kinds[0])
        self._has_looked = True

    def on_step_end(self) -> None:
        self.is_done = self._has_looked


class DropoutCheck(SetupCheck):
    """Looks into the first validation step. Other noise is left alone, since generative models draw it there."""

    kinds = ("wrong_mode",)

    @contextmanager
    def around_validation_step(self, loader: int) -> Iterator[None]:
        self.is_done = True
        with keeping_fused_kernels(), (spy := _DropoutSpy(self.adapter.module, self.attempt)):
            yield
        self.attempt(self._judge_dropout, spy)

    def _judge_dropout(self, spy: "_DropoutSpy") -> None:
        # A step that turns train mode on and off again wants the noise.
        active = [each for each in spy.active if not each.was_training or spy.modules[each.site.layer].training]
        if active and not spy.is_sampling:
            site, rate, was_training = active[0]
            layers = list(dict.fromkeys(each.site.layer for each in active if each.site.layer))
            self.note(self.kinds[0], layers=layers, rate=rate, is_training=was_training, **site.facts())


class _Dropout(NamedTuple):
    site: NodeSite
    rate: float
    was_training: bool


class _DropoutSpy(TorchFunctionMode):
    def __init__(self, root: nn.Module, attempt: Callable[..., None]) -> None:
        super().__init__()
        self._attempt = torch.compiler.disable(attempt)
        self.modules, self.active = inner_modules(root), list[_Dropout]()
        self._sites, self._uses, self._last_weight = NodeSites(root), Counter[int](), 0

    @property
    def is_sampling(self) -> bool:
        """Whether the last layer ran several times, as it does for Monte Carlo dropout."""
        return self._uses[self._last_weight] > 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (name := getattr(func, "__name__", "")) in (*_WITH_WEIGHT, *_DROPOUTS):
            self._attempt(self._see, name, args, kwargs)
        return func(*args, **kwargs)

    def _see(self, name: str, args: Any, kwargs: Any) -> None:
        if name in _WITH_WEIGHT and len(args) > 1:
            self._last_weight = id(args[1])
            self._uses[self._last_weight] += isinstance(args[1], nn.Parameter)
        elif name in _DROPOUTS:
            values = [
                args[at] if at < len(args) else next((kwargs[key] for key in keys if key in kwargs), None)
                for at, *keys in _DROPOUTS[name]
            ]
            if all(values):
                site = self._sites.here()
                if not (site.line and _ON_PURPOSE.search(linecache.getline(site.line.file, site.line.number))):
                    rate = float(values[0])  # type: ignore[arg-type]
                    self.active.append(_Dropout(site, rate, self.modules[site.layer].training))


def _is_trained(norm: nn.Module, parent: nn.Module, graph: LossGraph) -> bool:
    """A norm layer without weights goes by its neighbours."""
    return any(id(p) in graph.leaves for p in list(norm.parameters()) or parent.parameters())


def _is_new(norm: Any) -> bool:
    if not (is_real(norm.running_mean) and is_real(norm.running_var)):
        return False
    return bool(((norm.running_mean == 0) & (norm.running_var == 1)).all())


def _outermost_in_eval(name: str, modules: dict[str, nn.Module]) -> str:
    return next((above for above in ancestors(name)[1:] if not modules[above].training), "")


class WrongMode(NoteRule):
    kind = "wrong_mode"
    setup_check = ModeCheck
    title = "The wrong mode"
    remedy = "call train() on it before training, since nothing else will. To keep it fixed, set requires_grad=False."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        if "norms" in facts:
            evidence = (
                f"{counted(facts['norms'], 'norm layer')} in eval mode trained without any running statistics: "
                "with a mean of 0 and a variance of 1, nothing is normalised."
            )
            return detected(step, facts, evidence)
        if "batches" in facts:
            evidence = (
                f"Between two training steps, their running statistics took in {facts['batches']:,} batches. So "
                "something evaluates the model in train mode, which gives wrong scores and overwrites those statistics."
            )
            return detected(step, facts, evidence, "call eval() before that evaluation, and train() after it.")
        evidence = f"Dropout of {facts['rate']:.2g} is active in validation, which makes its results noisy and worse."
        if facts["is_training"]:
            return detected(step, facts, evidence, "leave the module in eval mode while it validates.")
        return detected(step, facts, evidence, "pass training=self.training, or a rate of 0 in eval mode.")
