"""Gradients in the one layout that the compiled kernels read."""

from torch import Tensor

from lightning_sharedemb import torch_compat
from lightning_sharedemb.kernels import buffers


def with_packed_rows(grad: Tensor) -> Tensor:
    """A non-empty 2-D `grad` with each row's elements adjacent in memory. Rows may lie any distance apart.

    So the column slices from `cat`'s backward are not copied, and of the expanded scalar from `sum`'s, one row is.
    """
    if grad.stride(1) == 1 and torch_compat.memory_holds_values(grad):
        return grad
    rows = grad[:1] if grad.stride(0) == 0 else grad
    return buffers.empty(rows.shape, rows.dtype, rows.device).copy_(rows).expand_as(grad)
