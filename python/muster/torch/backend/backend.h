// The c10d backend. It has one muster group for CPU tensors, and opens those for CUDA tensors when
// it learns of their device.
#pragma once

#include "backlog.h"
#include "bundle.h"
#include "like_gloo.h"
#include "sequence.h"
#include "timeouts.h"

#include <c10/util/FunctionRef.h>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <map>
#include <set>

namespace muster_torch {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;

// Takes an operation's addresses from its buffers, and gives the call that uses them.
using Prepare = c10::function_ref<Post(Buffers &)>;
using PrepareReduction = c10::function_ref<Post(Buffers &, const c10d::ReduceOp &)>;

template <typename Item> Item &only(std::vector<Item> &list) {
    TORCH_CHECK_VALUE(list.size() == 1, "muster takes one tensor, or list, from each rank, not ",
                      list.size());
    return list.front();
}

using Store = c10::intrusive_ptr<c10d::Store>;

// Where and as which rank a backend is to meet the others.
struct Meeting {
    Venue venue;
    Store store;
    int rank;
    int size;
};

// These four are in module.cpp, and call _groups.py and _reconfigure.py. `options` may be null.
c10::intrusive_ptr<Settings> ask_for_child_settings(const c10::intrusive_ptr<Settings> &parent,
                                                    const c10::intrusive_ptr<Options> &options);
c10::intrusive_ptr<c10d::Backend> ask_for_backend(const Store &store, int rank, int size,
                                                  const c10::intrusive_ptr<Settings> &settings);
std::string ask_for_handle(const Store &store);
Meeting ask_for_meeting(const std::string &own_handle, const std::vector<std::string> &handles,
                        int64_t uuid, milliseconds timeout);

// Zeros in memory from muster_alloc.
at::Tensor allocate_shared(c10::IntArrayRef sizes, at::ScalarType dtype);

class Backend : public LikeGloo {
  public:
    // A venue without a name leaves the backend without peers until it is reconfigured.
    static c10::intrusive_ptr<Backend> create(const Venue &venue, const Store &store, int rank,
                                              int size, const Settings &settings);

    Backend(Venue venue, Store store, int rank, int size, const Settings &settings);
    ~Backend() override;

    // ---- backend.cpp ----

    void flush();
    // For every backend: as DeviceOperation::await_launch, with one limit for all. Without the GIL.
    static bool await_launches(milliseconds limit);
    muster_status shrink_host_group(int min_size, muster_group **survivors);
    void register_memory(uintptr_t address, size_t bytes);
    void deregister_memory(uintptr_t address);
    c10::intrusive_ptr<Settings> settings() const;
    // Its rank in this group, or -1.
    int straggler();
    uint64_t id() const {
        return id_;
    }

    const std::string getBackendName() const override;
    c10::intrusive_ptr<Options> getBackendOptions() OVERRIDE_SINCE_2_9;
    void setTimeout(std::chrono::milliseconds timeout) OVERRIDE_SINCE_2_9;
    // Overrides a method that PyTorch 2.11 does not have yet.
    void addEphemeralTimeout(const std::chrono::milliseconds &timeout);
    void setSequenceNumberForGroup() override;
    uint64_t getSequenceNumberForGroup() override;
    c10d::ErrorType getError() override;
    void waitForPendingWorks() override;
    void enableCollectivesTiming() override;
    void
    registerOnCompletionHook(std::function<void(std::shared_ptr<c10d::WorkInfo>)> &&hook) override;
    std::shared_ptr<c10::Allocator> getMemAllocator() override;
    bool supportsTensorAlloc(c10::DeviceIndex device) override;
    at::Tensor allocateTensor(long size, at::TensorOptions options) override;

    // ---- routes.cpp ----

    void eagerConnectSingleDevice(at::Device device) override;
    std::optional<c10::Device> device();
    // For a group that is not the whole job. Before its first operation.
    void set_job_ranks(const std::vector<int> &job_ranks);
    // Fixed from the first call on, which also tells the muster groups.
    const std::shared_ptr<const Identity> &identity();

    // ---- children.cpp ----

    bool supportsSplitting() const override;
    c10::intrusive_ptr<c10d::Backend>
    split(const Store &store, const std::vector<int> &ranks,
          const c10::intrusive_ptr<Options> &options) OVERRIDE_SINCE_2_9;
    c10::intrusive_ptr<c10d::Backend> merge(const Store &store,
                                            const c10::intrusive_ptr<Options> &options,
                                            const int &rank, const int &size) OVERRIDE_SINCE_2_9;
    bool supportsShrinking() const OVERRIDE_SINCE_2_10;
    c10::intrusive_ptr<c10d::Backend>
    shrink(const std::vector<int64_t> &excluded, int flags,
           const c10::intrusive_ptr<Options> &options) OVERRIDE_SINCE_2_10;
    // So that aborting the parent's tree also breaks this backend's groups.
    void descend_from(Backend &parent);
    void abort_tree(const std::string &reason);
    uint64_t split_count() const {
        return splits_;
    }

