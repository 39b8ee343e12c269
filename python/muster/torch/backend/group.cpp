#include "group.h"

#include "interpreter.h"
#include "sequence.h"
#include "stalemate.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

#include <future>

namespace muster_torch {

// PyTorch has reached the store before, so one that does not answer in this time is gone.
constexpr int64_t STORE_PATIENCE_MS = 30000;
constexpr size_t LONGEST_DESCRIPTION = 127;

// What broke a group. A future may keep it for good, so the program counts as given the failure
// only when its text is read, which is how PyTorch makes a Python exception of it.
class Failure : public c10::DistBackendError {
  public:
    Failure(const char *message, std::shared_ptr<muster_alarm> alarm)
        : DistBackendError(message), alarm_(std::move(alarm)) {
    }

    const char *what() const noexcept override {
        muster_alarm_note_raised(alarm_.get(), is_in_backward());
        return DistBackendError::what();
    }

    const char *what_without_backtrace() const noexcept override {
        muster_alarm_note_raised(alarm_.get(), is_in_backward());
        return DistBackendError::what_without_backtrace();
    }

  private:
    std::shared_ptr<muster_alarm> alarm_;
};

std::exception_ptr Group::last_error(muster_status status) const {
    if (status == MUSTER_ERR_INVALID)
        return std::make_exception_ptr(c10::ValueError(muster_last_error()));
    if (status == MUSTER_ERR_UNSUPPORTED)
        return std::make_exception_ptr(c10::NotImplementedError(muster_last_error()));
    if (!alarm_)
        return std::make_exception_ptr(c10::DistBackendError(muster_last_error()));
    auto failure = std::make_exception_ptr(Failure(muster_last_error(), alarm_));
    dump_after_failure();
    return failure;
}

static std::atomic<uint64_t> stops = 0;

void stop_connecting() {
    stops++;
}

// Connecting cannot be cut into slices, so a thread does it that may be left behind.
static std::shared_ptr<muster_store> connect(const std::string &address, int64_t timeout_ms) {
    std::packaged_task task([=] {
        muster_store *store = nullptr;
        if (muster_store_connect(address.c_str(), timeout_ms, &store) != MUSTER_OK)
            throw c10::DistBackendError(muster_last_error());
        return std::shared_ptr<muster_store>(store, muster_store_close);
    });
    auto connected = task.get_future();
    std::thread(std::move(task)).detach();
    uint64_t stops_before = stops;
    while (connected.wait_for(milliseconds(SLICE_MS)) != std::future_status::ready) {
        check_signals();
        TORCH_CHECK_WITH(DistBackendError, stops == stops_before,
                         "the job failed while this rank connected to the store at ", address);
    }
    return connected.get();
}

Group::Group(const Venue &venue, muster_options options, pthread_t maker)
    : name_(venue.name), rank_(options.rank), job_rank_(options.rank) {
    WithoutGil released;
    std::shared_ptr<muster_store> store;
    options.size = sizeof options;
    options.name = name_.c_str();
    // Given a TCP address, rank 0 would try to host the store.
    if (options.world_size > 1 && venue.address.starts_with("tcp:"))
        store = connect(venue.address, std::min(options.timeout_ms, STORE_PATIENCE_MS));
    else if (options.world_size > 1 && !venue.address.empty())
        options.rendezvous = venue.address.c_str();
    options.store = store.get();
    check(muster_group_open(&options, &group_));
    muster_alarm *alarm = muster_alarm_set(group_, MUSTER_ALARM_TORCH, maker);
    if (!alarm) {
        break_for("it is out of memory");
        close();
        throw std::bad_alloc();
    }
    alarm_.reset(alarm, muster_alarm_drop);
}

Group::~Group() {
    close();
}

void Group::refuse_use() {
    throw c10::DistBackendError("the process group has been destroyed");
}

void Group::check_usable() {
    muster_status status = use([](muster_group *group) { return muster_group_ready(group, 0); });
    check(status == MUSTER_PENDING ? MUSTER_OK : status);
}

// ---- Waiting ----

muster_status Group::wait(Slice slice, milliseconds timeout) {
    bool is_timed = timeout.count() > 0;
    // A callback is part of the pending work, which destroying the group waits for.
    int waiters = !Sequence::is_in_any_callback();
    waiters_ += waiters;
    auto leave = c10::make_scope_exit([&] { waiters_ -= waiters; });
    for (int64_t left = timeout.count(); !is_timed || left > 0; left -= SLICE_MS) {
        muster_status status = slice(is_timed ? std::min(left, SLICE_MS) : SLICE_MS);
        if (status != MUSTER_PENDING)
            return status;
        check_signals();
    }
    return MUSTER_PENDING;
}

void Group::await_forming() {
    if (has_formed_)
        return;
    wait([this](int64_t ms) {
        std::shared_lock lock(closing_);
        return group_ ? muster_group_ready(group_, ms) : MUSTER_OK;
    });
    has_formed_ = true;
}

muster_status Group::flush() {
    try {
        return wait([this](int64_t ms) { return flush_for(ms); });
    } catch (...) {
        abort("it was interrupted");
        throw;
    }
}

// ---- Asking ----

muster_status Group::flush_for(int64_t wait_ms) {
    std::shared_lock lock(closing_);
    return group_ ? muster_group_flush_for(group_, wait_ms) : MUSTER_OK;
}

muster_status Group::health() {
    std::shared_lock lock(closing_);
    muster_status status = group_ ? muster_group_ready(group_, 0) : MUSTER_OK;
    return status == MUSTER_PENDING ? MUSTER_OK : status;
}

muster_status Group::await_collectives(int64_t wait_ms) {
    std::unique_lock lock(mutex_);
    Handle last = last_collective_;
    lock.unlock();
    return last ? muster_work_wait(last.get(), wait_ms) : MUSTER_OK;
}

bool Group::is_behind() {
    return await_collectives(0) == MUSTER_OK && is_awaited_in_collective(name_, job_rank_);
}

Group::Transport Group::transport() {
    if (transport_ == Transport::NONE) {
        std::shared_lock lock(closing_);
        std::string_view name = muster_group_device_transport(group_);
        if (name != "none")
            transport_ = name == "nccl" ? Transport::NCCL : Transport::IPC;
    }
    return transport_;
}

void Group::describe(std::string description, const std::vector<int> &job_ranks) {
    if (description.size() > LONGEST_DESCRIPTION) {
        size_t length = LONGEST_DESCRIPTION;
        while (length > 0 && (description[length] & 0xc0) == 0x80) // within a UTF-8 character
            length--;
        description.resize(length);
    }
    job_rank_ = job_ranks[rank_];
    check(use([&](muster_group *group) {
        return muster_group_describe(group, description.empty() ? nullptr : description.c_str(),
                                     job_ranks.data());
    }));
}

void Group::before_post(bool on_device) {
    bool for_opener = on_device && is_in_backward();
    muster_alarm_news news;
    if (on_device && muster_alarms_take(&news, true, for_opener))
        throw c10::DistBackendError(news.message);
    muster_alarm_note_post(alarm(), on_device, for_opener);
}

void Group::note_collective(const Handle &handle) {
    std::lock_guard lock(mutex_);
    last_collective_ = handle;
}

// ---- Failing and ending ----

void Group::abort(const char *reason) {
    muster_alarm_note_raised(alarm(), false);
    break_for(reason);
}

void Group::abort_tree(const char *reason) {
    muster_alarm_note_raised(alarm(), false);
    check(use([reason](muster_group *group) { return muster_group_abort_tree(group, reason); }));
}

void Group::adopt(Group &child) {
    check(use([&](muster_group *group) {
        return child.use([group](muster_group *own) { return muster_group_adopt(group, own); });
    }));
}

void Group::break_for(const char *reason) {
    std::shared_lock lock(closing_);
    if (group_)
        muster_group_abort(group_, reason);
}

// Without the lock, which would keep a close waiting for the other ranks.
muster_status Group::shrink(int min_size, muster_group **survivors) {
    muster_group *group = nullptr;
    use([&](muster_group *open) {
        group = open;
        return MUSTER_OK;
    });
    return muster_group_shrink(group, min_size, survivors);
}

// Closing waits for the callbacks, which may need the GIL, and may call on this group.
muster_status Group::close() {
    WithoutGil released;
    note_collective(nullptr);
    std::unique_lock lock(closing_);
    muster_group *group = std::exchange(group_, nullptr);
    lock.unlock();
    return muster_group_close(group);
}

} // namespace muster_torch
