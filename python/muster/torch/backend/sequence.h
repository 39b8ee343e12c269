// Keeps a group's collectives on CPU tensors in the program's order, where muster's own order is
// not enough.
//
// Some steps must fall between two collectives: copying to and from staging, and running a future's
// callbacks, which may post collectives themselves. They wait here, and so does every collective
// that is posted behind them. A thread runs the steps, and lasts only while there are any. What a
// callback posts goes first, so its place is the same on every rank, whenever the future completes.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace muster_torch {

class Sequence : public std::enable_shared_from_this<Sequence> {
  public:
    // It must not throw.
    using Step = std::function<void()>;

    // Whether a collective may be posted here and now.
    bool is_open() const {
        return unfinished_ == 0 || is_own_thread();
    }
    bool is_own_thread() const;
    static bool is_in_any_callback();

    void add(Step step);
    // Waits until a step has made `reached` true, for at most that long. A callback that waits
    // runs the later steps itself, and gives up when there are none.
    bool await(c10::function_ref<bool()> reached, int64_t wait_ms);
    bool await_idle(int64_t wait_ms);

  private:
    void serve();
    // With the lock, which it drops meanwhile.
    void run_next(std::unique_lock<std::mutex> &lock);

    std::mutex mutex_;
    std::condition_variable added_;
    std::condition_variable finished_;
    std::deque<Step> steps_;
    std::atomic<size_t> unfinished_ = 0; // with those that are running
    bool has_thread_ = false;
};

} // namespace muster_torch
