// The collectives. Each checks its tensors and names muster's arguments.
#include "backend.h"

#include "device_operation.h"

#include <thread>

namespace muster_torch {

// ---- Checks ----

static void check_dtype(const at::Tensor &tensor, const at::Tensor &model) {
    TORCH_CHECK_TYPE(tensor.scalar_type() == model.scalar_type(),
                     "the tensors of this call must have one dtype, not ", model.scalar_type(),
                     " and ", tensor.scalar_type());
}

static void check_holds(const at::Tensor &whole, int blocks, const at::Tensor &block) {
    check_dtype(whole, block);
    TORCH_CHECK_VALUE(whole.numel() == blocks * block.numel(), "a tensor has ", whole.numel(),
                      " elements where ", blocks, " x ", block.numel(), " are needed");
}

static void check_list(at::TensorList list, int size, const at::Tensor &model) {
    TORCH_CHECK_VALUE(list.size() == static_cast<size_t>(size), "the list has ", list.size(),
                      " tensors, but the group has ", size, " ranks");
    for (const at::Tensor &tensor : list)
        check_dtype(tensor, model);
}

static void check_even_list(at::TensorList list, int size, const at::Tensor &block) {
    check_list(list, size, block);
    for (const at::Tensor &tensor : list)
        check_holds(tensor, 1, block);
}

static void check_pairs(const Tensors &outputs, const Tensors &inputs) {
    TORCH_CHECK_VALUE(outputs.size() == inputs.size(), "there are ", inputs.size(), " inputs and ",
                      outputs.size(), " outputs");
}

static bool is_even(const std::vector<size_t> &counts) {
    return std::adjacent_find(counts.begin(), counts.end(), std::not_equal_to()) == counts.end();
}

static int root_of(int64_t root, int size) {
    TORCH_CHECK_VALUE(root >= 0 && root < size, "the root is rank ", root,
                      ", but the group has ranks 0 to ", size - 1);
    return static_cast<int>(root);
}

template <typename CallOptions>
static Request request(const Kind &kind, at::TensorList inputs, at::TensorList outputs,
                       const CallOptions &options) {
    TORCH_CHECK_VALUE(!inputs.empty() || !outputs.empty(), "the list of tensors is empty");
    c10::Device device = (inputs.empty() ? outputs : inputs).front().device();
    return {kind, inputs, outputs, device, options.timeout, options.asyncOp};
}

// ---- muster's calls ----

static Post single(const muster_collective &entry) {
    return [entry](muster_group *group, muster_call *call) {
        auto [kind, in, out, count, dtype, op, root] = entry;
        switch (kind) {
        case MUSTER_BROADCAST:
            return muster_broadcast(group, out, count, dtype, root, call);
        case MUSTER_ALL_REDUCE:
            return muster_all_reduce(group, in, out, count, dtype, op, call);
        case MUSTER_REDUCE:
            return muster_reduce(group, in, out, count, dtype, op, root, call);
        case MUSTER_REDUCE_SCATTER:
            return muster_reduce_scatter(group, in, out, count, dtype, op, call);
        case MUSTER_ALL_GATHER:
            return muster_all_gather(group, in, out, count, dtype, call);
        case MUSTER_GATHER:
            return muster_gather(group, in, out, count, dtype, root, call);
        case MUSTER_SCATTER:
            return muster_scatter(group, in, out, count, dtype, root, call);
        default:
            return muster_all_to_all(group, in, out, count, dtype, call);
        }
    };
}

// One that only moves data, in blocks like this one.
static muster_collective moving(muster_kind kind, const void *in, void *out,
                                const at::Tensor &block, int root = 0) {
    Elements data = elements_of(block);
    return {kind, in, out, data.count, data.dtype, MUSTER_SUM, root};
}

static Post coalesced(size_t length, c10::function_ref<muster_collective(size_t)> make_entry) {
    std::vector<muster_collective> entries(length);
    for (size_t i = 0; i < length; i++)
        entries[i] = make_entry(i);
    return [entries = std::move(entries)](muster_group *group, muster_call *call) {
        return muster_coalesce(group, entries.data(), entries.size(), call);
    };
}

// An all-gather or a reduce-scatter, with these counts in place of the entry's.
static Post with_counts(const muster_collective &entry, std::vector<size_t> counts) {
    if (is_even(counts))
        return single(entry);
    return [entry, counts = std::move(counts)](muster_group *group, muster_call *call) {
        if (entry.kind == MUSTER_ALL_GATHER)
            return muster_all_gather_v(group, entry.in, entry.out, counts.data(), entry.dtype,
                                       call);
        return muster_reduce_scatter_v(group, entry.in, entry.out, counts.data(), entry.dtype,
                                       entry.op, call);
    };
}

// ---- Barrier and broadcast ----

// The stream's own wait would not answer Ctrl-C.
static void await_stream(Group &group, c10::Stream stream) {
    constexpr std::chrono::microseconds NAP{50};
    group.wait([&](int64_t ms) {
        auto end = std::chrono::steady_clock::now() + milliseconds(ms);
        while (!stream.query()) {
            if (std::chrono::steady_clock::now() >= end)
                return MUSTER_PENDING;
            std::this_thread::sleep_for(NAP);
        }
        return MUSTER_OK;
    });
}

// Like NCCL's, it comes after the work that is on the current stream. Without `device_id` some
// ranks may have no device yet, so then they meet on the host.
Work Backend::barrier(const c10d::BarrierOptions &options) {
    Request meeting{kinds::BARRIER, {}, {}, at::kCPU, options.timeout};
    meeting.is_async = options.asyncOp;
    if (auto used = device(); used && is_eager_)
        meeting.device = *used;
    else if (used)
        await_stream(*host_, current_stream(*used));
    if (meeting.device.is_cpu() && settings_.has_group_lanes())
        note_barrier_on_host();
    Work work = run(meeting, [](Buffers & /*buffers*/) -> Post { return muster_barrier; });
    if (!options.asyncOp) {
        for (const auto &earlier : backlog_->all())
            earlier->await_outputs();
    }
    return work;
}

// Any barrier that times out names all the ranks that are missing, on every rank.
void Backend::monitoredBarrier(const c10d::BarrierOptions &options, bool /*waits_for_all*/) {
    Request meeting{kinds::BARRIER, {}, {}, at::kCPU, options.timeout};
    if (options.timeout == milliseconds(0)) // which other calls take for the group's
        meeting.timeout = milliseconds(1);
    meeting.is_async = false;
    run(meeting, [](Buffers & /*buffers*/) -> Post { return muster_barrier; });
}

Work Backend::broadcast(Tensors &tensors, const c10d::BroadcastOptions &options) {
    const at::Tensor &tensor = only(tensors);
    int root = root_of(options.rootRank, size_);
    return run(request(kinds::BROADCAST, tensors, tensors, options), [&](Buffers &buffers) {
        void *data = rank_ == root ? buffers.in(tensor) : buffers.out(tensor);
        return single(moving(MUSTER_BROADCAST, data, data, tensor, root));
    });
}

// ---- Reductions ----

static Post with_factor(Post post, Buffers &buffers, const c10d::NCCLPreMulSumSupplement &given,
                        const at::Tensor &model) {
    bool is_on_device = given.tensor_factor.defined() && !given.tensor_factor.is_cpu();
    at::Tensor factor = given.tensor_factor.defined()
                            ? given.tensor_factor.detach().reshape({}).to(model.dtype())
                            : at::scalar_tensor(given.double_factor, model.dtype());
    // The call may be made later, by when the program may have changed a factor on the host.
    at::Tensor kept = is_on_device ? at::Tensor() : factor.clone();
    const void *address = is_on_device ? buffers.in(factor) : kept.const_data_ptr();
    return [post = std::move(post), kept, address](muster_group *group, muster_call *call) {
        call->factor = address;
        call->flags |= kept.defined() ? 0 : MUSTER_FACTOR_ON_DEVICE;
        return post(group, call);
    };
}

// NCCL applies a PREMUL_SUM's factor itself. Elsewhere the input is multiplied into staging.
Work Backend::run_reduction(const Request &request, const c10d::ReduceOp &op,
                            PrepareReduction prepare) {
    std::shared_ptr<Group> group = group_on(request.device);
    return run_on(group, request, [&](Buffers &buffers) {
        const at::Tensor &model = request.inputs.front();
        if (op.op_ != c10d::ReduceOp::PREMUL_SUM || !model.is_floating_point() ||
            !group->uses_nccl())
            return prepare(buffers, op);
        return with_factor(prepare(buffers, c10d::ReduceOp::SUM), buffers, factor_of(op), model);
    });
}

static muster_collective reduction_in_place(Buffers &buffers, const at::Tensor &tensor,
                                            const c10d::ReduceOp &op, bool gets_result) {
    Elements data = elements_of(tensor);
    muster_collective entry{MUSTER_ALL_REDUCE,        nullptr, nullptr, data.count, data.dtype,
                            reduction_of(op, tensor), 0};
    if (gets_result && op.op_ != c10d::ReduceOp::PREMUL_SUM) {
        entry.in = entry.out = buffers.in_out(tensor);
    } else {
        entry.in = buffers.operand(tensor, op);
        entry.out = gets_result ? buffers.out(tensor) : nullptr;
    }
    return entry;
}

Work Backend::allreduce(Tensors &tensors, const c10d::AllreduceOptions &options) {
    const at::Tensor &tensor = only(tensors);
    if (tensor.is_sparse())
        return allreduce_sparse(tensors, options);
    Request all = request(kinds::ALL_REDUCE, tensors, tensors, options);
    return run_reduction(all, options.reduceOp, [&](Buffers &buffers, const c10d::ReduceOp &op) {
        return single(reduction_in_place(buffers, tensor, op, true));
    });
}

Work Backend::reduce(Tensors &tensors, const c10d::ReduceOptions &options) {
    const at::Tensor &tensor = only(tensors);
    int root = root_of(options.rootRank, size_);
    Request all = request(kinds::REDUCE, tensors, tensors, options);
    return run_reduction(all, options.reduceOp, [&](Buffers &buffers, const c10d::ReduceOp &op) {
        auto entry = reduction_in_place(buffers, tensor, op, rank_ == root);
        entry.kind = MUSTER_REDUCE;
        entry.root = root;
        return single(entry);
    });
}

Work Backend::allreduce_coalesced(Tensors &tensors,
                                  const c10d::AllreduceCoalescedOptions &options) {
    return run(request(kinds::ALL_REDUCES, tensors, tensors, options), [&](Buffers &buffers) {
        return coalesced(tensors.size(), [&](size_t i) {
            return reduction_in_place(buffers, tensors[i], options.reduceOp, true);
        });
    });
}

// The sizes must be known before the entries can be gathered, so it is over when it returns.
Work Backend::allreduce_sparse(Tensors &tensors, const c10d::AllreduceOptions &options) {
    at::NoGradGuard guard;
    at::Tensor &tensor = only(tensors);
    TORCH_CHECK_VALUE(options.reduceOp.op_ == c10d::ReduceOp::SUM,
                      "sparse tensors can only be summed");
    // Along the first dimension, with lengths[r] rows from rank r.
    auto gather_rows = [&](const at::Tensor &rows, at::IntArrayRef lengths) {
        std::vector<int64_t> shape = rows.sizes().vec();
        shape[0] = std::accumulate(lengths.begin(), lengths.end(), int64_t{0});
        at::Tensor all = rows.new_empty(shape);
        TensorLists outputs{all.split_with_sizes(lengths)};
        Tensors inputs{rows};
        allgather(outputs, inputs, {options.timeout})->wait();
        return all;
    };
    at::Tensor own = tensor.coalesce();
    at::Tensor length = at::full(1, own._nnz(), own.indices().options());
    at::Tensor counted = gather_rows(length, std::vector<int64_t>(size_, 1)).cpu();
    at::IntArrayRef lengths(counted.const_data_ptr<int64_t>(), size_);
    at::Tensor indices = gather_rows(own.indices().t(), lengths).t();
    at::Tensor values = gather_rows(own.values(), lengths);
    tensor.copy_(at::sparse_coo_tensor(indices, values, own.sizes(), own.options()).coalesce());
    auto done = c10::make_intrusive<Bundle>(rank_);
    done->add(tensors);
    return done;
}

static muster_collective reduce_scatter_entry(Buffers &buffers, const at::Tensor &output,
                                              const at::Tensor &input, int size,
                                              const c10d::ReduceOp &op) {
    check_holds(input, size, output);
    Elements block = elements_of(output);
    return {MUSTER_REDUCE_SCATTER,
            buffers.operand(input, op),
            buffers.out(output),
            block.count,
            block.dtype,
            reduction_of(op, output),
            0};
}

Work Backend::_reduce_scatter_base(at::Tensor &output, at::Tensor &input,
                                   const c10d::ReduceScatterOptions &options) {
    Request all = request(kinds::REDUCE_SCATTER_TENSOR, input, output, options);
    return run_reduction(all, options.reduceOp, [&](Buffers &buffers, const c10d::ReduceOp &op) {
        return single(reduce_scatter_entry(buffers, output, input, size_, op));
    });
}

Work Backend::reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                              const c10d::ReduceScatterOptions &options) {
    check_pairs(outputs, inputs);
    return run(request(kinds::REDUCE_SCATTER_TENSORS, inputs, outputs, options),
               [&](Buffers &buffers) {
                   return coalesced(inputs.size(), [&](size_t i) {
                       return reduce_scatter_entry(buffers, outputs[i], inputs[i], size_,
                                                   options.reduceOp);
                   });
               });
}

