"""What the user is told at the start of training, about things that will not work as they might expect."""

from collections.abc import Iterator, Sequence

import torch

from lightning_gradwatch.diagnosis.setup.check import Baseline
from lightning_gradwatch.history.options import Options
from lightning_gradwatch.history.wording import listing, printable
from lightning_gradwatch.measure.collector import unseen_parts
from lightning_gradwatch.runtime.adapter import Adapter
from lightning_gradwatch.runtime.layers import Layers
from lightning_gradwatch.runtime.layout import Layout
from lightning_gradwatch.runtime.nested import attributes_of


def notices(
    adapter: Adapter,
    layers: Layers,
    options: Options,
    every: int,
    with_nan: Sequence[str],
    why_no_extra_pass: str | None,
) -> Iterator[str]:
    """``with_nan`` names the tensors that hold NaN already."""
    yield from adapter.limits()
    yield from layers.complaints()
    searches = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in adapter.optimizers())
    if searches and options.on_nonfinite in ("skip", "stop"):
        yield (
            "LBFGS moves the weights between the evaluations of one step, so a step can be dropped only if its "
            "first evaluation is bad. A later one raises NonFiniteError."
        )
    yield from _optimizers_of_callbacks(adapter, layers)
    if with_nan:
        yield (
            f"{listing(with_nan)} held NaN before training began. "
            "Those values will not count as an incident by themselves."
        )
    if every and {"act", "act_grad"} & set(options.sources):
        for kind, parts in unseen_parts(layers, (), why_no_extra_pass).items():
            way_out = f" An eager pass would see them, but {why_no_extra_pass}." if kind == "compiled" else ""
            yield (
                f"Activations are not measured inside {kind} code, which hooks cannot see: {listing(parts)}. "
                f"Gradients and weights are.{way_out} `exclude` those layers, or set `sources`, to silence this."
            )


def _optimizers_of_callbacks(adapter: Adapter, layers: Layers) -> Iterator[str]:
    """A callback may train a part of the model by itself, as the online probe of a self-supervised run is."""
    known = {id(optimizer.param_groups) for optimizer in adapter.optimizers()}
    for callback in adapter.callbacks():
        held = (value for value in attributes_of(callback).values() if issubclass(type(value), torch.optim.Optimizer))
        lists = (attributes_of(each).get("param_groups", ()) for each in held)
        groups = (group for own in lists if id(own) not in known for group in own)
        slots = {layers.owners.get(id(parameter)) for group in groups for parameter in group["params"]}
        if names := [entry.name for slot, entry in enumerate(layers.entries) if slot in slots and entry.selected]:
            yield (
                f"{printable(type(callback).__name__)} has an optimizer of its own for {listing(names)}. GradWatch "
                "neither measures its gradients nor stops a bad step of it, and halts the run once it finds that the "
                "weights are not finite. `exclude` those layers to silence this."
            )


UNSEEN_UPDATES = (
    "The weights are updated by something other than the optimizers that GradWatch was given, such as Pyro's SVI. It "
    "sees no gradients there, so it has no norms of them and cannot stop a bad step before it is applied. It still "
    "measures activations and weights, and halts the run once it finds that the weights are not finite."
)


def unheld_weights(adapter: Adapter, layers: Layers) -> Baseline:
    """The trainable parameters that no optimizer holds, as they are now."""
    if type(adapter.layout) is not Layout:  # the optimizers may hold shards or copies
        return Baseline(())
    held = {id(p) for optimizer in adapter.optimizers() for p in adapter.layout.parameters(optimizer)}
    return Baseline([p for p in layers.parameters if p.requires_grad and id(p) not in held])
