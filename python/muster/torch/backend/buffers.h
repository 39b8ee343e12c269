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
// In PyTorch's sense, and in all the tensors together.
int64_t count_elements(at::TensorList tensors);
std::vector<size_t> counts_of(at::TensorList tensors);
// Refuses a reduction that would be wrong for the tensor's type.
muster_op reduction_of(const c10d::ReduceOp &op, const at::Tensor &tensor);

const c10d::NCCLPreMulSumSupplement &factor_of(const c10d::ReduceOp &op);

// The memory of one operation. A list, and a tensor that muster cannot use as it lies, are staged:
// they go through dense memory of their own. Asking for an address copies nothing yet, as earlier
// operations may still have to write the tensor.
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

    bool stages_inputs() const {
        return !fillings_.empty();
    }
    bool stages_outputs() const {
        return !copies_.empty();
    }
    void copy_in();
    void copy_back() const;
    // Keeps the allocator from reusing any of the memory before that stream has passed this point.
    void record_use(c10::Stream stream) const;

  private:
    struct Filling {
        at::Tensor whole;
        std::vector<at::Tensor> parts;
        at::Tensor factor; // may be undefined
    };

    struct Copy {
        at::Tensor to;
        at::Tensor from;
    };

    void admit(const at::Tensor &tensor) const;
    void *hold(const at::Tensor &tensor);
    at::Tensor stage(at::TensorList tensors);
    void plan_copies_back(at::TensorList tensors, const at::Tensor &whole);

    c10::Device device_;
    // Not the tensors, which the program may point at other memory meanwhile.
    c10::SmallVector<c10::Storage, 2> held_;
    std::vector<Filling> fillings_;
    std::vector<Copy> copies_;
};

// Whether any tensor of one list may lie in the memory of any of the other.
bool may_overlap(at::TensorList some, at::TensorList others);
// Whether any two of the list may.
bool may_overlap(at::TensorList tensors);

} // namespace muster_torch
