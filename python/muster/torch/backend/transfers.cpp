// Sends and receives, alone and coalesced.
#include "backend.h"

#include <c10/util/ScopeExit.h>

namespace muster_torch {

static Request transfer_request(const Kind &kind, const Tensors &tensors,
                                c10::ArrayRef<Transfer> transfers) {
    Request request{kind, tensors, tensors, tensors.front().device()};
    request.transfers = transfers;
    return request;
}

static Post sending(Buffers &buffers, const at::Tensor &tensor, int peer, int tag) {
    return [=, data = elements_of(tensor), from = buffers.in(tensor)](muster_group *group,
                                                                      muster_call *call) {
        call->tag = tag;
        return muster_send(group, from, data.count, data.dtype, peer, call);
    };
}

// Gloo takes a message that is shorter than the tensor, and leaves the rest as it was.
Post Backend::receiving(Buffers &buffers, const at::Tensor &tensor, int peer, int tag) const {
    bool accepts_fewer = settings_.replaces_gloo() && tensor.is_cpu();
    void *to = accepts_fewer ? buffers.in_out(tensor) : buffers.out(tensor);
    return [=, data = elements_of(tensor)](muster_group *group, muster_call *call) {
        call->tag = tag;
        call->flags |= accepts_fewer ? MUSTER_ACCEPT_FEWER : 0;
        return muster_recv(group, to, data.count, data.dtype, peer, call);
    };
}

Work Backend::transfer(bool sends, Tensors &tensors, int peer, int tag) {
    // PyTorch does not end the coalescing if this throws, and later calls would never be posted.
    auto abandon = c10::make_scope_exit([this] { coalescings().erase(id_); });
    const at::Tensor &tensor = only(tensors);
    Coalescing *open = coalescing();
    Route route = route_to(peer, tensor.device(), open != nullptr);
    abandon.release();
    if (open) {
        Elements data = elements_of(tensor);
        Batch &batch = open->batches[route.key];
        batch.group = route.group;
        batch.tensors.push_back(tensor);
        batch.transfers.push_back(
            {sends ? MUSTER_SEND : MUSTER_RECV, nullptr, data.count, data.dtype, route.peer, tag});
        batch.as_requested.push_back({sends, peer});
        return {};
    }
    Transfer lone{sends, peer};
    return run_on(route.group, transfer_request(sends ? kinds::SEND : kinds::RECV, tensors, lone),
                  [&](Buffers &buffers) {
                      return sends ? sending(buffers, tensor, route.peer, tag)
                                   : receiving(buffers, tensor, route.peer, tag);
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
    Transfer lone{false, MUSTER_ANY_RANK};
    return run_on(host_, transfer_request(kinds::RECV_ANY, tensors, lone), [&](Buffers &buffers) {
        return receiving(buffers, tensor, MUSTER_ANY_RANK, tag);
    });
}

// ---- Coalescing ----
// Collectives are posted as they come, and transfers together at the end.

// This thread's, by the backend's id.
std::map<uint64_t, Backend::Coalescing> &Backend::coalescings() {
    static thread_local std::map<uint64_t, Coalescing> open;
    return open;
}

Backend::Coalescing *Backend::coalescing() const {
    auto found = coalescings().find(id_);
    return found == coalescings().end() ? nullptr : &found->second;
}

// Programs for Gloo expect a work for each transfer of a batch.
bool Backend::supportsCoalescing() const {
    return !settings_.replaces_gloo();
}

void Backend::startCoalescing() {
    coalescings()[id_] = {c10::make_intrusive<Bundle>(rank_), {}};
}

void Backend::post_batch(Batch &batch) {
    const Tensors &tensors = batch.tensors;
    run_on(batch.group, transfer_request(kinds::BATCH, tensors, batch.as_requested),
           [&](Buffers &buffers) -> Post {
               for (size_t i = 0; i < tensors.size(); i++) {
                   bool sends = batch.transfers[i].direction == MUSTER_SEND;
                   batch.transfers[i].data =
                       sends ? buffers.in(tensors[i]) : buffers.out(tensors[i]);
               }
               return [all = std::move(batch.transfers)](muster_group *group, muster_call *call) {
                   return muster_batch(group, all.data(), all.size(), call);
               };
           });
}

// Going by key puts the pairs in one order on all ranks.
Work Backend::endCoalescing() {
    Coalescing *open = coalescing();
    TORCH_CHECK(open, "coalescing was not started");
    auto close = c10::make_scope_exit([this] { coalescings().erase(id_); });
    for (auto &[key, batch] : open->batches)
        post_batch(batch);
    return open->bundle;
}

} // namespace muster_torch
