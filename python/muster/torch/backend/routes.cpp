// A backend's muster groups, and which of them an operation takes.
#include "backend.h"

#include "interpreter.h"

#include <c10/util/ScopeExit.h>

namespace muster_torch {

std::shared_ptr<Group> Backend::open(const Venue &venue, int rank, int size,
                                     std::optional<c10::Device> device,
                                     std::optional<milliseconds> timeout) {
    muster_options options{};
    std::string device_name = device ? c10::str("cuda:", int{device->index()}) : "cpu";
    options.rank = rank;
    options.world_size = size;
    options.device = device_name.c_str();
    options.timeout_ms = timeout.value_or(timeouts_.current()).count();
    if (device) {
        options.flags = MUSTER_GUARD_STREAMS |
                        (settings_.is_high_priority ? MUSTER_HIGH_PRIORITY : 0) |
                        (settings_.checks_nan ? MUSTER_CHECK_NAN : 0);
        options.min_ctas = settings_.min_ctas;
        options.max_ctas = settings_.max_ctas;
        options.gpu_lanes = settings_.gpu_lanes.c_str();
    }
    return std::make_shared<Group>(venue, options, maker_);
}

std::string Backend::pair_name(int peer) const {
    return c10::str("cuda:", std::min(rank_, peer), "-", std::max(rank_, peer));
}

// These two under the mutex.
void Backend::check_not_destroyed() const {
    TORCH_CHECK_WITH(DistBackendError, !is_shut_down_, "the process group has been destroyed");
}

void Backend::check_may_use(c10::Device device) const {
    check_not_destroyed();
    check_has_peers();
    TORCH_CHECK_VALUE(device_.value_or(device) == device, "rank ", rank_, " of this group uses ",
                      device_.value_or(device), ", so it cannot take a tensor on ", device);
}

// Under the mutex.
std::shared_ptr<Group> Backend::open_once(int key, c10::Device device) {
    check_may_use(device);
    if (auto found = device_groups_.find(key); found != device_groups_.end())
        return found->second;
    auto group = key == ALL_RANKS ? open(venue_.within("cuda"), rank_, size_, device)
                                  : open(venue_.within(pair_name(key)), rank_ > key,
                                         key == rank_ ? 1 : 2, device);
    device_ = device;
    host_->adopt(*group);
    describe_group(key, *group);
    return device_groups_[key] = group;
}

std::shared_ptr<Group> Backend::group_on(c10::Device device) {
    if (device.is_cpu())
        return host_;
    WithoutGil released;
    std::lock_guard lock(mutex_);
    return open_once(ALL_RANKS, device);
}

// The group of all ranks forms only once they have all named their devices, which
// a bystander may never do. So a rank that transfers before its first collective opens a group for
// the pair, and says so in the store. One that transfers later finds that note, if there is one,
// since its peer wrote it before it joined the group of all ranks.
int Backend::choose_key_for(int peer, std::unique_lock<std::mutex> &lock) {
    std::string note = venue_.within(pair_name(peer)).name;
    auto all = device_groups_.find(ALL_RANKS);
    if (all == device_groups_.end()) {
        store_->set(note, std::vector<uint8_t>{1});
        return peer;
    }
    std::shared_ptr<Group> group = all->second;
    Store store = store_;
    lock.unlock();
    auto relock = c10::make_scope_exit([&] { lock.lock(); });
    group->await_forming();
    return store->check({note}) ? peer : ALL_RANKS;
}

int Backend::key_for(int peer, bool is_in_batch, std::unique_lock<std::mutex> &lock) {
    if (is_eager_)
        return ALL_RANKS;
    // As in ProcessGroupNCCL, so that transfers and collectives hold each other up only as there.
    if (settings_.has_group_lanes() && !(is_in_batch && has_met_without_device_))
        return is_in_batch ? ALL_RANKS : peer;
    if (size_ == 2 && peer != rank_)
        return ALL_RANKS;
    if (!keys_by_peer_.contains(peer))
        keys_by_peer_.emplace(peer, choose_key_for(peer, lock));
    return keys_by_peer_[peer];
}

// ProcessGroupNCCL's barrier guesses a device and connects, after which a batch needs only its own
// ranks. A wrong guess would tie this backend to the wrong device, so such batches go by pairs.
void Backend::note_barrier_on_host() {
    WithoutGil released;
    std::lock_guard lock(mutex_);
    has_met_without_device_ |= !device_groups_.contains(ALL_RANKS);
}

Backend::Route Backend::route_to(int peer, c10::Device device, bool is_in_batch) {
    TORCH_CHECK_VALUE(peer >= 0 && peer < size_, "the peer is rank ", peer,
                      ", but the group has ranks 0 to ", size_ - 1);
    if (device.is_cpu())
        return {HOST, host_, peer};
    WithoutGil released;
    std::unique_lock lock(mutex_);
    check_may_use(device);
    int key = key_for(peer, is_in_batch, lock);
    return {key, open_once(key, device), key == ALL_RANKS ? peer : peer > rank_};
}

// PyTorch asks this of a Gloo group too, which is seldom given a CUDA tensor.
void Backend::eagerConnectSingleDevice(at::Device device) {
    if (settings_.replaces_gloo() || device.is_cpu())
        return;
    if (has_peers_) {
        group_on(device);
    } else {
        WithoutGil released;
        std::lock_guard lock(mutex_);
        device_ = device;
    }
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

std::shared_ptr<Group> Backend::host() {
    WithoutGil released;
    std::lock_guard lock(mutex_);
    return host_;
}

std::optional<c10::Device> Backend::device() {
    WithoutGil released;
    std::lock_guard lock(mutex_);
    return device_;
}

// ---- Names ----

// Under the mutex, like the next.
std::vector<int> Backend::job_ranks_of(const std::vector<int> &ranks) const {
    std::vector<int> found(ranks.size());
    std::ranges::transform(ranks, found.begin(), [this](int rank) { return job_ranks_[rank]; });
    return found;
}

void Backend::describe_group(int key, Group &group) const {
    bool has_description = !getGroupDesc().empty() && getGroupDesc() != "undefined";
    std::vector<int> pair{std::min(rank_, key), std::max(rank_, key)};
    group.describe(has_description ? getGroupDesc() : getGroupUid(),
                   key == HOST || key == ALL_RANKS ? job_ranks_ : job_ranks_of(pair));
}

void Backend::set_job_ranks(const std::vector<int> &job_ranks) {
    TORCH_CHECK_VALUE(job_ranks.size() == job_ranks_.size(), "the group has ", size_,
                      " ranks, but ", job_ranks.size(), " global ranks are named");
    WithoutGil released;
    std::lock_guard lock(mutex_);
    job_ranks_ = job_ranks;
    is_whole_job_ = false;
    describe_groups();
}

// Under the mutex.
void Backend::describe_groups() {
    describe_group(HOST, *host_);
    for (const auto &[key, group] : device_groups_)
        describe_group(key, *group);
}

// PyTorch names a backend some time after making it, and does not tell it so.
const std::shared_ptr<const Identity> &Backend::identity() {
    if (has_identity_)
        return identity_;
    WithoutGil released;
    std::lock_guard lock(mutex_);
    if (!has_identity_) {
        describe_groups();
        identity_ = std::make_shared<Identity>(
            Identity{id_, rank_, getGroupUid(), getGroupDesc(), job_ranks_});
        has_identity_ = true;
    }
    return identity_;
}

} // namespace muster_torch
