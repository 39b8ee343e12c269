#include "buffers.h"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ScalarOps.h>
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

int64_t count_elements(at::TensorList tensors) {
    int64_t total = 0;
    for (const at::Tensor &tensor : tensors)
        total += tensor.numel();
    return total;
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
    TORCH_CHECK_TYPE(op.op_ != c10d::ReduceOp::PREMUL_SUM || tensor.is_floating_point() ||
                         tensor.is_complex(),
                     "PREMUL_SUM does not apply to ", tensor.scalar_type());
    // The library refuses these too, but an operation may reach it after its call has returned.
    muster_dtype dtype = elements_of(tensor).dtype;
    TORCH_CHECK_VALUE(!(reduction >= MUSTER_BAND && tensor.is_floating_point()) &&
                          !(reduction == MUSTER_AVG && dtype == MUSTER_BOOL),
                      "op ", muster_op_name(reduction), " does not apply to ",
                      muster_dtype_name(dtype));
    return reduction;
}

static bool is_plain(const at::Tensor &tensor) {
    if (!tensor.is_contiguous() || tensor.is_conj() || tensor.is_neg())
        return false;
    auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    return address % c10::elementSize(c10::toRealValueType(tensor.scalar_type())) == 0;
}

const c10d::NCCLPreMulSumSupplement &factor_of(const c10d::ReduceOp &op) {
    TORCH_CHECK_VALUE(op.supplement_, "PREMUL_SUM needs a factor");
    return static_cast<const c10d::NCCLPreMulSumSupplement &>(*op.supplement_);
}

void Buffers::admit(const at::Tensor &tensor) const {
    TORCH_CHECK_VALUE(tensor.device() == device_, "the tensors of one call must be on one device, ",
                      "not on ", device_, " and ", tensor.device());
    TORCH_CHECK_VALUE(tensor.layout() == at::kStrided, "this call takes no ", tensor.layout(),
                      " tensor");
}

void *Buffers::hold(const at::Tensor &tensor) {
    held_.push_back(tensor.storage());
    return tensor.data_ptr();
}

at::Tensor Buffers::stage(at::TensorList tensors) {
    Unrecorded guard;
    for (const at::Tensor &tensor : tensors)
        admit(tensor);
    return at::empty(count_elements(tensors), tensors.front().options());
}

void *Buffers::in(const at::Tensor &tensor) {
    admit(tensor);
    return is_plain(tensor) ? hold(tensor) : in(at::TensorList(tensor));
}

void *Buffers::out(const at::Tensor &tensor) {
    admit(tensor);
    return is_plain(tensor) ? hold(tensor) : out(at::TensorList(tensor));
}

void *Buffers::in_out(const at::Tensor &tensor) {
    void *data = in(tensor);
    if (!is_plain(tensor))
        plan_copies_back(tensor, fillings_.back().whole);
    return data;
}

void *Buffers::in(at::TensorList tensors) {
    Unrecorded guard;
    Filling filling{stage(tensors), {}, {}};
    for (const at::Tensor &tensor : tensors)
        filling.parts.push_back(tensor.alias());
    return hold(fillings_.emplace_back(std::move(filling)).whole);
}

void Buffers::plan_copies_back(at::TensorList tensors, const at::Tensor &whole) {
    Unrecorded guard;
    int64_t start = 0;
    for (const at::Tensor &tensor : tensors) {
        TORCH_CHECK_VALUE(tensor.numel() == 0 ||
                              at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                          "an output's elements share memory, as those of an expanded tensor do");
        copies_.push_back(
            {tensor.alias(), whole.narrow(0, start, tensor.numel()).view(tensor.sizes())});
        start += tensor.numel();
    }
}

void *Buffers::out(at::TensorList tensors) {
    at::Tensor whole = stage(tensors);
    plan_copies_back(tensors, whole);
    return hold(whole);
}

void *Buffers::operand(const at::Tensor &tensor, const c10d::ReduceOp &op) {
    return op.op_ == c10d::ReduceOp::PREMUL_SUM ? operand(at::TensorList(tensor), op) : in(tensor);
}

void *Buffers::operand(at::TensorList tensors, const c10d::ReduceOp &op) {
    void *data = in(tensors);
    if (op.op_ == c10d::ReduceOp::PREMUL_SUM) {
        const c10d::NCCLPreMulSumSupplement &given = factor_of(op);
        fillings_.back().factor = given.tensor_factor.defined()
                                      ? given.tensor_factor.reshape({})
                                      : at::native::wrapped_scalar_tensor(given.double_factor);
    }
    return data;
}

// One kernel joins a whole list.
static void join(at::Tensor &whole, at::TensorList parts) {
    std::vector<at::Tensor> rows;
    for (const at::Tensor &part : parts)
        rows.push_back(part.reshape(-1));
    at::cat_out(whole, rows);
}

void Buffers::copy_in() {
    if (fillings_.empty())
        return;
    Unrecorded guard;
    for (auto &[whole, parts, factor] : std::exchange(fillings_, {})) {
        at::Tensor target = parts.size() == 1 ? whole.view(parts.front().sizes()) : whole;
        if (parts.size() > 1)
            join(target, parts);
        if (factor.defined())
            at::mul_out(target, parts.size() == 1 ? parts.front() : target, factor);
        else if (parts.size() == 1)
            target.copy_(parts.front());
    }
}

void Buffers::copy_back() const {
    Unrecorded guard;
    for (const Copy &copy : copies_)
        copy.to.copy_(copy.from);
}

void Buffers::record_use(c10::Stream stream) const {
    c10::impl::VirtualGuardImpl device(device_.type());
    for (const c10::Storage &storage : held_)
        device.recordDataPtrOnStream(storage.data_ptr(), stream);
    for (const Copy &copy : copies_)
        device.recordDataPtrOnStream(copy.to.storage().data_ptr(), stream);
}

// From the first byte to past the last.
static std::pair<int64_t, int64_t> extent_of(const at::Tensor &tensor) {
    int64_t last = tensor.storage_offset();
    for (int64_t dimension = 0; dimension < tensor.dim(); dimension++)
        last += (tensor.size(dimension) - 1) * tensor.stride(dimension);
    auto base = reinterpret_cast<int64_t>(tensor.storage().data());
    int64_t element = tensor.element_size();
    return {base + tensor.storage_offset() * element, base + (last + 1) * element};
}

bool may_overlap(at::TensorList some, at::TensorList others) {
    // Each end counts for its own list, and a start comes after an end at the same address.
    std::vector<std::tuple<int64_t, int, int>> ends;
    for (int list : {0, 1}) {
        for (const at::Tensor &tensor : list == 0 ? some : others) {
            if (tensor.numel() == 0)
                continue;
            auto [start, end] = extent_of(tensor);
            ends.emplace_back(start, 1, list);
            ends.emplace_back(end, -1, list);
        }
    }
    std::sort(ends.begin(), ends.end());
    std::array<int, 2> open{};
    return std::any_of(ends.begin(), ends.end(), [&](const auto &next) {
        open[std::get<2>(next)] += std::get<1>(next);
        return open[0] > 0 && open[1] > 0;
    });
}

bool may_overlap(at::TensorList tensors) {
    std::vector<std::pair<int64_t, int64_t>> extents;
    for (const at::Tensor &tensor : tensors) {
        if (tensor.numel() > 0)
            extents.push_back(extent_of(tensor));
    }
    std::sort(extents.begin(), extents.end());
    auto overlap = [](const auto &first, const auto &next) { return next.first < first.second; };
    return std::adjacent_find(extents.begin(), extents.end(), overlap) != extents.end();
}

} // namespace muster_torch
