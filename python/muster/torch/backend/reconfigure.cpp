// Giving a backend other peers in place, as c10d's `reconfigure` does.
#include "backend.h"

#include "interpreter.h"

namespace muster_torch {

// How long pending work may take to finish before it is cancelled.
constexpr int64_t TIME_TO_FINISH_MS = 1000;

void Backend::check_has_peers() const {
    TORCH_CHECK_WITH(DistBackendError, has_peers_,
                     "the process group has no members until a reconfigure succeeds");
}

std::string Backend::reconfigure_handle() {
    WithoutGil released;
    std::lock_guard lock(mutex_);
    check_not_destroyed();
    if (reconfigure_handle_.empty())
        reconfigure_handle_ = ask_for_handle(store_);
    return reconfigure_handle_;
}

// An idle group is only closed: an abort would fail the last call of a peer that is a step behind.
void Backend::leave_peers() {
    bool is_idle = await_idle(TIME_TO_FINISH_MS);
    has_peers_ = false;
    for (const auto &group : is_idle ? decltype(groups())() : groups())
        group->break_for("it is being reconfigured");
    sequence_->await_idle(TIME_TO_FINISH_MS);
    for (const auto &group : groups())
        group->close();
    // A work's wait() tells of its cancellation, but nothing would tell of garbage on a stream.
    muster_alarm_news news;
    bool has_garbage = muster_alarms_take(&news, true, false);
    for (const auto &group : groups())
        muster_alarm_excuse(group->alarm());
    close_groups();
    backlog_->trail().forget_kernel();
    TORCH_CHECK_WITH(DistBackendError, !has_garbage, news.message,
                     "; GPU work was lost, so restore its tensors and reconfigure again");
}

void Backend::join_peers(const Meeting &meeting, milliseconds timeout) {
    auto group = open(meeting.venue, meeting.rank, meeting.size, std::nullopt, timeout);
    // Releasing these can take the GIL, so that waits until the mutex is free.
    Store old_store;
    decltype(device_groups_) old_groups;
    {
        std::lock_guard lock(mutex_);
        check_not_destroyed();
        old_store = std::exchange(store_, meeting.store);
        old_groups.swap(device_groups_);
        keys_by_peer_.clear();
        host_ = group;
        venue_ = meeting.venue;
        rank_ = meeting.rank;
        size_ = meeting.size;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
        LikeGloo::rank_ = rank_;
        LikeGloo::size_ = size_;
#endif
        job_ranks_.resize(size_);
        std::iota(job_ranks_.begin(), job_ranks_.end(), 0);
        collectives_ = transfers_ = 0;
        has_identity_ = false;
        describe_groups();
    }
    group->await_forming();
    group->check_usable();
    has_peers_ = true;
    if (auto bound = device(); bound && is_eager_)
        group_on(*bound);
}

void Backend::reconfigure_with(int64_t uuid, const std::vector<std::string> &handles,
                               std::optional<milliseconds> timeout) {
    WithoutGil released;
    TORCH_CHECK_VALUE(!used_uuids_.contains(uuid), "this process group has been given the uuid ",
                      uuid, " before");
    milliseconds limit = timeout.value_or(timeouts_.usual());
    Meeting meeting = ask_for_meeting(reconfigure_handle(), handles, uuid, limit);
    leave_peers();
    used_uuids_.insert(uuid);
    join_peers(meeting, limit);
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
bool Backend::supportsReconfigure() const {
    return true;
}

c10d::ReconfigureHandle Backend::get_reconfigure_handle() const {
    return const_cast<Backend *>(this)->reconfigure_handle(); // which is made on first use
}

Work Backend::reconfigure(const c10d::ReconfigureOptions &options) {
    using List = std::vector<std::string>;
    List handles =
        std::visit([](const auto &all) { return List(all.begin(), all.end()); }, options.handles);
    if (!std::holds_alternative<List>(options.handles))
        std::ranges::sort(handles);
    reconfigure_with(options.uuid, handles, options.timeout);
    return c10::make_intrusive<Bundle>(rank_);
}
#endif

} // namespace muster_torch
