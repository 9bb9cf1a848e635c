// simccl: a backend with NCCL's rules and NCCL's queueing, whose bytes travel over Gloo.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include <map>
#include <set>
#include <thread>

#include "sim.h"

namespace sim {

using namespace c10d;
using WorkPtr = c10::intrusive_ptr<Work>;
using BackendPtr = c10::intrusive_ptr<Backend>;
using TensorLists = std::vector<Tensors>;

// The handle of queued tasks: of one, or of a batch of sends and receives.
class Queued final : public Work {
 public:
  Queued(Tasks tasks, Tensors outputs, c10::Device device, bool barrier = false)
      : tasks_(tasks), outputs_(outputs), device_(device), barrier_(barrier) {}

  bool isCompleted() override { return finished(tasks_); }
  Tensors result() override { return outputs_; }

  // Only a barrier, or a wait with a time limit, blocks the host.
  bool wait(std::chrono::milliseconds limit = kNoTimeout) override {
    synchronize();
    if (barrier_ || limit != kNoTimeout) sim::finish(barrier_ ? stream_tasks() : tasks_, limit);
    return true;
  }
  void synchronize() override {
    join_stream(tasks_);
    unregister_work(WorkPtr::unsafe_reclaim_from_nonowning(this));
  }

  // The future is complete from the start. Waiting for it makes the stream wait for its event.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::vector{device_});
    Recording recording(tasks_);
    future->markCompleted(outputs_);
    return future;
  }

 private:
  Tasks tasks_;
  Tensors outputs_;
  c10::Device device_;
  bool barrier_;
};

class SimCCL final : public Backend {
 public:
  SimCCL(BackendPtr gloo, c10::intrusive_ptr<Store> store)
      : Backend(gloo->getRank(), gloo->getSize()),
        gloo_(std::make_shared<BackendPtr>(std::move(gloo))),
        store_(std::move(store)) {
    log_event(c10::str("\"event\": \"simccl\", \"rank\": ", rank_, ", \"size\": ", size_));
  }

