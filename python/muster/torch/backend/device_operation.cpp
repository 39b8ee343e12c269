#include "device_operation.h"

#include "backlog.h"
#include "driver.h"
#include "interpreter.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace muster_torch {

// Well below the number of calls that a lane keeps on streams at once.
constexpr size_t MOST_TRANSFERS_AWAITED = 64;

c10::Stream current_stream(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Programs seldom use the pool of high priority, so this is unlikely to be a stream of theirs.
static c10::Stream side_stream(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type())
        .getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

Future future_on_device(c10d::Work &work, c10::Device device) {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector<c10::Device>{device});
    c10::Stream side = side_stream(device);
    // If the current stream is being captured, this takes the side stream into the graph.
    c10::Event fork(device.type());
    fork.record(current_stream(device));
    fork.block(side);
    c10::StreamGuard guard(side);
    try {
        work.synchronize();
        // A future orders streams only on the devices of its storages, and there may be no output.
        std::vector<at::Tensor> outputs = work.result();
        at::Tensor anchor = at::empty({0}, at::TensorOptions(device));
        std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages{
            anchor.storage().getWeakStorageImpl()};
        for (const at::Tensor &output : outputs) {
            if (output.has_storage())
                storages.push_back(output.storage().getWeakStorageImpl());
        }
        future->markCompleted(outputs, std::move(storages));
    } catch (const c10::Error &) {
        future->setError(std::current_exception());
    }
    return future;
}

DeviceOperation::DeviceOperation(int rank, const Request &request, std::shared_ptr<Group> group,
                                 std::shared_ptr<Backlog> backlog,
                                 std::shared_ptr<const Identity> identity, bool is_alone)
    : Operation(rank, request, std::move(group), std::move(backlog)),
      identity_(std::move(identity)), stream_(current_stream(request.device)), is_alone_(is_alone),
      has_blocking_wait_(request.has_blocking_wait) {
}

// ---- Posting ----

// muster orders the kernels of a group's collectives, but knows nothing of the copies around them.
void DeviceOperation::follow_conflicting(const Request &request) {
    bool stages_inputs = buffers_.stages_inputs();
    if (is_transfer())
        return;
    number_ = backlog_->trail().precede(*group_, stream_, stages_inputs);
    if (backlog_->size() == 0)
        return;
    for (const auto &pending :
         stages_inputs || backlog_->has_staged() ? backlog_->all() : Backlog::Operations()) {
        if (!pending->is_on_device() || pending->is_transfer())
            continue;
        auto &earlier = static_cast<DeviceOperation &>(*pending);
        if ((stages_inputs || earlier.stages_outputs_) &&
            (may_overlap(earlier.outputs_, request.inputs) ||
             may_overlap(earlier.outputs_, request.outputs)) &&
            !earlier.poll())
            earlier.synchronize();
    }
}

// Over NCCL the call returns once the kernel is on a stream, so that a synchronize of the device
// covers it. On a shared GPU that would mean waiting for the peers' calls: see await_launch.
void DeviceOperation::start_async(const Request &request) {
    backlog_->add(share(this));
    if (is_captured())
        return;
    // A transfer must not wait for room in its lane, which may take a later call of this rank's.
    if (group_->uses_nccl() && (!is_transfer() || backlog_->size() <= MOST_TRANSFERS_AWAITED))
        await_queued();
    if (!stages_outputs_)
        return;
    // Work that is queued behind a lone receive can hold up a send that the peer needs first.
    bool may_queue_copies = request.kind.type != c10d::OpType::RECV &&
                            muster_work_wait_queued(handle_.get(), 0) == MUSTER_OK;
    may_queue_copies ? deliver_aside() : watch();
}

void DeviceOperation::start(const Request &request, Post post) {
    muster_call call{};
    call.stream = handle_of(stream_);
    call.flags = !request.is_async || is_alone_ ? MUSTER_IN_STREAM : 0;
    stages_outputs_ = buffers_.stages_outputs();
    follow_conflicting(request);
    post_now(post, call);
    if (request.is_async) {
        start_async(request);
    } else {
        try {
            wait(kNoTimeout);
        } catch (...) {
            backlog_->add(share(this));
            throw;
        }
    }
    profiling_.end(); // as for any launch; the kernel has an event of its own
}

bool DeviceOperation::is_captured() const {
    return muster_work_is_captured(handle_.get());
}

// ---- Delivering ----
// A kernel may outlast its operation's failure, so then the tensors stay until the group is closed.

void DeviceOperation::await_queued() {
    group_->check(await([this](int64_t ms) { return muster_work_wait_queued(handle_.get(), ms); },
                        kNoTimeout));
}

