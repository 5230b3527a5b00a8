// Devices, their memory, pinned memory and streams. Work runs at once, but counts as queued until the host waits.
// Meanwhile the pinned pages that it uses are protected, so a host that would race with a GPU gets a segmentation
// fault. Streams that would race with each other abort the process.
#include "runtime.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

namespace simulated {
namespace {

constexpr c10::DeviceIndex DEVICES = 4;
constexpr uintptr_t PAGE = 4096;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;
enum DebugMode { SILENT, WARN, ERROR };

// For each stream, a position among all queued work.
using Clock = std::map<c10::StreamId, int64_t>;

struct Region {
  size_t bytes;
  int64_t last_read = 0;  // These two are for pinned memory, and the rest for a device's.
  int64_t last_write = 0;
  c10::StreamId allocated_on = 0;
  Clock uses, writes;
  std::set<c10::StreamId> recorded;
};
using Regions = std::map<uintptr_t, Region>;

// These outlive the tensors that Python frees at exit.
auto& lock = *new std::recursive_mutex;
auto& regions = *new Regions;
auto& pinned_regions = *new Regions;
auto& owners = *new std::multimap<void*, c10::DataPtr>;
auto& waited_for = *new std::map<c10::StreamId, Clock>;

int64_t queued = 0;
int64_t finished = 0;
int debug_mode = SILENT;
int64_t allocated = 0;
int64_t most_allocated = 0;
thread_local c10::DeviceIndex current = 0;
thread_local c10::StreamId stream = 0;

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

// All `work` must come before what the stream `later` queues next, apart from that of the `exempt` streams.
void require_order(const Clock& work, c10::StreamId later, const char* fault, std::set<c10::StreamId> exempt = {}) {
  for (auto [other, position] : work) {
    if (other == later || exempt.count(other) || position <= std::max(finished, waited_for[later][other])) continue;
    std::fprintf(stderr, "The streams %ld and %ld race: %s\n", long(other), long(later), fault);
    std::abort();
  }
}

void use(Region& region, bool writes) {
  require_order(region.writes, stream, "one uses memory that the other may not have written yet");
  region.uses[stream] = queued + 1;
  if (writes) region.writes[stream] = queued + 1;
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
  c10::Stream getStream(c10::Device device) const override { return c10::Stream(c10::Stream::UNSAFE, device, stream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return c10::Stream(c10::Stream::DEFAULT, device); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static c10::StreamId streams = 0;
    return c10::Stream(c10::Stream::UNSAFE, device, ++streams);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return c10::Stream(c10::Stream::UNSAFE, next.device(), std::exchange(stream, next.id()));
  }
  void record(void** event, const c10::Stream& on, c10::DeviceIndex, c10::EventFlag) const override {
    std::lock_guard guard(lock);
    auto* clock = new Clock(waited_for[on.id()]);
    (*clock)[on.id()] = ++queued;
    delete static_cast<Clock*>(std::exchange(*event, clock));
  }
  void block(void* event, const c10::Stream& on) const override {
    std::lock_guard guard(lock);
    Clock& own = waited_for[on.id()];
    for (auto [other, position] : event ? *static_cast<Clock*>(event) : Clock()) {
      own[other] = std::max(own[other], position);
    }
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& on) const override {
    record_stream(memory.get(), on.id());
  }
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
  regions[reinterpret_cast<uintptr_t>(start)] = {.bytes = bytes, .allocated_on = stream};
  most_allocated = std::max(most_allocated, allocated += bytes);
  owners.emplace(start, std::move(memory));
  auto release = [](void* start) {
    std::lock_guard guard(lock);
    if (auto node = regions.extract(reinterpret_cast<uintptr_t>(start))) {
      const Region& region = node.mapped();
      require_order(region.uses, region.allocated_on, "one may reuse memory that the other still uses", region.recorded);
      allocated -= region.bytes;
    }
    owners.extract(start);
  };
  return {start, start, release, device};  // The address is its own context, as on CUDA. Copy-on-write needs that.
}

void use_on_stream(const void* pointer, bool writes) {
  std::lock_guard guard(lock);
  if (auto* entry = find(regions, reinterpret_cast<uintptr_t>(pointer))) use(entry->second, writes);
}

void record_stream(const void* pointer, c10::StreamId on) {
  std::lock_guard guard(lock);
  if (auto* entry = find(regions, reinterpret_cast<uintptr_t>(pointer))) entry->second.recorded.insert(on);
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
int64_t allocated_bytes() { return allocated; }
int64_t most_allocated_bytes() { return most_allocated; }
void reset_most_allocated() { most_allocated = allocated; }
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
  Regions::value_type* last = nullptr;
  for (size_t i = 0; i < count; i++) {
    if (find(pinned_regions, addresses[i], bytes)) {
      touch(reinterpret_cast<void*>(addresses[i]), writes);
    } else if (auto* entry = find(regions, addresses[i], bytes)) {
      if (entry != std::exchange(last, entry)) use(entry->second, writes);
    } else {
      return false;
    }
  }
  return true;
}
}
