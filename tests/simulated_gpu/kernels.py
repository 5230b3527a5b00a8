"""Triton's interpreter on the memory of the simulated devices, with each access checked."""

from ctypes import c_bool, c_size_t, c_void_p

import numpy as np
import torch
from triton.runtime import interpreter


def install(runtime):
    runtime.can_access.restype = c_bool
    memory = interpreter._interpreter

    def check(pointers, mask, size, writes):
        used = np.ascontiguousarray(pointers[np.broadcast_to(mask, pointers.shape).astype(bool)])
        assert not (used % size).any(), "misaligned address"
        arguments = c_void_p(used.ctypes.data), c_size_t(used.size), c_size_t(size), c_bool(writes)
        assert runtime.can_access(*arguments), "an illegal memory access was encountered"

    class Checked:
        def __getattr__(self, name):
            return getattr(memory, name)

        def load(self, pointers, mask, other, dtype):
            check(pointers, mask, np.dtype(dtype).itemsize, writes=False)
            return memory.load(pointers, mask, other, dtype)

        def store(self, pointers, values, mask):
            check(pointers, mask, values.itemsize, writes=True)
            return memory.store(pointers, values, mask)

        def atomic_rmw(self, operation, pointers, values, mask, semantics):
            check(pointers, mask, values.itemsize, writes=True)
            return memory.atomic_rmw(operation, pointers, values, mask, semantics)

        def atomic_cas(self, pointers, expected, values, semantics):
            check(pointers, True, values.itemsize, writes=True)
            return memory.atomic_cas(pointers, expected, values, semantics)

    def before_launch(executor, arguments, options):
        for tensor in arguments:
            if isinstance(tensor, torch.Tensor) and tensor.data_ptr():
                is_here = tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()
                if not (is_here or tensor.is_pinned()):
                    raise ValueError(f"A pointer argument on {tensor.device} cannot be accessed from Triton.")
        return arguments, options

    interpreter._interpreter = Checked()
    interpreter.GridExecutor._init_args_hst = before_launch
    interpreter.GridExecutor._restore_args_dev = lambda *_: runtime.end_launch()
