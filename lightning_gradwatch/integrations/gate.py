"""``assert_trains``: a few steps on a copy, with a verdict on each parameter."""

import copy
import logging
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_gradwatch.history.errors import pass_on_if_not_ours
from lightning_gradwatch.history.events import Finding, NonFiniteError
from lightning_gradwatch.history.options import Patterns, clean_patterns, matches, show_options
from lightning_gradwatch.history.wording import listing
from lightning_gradwatch.integrations import internals
from lightning_gradwatch.integrations.lightning.callback import GradWatch
from lightning_gradwatch.runtime.hooks import Hooks, takes_hooks
from lightning_gradwatch.runtime.modules import ancestors, clean_name, device_of, is_a, is_real
from lightning_gradwatch.runtime.snapshots.randomness import RandomNumbers
from lightning_gradwatch.runtime.snapshots.values import Snapshot

_BATCHES = 16
# A bias before a norm layer, or that of attention's keys, has a gradient of rounding errors beside its weight's.
_NEGLIGIBLE = 1e-4
_FAULTS = {
    "frozen": "These are frozen",
    "idle": "The layers of these are never called",
    "cut off": "These get no gradient from the loss",
    "still": "These get gradients, and are not updated",
}


def assert_trains(module: Any, data: Any, *, frozen: Patterns = (), **options: Any) -> None:
    """Train a copy of the module for a few steps, and raise if anything is wrong. It is meant for a test.

    It is stricter than a warning may be. Each parameter must be trainable, get a gradient and be updated. Any incident
    or finding fails too. The module and the random state are left as they were.

    Args:
        module: A ``LightningModule``.
        data: A loader, a ``LightningDataModule``, a list of batches, one batch, or ``None`` for the module's own.
        frozen: Regular expressions searched in parameter names. Those that match need not train.
        options: Those of ``GradWatch``, such as ``ignore``.

    Raises:
        AssertionError: With every fault.

    Example::

        def test_it_trains():
            assert_trains(Model(), loader, frozen="^backbone")
    """
    __tracebackhide__ = True  # pytest then shows the test's own line
    if not is_a(module, "LightningModule"):
        raise TypeError(f"`module` must be a LightningModule, but got a {type(module).__name__}.")
    patterns = clean_patterns("frozen", frozen)
    try:
        faults = _faults(copy.deepcopy(module), _as_loader(data), patterns, options)
    except (TypeError, AttributeError) as error:
        pass_on_if_not_ours(error)
        if not (_may_be_batches(data) and re.search(r"\b(list|sequence)\b", str(error))):
            raise
        faults = _faults(copy.deepcopy(module), _loader_of(data), patterns, options)
    if faults:
        listed = "".join(f"\n- {fault}".replace("\n", "\n  ").replace("\n  ", "\n", 1) for fault in faults)
        raise AssertionError(f"{type(module).__name__} does not train as it should:{listed}")


show_options(assert_trains)


def _faults(module: nn.Module, data: Any, frozen: Sequence[Any], options: Mapping[str, Any]) -> list[str]:
    watch, parameters = GradWatch(**options), _Parameters()
    _fit(module, data, watch, parameters)
    allowed = [name for name, _ in module.named_parameters() if matches(frozen, clean_name(name))]
    faults = [str(event) for event in (*watch.incidents, *watch.findings) if not _is_allowed(event, allowed, module)]
    return faults if watch.incidents else [*faults, *parameters.faults(module, allowed)]


