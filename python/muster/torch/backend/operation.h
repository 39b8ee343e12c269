// One call as a c10d::Work.
#pragma once

#include "buffers.h"
#include "group.h"

#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <list>

namespace muster_torch {

using Work = c10::intrusive_ptr<c10d::Work>;
using Future = c10::intrusive_ptr<c10::ivalue::Future>;

class Operation;

c10::Stream current_stream(c10::Device device);
// A future of the work's result, completed at once, that orders streams after the work.
Future future_on_device(c10d::Work &work, c10::Device device);

// The operations whose tensors are still needed, whether or not the program holds their work.
class Backlog {
  public:
    using List = std::list<c10::intrusive_ptr<Operation>>;

    void add(const c10::intrusive_ptr<Operation> &operation);
    void remove(Operation &operation);
    // Looks at the next few that the program has dropped, and lets go of those that are over.
    void reap();
    List snapshot();

  private:
    c10::intrusive_ptr<Operation> next_if_dropped();

    std::mutex mutex_;
    List list_;
};

struct Request {
    c10d::OpType type;
    const char *title; // for the profiler
    at::TensorList inputs;
    at::TensorList outputs;
    c10::Device device;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
    bool is_async = true;
};

class Operation : public c10d::Work {
  public:
    Operation(int rank, const Request &request, std::shared_ptr<Group> group,
              std::shared_ptr<Backlog> backlog);
    ~Operation() override;

    // To post it: fill the buffers, make muster's call with `call`, and pass on the status.
    Buffers &buffers() {
        return buffers_;
    }
    muster_call call(std::chrono::milliseconds timeout, bool with_handle);
    void posted(muster_status status);

    // Waits for the operation, unless the program has shown that it does not care for it.
    void wind_up();

    bool isCompleted() override;
    bool isSuccess() const override;
    std::exception_ptr exception() const override;
    int sourceRank() const override;
    std::vector<at::Tensor> result() override;
    void synchronize() override;
    void blockCurrentStream() override;
    bool wait(std::chrono::milliseconds timeout) override;
    void abort() override;
    Future getFuture() override;

  private:
    friend class Backlog;

    muster_status await(std::chrono::milliseconds timeout);
    void raise_if_failed(muster_status status);
    void conclude(muster_status status);
    void deliver(bool succeeded);
    void complete_future(muster_status status);
    static void on_done(muster_status status, void *self);

    std::shared_ptr<Group> group_;
    std::shared_ptr<Backlog> backlog_;
    std::optional<Backlog::List::iterator> place_; // under the backlog's mutex
    Buffers buffers_;
    std::vector<at::Tensor> outputs_;
    std::optional<c10::Stream> stream_; // where it was posted, if on a device
    muster_work *handle_ = nullptr;
    int source_ = -1;
    std::atomic<bool> is_given_up_ = false;

    std::mutex delivering_;
    bool is_delivered_ = false;
    std::optional<c10::Event> copied_; // after the copies of a device's outputs

    std::once_flag future_made_;
    Future future_;
    std::atomic<bool> has_host_future_ = false;
    std::atomic<bool> is_future_claimed_ = false;
};

} // namespace muster_torch