    // ---- reconfigure.cpp ----

    std::string reconfigure_handle();
    // A rank is the position of its handle. No operation may be posted meanwhile.
    void reconfigure_with(int64_t uuid, const std::vector<std::string> &handles,
                          std::optional<milliseconds> timeout);
#ifdef C10D_BACKEND_HAS_RECONFIGURE
    bool supportsReconfigure() const override;
    c10d::ReconfigureHandle get_reconfigure_handle() const override;
    Work reconfigure(const c10d::ReconfigureOptions &options) override;
#endif

    // ---- ending.cpp ----

    void abort() override;
    void shutdown() override;
    // These three are for every backend of the process; the first two as in _ending.py.
    static void abort_all(const std::string &reason);
    static void close_all(const std::string &reason, bool is_certain);
    static void note_all_raised();

    // ---- gpu_memory.cpp ----

    // These two override methods that PyTorch 2.11 does not have yet.
    void suspend();
    void resume();
    // These four are for every backend of the process, and are called without the GIL.
    static void suspend_all();
    static void resume_all();
    // Lets go of the tensors of device operations that are over.
    static void release_all_finished();
    static void reclaim_all();

    // ---- transfers.cpp ----

    Work send(Tensors &tensors, int peer, int tag) override;
    Work recv(Tensors &tensors, int peer, int tag) override;
    Work recvAnysource(Tensors &tensors, int tag) override;
    bool supportsCoalescing() const override;
    void startCoalescing() override;
    Work endCoalescing() override;

    // ---- collectives.cpp ----

