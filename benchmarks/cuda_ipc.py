"""What CUDA IPC would save ranks that share a GPU: a lookup in another process's GPU memory, beside one in host memory.

The package keeps such shards in host memory, which needs no GPU room for the table and frees itself after a kill.
"""

import time
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

import harness
import torch
import torch.distributed as dist
import workload

from lightning_sharedemb import kernels


def milliseconds(action: Callable[[], object]) -> float:
    """With the wait for the device that a step needs before another process may read what it wrote."""
    for repeat in range(55):
        if repeat == 5:
            harness.barrier()
            start = time.perf_counter()
        action()
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / 50 * 1e3


def main() -> None:
    work = workload.Work(steps=1)
    ids = work.batches(harness.rank(), "cuda")[0][0].flatten()
    on_host = torch.ones(work.rows, work.width)
    on_gpu = on_host.cuda() if harness.rank() == 0 else None
    dist.broadcast_object_list(handle := [bytes(ForkingPickler.dumps(on_gpu))])
    on_gpu = ForkingPickler.loads(handle[0]) if on_gpu is None else on_gpu

    def through_host() -> torch.Tensor:
        distinct = kernels.distinct(ids, 1, work.rows)
        return kernels.gather(kernels.gather(on_host, distinct.rows.cpu()).cuda(), distinct.inverse)

    assert torch.equal(through_host(), kernels.gather(on_gpu, ids))
    ipc, host = milliseconds(lambda: kernels.gather(on_gpu, ids)), milliseconds(through_host)
    if harness.rank() == 1:
        print(f"{work.ids:,} ids on each of 4 ranks: {ipc:.2f} ms by CUDA IPC, {host:.2f} ms through host memory")
    harness.barrier()


if __name__ == "__main__":
    harness.launch(main, 4)
