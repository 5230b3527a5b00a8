"""Gradients as the compiled kernels read them: any number of tensors through one matrix of pointers."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lightning_sharedemb.base import buffers, torch_compat
from lightning_sharedemb.kernels.arguments import Term

Matrix = tuple[tuple[int, ...], ...]


class Described(NamedTuple):
    """The terms that have any ids, as numbers that a compiled kernel can take."""

    pointers: Matrix
    """The first id and the number of ids; the gradient's memory, rows and stride; the pooling; the first bag."""
    scales: tuple[float, ...]
    grads: list[Tensor]
    """What the pointers lead to, which must outlive the kernel's launch."""


def describe(terms: Sequence[Term]) -> Described:
    pointers = []
    scales = []
    grads = []
    first_id = 0
    for ids, grad, scale, pooling, first_bag in terms:
        if ids:
            grad = _with_packed_rows(grad)
            bags = factors = 0
            if pooling is not None:
                bags = pooling.bags.data_ptr()
                factors = pooling.factors.data_ptr()
            pointers.append((first_id, ids, grad.data_ptr(), grad.shape[0], grad.stride(0), bags, factors, first_bag))
            scales.append(scale)
            grads.append(grad)
            first_id += ids
    return Described(tuple(pointers), tuple(scales), grads)


def _with_packed_rows(grad: Tensor) -> Tensor:
    """A non-empty 2-D `grad` with each row's elements adjacent in memory. Rows may lie any distance apart.

    So the column slices from `cat`'s backward are not copied, and of the expanded scalar from `sum`'s, one row is.
    """
    if grad.stride(1) == 1 and torch_compat.memory_holds_values(grad):
        return grad
    rows = grad[:1] if grad.stride(0) == 0 else grad
    return buffers.empty(rows.shape, rows.dtype, rows.device).copy_(rows).expand_as(grad)
