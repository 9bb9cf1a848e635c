// The devices: which ones a process sees, which it has opened, their memory, stream and events.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/thread_name.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <sstream>

#include "sim.h"

namespace sim {

constexpr int kMaxDevices = 64;

// The physical devices that the environment shows now. As in CUDA_VISIBLE_DEVICES, the list ends
// at the first entry that names no device.
std::vector<int> read_mask() {
  const char* count = getenv("SIM_DEVICES");
  const char* mask = getenv("SIM_VISIBLE_DEVICES");
  int installed = std::min(count ? atoi(count) : 8, kMaxDevices);
  std::vector<int> visible;
  if (!mask) {
    for (int index = 0; index < installed; ++index) visible.push_back(index);
    return visible;
  }
  std::istringstream entries(mask);
  int index;
  for (char comma; entries >> index && index >= 0 && index < installed; entries >> comma)
    visible.push_back(index);
  return visible;
}

// The runtime reads the mask once, when it is first asked anything.
const std::vector<int>& visible_devices() {
  static const auto* latched = new std::vector<int>(read_mask());
  return *latched;
}

static std::atomic<pid_t> initialized_in = 0;
static std::atomic<bool> opened[kMaxDevices];
static thread_local c10::DeviceIndex current = 0;

bool is_initialized() {
  return initialized_in == getpid();
}

bool is_in_bad_fork() {
  return initialized_in && !is_initialized();
}

void initialize() {
  TORCH_CHECK(!is_in_bad_fork(), "Cannot re-initialize sim in forked subprocess");
  TORCH_CHECK(!visible_devices().empty(), "No sim devices are available");
  initialized_in = getpid();
}

int physical_index(c10::DeviceIndex index) {
  initialize();
  TORCH_CHECK(
      index >= 0 && index < std::ssize(visible_devices()), "sim error: invalid device ordinal ",
      int(index));
  return visible_devices()[index];
}

c10::DeviceIndex current_device() {
  return current;
}

void log_event(const std::string& fields) {
  const char* path = getenv("SIM_LOG");
  if (!path || !*path) return;
  // One write to a file opened for appending, so that the lines of processes don't mix.
  std::ofstream(path, std::ios::app) << c10::str("{", fields, ", \"pid\": ", getpid(), "}\n");
}

// Where a GPU would create a context, which takes memory on it until the process ends.
static void open_device(c10::DeviceIndex index, const char* by) {
  int physical = physical_index(index);
  if (!opened[index].exchange(true))
    log_event(c10::str("\"event\": \"open\", \"device\": ", physical, ", \"by\": \"", by, "\""));
}

struct Memory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes) open_device(current, "allocate");
    void* data = c10::alloc_cpu(bytes);
    return {data, data, &c10::free_cpu, {kSim, current}};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &c10::free_cpu; }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    memcpy(to, from, bytes);
  }
};
static Memory memory;
REGISTER_ALLOCATOR(kSim, &memory)

c10::Allocator* allocator() {
  return &memory;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  finish_conflicts(Use(storage));
  c10::DeviceGuard on(storage.device());
  auto fresh = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// Every stream that PyTorch asks for is the same one. An event is the tasks that it stands behind.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kSim; }
  c10::DeviceIndex deviceCount() const noexcept override { return visible_devices().size(); }
  Device getDevice() const override { return {kSim, current}; }
  void setDevice(Device device) const override {
    if (!device.has_index()) return;
    // Autograd starts a thread for every device, which on CUDA opens none of them.
    if (!c10::getThreadName().starts_with("pt_autograd")) open_device(device.index(), "bind");
    current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    if (device.has_index()) physical_index(device.index());
    uncheckedSetDevice(device);
    return old;
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }

  Stream getStream(Device device) const override {
    if (!device.has_index()) device = getDevice();
    open_device(device.index(), "stream");
    return Stream(Stream::DEFAULT, device);
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return finished(stream_tasks()); }
  void synchronizeStream(const Stream&) const override { finish(stream_tasks()); }
  void synchronizeDevice(c10::DeviceIndex) const override { finish(all_tasks()); }

  static Tasks behind(void* event) { return event ? *static_cast<Tasks*>(event) : Tasks(); }
  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    delete static_cast<Tasks*>(*event);
    *event = new Tasks(Recording::active ? *Recording::active : stream_tasks());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Tasks*>(event);
  }
  void block(void* event, const Stream&) const override { join_stream(behind(event)); }
  bool queryEvent(void* event) const override { return finished(behind(event)); }
  void synchronizeEvent(void* event) const override { finish(behind(event)); }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return !visible_devices().empty(); }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return opened[index < 0 ? current : index];
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace sim
