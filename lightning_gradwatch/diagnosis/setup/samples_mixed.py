"""One sample's output that depends on the other samples of its batch."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from lightning_gradwatch.diagnosis.rule import Detection, NoteRule, detected
from lightning_gradwatch.diagnosis.setup.influence import Influence, Output, Vertex, downstream, mask_at, sizes_along
from lightning_gradwatch.diagnosis.setup.loss_graph import LossGraph, upstream
from lightning_gradwatch.diagnosis.setup.node_sites import site_of
from lightning_gradwatch.history.wording import printable
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.graph import operator_of, parents_of, saved
from lightning_gradwatch.runtime.modules import ancestors, inner_modules

# The share of a sample's gradient that falls on others. It is exactly 0 in a healthy model.
_MIXED = 1e-4
_MOMENTS = ("Mean", "Var", "Std", "VarMean", "StdMean")
# These move values by index, as a graph network or mixup does on purpose.
_GATHERING = ("Index", "IndexSelect", "Gather", "Embedding")
_SCATTERING = ("IndexAdd", "IndexPut", "IndexReduce", "Scatter", "ScatterAdd", "ScatterReduce", "Flip", "Roll")
_RESHAPING = ("View", "UnsafeView", "ReshapeAlias")
_MOST_NODES = 60
# Labels are shifted against their inputs by at most this many positions.
_MOST_SHIFT = 3


def sample_counts(batch: Sequence[Tensor], drawn: int | None) -> list[int]:
    """How many samples the batch may hold: two numbers if time may be its first axis, and none if it cannot be told.

    Args:
        drawn: How many the loader drew for it, if that is known.
    """
    shapes = [tuple(tensor.shape) for tensor in batch]
    if drawn and drawn > 1:
        return [drawn] if any(drawn in shape[:2] for shape in shapes) else []
    wide = [shape for shape in shapes if len(shape) > 1]
    if not wide or (wide[1:] and any(shape[0] == shape[1] for shape in wide if len(shape) == 2)):
        return []  # one sequence, or one graph with its adjacency
    counts = [count for count in dict.fromkeys(wide[0][:2]) if all(count in shape[:2] for shape in shapes)]
    is_sequence = len(wide[0]) == 3 or not batch[shapes.index(wide[0])].is_floating_point()
    counts = counts if is_sequence else [count for count in counts if count == wide[0][0]]
    return [] if 1 in counts else counts


class OtherAxis(Exception):
    """The loader's samples are mixed, but the step has made an axis of its own and keeps that apart."""


def find_mixing(
    graph: LossGraph, influence: Influence, root: nn.Module, counts: list[int], batch: Sequence[Tensor]
) -> dict[str, Any] | None:
    """The facts of where it begins; none if samples are kept apart; and ``None`` if that cannot be told."""
    results = [_Search(graph, influence, root, count).run(batch) for count in counts]
    return {} if {} in results else None if None in results or not results else results[0]


