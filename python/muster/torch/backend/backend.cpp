// Making a backend, running an operation on it, and its properties.
#include "backend.h"

#include "device_operation.h"
#include "host_operation.h"
#include "interpreter.h"
#include "recorder.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <unistd.h>

namespace muster_torch {

// Python never sees some backends, such as the children of a split, so they are listed here.
struct Registry {
    std::mutex mutex;
    std::vector<c10::weak_intrusive_ptr<Backend>> backends;
    std::atomic<uint64_t> last_id = 0;
};

static Registry &registry() {
    static auto *const instance = new Registry; // outlives every static destructor
    return *instance;
}

c10::intrusive_ptr<Backend> Backend::create(const Venue &venue, const Store &store, int rank,
                                            int size, const Settings &settings) {
    auto backend = c10::make_intrusive<Backend>(venue, store, rank, size, settings);
    std::lock_guard lock(registry().mutex);
    std::erase_if(registry().backends, [](const auto &known) { return known.expired(); });
    registry().backends.emplace_back(backend);
    return backend;
}

Backend::Backends Backend::newest_first() {
    Backends all;
    std::lock_guard lock(registry().mutex);
    for (const auto &known : registry().backends) {
        if (auto backend = known.lock())
            all.push_back(std::move(backend));
    }
    std::ranges::reverse(all);
    return all;
}

Backend::Backend(Venue venue, Store store, int rank, int size, const Settings &settings)
    : LikeGloo(rank, size, settings.stock_options ? settings.stock_options : settings.clone()),
      id_(++registry().last_id), rank_(rank), size_(size), settings_(settings), owner_(getpid()),
      timeouts_(settings.timeout), has_peers_(!venue.name.empty()), venue_(std::move(venue)),
      host_(has_peers_ ? open(venue_, rank, size, std::nullopt)
                       : open({"", "unconfigured"}, 0, 1, std::nullopt)),
      store_(std::move(store)), job_ranks_(size) {
    std::iota(job_ranks_.begin(), job_ranks_.end(), 0);
    init();
}

muster_status Backend::shrink_host_group(int min_size, muster_group **survivors) {
    return host()->shrink(min_size, survivors);
}

// ---- Running ----

Work Backend::run(const Request &request, Prepare prepare) {
    return run_on(group_on(request.device), request, prepare);
}

c10::intrusive_ptr<Operation> Backend::make_operation(const std::shared_ptr<Group> &group,
                                                      const Request &request) {
    if (!request.device.is_cpu()) {
        // Without `device_id` a group forms only with the peer's call, which a transfer on a pair's
        // lane must not wait for.
        if (!request.is_transfer() || is_eager_ || settings_.has_group_lanes())
            group->await_forming();
        bool is_alone = size_ == 1 && !request.is_transfer();
        return c10::make_intrusive<DeviceOperation>(
            rank_, request, group, backlog_, request.is_async ? identity() : nullptr, is_alone);
    }
    if (request.is_transfer())
        return c10::make_intrusive<HostTransfer>(rank_, request, group, backlog_);
    return c10::make_intrusive<HostCollective>(rank_, request, group, backlog_, sequence_);
}

Work Backend::run_on(const std::shared_ptr<Group> &group, Request request, Prepare prepare) {
    WithoutGil released;
    check_has_peers();
    Coalescing *open = coalescing();
    bool returns_work = request.is_async;
    request.is_async |= open != nullptr;
    request.timeout = request.timeout > kNoTimeout ? request.timeout : timeouts_.current();
    request.backend = settings_.backend.c_str();
    request.has_blocking_wait = settings_.has_blocking_wait;
    backlog_->reap();
    auto operation = make_operation(group, request);
    Post post = prepare(operation->buffers());
    group->before_post(!request.device.is_cpu());
    request.number = ++(request.is_transfer() ? transfers_ : collectives_);
    operation->number(request.number, Recorder::instance().add(identity(), request));
    with_param_comms(*identity(), request, [&] { operation->start(request, std::move(post)); });
    if (operation->is_posted())
        timeouts_.note_posted(operation->handle());
    if (open)
        open->bundle->add(operation);
    return returns_work ? Work(std::move(operation)) : Work();
}

// Somebody now waits for the transfers that had no deadline.
void Backend::start_deadlines() {
    for (const auto &operation : backlog_->all())
        operation->start_deadline();
}

void Backend::flush() {
    start_deadlines();
    host()->wait(
        [this](int64_t ms) { return sequence_->await_idle(ms) ? MUSTER_OK : MUSTER_PENDING; });
    for (const auto &group : groups())
        group->check(group->flush());
    for (const auto &operation : backlog_->all())
        operation->await_outputs();
}

bool Backend::await_launches(milliseconds limit) {
    auto deadline = std::chrono::steady_clock::now() + limit;
    bool are_launched = true;
    for (const auto &backend : newest_first()) {
        for (const auto &operation : backend->backlog_->all()) {
            if (operation->is_on_device())
                are_launched &= static_cast<DeviceOperation &>(*operation).await_launch(deadline);
        }
    }
    return are_launched;
}

void Backend::waitForPendingWorks() {
    WithoutGil released;
    flush();
}

// ---- Memory ----

std::shared_ptr<Group> Backend::group_for_memory() {
    auto used = device();
    TORCH_CHECK_WITH(DistBackendError, used,
                     "the group has no device yet; pass device_id, or run a collective first");
    auto group = group_on(*used);
    group->await_forming();
    return group;
}

void Backend::register_memory(uintptr_t address, size_t bytes) {
    auto group = group_for_memory();
    group->check(group->use([&](muster_group *open) {
        return muster_buffer_register(open, std::bit_cast<void *>(address), bytes);
    }));
}

void Backend::deregister_memory(uintptr_t address) {
    auto group = group_for_memory();
    group->check(group->use([&](muster_group *open) {
        return muster_buffer_deregister(open, std::bit_cast<void *>(address));
    }));
}

[[noreturn]] static void refuse_allocating(const char *call) {
    C10_THROW_ERROR(NotImplementedError,
                    c10::str("muster has no allocator for GPUs, so it has no ", call));
}

std::shared_ptr<c10::Allocator> Backend::getMemAllocator() {
    refuse_allocating("mem_allocator");
}

at::Tensor allocate_shared(c10::IntArrayRef sizes, at::ScalarType dtype) {
    at::detail::check_size_nonnegative(sizes);
    size_t bytes = at::detail::computeStorageNbytesContiguous(sizes, c10::elementSize(dtype));
    void *data = nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, muster_alloc(std::max<size_t>(bytes, 1), &data) == MUSTER_OK,
                     muster_last_error());
    return at::from_blob(data, sizes, muster_free, at::TensorOptions(dtype));
}

