"""The kernels in Triton, for float32, float16 and bfloat16 on CUDA. They compute in float32.

None makes the host wait for the device. Apart from the softmax, each takes one to three launches however many tables it
serves. Those whose results depend on the order of atomics give way to the reference when torch is asked for
deterministic algorithms.
"""

# ruff: noqa: F401
from lightning_sharedemb.kernels.cuda.caching import find_cached, refill
from lightning_sharedemb.kernels.cuda.gradients import check_finite, check_sums, coalesce, squared_norms, sum_rows
from lightning_sharedemb.kernels.cuda.hashing import unique
from lightning_sharedemb.kernels.cuda.key_index import admit, enter_keys, read_keys
from lightning_sharedemb.kernels.cuda.rows import (
    address_of,
    bound_bags,
    gather_into,
    gather_split,
    locate,
    look_up,
    pool,
    pool_split,
)
from lightning_sharedemb.kernels.cuda.softmax import add_gradients, summarize
from lightning_sharedemb.kernels.cuda.updates import update
