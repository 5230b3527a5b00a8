"""The kernels in Triton, for float32, float16 and bfloat16 on CUDA. They compute in float32.

The host waits for the device once in each of `out_of_range`, `distinct` and a `merge` of several pieces, and nowhere
else. The kernels whose results depend on the order of atomics give way to the reference when torch is asked for
deterministic algorithms.
"""

from lightning_sharedemb.kernels.cuda.ids import distinct
from lightning_sharedemb.kernels.cuda.rows import merge, pool, squared_norm, sum_rows
from lightning_sharedemb.kernels.cuda.updates import adagrad, adam, rowwise_adagrad, sgd
from lightning_sharedemb.kernels.reference import gather, out_of_range, positions

__all__ = [
    "adagrad",
    "adam",
    "distinct",
    "gather",
    "merge",
    "out_of_range",
    "pool",
    "positions",
    "rowwise_adagrad",
    "sgd",
    "squared_norm",
    "sum_rows",
]
