// What a GPU may still have to do for collectives that have left the backlog.
//
// A collective leaves it once its own stream waits for it. muster orders a later kernel after it on
// any stream, but knows nothing of the copies before and after kernels. The trail orders those.
#pragma once

#include "group.h"

#include <c10/core/Event.h>

#include <mutex>

namespace muster_torch {

// The end of the copies of an operation's outputs.
struct Copies {
    explicit Copies(c10::Stream stream) : stream(stream), done(stream.device_type()) {
        done.record(stream);
    }

    c10::Stream stream;
    c10::Event done;
};

class Trail {
  public:
    // For a collective that `stream` has waited for. `copies` may be null.
    void note(uint64_t number, c10::Stream stream, const Handle &handle,
              const std::shared_ptr<const Copies> &copies);
    // Before a collective is posted on `stream`. Returns its number.
    uint64_t precede(const Group &group, c10::Stream stream, bool stages_inputs);
    // Once its group is closed.
    void forget_kernel();

  private:
    struct Mark {
        uint64_t number;
        c10::Stream stream;
        uint64_t capture; // 0 outside a graph
        Handle handle;
        std::shared_ptr<const Copies> copies;
    };

    void note_copies(Mark mark);
    std::vector<Mark> marks_off(c10::Stream stream, bool with_kernel);

    std::mutex mutex_;
    uint64_t last_number_ = 0;
    std::optional<Mark> kernel_; // the latest
    std::vector<Mark> copies_;   // the latest for each pair of a waiting and a copying stream
};

} // namespace muster_torch
