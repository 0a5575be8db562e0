"""Reads each tensor once, and adds it into a table: with numba on the CPU, Triton on CUDA, and else plain torch."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lightning_gradwatch.measure.kernels import reference
from lightning_gradwatch.measure.kernels.choice import kernel_for
from lightning_gradwatch.measure.kernels.spans import SPAN, contiguous_parts, span_of, spans_of
from lightning_gradwatch.measure.kernels.table import Table
from lightning_gradwatch.runtime.private import no_grad_no_autocast
from lightning_gradwatch.runtime.readable import local_part


def accumulate(
    tensors: Sequence[Tensor],
    rows: Sequence[int],
    table: Table,
    multiplicities: Sequence[float] | None = None,
    places: Sequence[int] | None = None,
) -> None:
    """Add the values of each tensor to its row of the table. Nothing is read back from an accelerator.

    Args:
        tensors: Of any shape, layout and dtype, on the table's device. Integers count for nothing, and nor do
            tensors that cannot be read.
        rows: The row of each tensor. Several may share one.
        table: What is added to.
        multiplicities: How many values each value of a tensor stands for. By default, 1.
        places: Each tensor's index in ``table.found_inf``. By default, its place in the list.
    """
    kernel = kernel_for(table.device)
    if kernel is not None and len(tensors) == 1:
        span = span_of(tensors[0], rows[0], places[0] if places else 0, multiplicities[0] if multiplicities else 1.0)
        if span is not None:
            kernel.add_one(span, table)
            return
    multiplicities, places = multiplicities or [1.0] * len(tensors), places or range(len(tensors))
    with no_grad_no_autocast():
        spans, left = (
            spans_of(tensors, rows, places, multiplicities) if kernel else (np.empty(0, SPAN), range(len(tensors)))
        )
        more, items = [], []
        for at in left:
            for part, multiplicity in contiguous_parts(tensor := local_part(tensors[at]), multiplicities[at]):
                if kernel is None or (span := span_of(part, rows[at], places[at], multiplicity)) is None:
                    items.append(reference.Item(part, rows[at], places[at], multiplicity))
                elif len(tensors) > 1 and part.layout is tensor.layout and part.data_ptr() == tensor.data_ptr():
                    more.append(span)
                else:  # it may be a copy, which must be read before it is freed
                    kernel.add_one(span, table)
        if items:
            reference.add(items, table)
        if kernel is not None and (len(spans) or more):
            kernel.add_many(np.concatenate([spans, np.array(more, SPAN)]) if more else spans, table)