  const std::string getBackendName() const override { return "simccl"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo().getBackendOptions(); }
  void setTimeout(std::chrono::milliseconds limit) override { gloo().setTimeout(limit); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void eagerConnectSingleDevice(at::Device device) override { connect(device, kEveryone); }

  // Destroying a group waits for what it has queued.
  void shutdown() override {
    for (auto& [key, lane] : lanes_) finish({enqueue(lane, {}, [] {})});
  }

  bool supportsSplitting() const override {
    const char* refuse = getenv("SIM_NO_SPLIT");
    return !refuse || std::string(refuse) != "1";
  }
  BackendPtr split(
      const c10::intrusive_ptr<Store>& store, const std::vector<int>& ranks,
      const c10::intrusive_ptr<Options>& options) override {
    auto part = gloo().split(store, ranks, options);
    if (!part) return nullptr;
    auto child = c10::make_intrusive<SimCCL>(part, store);
    if (met_.contains(kEveryone)) child->met_.insert(kEveryone);
    return child;
  }

  // A batch of sends and receives has one handle.
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override { batch_.emplace(); }
  WorkPtr endCoalescing() override {
    Tasks tasks = std::exchange(batch_, std::nullopt).value();
    return c10::make_intrusive<Queued>(tasks, Tensors(), c10::Device(kSim, current_device()));
  }

  WorkPtr broadcast(Tensors& tensors, const BroadcastOptions& o) override {
    auto access = o.rootRank == rank_ ? Access::read : Access::write;
    return in_place(&Backend::broadcast, tensors, access, o);
  }
  WorkPtr allreduce(Tensors& tensors, const AllreduceOptions& o) override {
    return in_place(&Backend::allreduce, tensors, Access::write, o);
  }
  WorkPtr allreduce_coalesced(Tensors& tensors, const AllreduceCoalescedOptions& o) override {
    return in_place(&Backend::allreduce_coalesced, tensors, Access::write, o);
  }
  WorkPtr reduce(Tensors& tensors, const ReduceOptions& o) override {
    Call call{.outputs = tensors};
    bool root = o.rootRank == rank_;
    Tensors host = take(call, tensors, root ? Access::write : Access::read);
    return submit(call, o.asyncOp, [=](Backend& gloo) mutable {
      if (!root) host[0] = host[0].clone();  // Gloo leaves partial sums in it, and NCCL doesn't.
      return gloo.reduce(host, o);
    });
  }
  WorkPtr allgather(TensorLists& out, Tensors& in, const AllgatherOptions& o) override {
    return into(&Backend::allgather, out, in, o);
  }
  WorkPtr all_gather_single(Tensor& out, Tensor& in, const AllgatherOptions& o) override {
    return into(&Backend::all_gather_single, out, in, o);
  }
  WorkPtr all_gather_single_coalesced(
      Tensors& out, Tensors& in, const AllgatherOptions& o) override {
    return into(&Backend::all_gather_single_coalesced, out, in, o);
  }
  WorkPtr gather(TensorLists& out, Tensors& in, const GatherOptions& o) override {
    return into(&Backend::gather, out, in, o);
  }
  WorkPtr scatter(Tensors& out, TensorLists& in, const ScatterOptions& o) override {
    return into(&Backend::scatter, out, in, o);
  }
  WorkPtr reduce_scatter(Tensors& out, TensorLists& in, const ReduceScatterOptions& o) override {
    return into(&Backend::reduce_scatter, out, in, o);
  }
  WorkPtr reduce_scatter_single(Tensor& out, Tensor& in, const ReduceScatterOptions& o) override {
    return into(&Backend::reduce_scatter_single, out, in, o);
  }
  WorkPtr reduce_scatter_single_coalesced(
      Tensors& out, Tensors& in, const ReduceScatterOptions& o) override {
    return into(&Backend::reduce_scatter_single_coalesced, out, in, o);
  }
  WorkPtr alltoall(Tensors& out, Tensors& in, const AllToAllOptions& o) override {
    return into(&Backend::alltoall, out, in, o);
  }
  WorkPtr all_to_all_single(
      Tensor& out, Tensor& in, std::vector<int64_t>& out_sizes, std::vector<int64_t>& in_sizes,
      const AllToAllOptions& o) override {
    Call call{.outputs = {out}};
    Tensor host_out = take(call, out, Access::write), host_in = take(call, in, Access::read);
    return submit(call, o.asyncOp, [=](Backend& gloo) mutable {
      return gloo.all_to_all_single(host_out, host_in, out_sizes, in_sizes, o);
    });
  }

  // Like NCCL, these ignore the tag, and there is no receive from any rank.
  WorkPtr send(Tensors& tensors, int peer, int) override {
    Call call{.outputs = tensors, .peer = peer, .sending = true};
    Tensors host = take(call, tensors, Access::read);
    return submit(call, true, [=](Backend& gloo) mutable { return gloo.send(host, peer, 0); });
  }
  WorkPtr recv(Tensors& tensors, int peer, int) override {
    Call call{.outputs = tensors, .peer = peer};
    Tensors host = take(call, tensors, Access::write);
    return submit(call, true, [=](Backend& gloo) mutable { return gloo.recv(host, peer, 0); });
  }

  WorkPtr barrier(const BarrierOptions& o) override {
    Call call{.barrier = true};
    call.device = o.device_ids.empty()
                      ? getBoundDeviceId().value_or(c10::Device(kSim, current_device()))
                      : c10::Device(kSim, o.device_ids[0]);
    return submit(call, o.asyncOp, [limit = o.timeout](Backend& gloo) {
      return gloo.barrier({.timeout = limit});
    });
  }

 private:
  static constexpr int kEveryone = -1;

  // An operation, while its arguments are checked.
  struct Call {
    Tensors outputs;
    int peer = kEveryone;
    bool sending = false;
    bool barrier = false;
    std::optional<c10::Device> device;
    std::vector<Use> uses;
  };

  Backend& gloo() const { return **gloo_; }

  // Checks an argument as NCCL does, notes its use, and returns it in the form that Gloo takes.
  Tensor take(Call& call, const Tensor& tensor, Access access, bool any_layout = false) {
    TORCH_CHECK_VALUE(tensor.device().type() == kSim, "Tensors must be on a sim device");
    TORCH_CHECK_VALUE(
        any_layout || tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    if (!call.device) call.device = getBoundDeviceId().value_or(tensor.device());
    TORCH_CHECK_WITH(
        DistBackendError, tensor.device() == *call.device, "Tensor found on device ",
        tensor.device(), " but backend constrained to ", *call.device);
    call.uses.emplace_back(tensor, access);
    return alias_on_host(tensor);
  }
  Tensors take(Call& call, const Tensors& tensors, Access access, bool any_layout = false) {
    Tensors host;
    for (auto& tensor : tensors) host.push_back(take(call, tensor, access, any_layout));
    return host;
  }
  // NCCL copies a list with a tensor for each rank through a flat buffer, so any layout will do.
  TensorLists take(Call& call, const TensorLists& lists, Access access) {
    TensorLists host;
    for (auto& list : lists) host.push_back(take(call, list, access, true));
    return host;
  }

  static Tensors listed(const Tensor& tensor) { return {tensor}; }
  static Tensors listed(const Tensors& tensors) { return tensors; }
  static Tensors listed(const TensorLists& lists) { return lists.empty() ? Tensors() : lists[0]; }

  template <class Method, class Options>
  WorkPtr in_place(Method method, Tensors& tensors, Access access, const Options& o) {
    Call call{.outputs = tensors};
    Tensors host = take(call, tensors, access);
    return submit(call, o.asyncOp, [=](Backend& gloo) mutable { return (gloo.*method)(host, o); });
  }

  template <class Method, class Out, class In, class Options>
  WorkPtr into(Method method, Out& out, In& in, const Options& o) {
    Call call{.outputs = listed(out)};
    Out host_out = take(call, out, Access::write);
    In host_in = take(call, in, Access::read);
    return submit(call, o.asyncOp, [=](Backend& gloo) mutable {
      return (gloo.*method)(host_out, host_in, o);
    });
  }

  // Queues the call. A synchronous one returns no handle, and only makes the stream wait.
  WorkPtr submit(Call& call, bool async, std::function<WorkPtr(Backend&)> start) {
    TORCH_CHECK_VALUE(call.device, "Tensor list must be nonempty");
    connect(*call.device, call.peer);
    ++sequence_;
    // Collectives keep their order, and so do the messages in each direction to each peer.
    auto& lane = lanes_[{call.peer, call.sending}];
    if (!lane) lane = std::make_shared<Lane>();
    auto task = enqueue(lane, call.uses, [gloo = gloo_, start] { start(**gloo)->wait(); });
    if (batch_) batch_->push_back(task);
    auto work = c10::make_intrusive<Queued>(Tasks{task}, call.outputs, *call.device, call.barrier);
    if (async) return work;
    work->wait();
    return nullptr;
  }

  // Makes the communicator, as NCCL does on first use or when the group is given a device: blocks
  // until the peers have arrived, and refuses two of them on one device of one host.
  void connect(c10::Device device, int peer) {
    if (met_.contains(kEveryone) || met_.contains(peer)) return;
    static const std::string host = getenv("NCCL_HOSTID") ? getenv("NCCL_HOSTID") : "";
    WithoutGil released;
    auto key = [](int rank) { return c10::str("simccl/device/", rank); };
    store_->set(key(rank_), c10::str(physical_index(device.index()), " of host '", host, "'"));
    auto deadline = std::chrono::steady_clock::now() + getBackendOptions()->timeout;
    std::map<std::string, int> owners;
    for (int rank = 0; rank < size_; ++rank) {
      if (peer != kEveryone && rank != peer && rank != rank_) continue;
      // A blocking wait would lock the store's client against this process's other threads.
      while (!store_->check({key(rank)})) {
        TORCH_CHECK_WITH(
            DistBackendError, std::chrono::steady_clock::now() < deadline,
            "simccl: timed out waiting for rank ", rank, " to set up the communicator");
        std::this_thread::sleep_for(std::chrono::milliseconds(2));
      }
      auto [owner, first] = owners.emplace(store_->get_to_str(key(rank)), rank);
      TORCH_CHECK_WITH(
          DistBackendError, first, "Duplicate GPU detected : rank ", owner->second, " and rank ",
          rank, " both on sim device ", owner->first);
    }
    met_.insert(peer);
  }

  // Tasks share the outer pointer, because counting references to the inner one may need the GIL.
  std::shared_ptr<BackendPtr> gloo_;
  c10::intrusive_ptr<Store> store_;
  std::set<int> met_;
  std::map<std::pair<int, bool>, std::shared_ptr<Lane>> lanes_;
  std::optional<Tasks> batch_;
  uint64_t sequence_ = 0;
};

// DDP warns about a device that has no timer for its statistics.
struct NoTimer final : Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, kSim, NoTimer)

}  // namespace sim
