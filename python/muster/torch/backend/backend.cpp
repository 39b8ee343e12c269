// A backend's groups and children, and running an operation on them.
#include "backend.h"

#include "device_operation.h"
#include "host_operation.h"
#include "interpreter.h"

#include <c10/util/hash.h>

#include <unistd.h>

namespace muster_torch {

constexpr int SHRINK_ABORT = 1;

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

c10::intrusive_ptr<Backend> Backend::create(const Venue &venue, int rank, int size,
                                            const Settings &settings) {
    auto backend = c10::make_intrusive<Backend>(venue, rank, size, settings);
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

Backend::Backend(Venue venue, int rank, int size, const Settings &settings)
    : c10d::Backend(rank, size), id_(++registry().last_id), venue_(std::move(venue)),
      settings_(settings), owner_(getpid()), timeout_(settings.timeout),
      host_(open(venue_, rank, size, std::nullopt)) {
    init();
}

// ---- Groups ----

std::shared_ptr<Group> Backend::open(const Venue &venue, int rank, int size,
                                     std::optional<c10::Device> device) {
    muster_options options{};
    std::string device_name = device ? c10::str("cuda:", int{device->index()}) : "cpu";
    options.rank = rank;
    options.world_size = size;
    options.device = device_name.c_str();
    options.timeout_ms = timeout_.load().count();
    if (device) {
        options.flags =
            MUSTER_GUARD_STREAMS | (settings_.is_high_priority ? MUSTER_HIGH_PRIORITY : 0);
        options.min_ctas = settings_.min_ctas;
        options.max_ctas = settings_.max_ctas;
    }
    return std::make_shared<Group>(venue, options, maker_);
}

std::shared_ptr<Group> Backend::open_once(int key, c10::Device device) {
    WithoutGil released;
    std::lock_guard lock(mutex_);
    TORCH_CHECK_WITH(DistBackendError, !is_shut_down_, "the process group has been destroyed");
    TORCH_CHECK_VALUE(device_.value_or(device) == device, "rank ", rank_, " of this group uses ",
                      device_.value_or(device), ", so it cannot take a tensor on ", device);
    if (auto found = device_groups_.find(key); found != device_groups_.end())
        return found->second;
    std::shared_ptr<Group> group;
    if (key == ALL_RANKS) {
        group = open(venue_.within("cuda"), rank_, size_, device);
    } else {
        std::string pair = c10::str("cuda:", std::min(rank_, key), "-", std::max(rank_, key));
        group = open(venue_.within(pair), rank_ > key, key == rank_ ? 1 : 2, device);
    }
    device_ = device;
    return device_groups_[key] = group;
}

std::shared_ptr<Group> Backend::group_on(c10::Device device) {
    return device.is_cpu() ? host_ : open_once(ALL_RANKS, device);
}

// A group forms only once all its ranks have named their devices. Without `device_id` a bystander
// may never do that, so the two ends of a transfer get a group of their own.
Backend::Route Backend::route_to(int peer, c10::Device device) {
    TORCH_CHECK_VALUE(peer >= 0 && peer < size_, "the peer is rank ", peer,
                      ", but the group has ranks 0 to ", size_ - 1);
    if (device.is_cpu())
        return {HOST, host_, peer};
    if (is_eager_ || (size_ == 2 && peer != rank_))
        return {ALL_RANKS, open_once(ALL_RANKS, device), peer};
    return {peer, open_once(peer, device), peer > rank_};
}

void Backend::eagerConnectSingleDevice(at::Device device) {
    group_on(device);
    is_eager_ = true;
}

std::vector<std::shared_ptr<Group>> Backend::groups() {
    WithoutGil released; // whoever holds the mutex may be asking for the GIL
    std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Group>> all;
    for (const auto &[key, group] : device_groups_)
        all.push_back(group);
    all.push_back(host_);
    return all;
}

std::optional<c10::Device> Backend::device() {
    WithoutGil released;
    std::lock_guard lock(mutex_);
    return device_;
}

muster_status Backend::shrink_host_group(int min_size, muster_group **survivors) {
    return host_->shrink(min_size, survivors);
}

// ---- Running ----

Work Backend::run(const Request &request, Prepare prepare) {
    collectives_++;
    return run_on(group_on(request.device), request, prepare);
}

c10::intrusive_ptr<Operation> Backend::make_operation(const std::shared_ptr<Group> &group,
                                                      const Request &request) {
    if (!request.device.is_cpu()) {
        // Without `device_id` a group forms only with the peer's call, which a transfer must not
        // wait for.
        if (!request.is_transfer || is_eager_)
            group->await_forming();
        bool is_alone = size_ == 1 && !request.is_transfer;
        return c10::make_intrusive<DeviceOperation>(rank_, request, group, backlog_, is_alone);
    }
    if (request.is_transfer)
        return c10::make_intrusive<HostTransfer>(rank_, request, group, backlog_);
    return c10::make_intrusive<HostCollective>(rank_, request, group, backlog_, sequence_);
}

Work Backend::run_on(const std::shared_ptr<Group> &group, Request request, Prepare prepare) {
    WithoutGil released;
    Coalescing *open = coalescing();
    bool returns_work = request.is_async;
    request.is_async |= open != nullptr;
    request.timeout = request.timeout > kNoTimeout ? request.timeout : timeout_.load();
    backlog_->reap();
    auto operation = make_operation(group, request);
    Post post = prepare(operation->buffers());
    group->before_post(!request.device.is_cpu());
    operation->start(request, std::move(post));
    if (open)
        open->bundle->add(operation);
    return returns_work ? Work(std::move(operation)) : Work();
}

void Backend::flush() {
    host_->wait(
        [this](int64_t ms) { return sequence_->await_idle(ms) ? MUSTER_OK : MUSTER_PENDING; });
    for (const auto &group : groups())
        group->check(group->flush());
    for (const auto &operation : backlog_->all())
        operation->await_outputs();
}

// ---- Children ----

// A child is opened afresh under a name that its ranks derive alike, so others need not take part.
c10::intrusive_ptr<Backend> Backend::make_child(const std::vector<int> &ranks,
                                                const c10::intrusive_ptr<Options> &options) {
    auto own = std::find(ranks.begin(), ranks.end(), rank_);
    if (own == ranks.end())
        return {};
    if (options && options->backend != settings_.backend)
        TORCH_WARN_ONCE("muster: a child group takes only the timeout from its pg_options");
    auto inherited = settings();
    inherited->timeout = options ? options->timeout : inherited->timeout;
    std::unique_lock lock(mutex_);
    size_t id = c10::get_hash(venue_.name, ranks, child_counts_[ranks]++);
    lock.unlock();
    std::string root_name = venue_.name.substr(0, venue_.name.find('/'));
    auto child =
        create(Venue{venue_.address, root_name}.within(c10::str(std::hex, id)),
               static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()), *inherited);
    if (auto bound = device(); bound && is_eager_)
        child->eagerConnectSingleDevice(*bound);
    return child;
}

bool Backend::supportsSplitting() const {
    return true;
}

// PyTorch 2.11 splits a backend once for each type of device that it serves, with the same store.
c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store> &store,
                                                 const std::vector<int> &ranks,
                                                 const c10::intrusive_ptr<Options> &options) {
    for (int rank : ranks)
        TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "there is no rank ", rank, " in a group of ",
                          size_);
    std::unique_lock lock(mutex_);
    if (last_split_store_._unsafe_get_target() == store.get())
        return last_split_.lock();
    lock.unlock();
    c10::intrusive_ptr<c10d::Backend> child = make_child(ranks, options);
    lock.lock();
    last_split_store_ = store;
    last_split_ = child;
    return child;
}

bool Backend::supportsShrinking() const {
    return true;
}

c10::intrusive_ptr<c10d::Backend> Backend::shrink(const std::vector<int64_t> &excluded, int flags,
                                                  const c10::intrusive_ptr<Options> &options) {
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; rank++) {
        if (std::find(excluded.begin(), excluded.end(), rank) == excluded.end())
            ranks.push_back(rank);
    }
    if (flags & SHRINK_ABORT)
        abort_with("it is being shrunk");
    return make_child(ranks, options);
}

// ---- Properties ----

const std::string Backend::getBackendName() const {
    return settings_.backend;
}

c10::intrusive_ptr<Backend::Settings> Backend::settings() const {
    auto copy = c10::make_intrusive<Settings>(settings_);
    copy->timeout = timeout_;
    return copy;
}

c10::intrusive_ptr<c10d::Backend::Options> Backend::getBackendOptions() {
    return settings();
}

void Backend::setTimeout(std::chrono::milliseconds timeout) {
    timeout_ = timeout;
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
