// A call of the program's, and the group that it is made on, in PyTorch's terms.
#pragma once

#include <muster.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace muster_torch {

// A kind of call, and what PyTorch's tools call it.
struct Kind {
    c10d::OpType type;
    const char *event;       // in a profile, after the backend's name
    const char *param_comms; // in a profile's metadata
    const char *recorded;    // in the flight recorder
};

namespace kinds {
using c10d::OpType;
constexpr Kind BARRIER{OpType::BARRIER, "barrier", "barrier", "all_reduce_barrier"};
constexpr Kind BROADCAST{OpType::BROADCAST, "broadcast", "broadcast", "broadcast"};
constexpr Kind ALL_REDUCE{OpType::ALLREDUCE, "all_reduce", "allreduce", "all_reduce"};
constexpr Kind REDUCE{OpType::REDUCE, "reduce", "reduce", "reduce"};
constexpr Kind ALL_REDUCES{OpType::ALLREDUCE_COALESCED, "all_reduce", "allreduce_coalesced",
                           "allreduce_coalesced"};
constexpr Kind REDUCE_SCATTER_TENSOR{OpType::_REDUCE_SCATTER_BASE, "reduce_scatter",
                                     "_reduce_scatter_base", "_reduce_scatter_base"};
constexpr Kind REDUCE_SCATTER_TENSORS{OpType::COALESCED, "reduce_scatter",
                                      "reduce_scatter_tensor_coalesced",
                                      "reduce_scatter_tensor_coalesced"};
constexpr Kind REDUCE_SCATTER{OpType::REDUCE_SCATTER, "reduce_scatter", "reduce_scatter",
                              "reduce_scatter"};
constexpr Kind ALL_GATHER_TENSOR{OpType::_ALLGATHER_BASE, "all_gather", "_allgather_base",
                                 "_all_gather_base"};
constexpr Kind ALL_GATHER_TENSORS{OpType::COALESCED, "all_gather",
                                  "allgather_into_tensor_coalesced",
                                  "all_gather_into_tensor_coalesced"};
constexpr Kind ALL_GATHER{OpType::ALLGATHER, "all_gather", "all_gather", "all_gather"};
constexpr Kind ALL_GATHERS{OpType::ALLGATHER_COALESCED, "all_gather", "allgather_coalesced",
                           "ALLGATHER_coalesced"};
constexpr Kind GATHER{OpType::GATHER, "gather", "gather", "gather"};
constexpr Kind SCATTER{OpType::SCATTER, "scatter", "scatter", "scatter"};
constexpr Kind ALL_TO_ALL_TENSOR{OpType::ALLTOALL_BASE, "all_to_all", "all_to_allv", "all_to_all"};
constexpr Kind ALL_TO_ALL{OpType::ALLTOALL, "all_to_all", "all_to_all", "all_to_all"};
constexpr Kind SEND{OpType::SEND, "send", "send", "send"};
constexpr Kind RECV{OpType::RECV, "recv", "recv", "recv"};
constexpr Kind RECV_ANY{OpType::RECVANYSOURCE, "recvAnySource", "recv", "recv"};
constexpr Kind BATCH{OpType::COALESCED, "batch", "coalesced", "coalesced"};
} // namespace kinds

struct Transfer {
    bool sends;
    int peer; // in the process group, or MUSTER_ANY_RANK
};

struct Request {
    const Kind &kind;
    at::TensorList inputs;
    at::TensorList outputs;
    c10::Device device;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
    bool is_async = true;
    c10::ArrayRef<Transfer> transfers{}; // one for each tensor; none in a collective
    at::IntArrayRef input_splits{};
    at::IntArrayRef output_splits{};

    // The backend fills in the rest.
    const char *backend = "";
    bool has_blocking_wait = false;
    uint64_t number = 0; // among the group's collectives, or among its transfers

    bool is_transfer() const {
        return !transfers.empty();
    }
};

struct Identity {
    uint64_t id; // of the backend, unique in the process
    int rank;
    std::string name;
    std::string description;
    std::vector<int> job_ranks;
};

} // namespace muster_torch
