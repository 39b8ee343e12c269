#include "buffers.h"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace muster_torch {

// Copies are no part of the program's graph, and may write to leaves and to inference tensors.
using Unrecorded = at::AutoDispatchBelowADInplaceOrView;

static std::optional<muster_dtype> dtype_of(at::ScalarType type) {
    static constexpr std::pair<at::ScalarType, muster_dtype> dtypes[] = {
        {at::kFloat, MUSTER_F32},
        {at::kBFloat16, MUSTER_BF16},
        {at::kHalf, MUSTER_F16},
        {at::kLong, MUSTER_I64},
        {at::kByte, MUSTER_U8},
        {at::kInt, MUSTER_I32},
        {at::kDouble, MUSTER_F64},
        {at::kBool, MUSTER_BOOL},
        {at::kChar, MUSTER_I8},
        {at::kShort, MUSTER_I16},
        {at::kUInt32, MUSTER_U32},
        {at::kUInt64, MUSTER_U64},
        {at::kFloat8_e4m3fn, MUSTER_F8E4M3},
        {at::kFloat8_e5m2, MUSTER_F8E5M2}};
    for (auto [theirs, ours] : dtypes) {
        if (theirs == c10::toRealValueType(type))
            return ours;
    }
    return std::nullopt;
}

Elements elements_of(const at::Tensor &tensor) {
    auto count = static_cast<size_t>(tensor.numel());
    if (auto dtype = dtype_of(tensor.scalar_type()))
        return {tensor.is_complex() ? 2 * count : count, *dtype};
    return {count * tensor.itemsize(), MUSTER_U8};
}

std::vector<size_t> counts_of(at::TensorList tensors) {
    std::vector<size_t> counts;
    for (const at::Tensor &tensor : tensors)
        counts.push_back(elements_of(tensor).count);
    return counts;
}

static muster_op op_of(const c10d::ReduceOp &op) {
    switch (op.op_) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM:
        return MUSTER_SUM;
    case c10d::ReduceOp::AVG:
        return MUSTER_AVG;
    case c10d::ReduceOp::PRODUCT:
        return MUSTER_PROD;
    case c10d::ReduceOp::MIN:
        return MUSTER_MIN;
    case c10d::ReduceOp::MAX:
        return MUSTER_MAX;
    case c10d::ReduceOp::BAND:
        return MUSTER_BAND;
    case c10d::ReduceOp::BOR:
        return MUSTER_BOR;
    case c10d::ReduceOp::BXOR:
        return MUSTER_BXOR;
    default:
        C10_THROW_ERROR(ValueError, c10::str("muster knows no ReduceOp ", int{op.op_}));
    }
}

muster_op reduction_of(const c10d::ReduceOp &op, const at::Tensor &tensor) {
    muster_op reduction = op_of(op);
    TORCH_CHECK_TYPE(dtype_of(tensor.scalar_type()), "muster cannot reduce ", tensor.scalar_type());
    TORCH_CHECK_VALUE(!tensor.is_complex() || reduction == MUSTER_SUM || reduction == MUSTER_AVG,
                      "op ", muster_op_name(reduction), " does not apply to complex tensors");
    return reduction;
}

static bool is_plain(const at::Tensor &tensor) {
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

static at::Tensor plain_copy(const at::Tensor &tensor) {
    Unrecorded guard;
    return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

static at::Tensor premultiply(const at::Tensor &tensor, const c10d::ReduceOp &op) {
    Unrecorded guard;
    TORCH_CHECK_VALUE(op.supplement_, "PREMUL_SUM needs a factor");
    TORCH_CHECK_TYPE(tensor.is_floating_point() || tensor.is_complex(),
                     "PREMUL_SUM does not apply to ", tensor.scalar_type());
    const auto &factor = static_cast<const c10d::NCCLPreMulSumSupplement &>(*op.supplement_);
    if (factor.tensor_factor.defined())
        return tensor * factor.tensor_factor.reshape({});
    return tensor * factor.double_factor;
}

void Buffers::admit(const at::Tensor &tensor) const {
    TORCH_CHECK_VALUE(tensor.device() == device_, "the tensors of one call must be on one device, ",
                      "not on ", device_, " and ", tensor.device());
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "this call takes no ", tensor.layout(),
                      " tensor");
}

void *Buffers::hold(const at::Tensor &tensor) {
    held_.push_back(tensor);
    return tensor.data_ptr();
}

void *Buffers::in(const at::Tensor &tensor) {
    admit(tensor);
    return is_plain(tensor) ? hold(tensor) : hold(plain_copy(tensor));
}

void *Buffers::out(const at::Tensor &tensor) {
    admit(tensor);
    return is_plain(tensor) ? hold(tensor) : out(at::TensorList(tensor));
}

void *Buffers::in_out(const at::Tensor &tensor) {
    void *data = in(tensor);
    if (!is_plain(tensor))
        copies_.push_back({tensor, held_.back()});
    return data;
}

at::Tensor Buffers::join(at::TensorList tensors) const {
    Unrecorded guard;
    std::vector<at::Tensor> rows;
    for (const at::Tensor &tensor : tensors) {
        admit(tensor);
        rows.push_back(tensor.reshape(-1));
    }
    return at::cat(rows);
}

void *Buffers::in(at::TensorList tensors) {
    return in(join(tensors));
}

void *Buffers::out(at::TensorList tensors) {
    Unrecorded guard;
    int64_t total = 0;
    for (const at::Tensor &tensor : tensors) {
        admit(tensor);
        total += tensor.numel();
    }
    at::Tensor whole = at::empty(total, tensors.front().options());
    int64_t start = 0;
    for (const at::Tensor &tensor : tensors) {
        copies_.push_back({tensor, whole.narrow(0, start, tensor.numel()).view(tensor.sizes())});
        start += tensor.numel();
    }
    return hold(whole);
}

void *Buffers::operand(const at::Tensor &tensor, const c10d::ReduceOp &op) {
    return op.op_ == c10d::ReduceOp::PREMUL_SUM ? in(premultiply(tensor, op)) : in(tensor);
}

void *Buffers::operand(at::TensorList tensors, const c10d::ReduceOp &op) {
    return operand(join(tensors), op);
}

bool Buffers::copy_back() const {
    if (copies_.empty())
        return false;
    Unrecorded guard;
    for (const Copy &copy : copies_)
        copy.to.copy_(copy.from);
    return true;
}

void Buffers::record_use(c10::Stream stream) const {
    c10::impl::VirtualGuardImpl device(device_.type());
    for (const at::Tensor &tensor : held_)
        device.recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
    for (const Copy &copy : copies_)
        device.recordDataPtrOnStream(copy.to.storage().data_ptr(), stream);
}

} // namespace muster_torch
