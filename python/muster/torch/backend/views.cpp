// Conjugate and negative views. PyTorch's dispatcher would hand a backend plain copies of them, and
// a result that was written to a copy would be lost. muster stages such views itself, so its groups
// get them as they are. Other backends still get the copies.
#include "views.h"

#include "backend.h"

#include <ATen/native/MathBitsFallback.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

namespace muster_torch {

static bool is_for_muster(at::ArrayRef<c10::IValue> arguments) {
    c10::intrusive_ptr<c10d::ProcessGroup> group;
    std::optional<c10::DeviceType> device;
    for (const c10::IValue &argument : arguments) {
        if (argument.isTensor())
            device = argument.toTensor().device().type();
        else if (argument.isTensorList() && !argument.toTensorList().empty())
            device = argument.toTensorList().get(0).device().type();
        else if (argument.isCustomClass() && !group)
            group = argument.toCustomClass<c10d::ProcessGroup>();
    }
    return group && device && group->hasBackends() &&
           dynamic_cast<Backend *>(group->getBackend(*device).get());
}

template <c10::DispatchKey Key> struct Resolver : at::native::MathOpFallback {
    Resolver() : MathOpFallback(Key, c10::toString(Key)) {
    }

    bool is_bit_set(const at::Tensor &tensor) override {
        return tensor.key_set().has(Key);
    }

    static void run(const c10::OperatorHandle &op, c10::DispatchKeySet keys,
                    torch::jit::Stack *stack) {
        if (is_for_muster(torch::jit::last(*stack, op.schema().arguments().size())))
            op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key),
                               stack);
        else
            Resolver().fallback_impl(op, keys, stack);
    }
};

template <c10::DispatchKey Key> static void take_over() {
    // The registrations last as long as it does.
    static auto *const library =
        new torch::Library(torch::Library::IMPL, "c10d", Key, __FILE__, __LINE__);
    c10::Dispatcher &dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName &name : dispatcher.getAllOpNames()) {
        if (name.getNamespace() == "c10d" && name.overload_name.empty() &&
            !dispatcher.findOp(name)->hasKernelForDispatchKey(Key))
            library->impl(name.name.c_str(),
                          torch::CppFunction::makeFromBoxedFunction<&Resolver<Key>::run>());
    }
}

void receive_views_unresolved() {
    take_over<c10::DispatchKey::Conjugate>();
    take_over<c10::DispatchKey::Negative>();
}

} // namespace muster_torch
