// The operations of one group whose tensors are still needed, whether or not the program holds
// their work.
#pragma once

#include "operation.h"
#include "trail.h"

#include <map>

namespace muster_torch {

class Backlog {
  public:
    using Operations = std::vector<c10::intrusive_ptr<Operation>>;

    void add(const c10::intrusive_ptr<Operation> &operation);
    void remove(Operation &operation);
    // Looks at the next few that the program has dropped, and lets go of those that are over.
    void reap();

    Operations all();
    size_t size() const {
        return size_;
    }
    bool has_staged() const {
        return staged_count_ > 0;
    }
    // Whether any operation has failed that the program may have cared for.
    bool has_lost_work();
    // Has those with staged outputs that came before `later` yield to it, oldest first.
    void make_way_for(const Operation &later);
    Trail &trail() {
        return trail_;
    }

  private:
    c10::intrusive_ptr<Operation> next_if_dropped();
    c10::intrusive_ptr<Operation> next_staged(uint64_t after, const Operation &later);

    Trail trail_;
    std::mutex mutex_;
    std::list<c10::intrusive_ptr<Operation>> list_;
    std::map<uint64_t, Operation *> staged_; // of those, by serial number
    uint64_t last_serial_ = 0;
    std::atomic<bool> has_removed_loss_ = false;
    std::atomic<size_t> size_ = 0;
    std::atomic<size_t> staged_count_ = 0;
};

} // namespace muster_torch
