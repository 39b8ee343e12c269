// A muster_group that threads may use while another closes it, and whose waits answer Ctrl-C.
#pragma once

#include <alarm.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>

namespace muster_torch {

using std::chrono::milliseconds;
using Handle = std::shared_ptr<muster_work>;

// Waits for at most that many milliseconds, and gives MUSTER_PENDING if they run out.
using Slice = c10::function_ref<muster_status(int64_t)>;

// Where ranks meet.
struct Venue {
    std::string address; // of the store; empty for the launcher's
    std::string name;

    Venue within(const std::string &part) const {
        return {address, name + "/" + part};
    }
};

// Fails the groups that are waiting for a store to answer, whose host may have died.
void stop_connecting();

class Group {
  public:
    // A backward pass may be what first needs a group, so `maker` need not be this thread.
    Group(const Venue &venue, muster_options options, pthread_t maker);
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

    // This thread's last error, as the exception that PyTorch turns into Python's.
    std::exception_ptr last_error(muster_status status) const;
    void check(muster_status status) const {
        if (status != MUSTER_OK)
            std::rethrow_exception(last_error(status));
    }
    // Throws what a post would, if the group is closed or broken.
    void check_usable();

    // ---- Waiting, on the program's behalf ----

    // MUSTER_PENDING if the timeout runs out; zero is none. Throws what a signal handler raises.
    muster_status wait(Slice slice, milliseconds timeout = {});
    bool has_waiters() const {
        return waiters_ > 0;
    }
    void await_forming();
    // Aborts the group if a signal handler raises meanwhile.
    muster_status flush();

    // ---- Asking ----

    // These three give MUSTER_OK once it is closed.
    muster_status flush_for(int64_t wait_ms);
    muster_status health();
    muster_status await_collectives(int64_t wait_ms);
    // Whether a peer waits for a collective that this rank has yet to post. Slow.
    bool is_behind();
    // These two are false until the group has formed.
    bool uses_nccl() {
        return transport() == Transport::NCCL;
    }
    bool shares_gpu() {
        return transport() == Transport::IPC;
    }

    // An empty description leaves the name in its place.
    void describe(std::string description, const std::vector<int> &job_ranks);

    // Throws the failure of any group whose garbage this post could pass on.
    void before_post(bool on_device);
    void note_collective(const Handle &handle);

    // ---- Failing and ending ----

    muster_alarm *alarm() const {
        return alarm_.get();
    }
    // At the program's wish, which therefore needs no exception.
    void abort(const char *reason);
    // The same, for it and for all that descend from it.
    void abort_tree(const char *reason);
    void adopt(Group &child);
    // Against the program's wish.
    void break_for(const char *reason);
    // The call may outlast the group's close, and then fails.
    muster_status shrink(int min_size, muster_group **survivors);
    muster_status close();

  private:
    enum class Transport : uint8_t { NONE, NCCL, IPC };

    [[noreturn]] static void refuse_use();
    Transport transport();

    const std::string name_;
    const int rank_;
    std::atomic<int> job_rank_;
    std::shared_mutex closing_;
    muster_group *group_ = nullptr;
    std::shared_ptr<muster_alarm> alarm_;
    std::atomic<bool> has_formed_ = false;
    std::atomic<Transport> transport_ = Transport::NONE;
    std::atomic<int> waiters_ = 0;

    std::mutex mutex_;
    Handle last_collective_;
};

} // namespace muster_torch
