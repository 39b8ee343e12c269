// An operation on a GPU. Waiting for it orders a stream, and does not wait for the kernel.
#pragma once

#include "operation.h"
#include "trail.h"

#include <thread>

namespace muster_torch {

c10::Stream current_stream(c10::Device device);
// A future of the work's result, completed at once, that orders streams after the work.
Future future_on_device(c10d::Work &work, c10::Device device);

class DeviceOperation : public Operation {
  public:
    DeviceOperation(int rank, const Request &request, std::shared_ptr<Group> group,
                    std::shared_ptr<Backlog> backlog, std::shared_ptr<const Identity> identity,
                    bool is_alone);

    void start(const Request &request, Post post) override;
    bool poll() override;
    void await_outputs() override;
    void yield_to(const Operation &later) override;
    // Before the device is synchronized: waits until a collective that this thread has posted on a
    // shared GPU is on a stream. False at the deadline, after which it is not waited for again.
    bool await_launch(std::chrono::steady_clock::time_point deadline);

    void synchronize() override;
    void blockCurrentStream() OVERRIDE_SINCE_2_9;
    bool wait(milliseconds timeout) override;
    Future getFuture() override;
    Future getFutureResult() override;

  private:
    void on_done() override;
    void follow_conflicting(const Request &request);
    void start_async(const Request &request);
    bool is_captured() const;
    void await_queued();
    void deliver_on(c10::Stream stream);
    void deliver_aside();
    void complete_result();
    void order_after(c10::Stream stream);

    const std::shared_ptr<const Identity> identity_; // null unless the program can wait for it
    const c10::Stream stream_;                       // where it was posted
    const bool is_alone_;                            // in a group of one
    const bool has_blocking_wait_;
    const std::thread::id poster_ = std::this_thread::get_id();
    bool has_missed_deadline_ = false; // only the poster uses it
    uint64_t number_ = 0;              // in the trail
    std::shared_ptr<Copies> copies_;   // fixed once delivered
    std::once_flag future_made_;
    Future future_;
    Future result_; // these two under Work's mutex
    bool is_result_claimed_ = false;
};

} // namespace muster_torch
