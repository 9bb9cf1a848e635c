// Work that the backend has queued, and the places where the host waits for it.
//
// Operators run on the host at once, so only communication is ever pending. A process has one
// stream, which is the set of tasks that it has been told to wait for.
#include <Python.h>
#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "sim.h"

namespace sim {

struct Task {
  std::function<void()> run;
  Tasks after;
  bool done = false;
  bool in_stream = false;
  std::exception_ptr error;  // Cleared when it has been thrown.
};

namespace {

struct Queue {
  // The uses are here and not in the task, so that no lane's thread ever frees a storage: that
  // may need the GIL.
  struct Entry {
    std::shared_ptr<Task> task;
    std::vector<Use> uses;
  };
  std::mutex mutex;  // Guards every task and lane too.
  std::condition_variable progress;
  std::vector<Entry> entries;
};

// Never destroyed, because a lane may outlive main(). A forked child has no lanes, and starts anew.
Queue* queue = [] {
  pthread_atfork(nullptr, nullptr, [] { queue = new Queue; });
  return new Queue;
}();

bool all_done(const Tasks& tasks) {
  return std::ranges::all_of(tasks, [](auto& task) { return task->done; });
}

// Forgets the tasks that have nothing left to report, and returns those of the rest that match.
Tasks pending(const std::function<bool(const Queue::Entry&)>& matches) {
  std::vector<Queue::Entry> old;  // Destroyed after the lock is released.
  std::lock_guard lock(queue->mutex);
  old.swap(queue->entries);
  Tasks found;
  for (auto& entry : old) {
    if (entry.task->done && !entry.task->error) continue;
    if (matches(entry)) found.push_back(entry.task);
    queue->entries.push_back(std::move(entry));
  }
  return found;
}

Tasks conflicting(c10::ArrayRef<Use> uses) {
  return pending([&](const Queue::Entry& entry) {
    for (auto& theirs : entry.uses)
      for (auto& ours : uses)
        if (ours.conflicts(theirs)) return true;
    return false;
  });
}

void serve(std::shared_ptr<Lane> lane) {
  std::unique_lock lock(queue->mutex);
  while (!lane->tasks.empty()) {
    auto task = lane->tasks.front();
    queue->progress.wait(lock, [&] { return all_done(task->after); });
    task->after.clear();
    lock.unlock();
    std::exception_ptr error;
    try {
      std::exchange(task->run, nullptr)();
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    task->done = true;
    task->error = error;
    lane->tasks.pop_front();
    queue->progress.notify_all();
  }
}

}  // namespace

Use::Use(const Tensor& tensor, Access access) : storage(tensor.storage()), access(access) {
  size_t span = tensor.numel() ? 1 : 0;
  for (int64_t dim = 0; span && dim < tensor.dim(); ++dim)
    span += (tensor.size(dim) - 1) * tensor.stride(dim);
  begin = tensor.storage_offset() * tensor.itemsize();
  end = begin + span * tensor.itemsize();
  // FSDP2 frees a parameter's storage and keeps its shape. A GPU would fault.
  TORCH_CHECK(!span || end <= storage.nbytes(), "The tensor's storage on sim has been freed");
}

Use::Use(const c10::Storage& whole)
    : storage(whole), begin(0), end(whole.nbytes()), access(Access::write) {}

bool Use::conflicts(const Use& other) const {
  return storage.is_alias_of(other.storage) && begin < other.end && other.begin < end &&
         (access == Access::write || other.access == Access::write);
}

std::shared_ptr<Task> enqueue(
    const std::shared_ptr<Lane>& lane, std::vector<Use> uses, std::function<void()> run) {
  auto task = std::make_shared<Task>();
  task->run = std::move(run);
  task->after = conflicting(uses);
  std::lock_guard lock(queue->mutex);
  queue->entries.push_back({task, std::move(uses)});
  lane->tasks.push_back(task);
  if (lane->tasks.size() == 1) std::thread(serve, lane).detach();
  return task;
}

bool finished(const Tasks& tasks) {
  std::lock_guard lock(queue->mutex);
  return all_done(tasks);
}

void join_stream(const Tasks& tasks) {
  std::lock_guard lock(queue->mutex);
  for (auto& task : tasks) task->in_stream = true;
}

Tasks stream_tasks() {
  return pending([](const Queue::Entry& entry) { return entry.task->in_stream; });
}

Tasks all_tasks() {
  return pending([](const Queue::Entry&) { return true; });
}

void finish(const Tasks& tasks, std::chrono::milliseconds limit) {
  if (tasks.empty()) return;
  WithoutGil released;
  std::unique_lock lock(queue->mutex);
  auto over = [&] {
    return all_done(tasks) || std::ranges::any_of(tasks, [](auto& task) { return !!task->error; });
  };
  if (limit.count() == 0) {
    queue->progress.wait(lock, over);
  } else {
    TORCH_CHECK_WITH(
        DistBackendError, queue->progress.wait_for(lock, limit, over),
        "simccl: the operation timed out after ", limit.count(), " ms");
  }
  for (auto& task : tasks)
    if (task->error) std::rethrow_exception(std::exchange(task->error, nullptr));
}

void finish_conflicts(const Use& use) {
  finish(conflicting(use));
}

WithoutGil::WithoutGil()
    : state_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}

WithoutGil::~WithoutGil() {
  if (state_) PyEval_RestoreThread(static_cast<PyThreadState*>(state_));
}

}  // namespace sim
