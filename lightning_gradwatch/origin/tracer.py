"""Watches every operator of a replay, until a non-finite value reaches the loss or a gradient."""

import linecache
import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gradwatch.history.events import Origin, Phase
from lightning_gradwatch.origin import provenance, reasons
from lightning_gradwatch.origin.calls import Call
from lightning_gradwatch.origin.lineage import Lineage, Operand
from lightning_gradwatch.origin.provenance import NewValues, NonFiniteSource, Provenance, bad_places, dense
from lightning_gradwatch.origin.reasons import Cause, Reason
from lightning_gradwatch.origin.replay_mode import SIXTEEN_BITS, Lockstep, ReplayMode
from lightning_gradwatch.origin.sites import Line, Site, spelling
from lightning_gradwatch.runtime import private
from lightning_gradwatch.runtime.nested import find_tensors, map_tensors, spell_in_batch
from lightning_gradwatch.runtime.readable import local_part

# Forward inputs are kept so that a failing derivative can quote them. Beyond this, it takes a second replay.
_MOST_KEPT_BYTES = 2**20
_KEY = "gradwatch"


class Forward(NamedTuple):
    """The forward call behind an autograd node."""

    site: Site
    order: int
    kept: Call | None
    derivative: int = 1
    """Which derivative of that call the node computes."""
    operand: Operand | None = None

    def call(self) -> Call | None:
        """The kept call, unless FSDP has freed one of its inputs since."""
        tensors = [] if self.kept is None else [t for t in self.kept.tensors() if t.numel() and not t.is_sparse]
        return self.kept if all(t.is_nested or t.untyped_storage().nbytes() for t in tensors) else None


class Derivatives:
    """Leads from the autograd node that is running back to its forward call, by marking the nodes of a replay.

    Under ``torch.func`` and for tensor subclasses the nodes cannot be reached from the outputs. Those are found by
    their numbers, which rise with each call on one thread.

    Args:
        wanted: The order of a call whose inputs are to be kept however large they are.
    """

    def __init__(self, wanted: int | None) -> None:
        self._wanted, self._thread, self._kept_bytes = wanted, get_ident(), 0
        self._numbers = [private.next_node_number()]
        self._forwards: list[Forward | None] = [None]
        self._unmarked: tuple[list[Tensor], Forward] | None = None

    @staticmethod
    def is_marked(node: Any) -> bool:
        return _KEY in node.metadata

    def note(self, site: Site, order: int, call: Call, outputs: list[Tensor], operand: Operand | None) -> None:
        if site.in_derivative and (first := self.running()) is not None:
            forward = first._replace(derivative=first.derivative + 1)
        else:
            forward = Forward(site, order, self._kept(order, call), operand=operand)
        self._unmarked = outputs, forward
        if get_ident() == self._thread and (number := private.next_node_number()) > self._numbers[-1]:
            self._numbers.append(number)
            self._forwards.append(forward)

    def mark(self) -> None:
        """Tell the previous call's nodes where it was made. They did not exist yet when we saw it."""
        if self._unmarked is not None:
            (outputs, forward), self._unmarked = self._unmarked, None
            for output in outputs:
                base = private.view_base(output)
                if (node := (output if base is None else base).grad_fn) is not None:
                    node.metadata.setdefault(_KEY, forward)  # type: ignore[attr-defined]

    def running(self) -> Forward | None:
        node: Any = private.current_node()
        if node is None or _KEY in node.metadata:
            return node and node.metadata[_KEY]
        at = bisect_right(self._numbers, private.node_number(node))
        return self._forwards[at] if at < len(self._forwards) else None

    def _kept(self, order: int, call: Call) -> Call | None:
        self._kept_bytes += sum(
            t.numel() * t.element_size() for t in call.tensors() if not t.requires_grad or not t.is_leaf
        )
        if order == self._wanted or self._kept_bytes <= _MOST_KEPT_BYTES:
            return call._replace(arguments=map_tensors(Tensor.detach, call.arguments))
        return None