    Work barrier(const c10d::BarrierOptions &options) override;
    void monitoredBarrier(const c10d::BarrierOptions &options, bool waits_for_all) override;
    Work broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) override;
    Work allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) override;
    Work allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options) override;
    Work allreduce_coalesced(Tensors &tensors,
                             const c10d::AllreduceCoalescedOptions &options) override;
    Work reduce(Tensors &tensors, const c10d::ReduceOptions &options) override;
    Work allgather(TensorLists &outputs, Tensors &inputs,
                   const c10d::AllgatherOptions &options) override;
    Work _allgather_base(at::Tensor &output, at::Tensor &input,
                         const c10d::AllgatherOptions &options) override;
    Work allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                             const c10d::AllgatherOptions &options) override;
    Work allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                         const c10d::AllgatherOptions &options) override;
    Work gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &options) override;
    // Overrides a method that PyTorch 2.11 does not have yet.
    Work gather_single(at::Tensor &output, at::Tensor &input, const c10d::GatherOptions &options);
    Work scatter(Tensors &outputs, TensorLists &inputs,
                 const c10d::ScatterOptions &options) override;
    Work reduce_scatter(Tensors &outputs, TensorLists &inputs,
                        const c10d::ReduceScatterOptions &options) override;
    Work _reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                              const c10d::ReduceScatterOptions &options) override;
    Work reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                         const c10d::ReduceScatterOptions &options) override;
    Work alltoall_base(at::Tensor &output, at::Tensor &input, std::vector<int64_t> &output_splits,
                       std::vector<int64_t> &input_splits,
                       const c10d::AllToAllOptions &options) override;
    Work alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) override;

  private:
    // A pair's group goes by the peer's rank, and the two groups of all ranks by these.
    enum : int { HOST = -2, ALL_RANKS = -1 };

    // A group that holds this rank and a peer, and the peer's rank in it.
    struct Route {
        int key;
        std::shared_ptr<Group> group;
        int peer;
    };

    struct Batch {
        std::shared_ptr<Group> group;
        Tensors tensors;
        std::vector<muster_transfer> transfers; // their data is found when they are posted
        std::vector<Transfer> as_requested;
    };

    // What a thread has gathered since it began to coalesce. Other threads' calls are no part.
    struct Coalescing {
        c10::intrusive_ptr<Bundle> bundle;
        std::map<int, Batch> batches;
    };

    using Backends = std::vector<c10::intrusive_ptr<Backend>>;
    using Transition = muster_status (*)(muster_group *, const muster_call *);

    static Backends all_in_use();
    static void change_state(const Backends &backends, Transition transition);
    void release_finished();

    static Backends newest_first();
    std::shared_ptr<Group> open(const Venue &venue, int rank, int size,
                                std::optional<c10::Device> device,
                                std::optional<milliseconds> timeout = {});
    std::string pair_name(int peer) const;
    void check_not_destroyed() const;
    void check_may_use(c10::Device device) const;
    std::shared_ptr<Group> open_once(int key, c10::Device device);
    std::shared_ptr<Group> group_on(c10::Device device);
    int choose_key_for(int peer, std::unique_lock<std::mutex> &lock);
    int key_for(int peer, bool is_in_batch, std::unique_lock<std::mutex> &lock);
    Route route_to(int peer, c10::Device device, bool is_in_batch);
    std::vector<std::shared_ptr<Group>> groups();
    std::shared_ptr<Group> host();
    std::shared_ptr<Group> group_for_memory();
    std::vector<int> job_ranks_of(const std::vector<int> &ranks) const;
    void describe_group(int key, Group &group) const;
    void describe_groups();

    c10::intrusive_ptr<Backend> make_child(const std::vector<int> &ranks,
                                           const c10::intrusive_ptr<Options> &options,
                                           bool is_whole_job);
    c10::intrusive_ptr<c10d::Backend>
    once_for(const Store &store, c10::function_ref<c10::intrusive_ptr<c10d::Backend>()> make);

    void check_has_peers() const;
    void leave_peers();
    void join_peers(const Meeting &meeting, milliseconds timeout);

    void start_deadlines();
    void abort_with(const char *reason);
    bool await_idle(int64_t wait_ms);
    bool has_wanted_work();
    std::string reason_to_give_up(const std::string &failure);
    void wind_up();
    std::exception_ptr close_groups();
    std::exception_ptr end();
    static Backends &postponed();
    bool postpone_unless_idle(std::chrono::steady_clock::time_point deadline);
    static void close_postponed(int status, void *unused);

    // Null unless this thread is coalescing.
    Coalescing *coalescing() const;
    static std::map<uint64_t, Coalescing> &coalescings();
    Post receiving(Buffers &buffers, const at::Tensor &tensor, int peer, int tag) const;
    Work transfer(bool sends, Tensors &tensors, int peer, int tag);
    void post_batch(Batch &batch);
    void note_barrier_on_host();
    Work run(const Request &request, Prepare prepare);
    Work run_reduction(const Request &request, const c10d::ReduceOp &op, PrepareReduction prepare);
    Work run_on(const std::shared_ptr<Group> &group, Request request, Prepare prepare);
    c10::intrusive_ptr<Operation> make_operation(const std::shared_ptr<Group> &group,
                                                 const Request &request);

    const uint64_t id_; // unique in the process
    // A reconfigure changes these, and the base's are constant in older releases of PyTorch.
    int rank_;
    int size_;
    const Settings settings_;
    const pid_t owner_;
    const pthread_t maker_ = pthread_self();
    Timeouts timeouts_;
    std::atomic<uint64_t> collectives_ = 0;
    std::atomic<uint64_t> transfers_ = 0;
    std::atomic<uint64_t> splits_ = 0;
    std::atomic<bool> is_whole_job_ = true;
    std::atomic<bool> has_peers_;
    std::shared_ptr<const Identity> identity_; // fixed while the flag is set
    std::atomic<bool> has_identity_ = false;
    std::atomic<bool> is_eager_ = false;
    std::set<int64_t> used_uuids_;
    const std::shared_ptr<Backlog> backlog_ = std::make_shared<Backlog>();
    const std::shared_ptr<Sequence> sequence_ = std::make_shared<Sequence>();

    std::mutex mutex_; // for the rest
    Venue venue_;
    std::shared_ptr<Group> host_; // only a reconfigure changes it, so posting takes no lock
    bool is_shut_down_ = false;
    bool has_met_without_device_ = false;
    Store store_; // null once it is shut down
    std::vector<int> job_ranks_;
    std::optional<c10::Device> device_;
    std::map<int, std::shared_ptr<Group>> device_groups_;
    std::map<int, int> keys_by_peer_;
    std::map<std::vector<int>, int> child_counts_;
    std::string reconfigure_handle_;
    c10::weak_intrusive_ptr<c10d::Store> last_child_store_{c10::intrusive_ptr<c10d::Store>()};
    c10::weak_intrusive_ptr<c10d::Backend> last_child_{c10::intrusive_ptr<c10d::Backend>()};
};

} // namespace muster_torch
