"""The part of `torch.cuda` that torch, Lightning and the package call."""

from ctypes import c_bool, c_int64, c_size_t, c_uint64, c_void_p
from enum import IntEnum
from types import SimpleNamespace

import torch

MEMORY = 8 << 30
DEBUG_MODES = ["default", "warn", "error"]


class CudaError(IntEnum):
    success = 0
    already_registered = 712


def copy_storage(storage, device):
    """A CPU build cannot construct a CUDA storage directly, as `torch.load` and `deepcopy` do."""
    values = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return values.to(device, copy=True).untyped_storage()


def install(runtime):
    torch.UntypedStorage.clone = lambda storage: copy_storage(storage, storage.device)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: copy_storage(storage, place) if "cuda" in place else None
    )
    runtime.pin.restype = runtime.unpin.restype = c_bool
    runtime.allocated_bytes.restype = runtime.most_allocated_bytes.restype = c_int64

    def index_of(device):
        return torch.cuda._get_device_index(device, optional=True)

    def exchange_device(index):
        if index < 0:
            return -1
        before = runtime.get_device()
        runtime.set_device(index)
        return before

    def record_event():
        position = runtime.stream_position()
        runtime.end_launch()
        return SimpleNamespace(
            synchronize=lambda: runtime.wait_for(c_int64(position + 1)),
            query=lambda: runtime.finished_position() > position,
        )

    def synchronize(device=None):
        record_event().synchronize()

    def properties(device=None):
        return SimpleNamespace(name="simulated", major=9, minor=0, uuid=index_of(device), total_memory=MEMORY)

    def register(start, size, flags):
        return CudaError.success if runtime.pin(c_void_p(start), c_size_t(size)) else CudaError.already_registered

    def unregister(start):
        assert runtime.unpin(c_void_p(start)), "The memory is not pinned, or queued work still uses it."
        return CudaError.success

    stream = SimpleNamespace(record_event=record_event, synchronize=synchronize, cuda_stream=0)
    cudart = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister, cudaError=CudaError)
    cudart.cudaGetErrorString = lambda error: error.name
    vars(torch.cuda).update(
        _cudart=cudart,
        _lazy_init=lambda: None,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: runtime.device_count(),
        current_device=lambda: runtime.get_device(),
        set_device=lambda device: runtime.set_device(index_of(device)),
        get_device_properties=properties,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        synchronize=synchronize,
        set_sync_debug_mode=lambda mode: runtime.set_debug_mode(DEBUG_MODES.index(mode)),
        mem_get_info=lambda device=None: (MEMORY, MEMORY),
        memory_allocated=lambda device=None: runtime.allocated_bytes(),
        max_memory_allocated=lambda device=None: runtime.most_allocated_bytes(),
        reset_peak_memory_stats=lambda device=None: runtime.reset_most_allocated(),
        manual_seed_all=lambda seed: runtime.seed(c_uint64(seed)),
        get_rng_state=lambda device=None: torch.zeros(1),
        set_rng_state=lambda state, device=None: None,
    )
    torch.empty(1).pin_memory()  # torch takes no memory for pinned until it has started CUDA, as this does.