Work Backend::reduce_scatter(Tensors &outputs, TensorLists &inputs,
                             const c10d::ReduceScatterOptions &options) {
    const at::Tensor &output = only(outputs);
    const Tensors &blocks = only(inputs);
    check_list(blocks, size_, output);
    check_holds(blocks[rank_], 1, output);
    Request all = request(kinds::REDUCE_SCATTER, blocks, outputs, options);
    return run_reduction(all, options.reduceOp, [&](Buffers &buffers, const c10d::ReduceOp &op) {
        auto entry =
            moving(MUSTER_REDUCE_SCATTER, buffers.operand(blocks, op), buffers.out(output), output);
        entry.op = reduction_of(op, output);
        return with_counts(entry, counts_of(blocks));
    });
}

// ---- Gathering and scattering ----

static muster_collective all_gather_entry(Buffers &buffers, void *out, const at::Tensor &input) {
    return moving(MUSTER_ALL_GATHER, buffers.in(input), out, input);
}

Work Backend::_allgather_base(at::Tensor &output, at::Tensor &input,
                              const c10d::AllgatherOptions &options) {
    check_holds(output, size_, input);
    return run(request(kinds::ALL_GATHER_TENSOR, input, output, options), [&](Buffers &buffers) {
        return single(all_gather_entry(buffers, buffers.out(output), input));
    });
}

