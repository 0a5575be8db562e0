"""Parameters that the loss depends on, and that the module does not hold."""

import weakref
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor, nn

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.check import Baseline, Batch, SetupCheck
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph
from lightning_gradwatch.diagnosis.setup.node_sites import NodeSite, site_of
from lightning_gradwatch.history.wording import counted, listing
from lightning_gradwatch.runtime.graph import parents_of
from lightning_gradwatch.runtime.hooks import Hooks
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.modules import tensor_name
from lightning_gradwatch.runtime.private import MODULE_ATTRIBUTES
from lightning_gradwatch.runtime.snapshots.reachable import is_helper

_DEEPEST, _MOST_ITEMS = 4, 256


class _Leaf(NamedTuple):
    tensor: "weakref.ref[Tensor]"
    is_parameter: bool
    site: NodeSite


class RegistrationCheck(SetupCheck):
    """Looks for parameters that the module does not hold.

    Waits until the next batch, by when a tensor that someone else trains has moved, and a temporary one is gone.
    """

    kinds = ("unregistered_parameters",)

    def begin(self) -> None:
        self._leaves: tuple[_Leaf, ...] | None = None
        self._baselines: dict[int, Baseline] = {}
        self._first_step = self._batches = 0

    def on_batch(self, batch: Batch, hooks: Hooks) -> None:
        self._batches += self._leaves is not None
        if self._batches > 1 or self._leaves == ():
            self.on_run_end()

    def on_loss(self, graph: LossGraph) -> None:
        if not graph.is_first:
            return
        if is_sharded(self.adapter.module) or self.adapter.layout.hides_weights:
            self.is_done = True
            return self.cannot_judge(self.kinds[0], "a sharded model computes with stand-ins for its parameters")
        known = self._known()
        unknown = {key: leaf for key, leaf in graph.leaves.items() if key not in known}
        if unknown and any(site_of(node).is_derivative for node in graph.nodes):  # they may be inputs
            unknown = {key: leaf for key, leaf in unknown.items() if isinstance(leaf, nn.Parameter)}
        users = {
            id(parent.variable): node
            for node in (graph.nodes if unknown else ())
            for parent in parents_of(node)
            if hasattr(parent, "variable")
        }
        leaves = [_Leaf(weakref.ref(t), isinstance(t, nn.Parameter), site_of(users[k])) for k, t in unknown.items()]
        self._leaves, self._first_step = (*(self._leaves or ()), *leaves), self.step
        held = self._held() if leaves else {}
        self._baselines |= {k: Baseline([t]) for k, t in unknown.items() if k in held}

    def on_run_end(self) -> None:
        self.is_done = True
        leaves, self._leaves = self._leaves, None
        if leaves is None:
            return
        known, held = (self._known(), self._held()) if leaves else (set(), {})
        names: dict[str, NodeSite] = {}
        temporary = []
        # Whoever calls the optimizer themselves may also train a copy for one step, as meta-learning does.
        is_automatic = self.adapter.sees_batches and not self.adapter.manual_accumulation
        for leaf in leaves:
            if (tensor := leaf.tensor()) is None:
                temporary += [leaf.site] if leaf.is_parameter and is_automatic else []
            elif (key := id(tensor)) in held and key not in known and (leaf.is_parameter or self._batches):
                is_idle = key in self._baselines and tensor.grad is not None and not self._baselines[key].has_moved()
                names |= {held[key]: leaf.site} if is_idle else {}
        if names or temporary:
            ordered = [name for name in held.values() if name in names]
            site = names[ordered[0]] if names else temporary[-1]
            self.note(self.kinds[0], self._first_step, names=ordered, temporary=len(temporary), **site.facts())
        else:
            self.note(self.kinds[0])

    def _known(self) -> set[int]:
        """What an optimizer holds is trained, wherever it lives."""
        optimized = [p for optimizer in self.adapter.optimizers() for p in self.adapter.layout.parameters(optimizer)]
        return set(map(id, (*self.adapter.module.parameters(), *self.adapter.module.buffers(), *optimized)))

    def _held(self) -> dict[int, str]:
        """The tensors that the modules keep in plain attributes, with the way to each."""
        opened = set(map(id, self.adapter.module.modules()))
        return {
            id(tensor): path
            for name, module in self.adapter.module.named_modules()
            for key, value in vars(module).items()
            if key not in MODULE_ATTRIBUTES
            for path, tensor in _tensors(value, tensor_name(name, key), opened, _DEEPEST)
        }


def _tensors(value: Any, path: str, opened: set[int], depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif id(value) not in opened and depth:
        items: Any = ()
        if isinstance(value, nn.Module) and value.training:  # one in eval mode is a teacher, hidden on purpose
            items = ((f".{name}", parameter) for name, parameter in value.named_parameters())
        elif isinstance(value, Mapping):
            items = ((f"[{key!r}]", item) for key, item in islice(value.items(), _MOST_ITEMS))
        elif isinstance(value, list | tuple | set):
            items = ((f"[{at}]", item) for at, item in enumerate(islice(value, _MOST_ITEMS)))
        elif is_helper(value):
            items = ((f".{name}", item) for name, item in vars(value).items())
        if items:
            opened.add(id(value))
        for step, item in items:
            yield from _tensors(item, path + step, opened, depth - 1)


class UnregisteredParameters(NoteRule):
    kind = "unregistered_parameters"
    setup_check = RegistrationCheck
    title = "Parameters that the module does not hold"
    remedy = (
        "keep layers in an nn.ModuleList or nn.ModuleDict, and tensors as an nn.Parameter. "
        "If they are meant to stay fixed, set requires_grad=False."
    )

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        if names := facts["names"]:
            evidence = (
                f"The loss depends on {listing(names)}, which parameters() does not list and no optimizer holds. "
                "They are neither trained nor saved."
            )
            return detected(step, facts, evidence)
        evidence = (
            f"The loss depends on {counted(facts['temporary'], 'parameter')} that the step makes and throws away, "
            "so nothing that they learn is kept."
        )
        return detected(step, facts, evidence, "create the layer once, in __init__, and assign it to the module.")