class _Parameters(internals.BothCallbacks):
    """Follows each parameter through the fit, and ends that after a few batches."""

    def __init__(self) -> None:
        self._batches, self._hooks = 0, Hooks()
        self._called: set[int] = set()
        self._before: dict[str, Tensor] = {}
        self._largest: dict[str, float] = defaultdict(float)
        """Of the gradient's values, for each parameter that has had one."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._hooks.before(filter(takes_hooks, module.modules()), lambda part, *_: self._called.add(id(part)))
        self._keep(module)

    def on_after_backward(self, trainer: Any, module: Any) -> None:
        self._keep(module)  # a lazy module has its weights by now
        for name, parameter in module.named_parameters():
            if parameter.grad is not None and parameter.numel():
                self._largest[name] = max(self._largest[name], float(parameter.grad.to_dense().abs().max()))

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._batches += 1
        trainer.should_stop |= self._batches >= _BATCHES

    def close(self) -> None:
        self._hooks.close()

    def faults(self, module: nn.Module, allowed: Sequence[str]) -> Iterator[str]:
        if not self._batches:
            yield "No step was run, because the data hold no batch."
            return
        by_fault = defaultdict(list)
        for name, parameter in module.named_parameters():
            if name not in allowed and (fault := self._fault(module, name, parameter)):
                by_fault[fault].append(clean_name(name))
        for fault in filter(by_fault.__contains__, _FAULTS):
            yield f"{_FAULTS[fault]}: {listing(by_fault[fault], 50)}. If that is meant, name them in `frozen`."

    def _keep(self, module: nn.Module) -> None:
        new = {name: p for name, p in module.named_parameters() if name not in self._before and is_real(p)}
        self._before |= {name: parameter.detach().clone() for name, parameter in new.items()}

    def _fault(self, module: nn.Module, name: str, parameter: Tensor) -> str | None:
        if name not in self._largest:
            if is_real(parameter) and not parameter.numel():
                return None
            owners = [module.get_submodule(part) for part in ancestors(name)]
            layer = next(
                each for each in reversed(owners) if type(each).forward is not nn.Module.forward or each is module
            )
            was_called = layer is module or id(layer) in self._called
            return "frozen" if not parameter.requires_grad else "cut off" if was_called else "idle"
        of_weight = self._largest.get(f"{name.rpartition('.')[0]}.weight", 0)
        if name.endswith(".bias") and self._largest[name] < _NEGLIGIBLE * of_weight:
            return None
        if not self._largest[name]:
            return "cut off"
        return "still" if torch.equal(self._before[name].to(parameter), parameter) else None


def _as_loader(data: Any) -> Any:
    """Lightning would take a list of batches for several loaders, and one batch for a loader of its rows."""
    is_batch = isinstance(data, Tensor) or (isinstance(data, Mapping | tuple) and not _holds_loaders(data))
    if is_batch or _is_list_of_tensors(data):
        return _loader_of([data])
    return _loader_of(data) if isinstance(data, list) and not _holds_loaders(data) else data


def _loader_of(batches: Any) -> DataLoader[Any]:
    return DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)


def _holds_loaders(data: Any) -> bool:
    return any(isinstance(item, DataLoader) for item in (data.values() if isinstance(data, Mapping) else data))


def _is_list_of_tensors(data: Any) -> bool:
    """That is how a loader gives the inputs and the targets of one batch."""
    return isinstance(data, list) and bool(data) and all(isinstance(item, Tensor) for item in data)


def _may_be_batches(data: Any) -> bool:
    """Tensors that are alike may also be batches of one tensor each. A step then stumbles over their list."""
    return _is_list_of_tensors(data) and len({(tensor.shape[1:], tensor.dtype) for tensor in data}) == 1


def _fit(module: Any, data: Any, watch: GradWatch, parameters: _Parameters) -> None:
    device = device_of(module)
    with (
        warnings.catch_warnings(),
        Snapshot(RandomNumbers(device)),
        TemporaryDirectory() as folder,
        ExitStack() as undo,
    ):
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.INFO)  # the Trainer's greeting
        undo.callback(parameters.close)
        trainer = internals.namespace_of(module).Trainer(
            **internals.on_device(device),
            callbacks=[watch, parameters],
            fast_dev_run=_BATCHES,
            default_root_dir=folder,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        internals.lift_limits(trainer, epochs=_BATCHES)
        try:
            trainer.fit(module, data)
        except NonFiniteError:  # its incident is among the results
            return


def _is_allowed(event: object, allowed: Sequence[str], module: nn.Module) -> bool:
    """Whether it is a finding about layers that need not train."""
    if not (isinstance(event, Finding) and event.kind in ("no_gradient", "not_in_optimizer") and event.layers):
        return False
    names = [name for name, _ in module.named_parameters() if clean_name(name).rpartition(".")[0] in event.layers]
    return bool(names) and set(names) <= set(allowed)
