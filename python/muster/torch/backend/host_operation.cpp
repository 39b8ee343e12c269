#include "host_operation.h"

#include "backlog.h"
#include "interpreter.h"
#include "recorder.h"

#include <c10/util/ScopeExit.h>

namespace muster_torch {

static Future make_host_future() {
    return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
}

void HostOperation::deliver() {
    backlog_->make_way_for(*this);
    deliver_once([this](const Buffers &buffers) {
        muster_status outcome = status(0);
        Recorder::instance().note_over(record_, outcome);
        if (buffers.stages_outputs() && outcome == MUSTER_OK)
            buffers.copy_back();
    });
    profiling_.end();
    backlog_->remove(*this);
}

bool HostOperation::poll() {
    bool is_over = status(0) != MUSTER_PENDING;
    if (is_over)
        deliver();
    return is_over;
}

void HostOperation::yield_to(const Operation & /*later*/) {
    poll();
}

// A callback that throws has no caller to throw to.
void HostOperation::complete(const Future &future) {
    try {
        auto error = exception();
        error ? future->setError(error) : future->markCompleted(outputs_);
    } catch (const std::exception &error) {
        TORCH_WARN("a future's callback failed: ", error.what());
    }
}

Future HostOperation::getFutureResult() {
    WithoutGil released;
    Future result = make_result_future();
    getFuture()->addCallback(
        [result, self = share(this)](c10::ivalue::Future & /*over*/) {
            result->markCompleted(self->work_result());
        },
        /*uses_future=*/false);
    return result;
}

// ---- Transfers ----

// Callbacks run one at a time, so one that waited for a later one would wait for good.
static thread_local bool is_in_transfers_callback = false;

void HostTransfer::start(const Request &request, Post post) {
    muster_call call{};
    source_ = request.transfers.front().peer;
    lacks_deadline_ = true;
    call.source = opType_ == c10d::OpType::RECVANYSOURCE ? &source_ : nullptr;
    stages_outputs_ = buffers_.stages_outputs();
    post_now(post, call);
    backlog_->add(share(this));
    if (profiling_.outlasts_call() || stages_outputs_)
        watch();
}

void HostTransfer::complete_future() {
    std::unique_lock lock(mutex_);
    Future future = future_ && !std::exchange(is_future_claimed_, true) ? future_ : Future();
    lock.unlock();
    if (future)
        complete(future);
}

void HostTransfer::on_done() {
    bool was_in_callback = std::exchange(is_in_transfers_callback, true);
    auto leave = c10::make_scope_exit([&] { is_in_transfers_callback = was_in_callback; });
    deliver();
    complete_future();
}

// Most waits end within their first slice, and are spared setting a deadline.
void HostTransfer::await_end(milliseconds timeout) {
    await_or_throw(
        [&](int64_t ms) {
            muster_status outcome = status(ms);
            if (outcome == MUSTER_PENDING && timeout <= kNoTimeout)
                start_deadline();
            return outcome;
        },
        timeout);
}

bool HostTransfer::wait(milliseconds timeout) {
    await_end(timeout);
    deliver();
    complete_future();
    std::unique_lock lock(mutex_);
    Future future = future_;
    lock.unlock();
    if (future)
        future->wait(); // another thread may be completing it
    throw_if_failed();
    return true;
}

int HostTransfer::sourceRank() const {
    bool is_receive = opType_ == c10d::OpType::RECV || opType_ == c10d::OpType::RECVANYSOURCE;
    TORCH_CHECK(is_receive && status(0) == MUSTER_OK, "only a finished receive has a source rank");
    return source_;
}

Future HostTransfer::getFuture() {
    WithoutGil released;
    std::unique_lock lock(mutex_);
    Future future = future_ = future_ ? future_ : make_host_future();
    lock.unlock();
    start_deadline(); // a wait for the future may go unseen
    if (is_in_transfers_callback)
        await_end(kNoTimeout);
    // If it is watched already, that may have ended before there was a future.
    if (poll())
        complete_future();
    else
        watch();
    return future;
}

// ---- Collectives ----

HostCollective::HostCollective(int rank, const Request &request, std::shared_ptr<Group> group,
                               std::shared_ptr<Backlog> backlog, std::shared_ptr<Sequence> sequence)
    : HostOperation(rank, request, std::move(group), std::move(backlog)),
      sequence_(std::move(sequence)) {
}

void HostCollective::on_done() {
    deliver();
}

// Earlier collectives may write what it copies to its staging.
void HostCollective::post_in_turn(const Post &post) {
    if (buffers_.stages_inputs())
        group_->wait([this](int64_t ms) { return group_->await_collectives(ms); });
    post_now(post, muster_call{});
}

void HostCollective::finish() {
    status(MUSTER_FOREVER);
    if (!interpreter_ends())
        deliver();
}

void HostCollective::finish_before_later_ones() {
    if (sequence_->is_own_thread())
        finish();
    else
        sequence_->add([self = share(this)] { self->finish(); });
}

void HostCollective::start_async(Post post) {
    bool is_profiled = profiling_.outlasts_call();
    bool must_wait = buffers_.stages_inputs() && group_->await_collectives(0) == MUSTER_PENDING;
    if (sequence_->is_own_thread() || (sequence_->is_open() && !must_wait)) {
        post_in_turn(post);
        backlog_->add(share(this));
        if (is_profiled)
            watch();
    } else {
        group_->check_usable();
        backlog_->add(share(this));
        sequence_->add([self = share(this), post = std::move(post), is_profiled] {
            try {
                self->post_in_turn(post);
                if (is_profiled)
                    self->watch();
            } catch (const std::exception &) {
                self->fail_late(std::current_exception());
            }
        });
    }
    if (stages_outputs_)
        finish_before_later_ones();
}

void HostCollective::start_and_wait(const Post &post) {
    if (!sequence_->is_open())
        group_->wait(
            [this](int64_t ms) { return sequence_->await_idle(ms) ? MUSTER_OK : MUSTER_PENDING; });
    post_in_turn(post);
    try {
        await([this](int64_t ms) { return status(ms); }, kNoTimeout);
    } catch (...) {
        backlog_->add(share(this));
        finish_before_later_ones();
        throw;
    }
    deliver();
    throw_if_failed();
}

void HostCollective::start(const Request &request, Post post) {
    stages_outputs_ = buffers_.stages_outputs();
    request.is_async ? start_async(std::move(post)) : start_and_wait(post);
}

bool HostCollective::wait(milliseconds timeout) {
    await_or_throw(
        [this](int64_t ms) {
            bool has_had_turn = sequence_->await([this] { return is_posted_ || has_failed(); }, ms);
            return has_had_turn ? status(ms) : MUSTER_PENDING;
        },
        timeout);
    deliver();
    std::unique_lock lock(mutex_);
    Future future = future_;
    lock.unlock();
    if (future)
        await_future(future);
    throw_if_failed();
    return true;
}

Future HostCollective::getFuture() {
    WithoutGil released;
    std::unique_lock lock(mutex_);
    if (future_)
        return future_;
    Future future = future_ = make_host_future();
    lock.unlock();
    // DDP waits for it unseen, before the pass ends. So if it is pending when its group is
    // destroyed, another thread is stuck in that wait, or the pass has failed.
    if (is_in_backward())
        is_given_up_ = true;
    auto finish_and_complete = [self = share(this), future] {
        self->finish();
        if (!interpreter_ends())
            self->complete(future);
    };
    if (sequence_->is_own_thread())
        sequence_->await([this] { return is_posted_ || has_failed(); }, 0);
    if (sequence_->is_own_thread() || status(0) != MUSTER_PENDING)
        finish_and_complete();
    else
        sequence_->add(finish_and_complete);
    return future;
}

Future HostCollective::take_turn() {
    if (sequence_->is_own_thread())
        return {};
    auto turn = c10::make_intrusive<c10::ivalue::Future>(c10::NoneType::get());
    sequence_->add([turn] {
        if (!interpreter_ends())
            turn->markCompleted();
    });
    return turn;
}

// It may be complete long before its step ends, as the step goes on to run its callbacks.
void HostCollective::await_future(const Future &future) {
    group_->wait([&](int64_t ms) {
        bool is_over = sequence_->await([&] { return future->completed(); }, ms);
        return is_over ? MUSTER_OK : MUSTER_PENDING;
    });
}

} // namespace muster_torch
