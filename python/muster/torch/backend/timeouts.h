// The timeout that a backend gives its operations.
#pragma once

#include "group.h"

#include <vector>

namespace muster_torch {

class Timeouts {
  public:
    explicit Timeouts(milliseconds usual) : usual_(usual) {
    }

    milliseconds usual() const {
        return usual_;
    }
    void set_usual(milliseconds timeout) {
        usual_ = timeout;
    }
    // Lengthens the timeout until the next operation that is posted is over.
    void extend(milliseconds extra);

    // For an operation that is about to be posted.
    milliseconds current() {
        return is_extended_ ? usual() + extra() : usual();
    }
    void note_posted(const Handle &handle);

  private:
    struct Extension {
        milliseconds extra;
        Handle first; // null until an operation has been posted
    };

    milliseconds extra();

    std::atomic<milliseconds> usual_;
    std::atomic<bool> is_extended_ = false;
    std::mutex mutex_;
    std::vector<Extension> extensions_;
};

} // namespace muster_torch
