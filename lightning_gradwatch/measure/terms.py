"""``loss_terms``, and the values and gradients of the terms in one measured step."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gradwatch.history.errors import Failures
from lightning_gradwatch.history.row import Layer
from lightning_gradwatch.measure.probes.probe import Run
from lightning_gradwatch.measure.pseudo_layers import PseudoLayer
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.devices import wide_dtype
from lightning_gradwatch.runtime.distributed import Parts, Received
from lightning_gradwatch.runtime.graph import nodes_behind, operator_of
from lightning_gradwatch.runtime.hooks import LOSS_TERMS, Hooks, hooks_muted, tell_observers, users_forward_hooks
from lightning_gradwatch.runtime.layout import is_sharded
from lightning_gradwatch.runtime.readable import local_part
from lightning_gradwatch.runtime.snapshots.reachable import names_in_step
from lightning_gradwatch.runtime.snapshots.untouched import held_tensors, untouched
from lightning_gradwatch.runtime.snapshots.values import Snapshot

TERM = "LossTerm"
"""What a term has as its type of layer."""
_GRADIENTS = "take the gradients of the loss terms, and records only their values"
_HOOKING = {"register_hook", "register_prehook", "retain_grad"}
_COLLECTIVE = re.compile("sync|gather|reduce|scatter|broadcast|all_?to_?all|send|recv", re.IGNORECASE)


def loss_terms(**terms: Tensor | float) -> Tensor:
    """Return the sum of the terms, and record how each of them pulls on the parameters.

    On a measured step each term is a layer with the statistics ``term_value``, ``term_grad_l2`` and ``term_cosine``,
    the cosine between its gradient and that of the sum. That takes one more backward pass for each term. On any other
    step, and in compiled code, it is a plain sum.

    Example::

        loss = loss_terms(fit=F.mse_loss(output, target), kl=0.1 * divergence)
    """
    if not terms:
        raise TypeError("`loss_terms` needs at least one term, as in loss_terms(fit=a, kl=0.1 * b).")
    values: list[Any] = list(terms.values())
    for name, value in terms.items():
        if not isinstance(value, (Tensor, int, float)):  # torch 2.6 compiles no `|`
            raise TypeError(f"The term `{name}` must be a tensor or a number, but got a {type(value).__name__}.")
    if not torch.compiler.is_compiling():
        tell_observers(LOSS_TERMS, terms)
    return sum(values[1:], values[0])


class LossTerms:
    """Collects the terms of one step. One that comes several times, as under accumulation, gives its mean.

    Each term's gradient is kept in float32 until the step ends, since norms do not add up over batches or ranks.
    """

    def __init__(self, run: Run, failures: Failures) -> None:
        self._run, self._failures, self._ranks = run, failures, run.adapter.layout.ranks
        self._values: dict[str, list[Tensor]] = defaultdict(list)
        self._gradients: dict[str, dict[int, Tensor]] = defaultdict(dict)
        """By term, and by the place of the parameter."""
        self._sums = Counter[tuple[str, ...]]()
        """How often each set of terms was added up."""
        self._parameters: list[Tensor] = []
        self._scale: Tensor | None = None
        self._lacks_gradients = False

    @contextmanager
    def listening(self, scale: Tensor | None) -> Iterator[None]:
        """``scale`` is the loss scale, without which small gradients would vanish in float16."""
        self._scale = scale
        with closing(Hooks()) as hooks:
            hooks.on_observe(LOSS_TERMS, self._on_terms)
            yield

    def notes(self) -> Parts:
        """A part is named ``<what> <terms>``."""
        notes: dict[str, Any] = {f"value {name}": torch.stack(values) for name, values in self._values.items()}
        notes |= {f"sum {json.dumps(names)}": np.array(count) for names, count in self._sums.items()}
        return notes | ({"lacks gradients": np.array(True)} if self._lacks_gradients else {})

    def pseudo_layers(self, notes: Sequence[Received], overflowed: bool) -> list[PseudoLayer]:
        """Every rank must call it, since their gradients are averaged."""
        keys = list(dict.fromkeys(key for rank in notes for key in rank))
        names = [key.removeprefix("value ") for key in keys if key.startswith("value ")]
        if not names:
            return []
        stats = {
            name: {"term_value": float(np.mean([r[key].mean() for r in notes if (key := f"value {name}") in r]))}
            for name in names
        }
        if "lacks gradients" not in keys and not overflowed:
            products = self._products(names)
            members = {key: json.loads(key.removeprefix("sum ")) for key in keys if key.startswith("sum ")}
            for at, name in enumerate(names):
                sums = [key for key in members if name in members[key]]
                together = [any(other in members[key] for key in sums) for other in names]
                calls = sum(int(rank.get(key, 0)) for rank in notes for key in sums)
                norm, of_sum = math.sqrt(products[at, at]), math.sqrt(max(products[together][:, together].sum(), 0))
                stats[name]["term_grad_l2"] = norm / calls
                if norm and of_sum:
                    stats[name]["term_cosine"] = float(np.clip(products[at, together].sum() / (norm * of_sum), -1, 1))
        last = next((layer.name for layer in reversed(self._run.layers.table()[0])), None)
        return [PseudoLayer(Layer(name, TERM, "nothing"), stats[name], {}, last) for name in names]

    def _on_terms(self, terms: Mapping[str, Any]) -> None:
        is_repeated = private.in_backward() or private.in_function_transform()
        if is_repeated or not private.gradients_wanted():
            return
        with self._failures.contained("record the loss terms"), torch.autocast(self._ranks.device.type, enabled=False):
            self._sums[tuple(terms)] += 1
            for name, term in terms.items():
                value = local_part(torch.as_tensor(term)).detach()
                self._values[name].append(value.mean(dtype=torch.float32).to(self._ranks.device))
            live = {name: term for name, term in terms.items() if getattr(term, "requires_grad", False)}
            lacked, self._lacks_gradients = self._lacks_gradients, True
            if reason := self._obstacle(list(live.values())):
                self._failures.report(_GRADIENTS, reason)
            elif not lacked:
                with self._failures.contained(_GRADIENTS):
                    self._differentiate(live)
                    self._lacks_gradients = False

    def _obstacle(self, terms: list[Tensor]) -> str | None:
        """Why a second backward pass through their graph could change the run, or would miss a part of it."""
        adapter = self._run.adapter
        if is_sharded(adapter.module) or adapter.layout.has_master_weights:
            return "the model is sharded"
        if not torch.is_grad_enabled():
            return "they are added up inside a reentrant checkpoint"
        if name := _hook_on_activations(adapter.module):
            return f"the step's code calls `{name}`, whose hook would run in each extra backward pass too"
        for node in filter(private.is_custom_function, nodes_behind(terms)):
            operator = operator_of(node)
            if operator == "CheckpointFunction":
                return "reentrant checkpointing refuses a second backward pass; use_reentrant=False allows one"
            if operator == "BackwardHookFunction":
                return "a module has a backward hook, which would run in each extra backward pass too"
            if operator == "CompiledFunction":
                return "compiled code allows no second backward pass; extra_pass=True gives the gradients"
            if self._ranks.size > 1 and (_COLLECTIVE.search(operator) or private.is_static_ddp_sink(node)):
                return f"the backward of {operator} sends to other ranks"
            if private.holds_tensors(node):
                return f"the backward of {operator} may overwrite the tensors that it has saved"
        return None

    def _differentiate(self, terms: Mapping[str, Tensor]) -> None:
        """A backward pass may run checkpointed code and custom functions, so what those change is put back.

        Hooks on parameters do not run. They are for the whole gradient, and may keep an average of it anywhere.
        """
        parameters, module = self._all_parameters(), self._run.adapter.module
        places = [at for at, parameter in enumerate(parameters) if parameter.requires_grad]
        if not (terms and places):
            return
        with (
            hooks_muted(),
            private.gradient_hooks_set_aside(parameters),
            untouched(module, self._ranks.device),
            Snapshot(held_tensors(module)),
        ):
            for name, term in terms.items():
                scaled = term.mean() if self._scale is None else term.mean() * self._scale
                wanted, own = [parameters[at] for at in places], self._gradients[name]
                found = torch.autograd.grad(scaled, wanted, retain_graph=True, allow_unused=True)
                for at, gradient in zip(places, found, strict=True):
                    if gradient is not None:
                        flat = _flat(gradient) / (1 if self._scale is None else self._scale)
                        own[at] = own[at] + flat if at in own else flat

    def _all_parameters(self) -> list[Tensor]:
        if not self._parameters:
            adapter = self._run.adapter
            held = [p for optimizer in adapter.optimizers() for p in adapter.layout.parameters(optimizer)]
            self._parameters = list({id(p): p for p in (*adapter.module.parameters(), *held)}.values())
        return self._parameters

    def _products(self, names: list[str]) -> np.ndarray:
        """The inner product of each two terms' gradients, summed over the ranks."""
        ranks, parameters = self._ranks, self._all_parameters()
        own = sorted({at for gradients in self._gradients.values() for at in gradients})
        total = torch.zeros(len(names), len(names), dtype=wide_dtype(ranks.device), device=ranks.device)
        for at in sorted(set[int]().union(*ranks.all_gather_object(own))):
            rows = [self._gradients[name].pop(at, None) for name in names]
            zeros = None if all(row is not None for row in rows) else torch.zeros_like(_flat(parameters[at].detach()))
            stacked = torch.stack([zeros if row is None else row for row in rows])  # type: ignore[misc]
            for part in ranks.sum(stacked.to(ranks.device)).split(2**22, 1):
                total += (wide := part.to(total.dtype)) @ wide.T
        return total.cpu().numpy().astype(float)


def _hook_on_activations(root: nn.Module) -> str | None:
    """The call by which the step may hook the gradient of an activation. A graph does not show its hooks."""
    modules = list(root.modules())
    return min(names_in_step(modules, users_forward_hooks(modules)) & _HOOKING, default=None)


def _flat(tensor: Tensor) -> Tensor:
    dense = tensor if tensor.layout is torch.strided else tensor.to_dense()
    return (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1).float()
