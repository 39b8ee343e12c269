// Releasing a tensor can take the GIL, so no operation is released under the mutex.
#include "backlog.h"

#include <c10/util/ScopeExit.h>

namespace muster_torch {

void Backlog::add(const c10::intrusive_ptr<Operation> &operation) {
    std::lock_guard lock(mutex_);
    if (operation->serial_ != 0)
        return;
    operation->serial_ = ++last_serial_;
    operation->place_ = list_.insert(list_.end(), operation);
    if (operation->stages_outputs_)
        staged_[operation->serial_] = operation.get();
    size_ = list_.size();
    staged_count_ = staged_.size();
}

bool Backlog::has_lost_work() {
    return has_removed_loss_ || std::ranges::any_of(all(), [](const auto &operation) {
               return !operation->is_unwanted() && operation->has_failed();
           });
}

void Backlog::remove(Operation &operation) {
    // One on a device stays if it has failed, and asking about it would be a call to CUDA.
    if (!operation.is_on_device() && !operation.is_unwanted() && operation.has_failed())
        has_removed_loss_ = true;
    decltype(list_) removed;
    std::lock_guard lock(mutex_);
    if (auto place = std::exchange(operation.place_, std::nullopt))
        removed.splice(removed.end(), list_, *place);
    staged_.erase(operation.serial_);
    size_ = list_.size();
    staged_count_ = staged_.size();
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
    for (int misses = 0; misses < 2 && size_ > 0;) {
        auto operation = next_if_dropped();
        misses += !(operation && operation->poll() && !operation->has_failed());
    }
}

Backlog::Operations Backlog::all() {
    std::lock_guard lock(mutex_);
    return {list_.begin(), list_.end()};
}

// One that was never added is the latest of all.
c10::intrusive_ptr<Operation> Backlog::next_staged(uint64_t after, const Operation &later) {
    std::lock_guard lock(mutex_);
    auto next = staged_.upper_bound(after);
    if (next == staged_.end() || (later.serial_ != 0 && next->first >= later.serial_))
        return {};
    return c10::intrusive_ptr<Operation>::reclaim_copy(next->second);
}

void Backlog::make_way_for(const Operation &later) {
    // Each that yields would look at those before it again, which this loop has just done.
    static thread_local bool is_looking = false;
    if (!has_staged() || is_looking)
        return;
    is_looking = true;
    auto finish = c10::make_scope_exit([] { is_looking = false; });
    for (auto next = next_staged(0, later); next; next = next_staged(next->serial_, later))
        next->yield_to(later);
}

} // namespace muster_torch
