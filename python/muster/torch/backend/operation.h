// One call as a c10d::Work: what host and device operations have in common.
#pragma once

#include "buffers.h"
#include "group.h"
#include "profiling.h"
#include "releases.h"
#include "request.h"
#include "results.h"

#include <list>

namespace muster_torch {

class Backlog;

// Makes muster's call. It holds addresses and numbers only, as it may run after its caller is gone.
using Post = std::function<muster_status(muster_group *, muster_call *)>;

class Operation : public c10d::Work {
  public:
    Operation(int rank, const Request &request, std::shared_ptr<Group> group,
              std::shared_ptr<Backlog> backlog);

    // To run it: take addresses from the buffers, and start it with the call that uses them. A
    // synchronous one has taken effect when that returns.
    Buffers &buffers() {
        return buffers_;
    }
    void number(uint64_t in_group, uint64_t in_recorder) {
        number_in_group_ = in_group;
        record_ = in_recorder;
    }
    virtual void start(const Request &request, Post post) = 0;
    bool is_posted() const {
        return is_posted_;
    }
    // Once it is posted.
    const Handle &handle() const {
        return handle_;
    }
    // For one that was posted without a deadline. Only the first call counts.
    void start_deadline();

    // Whether it is over. If it has succeeded, its outputs are then in place.
    virtual bool poll() = 0;
    // If it is over: waits for the copies of its outputs, which a GPU may still be making.
    virtual void await_outputs() {
        poll();
    }
    // Before a later operation counts as done: brings this one's outputs from their staging.
    virtual void yield_to(const Operation &later) = 0;
    // Whether the program has shown that it may not care for the operation.
    bool is_unwanted() const;
    bool is_transfer() const {
        return is_transfer_;
    }
    bool is_on_device() const {
        return is_on_device_;
    }
    bool is_pending() const;
    bool has_failed() const;

    bool isCompleted() override;
    bool isSuccess() const override;
    std::exception_ptr exception() const override;
    std::vector<at::Tensor> result() override;
    void abort() override;
    uint64_t getSequencenumber() const override;
    float getDuration() const override;

  protected:
    template <typename Class> static c10::intrusive_ptr<Class> share(Class *operation) {
        return c10::intrusive_ptr<Class>::reclaim_copy(operation);
    }

    // Stages the inputs, and calls muster. Throws if that refuses.
    void post_now(const Post &post, muster_call call);
    // For an error that comes when no call is there to throw it.
    void fail_late(std::exception_ptr error);
    // MUSTER_PENDING also while it has yet to be posted.
    muster_status status(int64_t wait_ms) const;
    // Once it is over: the value of getFutureResult.
    c10::IValue work_result() const;
    // One that a signal or the timeout ends marks the operation as given up.
    muster_status await(Slice slice, milliseconds timeout);
    // The same, but a timeout throws.
    void await_or_throw(Slice slice, milliseconds timeout);
    void throw_if_failed() const;
    // Unlike that, it does not ask the GPU.
    void throw_if_failed_late() const;
    // Runs `act` on the buffers, which are then let go; only the first time, and the other callers
    // wait for that.
    void deliver_once(c10::function_ref<void(const Buffers &)> act);
    // Has `on_done` run, once, on a thread of muster's when the operation is over.
    void watch();
    virtual void on_done() = 0;

    const std::shared_ptr<Group> group_;
    const std::shared_ptr<Backlog> backlog_;
    Buffers buffers_;
    const std::vector<at::Tensor> outputs_;
    Profiling profiling_;
    bool stages_outputs_ = false;
    Handle handle_; // fixed once it is posted
    std::atomic<bool> is_posted_ = false;
    std::atomic<bool> is_delivered_ = false;
    std::atomic<bool> is_given_up_ = false;
    std::atomic<bool> lacks_deadline_ = false;
    uint64_t record_ = 0;

  private:
    friend class Backlog;
    using Place = std::optional<std::list<c10::intrusive_ptr<Operation>>::iterator>;

    const bool is_transfer_;
    const bool is_on_device_;
    const bool is_async_;
    const milliseconds timeout_;
    uint64_t number_in_group_ = 0;
    std::atomic<bool> is_watched_ = false;
    std::mutex delivering_;
    std::exception_ptr late_error_; // fixed once the flag is set
    std::atomic<bool> has_late_error_ = false;

    Place place_; // these two under the backlog's mutex
    uint64_t serial_ = 0;
};

} // namespace muster_torch
