// The process's latest operations, with what PyTorch's flight recorder holds about each. PyTorch
// does not export its recorder, so _recorder.py adds these to its dumps.
#pragma once

#include "group.h"
#include "request.h"

#include <torch/csrc/profiler/combined_traceback.h>

namespace muster_torch {

struct Record {
    std::shared_ptr<const Identity> group;
    uint64_t id = 0; // from 1
    uint64_t number = 0;
    const char *name = nullptr;
    c10::SmallVector<Transfer, 1> transfers;
    // For each tensor: whether it is an output, its dtype, its number of dimensions, its sizes.
    c10::SmallVector<int64_t, 10> tensors;
    int64_t created_ns = 0;
    int64_t timeout_ms = 0;
    std::shared_ptr<torch::CapturedTraceback> traceback;
    Handle handle; // if there is one, it knows the status
    muster_status status = MUSTER_PENDING;
};

class Recorder {
  public:
    static Recorder &instance();

    // Once, before the first group is made.
    void configure(size_t capacity, bool takes_tracebacks);

    // Returns the record's id, or 0 if the recorder is off.
    uint64_t add(const std::shared_ptr<const Identity> &group, const Request &request);
    void note_posted(uint64_t id, Handle handle);
    void note_over(uint64_t id, muster_status status);
    // Lets go of the handles of a backend that has ended.
    void note_closed(uint64_t backend_id);

    // Oldest first, with their present status and no handle.
    std::vector<Record> records();
    void clear();

  private:
    Record *find(uint64_t id);

    bool takes_tracebacks_ = false;
    std::mutex mutex_;
    std::vector<Record> ring_;
    uint64_t last_id_ = 0;
    uint64_t last_cleared_ = 0;
};

} // namespace muster_torch
