// Operations on CPU tensors.
#pragma once

#include "operation.h"
#include "sequence.h"

namespace muster_torch {

class HostOperation : public Operation {
  public:
    using Operation::Operation;

    bool poll() override;
    void yield_to(const Operation &later) override;
    Future getFutureResult() override;

  protected:
    // Once it is over.
    void deliver();
    void complete(const Future &future);
};

// As with Gloo, its deadline starts when somebody waits for it. Its future completes on the thread
// of muster's that runs callbacks.
class HostTransfer : public HostOperation {
  public:
    using HostOperation::HostOperation;

    void start(const Request &request, Post post) override;
    bool wait(milliseconds timeout) override;
    int sourceRank() const override;
    Future getFuture() override;

  private:
    void on_done() override;
    void complete_future();
    void await_end(milliseconds timeout);

    int source_ = -1;
    Future future_; // these two under Work's mutex
    bool is_future_claimed_ = false;
};

// It goes through its group's sequence, which also completes its future.
class HostCollective : public HostOperation {
  public:
    HostCollective(int rank, const Request &request, std::shared_ptr<Group> group,
                   std::shared_ptr<Backlog> backlog, std::shared_ptr<Sequence> sequence);

    void start(const Request &request, Post post) override;
    bool wait(milliseconds timeout) override;
    Future getFuture() override;

    // For _futures.py. A future that completes when the sequence gets to its present end; none in a
    // callback.
    Future take_turn();
    void await_future(const Future &future);

  private:
    void on_done() override;
    void post_in_turn(const Post &post);
    void start_async(Post post);
    void start_and_wait(const Post &post);
    void finish();
    void finish_before_later_ones();

    const std::shared_ptr<Sequence> sequence_;
    Future future_; // under Work's mutex
};

} // namespace muster_torch
