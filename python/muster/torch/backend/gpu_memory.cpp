// Giving GPU memory back: suspending groups, and reclaiming what the program has freed.
#include "backend.h"

#include "interpreter.h"

namespace muster_torch {

Backend::Backends Backend::all_in_use() {
    Backends all = newest_first();
    std::erase_if(all, [](const auto &backend) {
        std::lock_guard lock(backend->mutex_);
        return backend->is_shut_down_;
    });
    return all;
}

void Backend::release_finished() {
    for (const auto &operation : backlog_->all()) {
        if (operation->is_on_device() && !operation->has_failed())
            operation->await_outputs();
    }
}

// Ranks may have made their groups in different orders, so none is waited for until all are posted.
// One that fails must not keep this rank from the others.
void Backend::change_state(const Backends &backends, Transition transition) {
    std::vector<std::pair<std::shared_ptr<Group>, Handle>> posted;
    std::exception_ptr first_error;
    auto note = [&](const Group &group, muster_status status) {
        if (status != MUSTER_OK && !first_error)
            first_error = group.last_error(status);
    };
    for (const auto &backend : backends) {
        for (const auto &group : backend->groups()) {
            muster_work *work = nullptr;
            muster_call call = MUSTER_CALL_INIT;
            call.work = &work;
            call.timeout_ms = backend->timeouts_.current().count();
            if (group != backend->host())
                note(*group,
                     group->use([&](muster_group *open) { return transition(open, &call); }));
            if (work)
                posted.emplace_back(group, Handle(work, muster_work_release));
        }
    }
    for (const auto &entry : posted) {
        muster_work *work = entry.second.get();
        note(*entry.first,
             entry.first->wait([work](int64_t ms) { return muster_work_wait(work, ms); }));
    }
    if (first_error)
        std::rethrow_exception(first_error);
    for (const auto &backend : backends)
        backend->release_finished();
}

void Backend::suspend() {
    WithoutGil released;
    change_state({c10::intrusive_ptr<Backend>::reclaim_copy(this)}, muster_group_suspend);
}

void Backend::resume() {
    WithoutGil released;
    change_state({c10::intrusive_ptr<Backend>::reclaim_copy(this)}, muster_group_resume);
}

void Backend::suspend_all() {
    change_state(all_in_use(), muster_group_suspend);
}

void Backend::resume_all() {
    change_state(all_in_use(), muster_group_resume);
}

void Backend::release_all_finished() {
    for (const auto &backend : all_in_use())
        backend->release_finished();
}

void Backend::reclaim_all() {
    for (const auto &backend : all_in_use()) {
        for (const auto &group : backend->groups()) {
            if (!group->shares_gpu())
                continue;
            group->check(group->wait([&](int64_t ms) {
                return group->use(
                    [ms](muster_group *open) { return muster_group_reclaim(open, ms); });
            }));
        }
    }
}

} // namespace muster_torch
