// The backends that are made from another: by splitting, shrinking or merging.
#include "backend.h"

#include "interpreter.h"

#include <c10/util/hash.h>

namespace muster_torch {

constexpr int SHRINK_ABORT = 1;

// A child is opened afresh under a name that its ranks derive alike, so others need not take part.
c10::intrusive_ptr<Backend> Backend::make_child(const std::vector<int> &ranks,
                                                const c10::intrusive_ptr<Options> &options,
                                                bool is_whole_job) {
    check_has_peers();
    auto own = std::find(ranks.begin(), ranks.end(), rank_);
    if (own == ranks.end())
        return {};
    WithoutGil released;
    std::unique_lock lock(mutex_);
    size_t id = c10::get_hash(venue_.name, ranks, child_counts_[ranks]++);
    std::vector<int> job_ranks = job_ranks_of(ranks);
    Venue venue{venue_.address, venue_.name.substr(0, venue_.name.find('/'))};
    auto store = store_;
    lock.unlock();
    TORCH_CHECK_WITH(DistBackendError, store, "the process group has been destroyed");
    auto child =
        create(venue.within(c10::str(std::hex, id)), store, static_cast<int>(own - ranks.begin()),
               static_cast<int>(ranks.size()), *ask_for_child_settings(settings(), options));
    if (!is_whole_job)
        child->set_job_ranks(job_ranks);
    if (auto bound = device(); bound && is_eager_)
        child->eagerConnectSingleDevice(*bound);
    return child;
}

// PyTorch 2.11 asks a backend once for each type of device that it serves, with the same store.
c10::intrusive_ptr<c10d::Backend>
Backend::once_for(const Store &store, c10::function_ref<c10::intrusive_ptr<c10d::Backend>()> make) {
    WithoutGil released;
    std::unique_lock lock(mutex_);
    if (last_child_store_._unsafe_get_target() == store.get())
        return last_child_.lock();
    lock.unlock();
    c10::intrusive_ptr<c10d::Backend> child = make();
    lock.lock();
    last_child_store_ = store;
    last_child_ = child;
    return child;
}

void Backend::descend_from(Backend &parent) {
    auto own = host();
    parent.host()->adopt(*own);
    for (const auto &group : groups()) {
        if (group != own) // again, so that it learns of its new ancestors
            own->adopt(*group);
    }
}

void Backend::abort_tree(const std::string &reason) {
    host()->abort_tree(reason.c_str());
}

bool Backend::supportsSplitting() const {
    return true;
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const Store &store, const std::vector<int> &ranks,
                                                 const c10::intrusive_ptr<Options> &options) {
    for (int rank : ranks)
        TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "there is no rank ", rank, " in a group of ",
                          size_);
    return once_for(store, [&] {
        splits_++;
        auto child = make_child(ranks, options, false);
        if (child)
            child->descend_from(*this);
        return child;
    });
}

c10::intrusive_ptr<c10d::Backend> Backend::merge(const Store &store,
                                                 const c10::intrusive_ptr<Options> &options,
                                                 const int &rank, const int &size) {
    return once_for(store, [&] {
        return ask_for_backend(store, rank, size, ask_for_child_settings(settings(), options));
    });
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
    return make_child(ranks, options, is_whole_job_);
}

} // namespace muster_torch
