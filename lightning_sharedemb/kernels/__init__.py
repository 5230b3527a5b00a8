"""The embedding's inner loops: tensors in, tensors out, with no autograd.

Each kernel has a reference in torch ops and a numba version for the CPU, and those of a GPU's step have one in Triton.
`dispatch` states each kernel's contract and picks the version, and `arguments` describes what they take.
`rounding` defines how values are rounded for rows that are stored in 16 bits.
"""

from lightning_sharedemb.base import buffers
from lightning_sharedemb.kernels import rounding
from lightning_sharedemb.kernels.dispatch import (
    average,
    bound_bags,
    check_finite,
    coalesce,
    gather,
    keep_best,
    locate,
    look_up,
    on_keys,
    pool,
    squared_norms,
    stream,
    sum_rows,
    unique,
    update,
)

__all__ = [
    "average",
    "bound_bags",
    "buffers",
    "check_finite",
    "coalesce",
    "gather",
    "keep_best",
    "locate",
    "look_up",
    "on_keys",
    "pool",
    "rounding",
    "squared_norms",
    "stream",
    "sum_rows",
    "unique",
    "update",
]