// The stream must be ordered after the kernel by now. Memory that is freed goes back to its own
// stream, so any other has to be recorded.
void DeviceOperation::deliver_on(c10::Stream stream) {
    deliver_once([&](const Buffers &buffers) {
        if (stages_outputs_) {
            c10::StreamGuard guard(stream);
            buffers.copy_back();
            copies_ = std::make_shared<Copies>(stream);
        }
        if (stream != stream_)
            buffers.record_use(stream);
    });
}

void DeviceOperation::order_after(c10::Stream stream) {
    await_queued();
    group_->check(muster_work_wait_stream(handle_.get(), handle_of(stream)));
    deliver_on(stream);
    if (copies_)
        copies_->done.block(stream);
}

// For outputs that are to arrive though nobody waits.
void DeviceOperation::deliver_aside() {
    if (!is_delivered_)
        order_after(side_stream(stream_.device()));
}

void DeviceOperation::on_done() {
    if (stages_outputs_ && !has_failed())
        deliver_aside();
    complete_result();
}

// A captured operation is done once it is in the graph, but only a wait orders the graph's later
// work after it.
bool DeviceOperation::poll() {
    muster_status outcome = status(0);
    if (outcome != MUSTER_OK)
        return outcome != MUSTER_PENDING;
    if (is_captured() && !is_delivered_)
        return false;
    stages_outputs_ ? deliver_aside() : deliver_on(stream_);
    if (copies_ && !is_captured() && !has_happened(copies_->done))
        return false;
    backlog_->remove(*this);
    return true;
}

void DeviceOperation::await_outputs() {
    if (poll() || is_captured() || status(0) != MUSTER_OK || !copies_)
        return;
    copies_->done.synchronize();
    poll();
}

// A capture cannot depend on work outside it, nor the reverse.
void DeviceOperation::yield_to(const Operation &later) {
    if (poll() || is_transfer() || later.is_transfer() || !later.is_on_device())
        return;
    if (is_captured() == static_cast<const DeviceOperation &>(later).is_captured())
        synchronize();
}

// ---- Waiting ----

// A transfer, or another thread's collective, may be meant to stay pending for long. A failure is
// left to the alarm, as it is over NCCL.
bool DeviceOperation::await_launch(std::chrono::steady_clock::time_point deadline) {
    if (is_transfer() || poster_ != std::this_thread::get_id() || is_delivered_ ||
        !group_->shares_gpu() || is_captured())
        return true;
    auto left = std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now());
    auto queued = [this](int64_t ms) { return muster_work_wait_queued(handle_.get(), ms); };
    muster_status status =
        has_missed_deadline_ || left.count() <= 0 ? queued(0) : group_->wait(queued, left);
    if (status == MUSTER_OK && stages_outputs_)
        deliver_aside();
    has_missed_deadline_ = status == MUSTER_PENDING;
    return !has_missed_deadline_;
}

// Once the stream that it was posted on follows it, the trail can take its place in the backlog.
void DeviceOperation::synchronize() {
    WithoutGil released;
    c10::Stream stream = current_stream(stream_.device());
    backlog_->make_way_for(*this);
    order_after(stream);
    throw_if_failed_late();
    if (stream != stream_)
        return;
    if (!is_transfer())
        backlog_->trail().note(number_, stream, handle_, copies_);
    if (backlog_->size() > 0)
        backlog_->remove(*this);
}

void DeviceOperation::blockCurrentStream() {
    synchronize();
}

bool DeviceOperation::wait(milliseconds timeout) {
    if (identity_ && at::hasCallbacks())
        record_wait(*identity_, getSequencenumber(), is_transfer());
    if (timeout > kNoTimeout || has_blocking_wait_ || opType_ == c10d::OpType::BARRIER) {
        await_or_throw([this](int64_t ms) { return status(ms); }, timeout);
        throw_if_failed();
    }
    synchronize();
    return true;
}

Future DeviceOperation::getFuture() {
    WithoutGil released;
    std::call_once(future_made_, [this] { future_ = future_on_device(*this, stream_.device()); });
    return future_;
}

void DeviceOperation::complete_result() {
    std::unique_lock lock(mutex_);
    Future result = result_ && !std::exchange(is_result_claimed_, true) ? result_ : Future();
    lock.unlock();
    if (result)
        result->markCompleted(work_result());
}

Future DeviceOperation::getFutureResult() {
    WithoutGil released;
    std::unique_lock lock(mutex_);
    Future result = result_ = result_ ? result_ : make_result_future();
    lock.unlock();
    // If it is watched already, that may have ended before there was a future.
    is_pending() ? watch() : complete_result();
    return result;
}

} // namespace muster_torch
