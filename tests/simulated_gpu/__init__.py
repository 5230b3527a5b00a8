"""Four simulated GPUs for a CPU build of torch, on which `make test-simulated-gpu` runs the tests that need a GPU.

Tensors really have the device "cuda", so torch and Lightning take their CUDA paths, and backward runs on the device's
thread. Operators run torch's CPU kernels, Triton runs in its interpreter, and gloo stands in for NCCL. What CUDA would
refuse is refused: mixed devices, kernels that reach outside device or pinned memory, and CPU tensors on NCCL. A host
that touches pinned memory while queued work uses it gets a segmentation fault. Streams are those of `torch.Stream`, and
one that uses or frees memory without waiting for another aborts the process.

It does not show races between a kernel's threads, faults of compiled kernels or of NCCL itself, or speed.
"""

import ctypes
import faulthandler
import os


def install():
    faulthandler.enable()
    os.environ["TRITON_INTERPRET"] = "1"
    runtime = ctypes.CDLL(os.environ["SIMULATED_GPU"])  # torch looks for CUDA only once, so this precedes its import.

    from tests.simulated_gpu import batch_norm, cuda_api, kernels, nccl

    runtime.serve_operators()
    cuda_api.install(runtime)
    kernels.install(runtime)
    nccl.install()
    batch_norm.install()
