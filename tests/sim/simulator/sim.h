// What the parts of the simulated accelerator share.
#pragma once

#include <ATen/ATen.h>

#include <chrono>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace sim {

using at::Tensor;
using Tensors = std::vector<Tensor>;
constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// device.cpp

int physical_index(c10::DeviceIndex index);
c10::DeviceIndex current_device();
c10::Allocator* allocator();
void resize_storage(const c10::Storage& storage, size_t bytes);
// Appends a line to SIM_LOG. `fields` is JSON without the braces.
void log_event(const std::string& fields);

// generator.cpp

const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);
// Advances a device's generator, and returns a CPU generator that makes one operator's numbers.
at::Generator draw_from(at::Generator generator);

// queue.cpp

enum class Access { read, write };

// The bytes that a piece of work reads or writes.
struct Use {
  Use(const Tensor& tensor, Access access);
  explicit Use(const c10::Storage& whole);
  bool conflicts(const Use& other) const;

  c10::Storage storage;  // Keeps the bytes from being freed.
  size_t begin, end;
  Access access;
};

struct Task;  // One queued operation of the backend.
using Tasks = std::vector<std::shared_ptr<Task>>;

// Runs its tasks one after the other, in a thread that lives for as long as it has any.
struct Lane {
  std::deque<std::shared_ptr<Task>> tasks;
};

// Queues `run` behind its lane, and behind any earlier task that it shares bytes with.
std::shared_ptr<Task> enqueue(
    const std::shared_ptr<Lane>& lane, std::vector<Use> uses, std::function<void()> run);
bool finished(const Tasks& tasks);
// Makes the stream wait for the tasks. The host goes on.
void join_stream(const Tasks& tasks);
Tasks stream_tasks();
Tasks all_tasks();
// These block the host, without the GIL, and throw the error of a task that failed.
// A limit of zero is no limit.
void finish(const Tasks& tasks, std::chrono::milliseconds limit = {});
void finish_conflicts(const Use& use);

// While it lives, an event that this thread records stands for these tasks, not for the stream.
struct Recording {
  explicit Recording(const Tasks& tasks) { active = &tasks; }
  ~Recording() { active = nullptr; }
  static inline thread_local const Tasks* active = nullptr;
};

// Releases the GIL if this thread holds it.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();

 private:
  void* state_;
};

// operators.cpp

// The same bytes as a CPU tensor, which doesn't own them and may not be up to date.
Tensor alias_on_host(const Tensor& tensor);

}  // namespace sim