Work Backend::allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs,
                                              const c10d::AllgatherOptions &options) {
    check_pairs(outputs, inputs);
    return run(request(kinds::ALL_GATHER_TENSORS, inputs, outputs, options), [&](Buffers &buffers) {
        return coalesced(inputs.size(), [&](size_t i) {
            check_holds(outputs[i], size_, inputs[i]);
            return all_gather_entry(buffers, buffers.out(outputs[i]), inputs[i]);
        });
    });
}

Work Backend::allgather(TensorLists &outputs, Tensors &inputs,
                        const c10d::AllgatherOptions &options) {
    const at::Tensor &input = only(inputs);
    const Tensors &blocks = only(outputs);
    check_list(blocks, size_, input);
    check_holds(blocks[rank_], 1, input);
    return run(request(kinds::ALL_GATHER, inputs, blocks, options), [&](Buffers &buffers) {
        return with_counts(all_gather_entry(buffers, buffers.out(blocks), input),
                           counts_of(blocks));
    });
}

// outputs[r][i] gets inputs[i] of rank r.
Work Backend::allgather_coalesced(TensorLists &outputs, Tensors &inputs,
                                  const c10d::AllgatherOptions &options) {
    Tensors all;
    TensorLists columns(inputs.size());
    for (const Tensors &row : outputs) {
        check_pairs(row, inputs);
        all.insert(all.end(), row.begin(), row.end());
        for (size_t i = 0; i < row.size(); i++)
            columns[i].push_back(row[i]);
    }
    return run(request(kinds::ALL_GATHERS, inputs, all, options), [&](Buffers &buffers) {
        return coalesced(inputs.size(), [&](size_t i) {
            check_even_list(columns[i], size_, inputs[i]);
            return all_gather_entry(buffers, buffers.out(columns[i]), inputs[i]);
        });
    });
}

