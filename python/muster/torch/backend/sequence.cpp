#include "sequence.h"

#include "interpreter.h"

#include <c10/util/thread_name.h>

#include <thread>

namespace muster_torch {

// Longer than the gaps between the buckets of a training step, and than most steps.
constexpr std::chrono::seconds LINGER{2};

static thread_local const Sequence *served_here = nullptr;

bool Sequence::is_own_thread() const {
    return served_here == this;
}

bool Sequence::is_in_any_callback() {
    return served_here != nullptr;
}

void Sequence::add(Step step) {
    std::lock_guard lock(mutex_);
    if (!has_thread_)
        std::thread([self = shared_from_this()] { self->serve(); }).detach();
    has_thread_ = true;
    steps_.push_back(std::move(step));
    unfinished_++;
    added_.notify_one();
}

// Releasing a tensor can take the GIL, so the step goes before the lock is taken again.
void Sequence::run_next(std::unique_lock<std::mutex> &lock) {
    Step step = std::move(steps_.front());
    steps_.pop_front();
    lock.unlock();
    step();
    if (interpreter_ends())
        static_cast<void>(new Step(std::move(step))); // NOLINT: never to be destroyed
    step = nullptr;
    lock.lock();
    unfinished_--;
    finished_.notify_all();
}

void Sequence::serve() {
    c10::setThreadName("muster-sequence");
    served_here = this;
    std::unique_lock lock(mutex_);
    while (added_.wait_for(lock, LINGER, [this] { return !steps_.empty(); }))
        run_next(lock);
    has_thread_ = false;
}

bool Sequence::await(c10::function_ref<bool()> reached, int64_t wait_ms) {
    if (reached())
        return true;
    std::unique_lock lock(mutex_);
    if (!is_own_thread())
        return finished_.wait_for(lock, std::chrono::milliseconds(wait_ms), reached);
    while (!reached() && !steps_.empty())
        run_next(lock);
    return true;
}

bool Sequence::await_idle(int64_t wait_ms) {
    return await([this] { return is_open(); }, wait_ms);
}

} // namespace muster_torch
