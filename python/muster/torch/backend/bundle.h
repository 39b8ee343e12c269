// Any number of operations as one c10d::Work.
#pragma once

#include "operation.h"

namespace muster_torch {

class Bundle : public c10d::Work {
  public:
    explicit Bundle(int rank) : Work(rank, c10d::OpType::COALESCED) {
    }

    void add(const muster_torch::Work &part);
    // Outputs that need no waiting.
    void add(at::TensorList outputs);

    bool isCompleted() override;
    bool isSuccess() const override;
    std::exception_ptr exception() const override;
    std::vector<at::Tensor> result() override;
    void synchronize() override;
    void blockCurrentStream() OVERRIDE_SINCE_2_9;
    bool wait(std::chrono::milliseconds timeout) override;
    void abort() override;
    Future getFuture() override;
    Future getFutureResult() override;
    uint64_t getSequencenumber() const override;
    float getDuration() const override;

  private:
    std::vector<muster_torch::Work> parts_;
    std::vector<at::Tensor> outputs_;
};

} // namespace muster_torch
