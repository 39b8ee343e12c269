// Sends and receives, alone and coalesced.
#include "backend.h"

namespace muster_torch {

static muster_status receive(Call call, const at::Tensor &tensor, int peer, int tag) {
    Elements data = elements_of(tensor);
    call.options->tag = tag;
    return muster_recv(call.group, call.buffers.out(tensor), data.count, data.dtype, peer,
                       call.options);
}

Work Backend::transfer(bool sends, Tensors &tensors, int peer, int tag) {
    // PyTorch does not end the coalescing if this throws, and later calls would never be posted.
    auto bundle = bundle_ ? std::exchange(bundle_, nullptr) : nullptr;
    const at::Tensor &tensor = only(tensors);
    Elements data = elements_of(tensor);
    Route route = route_to(peer, tensor.device());
    if (bundle) {
        bundle_ = std::move(bundle);
        Batch &batch = batches_[route.key];
        batch.group = route.group;
        batch.tensors.push_back(tensor);
        batch.transfers.push_back(
            {sends ? MUSTER_SEND : MUSTER_RECV, nullptr, data.count, data.dtype, route.peer, tag});
        return {};
    }
    if (!sends)
        return run_on(route.group,
                      {c10d::OpType::RECV, "muster:recv", tensors, tensors, tensor.device()},
                      [&](Call call) { return receive(call, tensor, route.peer, tag); });
    Request sending{c10d::OpType::SEND, "muster:send", tensors, tensors, tensor.device()};
    return run_on(route.group, sending, [&](Call call) {
        call.options->tag = tag;
        return muster_send(call.group, call.buffers.in(tensor), data.count, data.dtype, route.peer,
                           call.options);
    });
}

Work Backend::send(Tensors &tensors, int peer, int tag) {
    return transfer(true, tensors, peer, tag);
}

Work Backend::recv(Tensors &tensors, int peer, int tag) {
    return transfer(false, tensors, peer, tag);
}

Work Backend::recvAnysource(Tensors &tensors, int tag) {
    const at::Tensor &tensor = only(tensors);
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_cpu(), "only a CPU tensor can be received from any rank");
    return run_on(host_,
                  {c10d::OpType::RECVANYSOURCE, "muster:recvAnySource", tensors, tensors, at::kCPU},
                  [&](Call call) { return receive(call, tensor, MUSTER_ANY_RANK, tag); });
}

// ---- Coalescing ----
// Collectives are posted as they come, and transfers together at the end.

bool Backend::supportsCoalescing() const {
    return true;
}

void Backend::startCoalescing() {
    bundle_ = c10::make_intrusive<Bundle>(rank_);
    batches_.clear();
}

void Backend::post_batch(Batch &batch) {
    const Tensors &tensors = batch.tensors;
    Request all{c10d::OpType::COALESCED, "muster:batch", tensors, tensors, tensors[0].device()};
    run_on(batch.group, all, [&](Call call) {
        for (size_t i = 0; i < tensors.size(); i++) {
            bool sends = batch.transfers[i].direction == MUSTER_SEND;
            batch.transfers[i].data =
                sends ? call.buffers.in(tensors[i]) : call.buffers.out(tensors[i]);
        }
        return muster_batch(call.group, batch.transfers.data(), tensors.size(), call.options);
    });
}

// Going by key puts the pairs in one order on all ranks.
Work Backend::endCoalescing() {
    TORCH_CHECK(bundle_, "coalescing was not started");
    try {
        for (auto &[key, batch] : std::exchange(batches_, {}))
            post_batch(batch);
    } catch (...) {
        bundle_.reset();
        throw;
    }
    return std::exchange(bundle_, nullptr);
}

} // namespace muster_torch
