// What the simulated operators need of the simulated runtime.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

namespace simulated {

c10::DeviceIndex current_device();
c10::Allocator* device_allocator();
const at::Generator& generator();

// Turn host memory into a device's.
c10::DataPtr adopt(c10::DataPtr memory, size_t bytes, c10::Device device);

// Work on the current stream reads or writes a device's memory.
void use_on_stream(const void* pointer, bool writes);
// As Tensor.record_stream: the memory is not reused before that stream has finished with it.
void record_stream(const void* pointer, c10::StreamId on);

bool is_pinned(const void* pointer);

// Let queued work read or write pinned memory. From `launched` to the next wait, the host must keep off it.
void touch(const void* pointer, bool writes);
void launched();

// The host waits for all queued work, in a way that torch.cuda.set_sync_debug_mode reports.
void synchronize_implicitly();

}  // namespace simulated
