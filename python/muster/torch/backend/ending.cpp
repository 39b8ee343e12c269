// How a backend ends: destroyed, aborted, or left to the end of the process.
#include "backend.h"

#include "interpreter.h"
#include "recorder.h"

#include <cstdlib>

#include <unistd.h>

namespace muster_torch {

using Clock = std::chrono::steady_clock;

// How long a group that is being destroyed waits for work that is not to hold it up.
constexpr milliseconds GRACE{1000};
constexpr const char *UNWANTED = "it was destroyed with an operation that nobody waits for";

Backend::~Backend() {
    try {
        end();
    } catch (const std::exception &error) {
        TORCH_WARN("muster: ", error.what());
    }
}

void Backend::abort_with(const char *reason) {
    WithoutGil released;
    if (owner_ != getpid())
        return;
    for (const auto &group : groups())
        group->abort(reason);
}

void Backend::abort() {
    abort_with(nullptr);
    end();
}

// ---- Waiting for what is pending ----

bool Backend::await_idle(int64_t wait_ms) {
    if (!sequence_->await_idle(wait_ms))
        return false;
    return std::ranges::none_of(
        groups(), [&](const auto &group) { return group->flush_for(wait_ms) == MUSTER_PENDING; });
}

// Synchronous collectives on a device are pending without being in the backlog.
bool Backend::has_wanted_work() {
    bool has_pending = false;
    bool has_unwanted_collective = false;
    for (const auto &operation : backlog_->all()) {
        if (!operation->is_pending())
            continue;
        has_pending = true;
        if (!operation->is_unwanted())
            return true;
        has_unwanted_collective |= !operation->is_transfer();
    }
    auto has_collectives = [](const auto &group) {
        return group->await_collectives(0) == MUSTER_PENDING;
    };
    return !has_pending ||
           (!has_unwanted_collective && std::ranges::any_of(groups(), has_collectives));
}

// Empty while there is none.
std::string Backend::reason_to_give_up(const std::string &failure) {
    if (!failure.empty())
        return "it was destroyed after " + failure;
    if (std::ranges::any_of(groups(), &Group::has_waiters))
        return "it was destroyed while another thread waited in it";
    return has_wanted_work() ? "" : UNWANTED;
}

// A program may catch its exception, destroy the group and only then fail. Nothing here tells of
// that, but a peer that needs another collective of this rank's can never get to the pending work.
void Backend::wind_up() {
    if (await_idle(0))
        return;
    start_deadlines();
    std::string failure = failure_in_flight();
    std::string reason;
    for (auto since = Clock::now(); !await_idle(SLICE_MS); check_signals()) {
        bool had_reason = !std::exchange(reason, reason_to_give_up(failure)).empty();
        since = !had_reason && !reason.empty() ? Clock::now() : since;
        if (Clock::now() - since < GRACE)
            continue;
        since = Clock::now();
        if (reason.empty() && sequence_->is_open() &&
            std::ranges::any_of(groups(), &Group::is_behind))
            reason = "it was destroyed before a collective that others have entered";
        if (!reason.empty()) {
            abort_with(reason.c_str());
            // A callback that is running is the program's code, and may take any time.
            sequence_->await_idle(GRACE.count());
            return;
        }
    }
}

// ---- Closing ----

// A receive is often left posted for a message that may never come. Its sender may then leave, or
// give up such a receive of its own, and that is no failure of the program's.
static bool is_parting(std::string_view error) {
    return error.find(" closed the group while ") != error.npos ||
           error.find(UNWANTED) != error.npos;
}

// Returns the first failure that cost work, if the program has not been given it.
std::exception_ptr Backend::close_groups() {
    std::exception_ptr unraised;
    for (const auto &group : groups()) {
        bool was_intact = group->health() == MUSTER_OK;
        bool has_lost_work = backlog_->has_lost_work() || group->await_collectives(0) != MUSTER_OK;
        muster_status status = group->close();
        if (status == MUSTER_OK)
            continue;
        if (!has_lost_work && is_parting(muster_last_error()))
            muster_alarm_excuse(group->alarm());
        if (muster_alarm_is_owed(group->alarm())) {
            unraised = unraised ? unraised : group->last_error(status);
        } else if (was_intact) {
            TORCH_WARN("muster: ", muster_last_error());
        }
    }
    for (const auto &operation : backlog_->all()) {
        operation->await_outputs();
        backlog_->remove(*operation);
    }
    Recorder::instance().note_closed(id_);
    return unraised;
}

std::exception_ptr Backend::end() {
    WithoutGil released;
    if (owner_ != getpid())
        return nullptr;
    Store store; // which may be a server, and is not to outlive the group
    {
        std::lock_guard lock(mutex_);
        if (std::exchange(is_shut_down_, true))
            return nullptr;
        store = std::move(store_);
    }
    try {
        wind_up();
    } catch (...) {
        abort_with("it was interrupted");
        close_groups();
        throw;
    }
    return close_groups();
}

// The program may go on to read what it did not wait for. One that is failing keeps its exception.
void Backend::shutdown() {
    if (is_exiting() && postpone_unless_idle(Clock::now() + GRACE))
        return;
    if (auto unraised = end(); unraised && failure_in_flight().empty())
        std::rethrow_exception(unraised);
}

// ---- The end of the process ----

void Backend::abort_all(const std::string &reason) {
    for (const auto &backend : newest_first())
        backend->abort_with(reason.c_str());
}

void Backend::note_all_raised() {
    for (const auto &backend : newest_first()) {
        for (const auto &group : backend->groups())
            muster_alarm_note_raised(group->alarm(), false);
    }
}

// Whether to wait for pending work depends on the exit status, which only the C library's exit
// tells. So a backend that would have to wait is put off until then. Only the main thread does so.
Backend::Backends &Backend::postponed() {
    static auto *const backends = new Backends;
    return *backends;
}

bool Backend::postpone_unless_idle(Clock::time_point deadline) {
    WithoutGil released;
    auto self = c10::intrusive_ptr<Backend>::reclaim_copy(this);
    if (std::ranges::count(postponed(), self) > 0)
        return true;
    while (owner_ == getpid() && !await_idle(SLICE_MS) && reason_to_give_up({}).empty()) {
        if (Clock::now() >= deadline) {
            postponed().push_back(self);
            return true;
        }
        check_signals();
    }
    return false;
}

// Python is gone by now, so no tensor is released.
void Backend::close_postponed(int status, void * /*unused*/) {
    if (status != 0)
        abort_all(c10::str("it exits with status ", status));
    for (const auto &backend : postponed()) {
        backend->wind_up();
        for (const auto &group : backend->groups())
            group->close();
    }
}

void Backend::close_all(const std::string &reason, bool is_certain) {
    if (!reason.empty())
        abort_all(reason);
    auto deadline = Clock::now() + GRACE;
    for (const auto &backend : newest_first()) {
        if (is_certain || !backend->postpone_unless_idle(deadline))
            backend->end();
    }
    if (is_certain || postponed().empty())
        return;
    note_interpreter_ends();
    on_exit(close_postponed, nullptr);
}

} // namespace muster_torch