// The root's list, which the other ranks do not have.
static at::TensorList blocks_at_root(TensorLists &lists, bool is_root, int size,
                                     const at::Tensor &block) {
    if (!is_root)
        return {};
    check_even_list(only(lists), size, block);
    return lists.front();
}

Work Backend::gather(TensorLists &outputs, Tensors &inputs, const c10d::GatherOptions &options) {
    const at::Tensor &input = only(inputs);
    int root = root_of(options.rootRank, size_);
    at::TensorList blocks = blocks_at_root(outputs, rank_ == root, size_, input);
    return run(request(kinds::GATHER, inputs, blocks, options), [&](Buffers &buffers) {
        void *out = rank_ == root ? buffers.out(blocks) : nullptr;
        return single(moving(MUSTER_GATHER, buffers.in(input), out, input, root));
    });
}

Work Backend::gather_single(at::Tensor &output, at::Tensor &input,
                            const c10d::GatherOptions &options) {
    int root = root_of(options.rootRank, size_);
    if (rank_ == root)
        check_holds(output, size_, input);
    return run(request(kinds::GATHER, input, output, options), [&](Buffers &buffers) {
        void *out = rank_ == root ? buffers.out(output) : nullptr;
        return single(moving(MUSTER_GATHER, buffers.in(input), out, input, root));
    });
}

