// A muster_group that threads may use while another closes it, and whose waits answer Ctrl-C.
#pragma once

#include <muster.h>

#include <atomic>
#include <exception>
#include <shared_mutex>
#include <string>

namespace muster_torch {

// This thread's last error, as the exception that PyTorch turns into Python's.
std::exception_ptr last_error(muster_status status);

inline void check(muster_status status) {
    if (status != MUSTER_OK)
        std::rethrow_exception(last_error(status));
}

// Where ranks meet.
struct Venue {
    std::string address; // of the store; empty for the launcher's
    std::string name;

    Venue within(const std::string &part) const {
        return {address, name + "/" + part};
    }
};

class Group {
  public:
    Group(const Venue &venue, muster_options options);
    ~Group();
    Group(const Group &) = delete;
    Group &operator=(const Group &) = delete;

    // Calls `function` with the group, unless that is closed.
    template <typename Function> muster_status use(const Function &function) {
        std::shared_lock lock(closing_);
        if (!group_)
            refuse_use();
        return function(group_);
    }

    void await_forming();
    // Aborts the group if a signal handler raises meanwhile.
    muster_status flush();
    // MUSTER_OK unless the group is broken.
    muster_status health();
    void abort(const char *reason);
    muster_status close();

    // Whether the program has been given the error that broke the group.
    std::atomic<bool> has_raised = false;

  private:
    [[noreturn]] static void refuse_use();

    std::shared_mutex closing_;
    muster_group *group_ = nullptr;
    std::atomic<bool> has_formed_ = false;
};

} // namespace muster_torch
