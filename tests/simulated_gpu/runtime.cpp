// Devices, their memory, pinned memory and one stream. Work runs at once, but counts as queued until the host waits.
// Meanwhile the pinned pages that it uses are protected, so a host that would race with a GPU gets a segmentation
// fault.
#include "runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

namespace simulated {
namespace {

constexpr c10::DeviceIndex DEVICES = 4;
constexpr uintptr_t PAGE = 4096;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;
enum DebugMode { SILENT, WARN, ERROR };

struct Region {
  size_t bytes;
  int64_t last_read = 0;
  int64_t last_write = 0;
};
using Regions = std::map<uintptr_t, Region>;

// These outlive the tensors that Python frees at exit.
auto& lock = *new std::recursive_mutex;
auto& regions = *new Regions;
auto& pinned_regions = *new Regions;
auto& owners = *new std::multimap<void*, c10::DataPtr>;

int64_t queued = 0;
int64_t finished = 0;
int debug_mode = SILENT;
thread_local c10::DeviceIndex current = 0;

Regions::value_type* find(Regions& among, uintptr_t address, size_t bytes = 1) {
  auto next = among.upper_bound(address);
  if (next == among.begin()) return nullptr;
  auto& entry = *--next;
  return address + bytes <= entry.first + entry.second.bytes ? &entry : nullptr;
}

void protect(const Regions::value_type& entry, int access) {
  uintptr_t start = entry.first / PAGE * PAGE;
  mprotect(reinterpret_cast<void*>(start), entry.first + entry.second.bytes - start, access);
}

void protect_what_is_in_use() {
  for (auto& entry : pinned_regions) {
    const Region& region = entry.second;
    protect(entry, region.last_write > finished ? PROT_NONE : region.last_read > finished ? PROT_READ : READ_WRITE);
  }
}

void wait_until(int64_t position) {
  std::lock_guard guard(lock);
  finished = std::max(finished, position);
  protect_what_is_in_use();
}

struct DeviceAllocator : c10::Allocator {
  // Fresh memory reads as NaN or -1.
  c10::DataPtr allocate(size_t bytes) override {
    auto memory = c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (bytes) std::memset(memory.get(), 0xFF, std::min<size_t>(bytes, 1 << 24));
    return adopt(std::move(memory), bytes, {c10::kCUDA, current});
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (!bytes) return {nullptr, c10::kCPU};
    std::lock_guard guard(lock);
    void* memory = mmap(nullptr, bytes, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pinned_regions[reinterpret_cast<uintptr_t>(memory)] = {bytes};
    return {memory, memory, release, c10::kCPU};
  }
  static void release(void* memory) {
    std::lock_guard guard(lock);
    munmap(memory, pinned_regions.extract(reinterpret_cast<uintptr_t>(memory)).mapped().bytes);
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  c10::Device getDevice() const override { return {c10::kCUDA, current}; }
  void setDevice(c10::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {c10::kCUDA, std::exchange(current, device.index())};
  }
  c10::Stream getStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

}  // namespace

c10::DeviceIndex current_device() { return current; }

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

const at::Generator& generator() {
  static auto& own = *new at::Generator(at::detail::createCPUGenerator());
  return own;
}

c10::DataPtr adopt(c10::DataPtr memory, size_t bytes, c10::Device device) {
  std::lock_guard guard(lock);
  void* start = memory.get();
  if (!start) return {nullptr, device};
  regions[reinterpret_cast<uintptr_t>(start)] = {bytes};
  owners.emplace(start, std::move(memory));
  auto release = [](void* start) {
    std::lock_guard guard(lock);
    regions.erase(reinterpret_cast<uintptr_t>(start));
    owners.extract(start);
  };
  return {start, start, release, device};  // The address is its own context, as on CUDA. Copy-on-write needs that.
}

bool is_pinned(const void* pointer) {
  std::lock_guard guard(lock);
  return find(pinned_regions, reinterpret_cast<uintptr_t>(pointer));
}

void touch(const void* pointer, bool writes) {
  std::lock_guard guard(lock);
  auto* entry = find(pinned_regions, reinterpret_cast<uintptr_t>(pointer));
  Region& region = entry->second;
  if (std::max(region.last_read, region.last_write) <= queued) protect(*entry, READ_WRITE);
  (writes ? region.last_write : region.last_read) = queued + 1;
}

void launched() {
  std::lock_guard guard(lock);
  queued++;
  protect_what_is_in_use();
}

void synchronize_implicitly() {
  TORCH_CHECK(debug_mode != ERROR, "called a synchronizing CUDA operation");
  if (debug_mode == WARN) TORCH_WARN("called a synchronizing CUDA operation");
  wait_until(queued);
}

}  // namespace simulated

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return simulated::DEVICES; }
  DeviceIndex deviceCount() const override { return simulated::DEVICES; }
  DeviceIndex current_device() const override { return simulated::current; }
  DeviceIndex getCurrentDevice() const override { return simulated::current; }
  Device getDeviceFromPtr(void*) const override { return {kCUDA, simulated::current}; }
  bool isPinnedPtr(const void* pointer) const override { return simulated::is_pinned(pointer); }
  Allocator* getCUDADeviceAllocator() const override { return simulated::device_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override {
    static auto* allocator = new simulated::PinnedAllocator;
    return allocator;
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, simulated::Guard);

}  // namespace at

// What Python calls.
using namespace simulated;
extern "C" {

int device_count() { return DEVICES; }
int get_device() { return current; }
void set_device(int index) { current = index; }
void seed(uint64_t value) { at::Generator(generator()).set_current_seed(value); }
void set_debug_mode(int mode) { debug_mode = mode; }
int64_t stream_position() { return queued; }
int64_t finished_position() { return finished; }
void wait_for(int64_t position) { wait_until(position); }
void end_launch() { launched(); }

// Whether it has succeeded. As in CUDA, ranges must not overlap.
bool pin(uintptr_t start, size_t bytes) {
  std::lock_guard guard(lock);
  auto next = pinned_regions.lower_bound(start);
  if (!bytes || find(pinned_regions, start) || (next != pinned_regions.end() && next->first < start + bytes)) {
    return false;
  }
  pinned_regions[start] = {bytes};
  return true;
}

// Whether the range was pinned, and no queued work uses it.
bool unpin(uintptr_t start) {
  std::lock_guard guard(lock);
  auto node = pinned_regions.extract(start);
  return node && std::max(node.mapped().last_read, node.mapped().last_write) <= finished;
}

// Whether a kernel may access the addresses. Each must lie in a device's memory or in pinned memory.
bool can_access(const uintptr_t* addresses, size_t count, size_t bytes, bool writes) {
  std::lock_guard guard(lock);
  for (size_t i = 0; i < count; i++) {
    if (find(pinned_regions, addresses[i], bytes)) {
      touch(reinterpret_cast<void*>(addresses[i]), writes);
    } else if (!find(regions, addresses[i], bytes)) {
      return false;
    }
  }
  return true;
}
}