class _Search:
    def __init__(self, graph: LossGraph, influence: Influence, root: nn.Module, count: int) -> None:
        self._influence, self._root, self._count, nodes = influence, root, count, set(graph.nodes)
        usable = (i for i in influence.inputs if i.vertex.node in nodes and self._axes(i.vertex.shape))
        model_input = next(usable, None)
        self._input: Vertex | None = model_input.vertex if model_input else None
        self._data_shape: tuple[int, ...] = tuple(model_input.data.shape) if model_input else ()
        self._reached = downstream(self._input.node, graph.nodes) if self._input else set()
        self._outputs = [o for o in influence.outputs if o.vertex.node in self._reached and self._axes(o.vertex.shape)]

    def run(self, batch: Sequence[Tensor]) -> dict[str, Any] | None:
        if (end := self._last_output()) is None or (share := self._share(self._outputs[end].vertex)) is None:
            return None
        if share <= _MIXED:
            return {}
        last = self._outputs[end].vertex
        with _cut(self._meant(self._reached & upstream(last.node))):
            if (share := self._share(last) or 0) <= _MIXED:
                return {}
            if self._keeps_own_axis_apart(last, batch):
                raise OtherAxis
            first = bisect_left(self._outputs, True, hi=end, key=lambda output: self._is_mixed(output.vertex))
            return {"share": share} | self._beginning(first)

    def _axes(self, shape: tuple[int, ...]) -> list[int]:
        """Those that may run over the samples. Where they are merged with time, another may be as long by chance."""
        if len(shape) < 2 or (shape[0] != self._count and (len(shape) != 3 or shape[0] % self._count == 0)):
            return []
        return [axis for axis in range(min(2, len(shape) - 1)) if shape[axis] == self._count]

    def _keeps_own_axis_apart(self, last: Vertex, batch: Sequence[Tensor]) -> bool:
        """A step that cuts windows from all series of a batch has those for samples, and may mix the series."""
        assert self._input is not None
        leading = self._input.shape[:-1][:2]
        for axis, size in enumerate(leading):
            if size in (1, self._count) or any(_is_time_of(tensor, size, self._data_shape) for tensor in batch):
                continue
            for other in (at for at, length in enumerate(last.shape[:2]) if length == size):
                found = self._influence.gradient(last, mask_at(last.shape, other, size // 2), self._input)
                sizes = None if found is None else sizes_along(found, axis)
                if sizes is not None and 1 - sizes[size // 2] / sizes.sum() <= _MIXED:
                    return True
        return False

    def _last_output(self) -> int | None:
        """That of the last layer with weights, or of what follows it in the same shape. Later ones may be losses."""
        layers = [at for at, o in enumerate(self._outputs) if next(o.module.parameters(False), None) is not None]
        layers = [at for at in layers if not self._is_of_pairs(self._outputs[at])]
        if not layers:
            return None
        shape = self._outputs[layers[-1]].vertex.shape
        alike = [at for at, o in enumerate(self._outputs) if o.vertex.shape == shape and not self._is_of_pairs(o)]
        return layers[-1] if shape == (self._count, self._count) else alike[-1]

    def _is_of_pairs(self, output: Output) -> bool:
        """A model with a temperature of its own returns the similarities of all pairs."""
        is_whole = next(output.module.children(), None) is not None or not hasattr(output.module, "weight")
        is_square = len(output.vertex.shape) == 2 and output.vertex.shape[1] >= self._count - 1
        has_weights = next(output.module.parameters(False), None) is not None
        return "Loss" in type(output.module).__name__ or (is_whole and is_square and has_weights)

    def _share(self, vertex: Vertex) -> float | None:
        """The lowest share of the middle sample's gradient that falls on others, over all ways to read the axes."""
        assert self._input is not None
        shares, sample = [], self._count // 2
        for axis in self._axes(vertex.shape):
            if (found := self._influence.gradient(vertex, mask_at(vertex.shape, axis, sample), self._input)) is None:
                return None
            for sizes in (sizes_along(found, other) for other in self._axes(self._input.shape)):
                shares.append(float(1 - sizes[sample] / sizes.sum()))
        return min(shares, default=None)

    def _is_mixed(self, vertex: Vertex) -> bool:
        return (self._share(vertex) or 0) > _MIXED

    def _is_blend(self, vertex: Vertex) -> bool:
        """Whether one of its values depends on several samples, which needs no knowledge of its axes."""
        assert self._input is not None
        chosen = torch.zeros(math.prod(vertex.shape), dtype=torch.bool, device="cpu")
        chosen[len(chosen) * 5 // 8 + len(chosen) // 97] = True  # off any diagonal
        found = self._influence.gradient(vertex, chosen.view(vertex.shape), self._input)
        axes = self._axes(self._input.shape)
        return found is not None and all(sizes_along(found, axis).count_nonzero() > 1 for axis in axes)

    def _beginning(self, first: int) -> dict[str, Any]:
        """The operator between the last output that keeps the samples apart and the first that does not."""
        output = self._outputs[first]
        nodes = self._reached & upstream(output.vertex.node)
        nodes -= upstream(self._outputs[first - 1].vertex.node) if first else set()
        vertices = [Vertex.made_by(node, output.vertex.device) for node in sorted(nodes, key=private.node_number)]
        vertices = [vertex for vertex in vertices[-_MOST_NODES:] if vertex.shape and all(vertex.shape)]
        reshapes = (v for v in vertices if operator_of(v.node) in _RESHAPING and self._is_mixed(v))
        blend = next(filter(self._is_blend, vertices), None)
        reshape = next(reshapes, None)
        is_reshape = blend is None or (reshape is not None and vertices.index(reshape) < vertices.index(blend))
        guilty = reshape if is_reshape else blend
        site = site_of(guilty.node) if guilty else None
        name = site.layer if site else output.name
        modules = inner_modules(self._root)
        stock = [above for above in ancestors(name)[1:] if _is_stock_layer(modules[above])]
        return (site.facts() if site else {}) | {
            "layers": list(filter(None, [*stock[:1], name])) or list(filter(None, [output.name])),
            "op": operator_of(guilty.node) if guilty else None,
            "is_reshape": bool(guilty and is_reshape),
            "time_first": type(modules[name]).__name__ if getattr(modules[name], "batch_first", 1) is False else None,
        }

    def _meant(self, nodes: set[Any]) -> list[Any]:
        """The operators that mix samples on purpose."""
        moments = [node for node in nodes if operator_of(node) in _MOMENTS and 0 in (saved(node, "dim", None) or ())]
        is_batch_norm = len(moments) > 1 or any(operator_of(node) != "Mean" for node in moments)  # written by hand
        return [node for node in nodes if self._is_meant(node) or (is_batch_norm and node in moments)]

    def _is_meant(self, node: Any) -> bool:
        op = operator_of(node)
        if isinstance(node, BackwardCFunction) or op in _SCATTERING or "Sparse" in op:
            return op != "BackwardHookFunction"
        size = math.prod(private.node_shape(node))
        if op in _GATHERING:
            return size >= math.prod(private.node_shape(*node.next_functions[0]))
        is_adjacency = op == "Mm" and parents_of(node)[0] is None and private.node_shape(node)[0] == self._count
        is_batch_norm = "BatchNorm" in op and saved(node, "training", False)
        return size == 1 or is_adjacency or is_batch_norm


def _is_time_of(tensor: Tensor, size: int, given: tuple[int, ...]) -> bool:
    """Whether an axis of this size, in what the model is ``given``, is the tensor's own or a slice of it."""
    if any(0 <= length - size <= _MOST_SHIFT for length in tensor.shape):
        return True
    features, given_features = ([length for length in shape[2:] if length > 1] for shape in (tensor.shape, given))
    return tensor.ndim > 1 and max(tensor.shape[:2]) >= size and features == given_features


@contextmanager
def _cut(nodes: list[Any]) -> Iterator[None]:
    """No gradient passes them."""

    def zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in gradients)

    with ExitStack() as undo:
        for node in nodes:
            undo.enter_context(node.register_prehook(zeros))
        yield


def _is_stock_layer(module: nn.Module) -> bool:
    """One of torch's own, whose arguments the user chose."""
    return type(module).__module__ == nn.Transformer.__module__


class SamplesMixed(NoteRule):
    kind = "samples_mixed"
    title = "Samples mixed across the batch"
    remedy = "check the axis of each softmax, mean, attention and reshape there."

    def judge(self, step: int, facts: dict[str, Any]) -> Detection | None:
        evidence = (
            "One sample's output depends on the other samples of its batch: "
            f"{100 * facts['share']:.2g}% of its gradient falls on them."
        ).replace("1e+02", "100")
        if name := facts["time_first"]:
            evidence += f" This {printable(name)} has batch_first=False, so it takes its first axis for time."
            return detected(step, facts, evidence, "pass batch_first=True, or transpose its input.")
        if facts["is_reshape"]:
            remedy = "swap axes with permute or transpose, which view and reshape do not do."
            return detected(step, facts, f"{evidence} A reshape moves values from one sample to another.", remedy)
        begins = f" It begins in the operator {facts['op'].lower()}." if facts["op"] else ""
        return detected(step, facts, evidence + begins)
