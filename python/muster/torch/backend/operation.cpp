#include "operation.h"

#include "interpreter.h"

#include <ATen/record_function.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace muster_torch {

using std::chrono::milliseconds;

// How long a group that is being destroyed waits for an operation that the program gave up.
constexpr milliseconds GRACE{1000};

static thread_local bool is_in_callback = false;

c10::Stream current_stream(c10::Device device) {
    return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

Future future_on_device(c10d::Work &work, c10::Device device) {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(),
                                                           std::vector<c10::Device>{device});
    c10::Stream side = c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
    // If the current stream is being captured, this takes the side stream into the graph.
    c10::Event fork(device.type());
    fork.record(current_stream(device));
    fork.block(side);
    c10::StreamGuard guard(side);
    try {
        work.synchronize();
        future->markCompleted(work.result());
    } catch (const c10::Error &) {
        future->setError(std::current_exception());
    }
    return future;
}

// ---- The backlog ----
// Releasing a tensor can take the GIL, so none is released under a mutex.

void Backlog::add(const c10::intrusive_ptr<Operation> &operation) {
    std::lock_guard lock(mutex_);
    operation->place_ = list_.insert(list_.end(), operation);
}

void Backlog::remove(Operation &operation) {
    List removed;
    std::lock_guard lock(mutex_);
    if (auto place = std::exchange(operation.place_, std::nullopt))
        removed.splice(removed.end(), list_, *place);
}

// They take turns, so that one that stays pending hides no others.
c10::intrusive_ptr<Operation> Backlog::next_if_dropped() {
    std::lock_guard lock(mutex_);
    if (list_.empty())
        return {};
    list_.splice(list_.end(), list_, list_.begin());
    return list_.back().use_count() == 1 ? list_.back() : c10::intrusive_ptr<Operation>();
}

void Backlog::reap() {
    for (int misses = 0; misses < 2;) {
        auto operation = next_if_dropped();
        misses += !(operation && operation->isCompleted() && operation->isSuccess());
    }
}

Backlog::List Backlog::snapshot() {
    std::lock_guard lock(mutex_);
    return list_;
}

// ---- Posting ----

static std::optional<std::vector<at::Tensor>> inputs_if_profiled(const Request &request) {
    return at::hasCallbacks() ? std::optional(request.inputs.vec()) : std::nullopt;
}

Operation::Operation(int rank, const Request &request, std::shared_ptr<Group> group,
                     std::shared_ptr<Backlog> backlog)
    : Work(rank, request.type, at::hasCallbacks() ? request.title : nullptr,
           inputs_if_profiled(request)),
      group_(std::move(group)), backlog_(std::move(backlog)), buffers_(request.device),
      outputs_(request.outputs.vec()) {
    if (!request.device.is_cpu())
        stream_ = current_stream(request.device);
}

Operation::~Operation() {
    muster_work_release(handle_);
}

muster_call Operation::call(milliseconds timeout, bool with_handle) {
    muster_call call{};
    call.size = sizeof call;
    call.work = with_handle ? &handle_ : nullptr;
    call.stream = stream_ ? stream_->native_handle() : nullptr;
    call.timeout_ms = timeout.count();
    call.source = opType_ == c10d::OpType::RECVANYSOURCE ? &source_ : nullptr;
    return call;
}

void Operation::posted(muster_status status) {
    raise_if_failed(status);
    if (handle_)
        backlog_->add(c10::intrusive_ptr<Operation>::reclaim_copy(this));
    else
        deliver(true);
}

void Operation::raise_if_failed(muster_status status) {
    if (status >= MUSTER_ERR_MISMATCH)
        group_->has_raised = true;
    check(status);
}

// ---- Ending ----

// On a device the current stream must be ordered after the operation by now. Memory that is freed
// goes back to its own stream, so any other has to be recorded.
void Operation::deliver(bool succeeded) {
    std::optional<Buffers> spent;
    {
        std::lock_guard lock(delivering_);
        if (std::exchange(is_delivered_, true))
            return;
        spent = std::move(buffers_);
        bool has_copied = succeeded && spent->copy_back();
        if (succeeded && stream_ && handle_) {
            c10::Stream stream = current_stream(stream_->device());
            if (has_copied)
                copied_.emplace(stream.device_type()).record(stream);
            if (stream != *stream_)
                spent->record_use(stream);
        }
    }
    if (recordFunctionEndCallback_)
        finish();
    if (handle_)
        backlog_->remove(*this);
}

