"""What the user is told before training, about things that will not work as they might expect."""

from collections.abc import Iterator, Sequence

import torch

from lightning_gradwatch.model.host import Host
from lightning_gradwatch.model.layers import Layers
from lightning_gradwatch.records.options import Options
from lightning_gradwatch.records.wording import listing


def notices(host: Host, layers: Layers, options: Options, every: int, with_nan: Sequence[str]) -> Iterator[str]:
    """``with_nan`` names the tensors that hold NaN already."""
    yield from host.limits()
    yield from layers.complaints()
    searches = any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in host.optimizers())
    if searches and options.on_nonfinite in ("skip", "stop"):
        yield (
            "LBFGS moves the weights between the evaluations of one step, so a step can be dropped only if its "
            "first evaluation is bad. A later one raises NonFiniteError."
        )
    if with_nan:
        yield f"{listing(with_nan)} held NaN before training began. Those values will not count as an incident."
    if every and {"act", "act_grad"} & set(options.sources):
        for kind in dict.fromkeys(layers.opaque.values()):
            parts = [name or "the whole module" for name, own in layers.opaque.items() if own == kind]
            yield (
                f"Activations are not measured inside {kind} code, which hooks cannot see: {listing(parts)}. "
                "Gradients and weights are. `exclude` those layers, or set `sources`, to silence this."
            )