// The CPU has no index.
bool Backend::supportsTensorAlloc(c10::DeviceIndex device) {
    return device < 0;
}

at::Tensor Backend::allocateTensor(long size, at::TensorOptions options) {
    if (!options.device().is_cpu())
        refuse_allocating("allocate_tensor");
    return allocate_shared({size}, options.dtype().toScalarType());
}

// ---- Properties ----

const std::string Backend::getBackendName() const {
    return settings_.backend;
}

c10::intrusive_ptr<Settings> Backend::settings() const {
    auto copy = c10::make_intrusive<Settings>(settings_);
    copy->timeout = timeouts_.usual();
    return copy;
}

// A pair's own group has no collectives, and so no straggler.
int Backend::straggler() {
    int found = -1;
    for (const auto &group : groups()) {
        group->use([&](muster_group *open) {
            found = found < 0 ? muster_group_straggler(open) : found;
            return MUSTER_OK;
        });
    }
    return found;
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
    if (settings_.stock_options)
        return settings_.stock_options;
    return settings();
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
    timeouts_.set_usual(timeout);
    if (settings_.stock_options)
        settings_.stock_options->timeout = timeout;
}

void Backend::addEphemeralTimeout(const std::chrono::milliseconds &timeout) {
    timeouts_.extend(timeout);
}

void Backend::enableCollectivesTiming() {
    refuse_timing("_enable_collectives_timing");
}

void Backend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)> && /*hook*/) {
    refuse_timing("_register_on_completion_hook");
}

// All ranks count from 0, so there is nothing to agree on.
void Backend::setSequenceNumberForGroup() {
}

uint64_t Backend::getSequenceNumberForGroup() {
    return collectives_;
}

c10d::ErrorType Backend::getError() {
    for (const auto &group : groups()) {
        muster_status status = group->health();
        if (status != MUSTER_OK)
            return status == MUSTER_ERR_TIMEOUT ? c10d::ErrorType::TIMEOUT
                                                : c10d::ErrorType::COMM_ERROR;
    }
    return c10d::ErrorType::SUCCESS;
}

} // namespace muster_torch
