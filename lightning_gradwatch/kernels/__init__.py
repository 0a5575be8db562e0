"""Reads each tensor once, and adds it into a table: with numba on the CPU, Triton on CUDA, and else plain torch."""

from collections.abc import Iterable, Sequence
from itertools import count, repeat

from torch import Tensor

from lightning_gradwatch.kernels import reference
from lightning_gradwatch.kernels.choice import kernel_for
from lightning_gradwatch.kernels.forms import contiguous_parts
from lightning_gradwatch.kernels.spans import span_of
from lightning_gradwatch.kernels.table import Table
from lightning_gradwatch.model.private import plain_arithmetic


def accumulate(
    tensors: Sequence[Tensor],
    rows: Iterable[int],
    table: Table,
    weights: Iterable[float] | None = None,
    places: Iterable[int] | None = None,
) -> None:
    """Add the values of each tensor to its row of the table. Nothing is read back from an accelerator.

    Args:
        tensors: Of any shape, layout and dtype, on the table's device. Integers count for nothing.
        rows: The row of each tensor. Several may share one.
        table: What is added to.
        weights: How many values each value of a tensor stands for. By default, 1.
        places: The mark of each tensor. By default, its place in the list.
    """
    kernel = kernel_for(table.device)
    spans, others = [], []
    for entry in zip(tensors, rows, places or count(), weights or repeat(1.0), strict=False):
        if kernel is not None and (span := span_of(*entry)) is not None:
            spans.append(span)
        else:
            others.append(entry)
    if others:
        with plain_arithmetic():
            items = []
            for tensor, row, place, weight in others:
                for part, part_weight in contiguous_parts(tensor.detach(), weight):
                    if kernel is None or (span := span_of(part, row, place, part_weight)) is None:
                        items.append(reference.Item(part, row, place, part_weight))
                    elif tensor.layout is part.layout and not tensor.is_nested and span[0] == tensor.data_ptr():
                        spans.append(span)
                    else:  # a copy, which must be read before it is freed
                        kernel([span], table)
            if items:
                reference.add(items, table)
    if kernel is not None and spans:
        kernel(spans, table)
