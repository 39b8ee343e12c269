#include "operation.h"

#include "backlog.h"
#include "interpreter.h"
#include "recorder.h"

#include <ATen/record_function.h>

namespace muster_torch {

static std::optional<std::vector<at::Tensor>> inputs_if_profiled(const Request &request) {
    return at::hasCallbacks() ? std::optional(request.inputs.vec()) : std::nullopt;
}

static std::string title_of(const Request &request) {
    return c10::str(request.backend, ":", request.kind.event);
}

Operation::Operation(int rank, const Request &request, std::shared_ptr<Group> group,
                     std::shared_ptr<Backlog> backlog)
    : Work(rank, request.kind.type, at::hasCallbacks() ? title_of(request).c_str() : nullptr,
           inputs_if_profiled(request)),
      group_(std::move(group)), backlog_(std::move(backlog)), buffers_(request.device),
      outputs_(request.is_async ? request.outputs.vec() : std::vector<at::Tensor>()),
      profiling_(std::exchange(recordFunctionEndCallback_, nullptr)),
      is_transfer_(request.is_transfer()), is_on_device_(!request.device.is_cpu()),
      is_async_(request.is_async), timeout_(request.timeout) {
}

// ---- Posting ----

void Operation::post_now(const Post &post, muster_call call) {
    muster_work *handle = nullptr;
    call.size = sizeof call;
    call.work = &handle;
    call.timeout_ms = lacks_deadline_ ? MUSTER_NO_DEADLINE : timeout_.count();
    buffers_.copy_in();
    group_->check(group_->use([&](muster_group *group) { return post(group, &call); }));
    handle_.reset(handle, muster_work_release);
    if (!is_transfer_)
        group_->note_collective(handle_);
    // A blocking call on the host tells the recorder when it is over, which costs less.
    if (is_async_ || is_on_device_)
        Recorder::instance().note_posted(record_, handle_);
    is_posted_ = true;
}

void Operation::start_deadline() {
    if (lacks_deadline_.exchange(false))
        group_->check(muster_work_set_timeout(handle_.get(), timeout_.count()));
}

// The program has gone on as if all were well, and may never ask. So the group breaks.
void Operation::fail_late(std::exception_ptr error) {
    late_error_ = std::move(error);
    has_late_error_ = true;
    muster_alarm_note_loss(group_->alarm());
    if (group_->health() != MUSTER_OK)
        return;
    try {
        std::rethrow_exception(late_error_);
    } catch (const c10::Error &cause) {
        group_->break_for(cause.what_without_backtrace());
    } catch (const std::exception &cause) {
        group_->break_for(cause.what());
    }
}

// ---- Waiting ----

muster_status Operation::status(int64_t wait_ms) const {
    if (has_late_error_)
        return MUSTER_ERR_ABORTED;
    return is_posted_ ? muster_work_wait(handle_.get(), wait_ms) : MUSTER_PENDING;
}

c10::IValue Operation::work_result() const {
    using c10d::WorkResult;
    muster_status outcome = status(0);
    WorkResult failure =
        outcome == MUSTER_ERR_TIMEOUT ? WorkResult::TIMEOUT : WorkResult::COMM_ERROR;
    return static_cast<int64_t>(outcome == MUSTER_OK ? WorkResult::SUCCESS : failure);
}

muster_status Operation::await(Slice slice, milliseconds timeout) {
    try {
        muster_status outcome = group_->wait(slice, timeout);
        if (outcome == MUSTER_PENDING)
            is_given_up_ = true;
        return outcome;
    } catch (...) {
        is_given_up_ = true;
        throw;
    }
}

void Operation::await_or_throw(Slice slice, milliseconds timeout) {
    TORCH_CHECK_WITH(DistBackendError, await(slice, timeout) != MUSTER_PENDING,
                     "timed out after waiting ", timeout.count(), " ms for ",
                     c10d::opTypeToString(opType_), " on rank ", rank_, "; the operation goes on");
}

void Operation::throw_if_failed() const {
    throw_if_failed_late();
    if (auto error = exception())
        std::rethrow_exception(error);
}

void Operation::throw_if_failed_late() const {
    if (!has_late_error_)
        return;
    muster_alarm_note_raised(group_->alarm(), is_in_backward());
    std::rethrow_exception(late_error_);
}

// ---- Ending ----

// Releasing a tensor can take the GIL, so none is released under the mutex.
void Operation::deliver_once(c10::function_ref<void(const Buffers &)> act) {
    if (is_delivered_)
        return;
    std::optional<Buffers> spent;
    std::lock_guard lock(delivering_);
    if (is_delivered_)
        return;
    try {
        act(buffers_);
        spent = std::move(buffers_);
    } catch (const std::exception &) {
        fail_late(std::current_exception());
    }
    is_delivered_ = true;
}

void Operation::watch() {
    auto run = [](muster_status /*status*/, void *self) {
        if (interpreter_ends())
            return;
        auto operation = c10::intrusive_ptr<Operation>::reclaim(static_cast<Operation *>(self));
        try {
            operation->on_done();
        } catch (const std::exception &error) {
            TORCH_WARN("a future's callback failed: ", error.what());
        }
    };
    if (is_watched_.exchange(true))
        return;
    auto self = share(this);
    group_->check(muster_work_on_done(handle_.get(), run, self.get()));
    self.release();
}

bool Operation::is_unwanted() const {
    return is_given_up_ || opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE;
}

bool Operation::is_pending() const {
    return status(0) == MUSTER_PENDING;
}

bool Operation::has_failed() const {
    return status(0) > MUSTER_PENDING;
}

// A program that polls goes on to read the outputs, so the first word of a failure is a throw.
bool Operation::isCompleted() {
    WithoutGil released;
    if (!poll())
        return false;
    if (opType_ != c10d::OpType::SEND && !muster_alarm_is_known(group_->alarm()))
        throw_if_failed();
    return true;
}

std::exception_ptr Operation::exception() const {
    if (has_late_error_)
        return late_error_;
    muster_status outcome = status(0);
    return outcome > MUSTER_PENDING ? group_->last_error(outcome) : nullptr;
}

bool Operation::isSuccess() const {
    bool failed = has_failed();
    if (failed)
        muster_alarm_note_raised(group_->alarm(), false);
    return !failed;
}

std::vector<at::Tensor> Operation::result() {
    return outputs_;
}

void Operation::abort() {
    group_->abort("a work was aborted");
}

uint64_t Operation::getSequencenumber() const {
    return number_in_group_;
}

float Operation::getDuration() const {
    refuse_timing("_get_duration");
}

} // namespace muster_torch
