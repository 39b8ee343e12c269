#include "group.h"

#include "interpreter.h"

#include <c10/util/Exception.h>

#include <future>

namespace muster_torch {

// PyTorch has reached the store before, so one that does not answer in this time is gone.
constexpr int64_t STORE_PATIENCE_MS = 30000;

std::exception_ptr last_error(muster_status status) {
    if (status == MUSTER_ERR_INVALID)
        return std::make_exception_ptr(c10::ValueError(muster_last_error()));
    if (status == MUSTER_ERR_UNSUPPORTED)
        return std::make_exception_ptr(c10::NotImplementedError(muster_last_error()));
    return std::make_exception_ptr(c10::DistBackendError(muster_last_error()));
}

Group::Group(const Venue &venue, muster_options options) {
    WithoutGil released;
    options.size = sizeof options;
    options.name = venue.name.c_str();
    // Given a TCP address, rank 0 would try to host the store.
    if (options.world_size > 1 && venue.address.starts_with("tcp:"))
        check(muster_store_connect(venue.address.c_str(),
                                   std::min(options.timeout_ms, STORE_PATIENCE_MS),
                                   &options.store));
    else if (options.world_size > 1 && !venue.address.empty())
        options.rendezvous = venue.address.c_str();
    std::unique_ptr<muster_store, void (*)(muster_store *)> store(options.store,
                                                                  muster_store_close);
    check(muster_group_open(&options, &group_));
}

Group::~Group() {
    close();
}

void Group::refuse_use() {
    throw c10::DistBackendError("the process group has been destroyed");
}

void Group::await_forming() {
    while (!has_formed_) {
        std::shared_lock lock(closing_);
        if (!group_ || muster_group_ready(group_, SLICE_MS) != MUSTER_PENDING) {
            has_formed_ = true;
            return;
        }
        lock.unlock();
        check_signals();
    }
}

muster_status Group::flush() {
    WithoutGil released;
    auto flush_if_open = [this] {
        std::shared_lock lock(closing_);
        return group_ ? muster_group_flush(group_) : MUSTER_OK;
    };
    auto flushing = std::async(std::launch::async, flush_if_open);
    try {
        while (flushing.wait_for(std::chrono::milliseconds(SLICE_MS)) != std::future_status::ready)
            check_signals();
    } catch (...) {
        abort("it was interrupted");
        throw;
    }
    // The sentence stayed with the other thread. A broken group repeats it at once.
    return flushing.get() == MUSTER_OK ? MUSTER_OK : flush_if_open();
}

muster_status Group::health() {
    std::shared_lock lock(closing_);
    muster_status status = group_ ? muster_group_ready(group_, 0) : MUSTER_OK;
    return status == MUSTER_PENDING ? MUSTER_OK : status;
}

void Group::abort(const char *reason) {
    std::shared_lock lock(closing_);
    has_raised = true;
    if (group_)
        muster_group_abort(group_, reason);
}

// Closing waits for the callbacks, which may need the GIL, and may call on this group.
muster_status Group::close() {
    WithoutGil released;
    std::unique_lock lock(closing_);
    muster_group *group = std::exchange(group_, nullptr);
    lock.unlock();
    return muster_group_close(group);
}

} // namespace muster_torch