Work Backend::scatter(Tensors &outputs, TensorLists &inputs, const c10d::ScatterOptions &options) {
    const at::Tensor &output = only(outputs);
    int root = root_of(options.rootRank, size_);
    at::TensorList blocks = blocks_at_root(inputs, rank_ == root, size_, output);
    return run(request(kinds::SCATTER, blocks, outputs, options), [&](Buffers &buffers) {
        void *in = rank_ == root ? buffers.in(blocks) : nullptr;
        return single(moving(MUSTER_SCATTER, in, buffers.out(output), output, root));
    });
}

// ---- All to all ----
// Always with counts, as a rank cannot tell whether the other ranks' blocks are even.

static Post exchange(const muster_collective &entry, std::vector<size_t> in_counts,
                     std::vector<size_t> out_counts) {
    return [entry, in_counts = std::move(in_counts),
            out_counts = std::move(out_counts)](muster_group *group, muster_call *call) {
        return muster_all_to_all_v(group, entry.in, in_counts.data(), entry.out, out_counts.data(),
                                   entry.dtype, call);
    };
}

static std::vector<size_t> counts_of_splits(const at::Tensor &tensor, at::IntArrayRef splits,
                                            int size) {
    TORCH_CHECK_VALUE(tensor.dim() > 0, "a tensor without dimensions cannot be split");
    int64_t rows = tensor.size(0);
    size_t row = rows ? elements_of(tensor).count / rows : 0;
    if (splits.empty()) {
        TORCH_CHECK_VALUE(rows % size == 0, rows, " rows cannot be split evenly among ", size,
                          " ranks");
        return std::vector<size_t>(size, rows / size * row);
    }
    auto is_possible = [rows](int64_t split) { return split >= 0 && split <= rows; };
    TORCH_CHECK_VALUE(splits.size() == static_cast<size_t>(size) &&
                          std::all_of(splits.begin(), splits.end(), is_possible) &&
                          std::accumulate(splits.begin(), splits.end(), int64_t{0}) == rows,
                      "the splits ", splits, " do not divide ", rows, " rows among ", size,
                      " ranks");
    std::vector<size_t> counts;
    for (int64_t split : splits)
        counts.push_back(split * row);
    return counts;
}

Work Backend::alltoall_base(at::Tensor &output, at::Tensor &input,
                            std::vector<int64_t> &output_splits, std::vector<int64_t> &input_splits,
                            const c10d::AllToAllOptions &options) {
    check_dtype(output, input);
    std::vector<size_t> in_counts = counts_of_splits(input, input_splits, size_);
    std::vector<size_t> out_counts = counts_of_splits(output, output_splits, size_);
    Request all = request(kinds::ALL_TO_ALL_TENSOR, input, output, options);
    all.input_splits = input_splits;
    all.output_splits = output_splits;
    return run(all, [&](Buffers &buffers) {
        return exchange(moving(MUSTER_ALL_TO_ALL, buffers.in(input), buffers.out(output), input),
                        std::move(in_counts), std::move(out_counts));
    });
}

static Post exchange_lists(Buffers &buffers, const Tensors &outputs, const Tensors &inputs) {
    std::vector<const void *> in;
    std::vector<void *> out;
    for (size_t rank = 0; rank < inputs.size(); rank++) {
        in.push_back(buffers.in(inputs[rank]));
        out.push_back(buffers.out(outputs[rank]));
    }
    return [in = std::move(in), out = std::move(out), in_counts = counts_of(inputs),
            out_counts = counts_of(outputs),
            dtype = elements_of(inputs.front()).dtype](muster_group *group, muster_call *call) {
        return muster_all_to_all_list(group, in.data(), in_counts.data(), out.data(),
                                      out_counts.data(), dtype, call);
    };
}

// On a shared GPU a list would go through staging in small pieces, so joining it is quicker.
Work Backend::alltoall(Tensors &outputs, Tensors &inputs, const c10d::AllToAllOptions &options) {
    Request all = request(kinds::ALL_TO_ALL, inputs, outputs, options);
    check_pairs(outputs, inputs);
    check_list(inputs, size_, inputs.front());
    check_list(outputs, size_, inputs.front());
    std::shared_ptr<Group> group = group_on(all.device);
    return run_on(group, all, [&](Buffers &buffers) {
        if (group->uses_nccl() && !may_overlap(inputs, outputs) && !may_overlap(outputs))
            return exchange_lists(buffers, outputs, inputs);
        return exchange(
            moving(MUSTER_ALL_TO_ALL, buffers.in(inputs), buffers.out(outputs), inputs.front()),
            counts_of(inputs), counts_of(outputs));
    });
}

} // namespace muster_torch
