"""The kernels in numba, for float32 and float64 on the CPU. Rows may be stored in 16 bits.

Results don't depend on the number of threads. The softmax is the reference's, since its work is in matrix products.
So are the kernels of the stores that only a GPU has, which tests run on the CPU too.
"""

# ruff: noqa: F401
from lightning_sharedemb.kernels.caching import find_cached, refill
from lightning_sharedemb.kernels.cpu.gradients import check_finite, check_sums, coalesce, squared_norms, sum_rows
from lightning_sharedemb.kernels.cpu.hashing import unique
from lightning_sharedemb.kernels.cpu.ids import bound_bags, locate
from lightning_sharedemb.kernels.cpu.ranking import keep_best
from lightning_sharedemb.kernels.cpu.rows import BoundReader, average, gather_into, look_up, pool
from lightning_sharedemb.kernels.cpu.updates import update
from lightning_sharedemb.kernels.key_index import admit, enter_keys, read_keys
from lightning_sharedemb.kernels.reference import gather_split, pool_split
from lightning_sharedemb.kernels.softmax import add_gradients, summarize