// A kernel may outlast its operation's failure, so then the tensors stay until the group is closed.
void Operation::conclude(muster_status status) {
    if (status == MUSTER_OK || !stream_)
        deliver(status == MUSTER_OK);
}

muster_status Operation::await(milliseconds timeout) {
    bool is_timed = timeout > kNoTimeout;
    for (int64_t left = timeout.count(); !is_timed || left > 0; left -= SLICE_MS) {
        muster_status status =
            muster_work_wait(handle_, is_timed ? std::min(left, SLICE_MS) : SLICE_MS);
        if (status != MUSTER_PENDING)
            return status;
        bool was_given_up = is_given_up_.exchange(true);
        check_signals();
        is_given_up_ = was_given_up;
    }
    is_given_up_ = true;
    return MUSTER_PENDING;
}

bool Operation::wait(milliseconds timeout) {
    if (stream_ && timeout <= kNoTimeout && opType_ != c10d::OpType::BARRIER) {
        synchronize();
        return true;
    }
    muster_status status = await(timeout);
    TORCH_CHECK_WITH(DistBackendError, status != MUSTER_PENDING, "timed out after waiting ",
                     timeout.count(), " ms for ", c10d::opTypeToString(opType_), " on rank ", rank_,
                     "; the operation goes on");
    conclude(status);
    if (has_host_future_) {
        complete_future(status);
        future_->wait();
    }
    // The future's callbacks may have replaced this thread's last error.
    raise_if_failed(status == MUSTER_OK ? status : muster_work_wait(handle_, 0));
    synchronize();
    return true;
}

void Operation::synchronize() {
    if (!stream_)
        return;
    c10::Stream stream = current_stream(stream_->device());
    group_->await_forming();
    raise_if_failed(muster_work_wait_stream(handle_, stream.native_handle()));
    deliver(true);
    if (copied_)
        copied_->block(stream);
}

void Operation::blockCurrentStream() {
    stream_ ? synchronize() : Work::blockCurrentStream();
}

void Operation::wind_up() {
    bool receives = opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE;
    if (await(receives || is_given_up_ ? GRACE : kNoTimeout) == MUSTER_PENDING)
        group_->abort("it was destroyed with an operation that nobody waits for");
    isCompleted();
}

bool Operation::isCompleted() {
    muster_status status = muster_work_wait(handle_, 0);
    if (status == MUSTER_PENDING)
        return false;
    conclude(status);
    return status != MUSTER_OK || !copied_ || copied_->query();
}

std::exception_ptr Operation::exception() const {
    muster_status status = muster_work_wait(handle_, 0);
    return status == MUSTER_OK || status == MUSTER_PENDING ? nullptr : last_error(status);
}

bool Operation::isSuccess() const {
    return !exception();
}

int Operation::sourceRank() const {
    TORCH_CHECK(opType_ == c10d::OpType::RECVANYSOURCE && muster_work_wait(handle_, 0) == MUSTER_OK,
                "only a finished receive from any source has a source rank");
    return source_;
}

std::vector<at::Tensor> Operation::result() {
    return outputs_;
}

void Operation::abort() {
    group_->abort("a work was aborted");
}

// ---- Futures ----

void Operation::complete_future(muster_status status) {
    if (is_future_claimed_.exchange(true))
        return;
    try {
        conclude(status);
        raise_if_failed(status == MUSTER_OK ? status : muster_work_wait(handle_, 0));
    } catch (const std::exception &) {
        future_->setError(std::current_exception());
        return;
    }
    future_->markCompleted(outputs_);
}

void Operation::on_done(muster_status status, void *self) {
    auto operation = c10::intrusive_ptr<Operation>::reclaim(static_cast<Operation *>(self));
    bool was_in_callback = std::exchange(is_in_callback, true);
    try {
        operation->complete_future(status);
    } catch (const std::exception &error) {
        TORCH_WARN("a future's callback failed: ", error.what());
    }
    is_in_callback = was_in_callback;
}

Future Operation::getFuture() {
    WithoutGil released;
    std::call_once(future_made_, [this] {
        if (stream_) {
            future_ = future_on_device(*this, stream_->device());
            return;
        }
        future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
        has_host_future_ = true;
        // Callbacks run one at a time, so one that waited for a later one would wait for good.
        if (is_in_callback) {
            complete_future(await(kNoTimeout));
            return;
        }
        auto self = c10::intrusive_ptr<Operation>::reclaim_copy(this);
        check(muster_work_on_done(handle_, on_done, self.get()));
        self.release();
    });
    return future_;
}

} // namespace muster_torch
