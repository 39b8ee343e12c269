// From tensors to the dense memory that muster reads and writes.
#pragma once

#include <ATen/core/Tensor.h>
#include <muster.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

namespace muster_torch {

// A complex number counts as two reals, and a type that muster lacks as bytes.
struct Elements {
    size_t count;
    muster_dtype dtype;
};

Elements elements_of(const at::Tensor &tensor);
std::vector<size_t> counts_of(at::TensorList tensors);
// Refuses a reduction that would be wrong for the tensor's type.
muster_op reduction_of(const c10d::ReduceOp &op, const at::Tensor &tensor);

// The memory of one operation. A tensor that is not contiguous, and a list, go through a copy.
class Buffers {
  public:
    explicit Buffers(c10::Device device) : device_(device) {
    }

    void *in(const at::Tensor &tensor);
    void *out(const at::Tensor &tensor);
    void *in_out(const at::Tensor &tensor);
    // Back to back.
    void *in(at::TensorList tensors);
    void *out(at::TensorList tensors);
    // An input of a reduction, with a PREMUL_SUM's factor applied.
    void *operand(const at::Tensor &tensor, const c10d::ReduceOp &op);
    void *operand(at::TensorList tensors, const c10d::ReduceOp &op);

    // Brings outputs from their copies to their tensors; false if there were none.
    bool copy_back() const;
    // Keeps the allocator from reusing any of the memory before that stream has passed this point.
    void record_use(c10::Stream stream) const;

  private:
    void admit(const at::Tensor &tensor) const;
    void *hold(const at::Tensor &tensor);
    at::Tensor join(at::TensorList tensors) const;

    struct Copy {
        at::Tensor to;
        at::Tensor from;
    };

    c10::Device device_;
    c10::SmallVector<at::Tensor, 2> held_;
    std::vector<Copy> copies_;
};

} // namespace muster_torch
