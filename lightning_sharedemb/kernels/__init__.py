"""The embedding's inner loops: tensors in, tensors out, with no autograd.

Each kernel has a reference in torch ops, a numba version for the CPU and, where it pays, a Triton version for CUDA.
`dispatch` states each kernel's contract and picks the version.
"""

from lightning_sharedemb.kernels import buffers
from lightning_sharedemb.kernels.dispatch import (
    adagrad,
    adam,
    average,
    distinct,
    gather,
    merge,
    out_of_range,
    pool,
    positions,
    rowwise_adagrad,
    sgd,
    squared_norm,
    stream,
    sum_rows,
)
from lightning_sharedemb.kernels.reference import Distinct

__all__ = [
    "Distinct",
    "adagrad",
    "adam",
    "average",
    "buffers",
    "distinct",
    "gather",
    "merge",
    "out_of_range",
    "pool",
    "positions",
    "rowwise_adagrad",
    "sgd",
    "squared_norm",
    "stream",
    "sum_rows",
]