class Trace(NamedTuple):
    """An origin, with what else its message shows."""

    origin: Origin
    source: NonFiniteSource
    code: str
    caller: tuple[Line, str] | None
    """If the origin's line is in a library, the user's own line that led there, and its source."""
    layer_type: str
    only_in_gradient: bool
    """Born in the forward, kept out of the loss, and brought back by the backward."""
    uses_16_bits: bool = False
    """Whether the step had computed in float16 or bfloat16 by then."""
    passes_in_float32: bool | None = None
    """Whether the step is finite without those. It is ``None`` if that was not tried."""
    microbatch: int = 0
    """Which of the step's batches it is in."""


class Found(BaseException):
    """Ends a replay early. It is no ``Exception``, so that the user's own handlers let it pass."""


class Tracer(ReplayMode):
    """Feeds each operator to the provenance.

    Args:
        from_start: The parameters and buffers that were not finite when training began.
        outside_tensors_are_inputs: Whether a tensor that is neither the model's nor made in the replay counts as input.
        wanted: The order of a forward call whose inputs a failing derivative is to quote.

    Attributes:
        trace: What reached the loss or a gradient, once something has.
    """

    def __init__(
        self,
        root: nn.Module,
        lockstep: Lockstep | None = None,
        from_start: Collection[str] = (),
        outside_tensors_are_inputs: bool = False,
        wanted: int | None = None,
    ) -> None:
        super().__init__(root, lockstep)
        self.trace: Trace | None = None
        self._root, self._from_start, self._outside_tensors_are_inputs = root, from_start, outside_tensors_are_inputs
        self._provenance, self._derivatives = Provenance(self._preexisting), Derivatives(wanted)
        self._lineage = Lineage()
        self._received: Any = WeakIdKeyDictionary()
        self._site: Site | None = None
        self._order, self._uses_16_bits = 0, False
        self._latest: NonFiniteSource | None = None
        self._in_gradients: list[NonFiniteSource] = []

    def note_batch(self, batch: Any) -> None:
        with private.outside_modes(), private.outside_function_modes():
            for path, tensor in find_tensors(batch, objects=True):
                self._lineage.note_batch(spell_in_batch(path), tensor)
                if (values := dense(tensor)) is not None and (bad := bad_places(values)) is not None:
                    text = f"{spell_in_batch(path)} held {reasons.kind_of(values, bad)}{reasons.place_of(bad)}"
                    source = NonFiniteSource.of(values, bad, "input", None, Reason(Cause.INPUT, text))
                    self._latest = replace(source, path=path).spread_over(bad)
                    self._provenance.adopt(values, self._latest)

    def judge(self, value: Tensor | float) -> None:
        """Blame a result of the step. A Python number stems from the non-finite value that was last computed with."""
        if isinstance(value, Tensor):
            self._conclude(self._blame([value]), in_loss=True)
        elif not math.isfinite(value):
            self._conclude(self._latest, in_loss=True)

    def backward(self, loss: Any, *args: Any, **kwargs: Any) -> None:
        self.judge(loss)
        super().backward(loss, *args, **kwargs)
        self._conclude(min(self._in_gradients, key=lambda source: source.claim, default=None), in_loss=False)

    def is_the_callers(self, node: Any) -> bool:
        return super().is_the_callers(node) and not self._derivatives.is_marked(node)

    @contextmanager
    def taking_gradients(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for leaf in self._leaves.values():
                if leaf.requires_grad and leaf.is_leaf:
                    hooks.callback(leaf.register_post_accumulate_grad_hook(self._take).remove)
            yield

    def check_gradients(self) -> None:
        if self._lockstep is None:
            self._conclude(self._blame(p.grad for p in self._leaves.values() if p.grad is not None), in_loss=False)

    def suspect(self) -> Trace | None:
        """After an exception: the trace of the non-finite value that was last computed with."""
        return None if self._latest is None else self._trace_of(self._latest, in_loss=True)

    def around(self, site: Site, call: Call, before: Call) -> Any:
        self._derivatives.mark()
        self._site, self._order = site, self._order + 1
        pairs = () if call.is_literal else zip(call.tensors(), before.tensors(), strict=True)
        taints = {id(old): taint for live, old in pairs if (taint := self._provenance.taint(live)) is not None}
        self._note_latest(self._provenance.blame(taints.values()))
        written = self.sites.written_tensors(call.operator)
        operand = None if site.in_derivative else self._lineage.operand_of(call, written)
        result = super().around(site, call, before)
        outputs = call.outputs(result)
        self._uses_16_bits |= any(output.dtype in SIXTEEN_BITS for output in outputs)
        if not site.in_derivative:
            self._lineage.follow(call, outputs, site.op)
        self._provenance.follow(before, taints, outputs, lambda values: self._source_of(site, before, operand, values))
        self._derivatives.note(site, self._order, before, outputs, operand)
        return result

    def note_exchange(self, tensors: list[Tensor]) -> None:
        """What arrives later in these is put down to the non-finite value that this rank sent, if it sent one."""
        labelled = filter(self._provenance.is_labelled, tensors)
        sent = self._provenance.blame(map(self._provenance.taint, labelled))
        for tensor in tensors:
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
                storage = tensor.untyped_storage()
                self._received[storage] = sent or self._received.get(storage)

    def _take(self, leaf: Tensor) -> None:
        """Judge a gradient before FSDP spreads it over the ranks, and free it unless the step may use it."""
        if leaf.grad is not None and (source := self._blame([leaf.grad])) is not None:
            self._in_gradients.append(source)
        if self._lockstep is None and getattr(self._root, "automatic_optimization", True):
            leaf.grad = None

    def _note_latest(self, source: NonFiniteSource | None) -> None:
        if source is not None and source.mask is None:
            self._latest = source

    def _source_of(self, site: Site, call: Call, operand: Operand | None, new_values: NewValues) -> NonFiniteSource:
        if site.in_derivative and private.current_node() is not None:
            source = self._in_backward(site, call, new_values)
        else:
            source = replace(self._in_forward(site, call, new_values), operand=operand).with_peaks(new_values.output)
            if source.reason.cause is Cause.UNDEFINED and operand is not None and operand.ancestry.has_weights:
                source = replace(source, has_strayed=reasons.is_just_outside(call, new_values.bad))
        source = replace(source, order=self._order).spread_over(new_values.bad)
        self._note_latest(source)
        return source

    def _in_forward(self, site: Site, call: Call, new_values: NewValues) -> NonFiniteSource:
        values, bad = new_values.output, new_values.bad
        # A mask that NumPy made has zeros beside its infinities.
        if call.is_literal and self.sites.is_given_an_array() and not (values.eq(0) | values.isinf()).all():
            text = f"the NumPy array that it was given held {reasons.kind_of(values, bad)}{reasons.place_of(bad)}"
            return NonFiniteSource.of(values, bad, "forward", site, Reason(Cause.NUMPY, text))
        if call.fills_with_constant() and self.sites.is_in_kl_divergence():
            reason = Reason(Cause.UNDEFINED, "its second distribution rules out a value that the first can take")
            return NonFiniteSource.of(values, bad, "forward", site._replace(op="kl_divergence"), reason)
        written = self.sites.written_arguments(call.operator)
        # A lone infinity among single numbers masks nothing. It is a sentinel, such as the best loss so far.
        from_mask = new_values.from_mask and any(t.numel() > 1 for t in call.tensors())
        reason = reasons.why_forward(call, new_values.place, values, bad, from_mask, written)
        source = NonFiniteSource.of(values, bad, "forward", site, reason)
        is_constant = call.fills_with_constant() or (bool(call.constants()) and source.gave == "-inf")
        is_mask = is_constant and source.gave != "NaN" and not values.is_complex()
        if is_mask and (values.eq(float(source.gave)) | ~bad).all():
            return replace(source, mask=float(source.gave))
        return source

    def _in_backward(self, site: Site, call: Call, new_values: NewValues) -> NonFiniteSource:
        values, bad = new_values.output, new_values.bad
        details = (call, new_values.place, values, bad, new_values.from_mask)
        node: Any = private.current_node()
        op = spelling(node.name().rpartition("::")[2].partition("Backward")[0])
        forward = self._derivatives.running() or Forward(site._replace(op=op), -1, None)
        if site.line is None:
            source = NonFiniteSource.of(
                values, bad, "backward", forward.site, reasons.why_backward(forward.call(), *details)
            )
            unkept = forward.order if forward.kept is None and forward.order > 0 else None
            return replace(source, derivative=forward.derivative, unkept=unkept, operand=forward.operand)
        # The user's own code is running: the backward of a custom Function, or a hook.
        reason = reasons.why_forward(*details)
        if hasattr(node, "saved_tensors"):
            reason = reason._replace(text=f"in its {site.op} at {site.line.file}:{site.line.number}, {reason.text}")
            return NonFiniteSource.of(
                values, bad, "backward", forward.site._replace(op=op, line=forward.site.outer_line), reason
            )
        return NonFiniteSource.of(values, bad, "backward", site._replace(layer=forward.site.layer), reason)

    def _preexisting(self, values: Tensor, bad: Tensor) -> NonFiniteSource:
        storage, gave, place = values.untyped_storage(), reasons.kind_of(values, bad), reasons.place_of(bad)
        if storage in self.made and storage not in self._received:
            site = self.made[storage]._replace(op="kernel")
            if site.in_derivative and (forward := self._derivatives.running()) is not None and site.layer == "":
                site = site._replace(layer=forward.site.layer)
            reason = Reason(Cause.KERNEL, f"code that torch cannot see wrote it into a tensor of this line{place}")
            source = NonFiniteSource.of(values, bad, "backward" if site.in_derivative else "forward", site, reason)
        elif held := provenance.in_the_model(self._root, values, bad, self._site, self._from_start):
            return held
        elif storage in self._received:
            arrived = NonFiniteSource.of(
                values, bad, "forward", self._site, Reason(Cause.OTHER_RANK, "another rank sent it")
            )
            return self._received[storage] or replace(arrived, order=self._order)
        elif self._outside_tensors_are_inputs and gave != "-inf":
            reason = Reason(Cause.INPUT, f"a tensor of shape {list(values.shape)} held {gave}{place}")
            return NonFiniteSource.of(values, bad, "input", None, reason)
        else:
            return provenance.before_the_step("a tensor from outside the model", Cause.CARRIED, values, bad, self._site)
        return replace(source, order=self._order).spread_over(bad)

    def _blame(self, tensors: Iterable[Tensor]) -> NonFiniteSource | None:
        with private.outside_modes(), private.outside_function_modes(), private.no_grad_no_autocast():
            self._derivatives.mark()
            sources = (self._provenance.blame([self._provenance.taint(local_part(tensor))]) for tensor in tensors)
            return min(filter(None, sources), key=lambda source: source.claim, default=None)

    def _conclude(self, source: NonFiniteSource | None, in_loss: bool) -> None:
        """Ranks that replay together must all reach the end of the step, or FSDP is left in the middle of it."""
        if source is not None and (self.trace is None or source.claim[1] < self.trace.source.claim[1]):
            self.trace = self._trace_of(source, in_loss)
            if self._lockstep is None:
                raise Found

    def _trace_of(self, source: NonFiniteSource, in_loss: bool) -> Trace:
        only_in_gradient = source.phase == "forward" and not in_loss
        phase: Phase = "backward" if only_in_gradient else source.phase
        op, layer, line = source.site[:3] if source.site else ("", "", None)
        file, number = line or (None, None)
        origin = Origin(phase=phase, op=op, layer=layer, file=file, line=number, reason=source.reason.text)
        own = source.site and source.site.own_line
        caller = (own, _code_at(own)) if own and line and own.file != line.file else None
        layer_type = type(self.sites.modules.get(layer, [self._root])[-1]).__name__
        return Trace(origin, source, _code_at(line), caller, layer_type, only_in_gradient, self._uses_16_bits)


def _code_at(line: Line | None) -> str:
    return linecache.getline(*line).strip() if line else ""
