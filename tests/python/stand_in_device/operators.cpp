// PyTorch's operators on the device. Its memory is the host's, so the device's thread runs their
// CPU kernels, in stream order.
#include "allocator.h"
#include "streams.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>

namespace stand_in {

constexpr c10::DispatchKeySet ON_DEVICE(c10::DispatchKey::PrivateUse1);

static at::Tensor empty(c10::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                        std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                        std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(sizes, allocator(), ON_DEVICE, c10::dtype_or_default(dtype),
                                     format);
}

static at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                                std::optional<at::ScalarType> dtype,
                                std::optional<at::Layout> /*layout*/,
                                std::optional<at::Device> /*device*/,
                                std::optional<bool> /*pinned*/) {
    return at::detail::empty_strided_generic(sizes, strides, allocator(), ON_DEVICE,
                                             c10::dtype_or_default(dtype));
}

// Like a real kernel's pointer, it does not keep the memory from being freed.
static at::Tensor alias_on_cpu(const at::Tensor &tensor) {
    at::Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                                     at::TensorOptions(tensor.dtype()));
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

// A CPU tensor is read at the launch.
static at::Tensor kernel_argument(const at::Tensor &tensor) {
    if (!tensor.defined())
        return tensor;
    if (!tensor.is_cpu())
        return alias_on_cpu(tensor);
    at::Tensor copy = alias_on_cpu(tensor).clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
}

static c10::IValue kernel_argument(const c10::IValue &value) {
    if (value.isTensor())
        return kernel_argument(value.toTensor());
    if (!value.isTensorList())
        return value;
    std::vector<at::Tensor> tensors = value.toTensorVector();
    for (at::Tensor &tensor : tensors)
        tensor = kernel_argument(tensor);
    return tensors;
}

static at::Tensor &copy(at::Tensor &to, const at::Tensor &from, bool /*non_blocking*/) {
    at::Tensor source = from.expand(to.sizes());
    launch(current_stream(), [to = alias_on_cpu(to), from = kernel_argument(source)] {
        return to.copy_(from).defined();
    });
    if (to.is_cpu())
        synchronize(current_stream());
    return to;
}

static at::Tensor copy_and_resize(const at::Tensor &from, const at::Tensor &to) {
    return to.resize_(from.sizes()).copy_(from);
}

static at::Tensor copy_from(const at::Tensor &from, const at::Tensor &to, bool /*non_blocking*/) {
    return to.copy_(from);
}

static void record_stream(at::Tensor &tensor, c10::Stream stream) {
    record_use(tensor.storage().data_ptr(), static_cast<mu_stream *>(stream.native_handle()));
}

// The CPU's kernels for these touch no data.
static void change_view(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// Empty unless the operator returns the arguments that it writes, and they have their sizes.
static torch::jit::Stack outputs_among(const c10::FunctionSchema &schema,
                                       c10::ArrayRef<c10::IValue> arguments) {
    torch::jit::Stack outputs;
    for (size_t i = 0; i < arguments.size(); i++) {
        const c10::AliasInfo *alias = schema.arguments()[i].alias_info();
        if (!alias || !alias->isWrite())
            continue;
        if (!arguments[i].isTensor() || arguments[i].toTensor().numel() == 0)
            return {};
        outputs.push_back(arguments[i]);
    }
    return outputs.size() == schema.returns().size() ? outputs : torch::jit::Stack();
}

// Most operators get here with outputs that PyTorch has allocated. The rest wait for the stream.
static void run(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    size_t count = op.schema().arguments().size();
    torch::jit::Stack outputs = outputs_among(op.schema(), torch::jit::last(*stack, count));
    if (outputs.empty()) {
        at::native::cpu_fallback(op, stack, true);
        return;
    }
    torch::jit::Stack arguments;
    for (const c10::IValue &value : torch::jit::last(*stack, count))
        arguments.push_back(kernel_argument(value));
    launch(current_stream(), [op, arguments] {
        torch::jit::Stack consumed = arguments;
        op.callBoxed(consumed);
        return true;
    });
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), outputs.begin(), outputs.end());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("copy_", copy);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", copy_and_resize);
    library.impl("record_stream", record_stream);
    for (const char *name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                             "view_as_complex", "resize_", "set_.source_Storage",
                             "set_.source_Storage_storage_offset", "set_.source_Tensor"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<change_view>());
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
    library.fallback(torch::CppFunction::makeFromBoxedFunction<run>());
}

} // namespace stand_in
