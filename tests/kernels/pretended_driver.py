"""A driver for Triton that needs no GPU. Kernels are compiled as for one, and their launches are only noted."""

from contextlib import ExitStack, contextmanager
from itertools import count
from typing import NamedTuple

import torch

from lightning_sharedemb.base.patching import patched

SHARED_BYTES = 99 << 10
"""What a program may use on sm_86 and sm_89, which have the least shared memory since sm_80."""


class Launch(NamedTuple):
    binary: object
    grid: tuple
    stream: int
    arguments: list
    """With an address for each tensor."""


class Driver:
    def __init__(self):
        self.capability = 90
        self.launches = []
        self.utils = self
        self._functions = count(1)

    def get_current_device(self):
        """Triton keeps the kernels of each device apart."""
        return self.capability

    def get_current_stream(self, device):
        return 7

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES}

    def load_binary(self, name, cubin, shared, device):
        return None, next(self._functions), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, *others):
            binaries = source.fn.device_caches[self.capability][0].values()
            (binary,) = (each for each in binaries if each.function == function)
            assert packed == binary.packed_metadata and len(others) == 3 + len(source.signature)
            arguments = [each.data_ptr() if torch.is_tensor(each) else each for each in others[3:]]
            self.launches.append(Launch(binary, (x, y, z), stream, arguments))

        return launch


@contextmanager
def pretended_driver():
    import triton

    from lightning_sharedemb.kernels.cuda.launch import Kernel

    driver, run, used = Driver(), Kernel.run, set()

    def on_pretended_device(kernel, programs, device, *others):
        used.add(kernel)
        run(kernel, programs, driver.capability, *others)

    with ExitStack() as stack:
        stack.enter_context(patched(triton.runtime.driver, _active=driver))
        stack.enter_context(patched(Kernel, run=on_pretended_device))
        try:
            yield driver
        finally:
            for kernel in used:
                kernel._compiled.clear()
                kernel.source.device_caches.clear()
