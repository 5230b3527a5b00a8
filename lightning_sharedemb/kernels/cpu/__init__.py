"""The kernels in numba, for float32 and float64 on the CPU. Results don't depend on the number of threads."""

from lightning_sharedemb.kernels.cpu.ids import distinct, out_of_range, positions
from lightning_sharedemb.kernels.cpu.rows import average, gather, merge, pool, squared_norm, sum_rows
from lightning_sharedemb.kernels.cpu.streaming import stream
from lightning_sharedemb.kernels.cpu.updates import adagrad, adam, rowwise_adagrad, sgd

__all__ = [
    "adagrad",
    "adam",
    "average",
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
