#include "trail.h"

#include "driver.h"

namespace muster_torch {

void Trail::note(uint64_t number, c10::Stream stream, const Handle &handle,
                 const std::shared_ptr<const Copies> &copies) {
    uint64_t capture = muster_work_is_captured(handle.get()) ? capture_on(stream) : 0;
    if (capture == 0 && muster_work_is_captured(handle.get()))
        return;
    std::lock_guard lock(mutex_);
    if (!kernel_ || kernel_->number < number)
        kernel_ = Mark{number, stream, capture, handle, nullptr};
    if (copies)
        note_copies({number, stream, capture, nullptr, copies});
}

void Trail::forget_kernel() {
    std::lock_guard lock(mutex_);
    kernel_.reset();
}

void Trail::note_copies(Mark mark) {
    auto same = std::ranges::find_if(copies_, [&](const Mark &old) {
        return old.stream == mark.stream && old.copies->stream == mark.copies->stream;
    });
    if (same == copies_.end())
        copies_.push_back(std::move(mark));
    else if (same->number < mark.number)
        *same = std::move(mark);
}

// Those that `stream` is not known to follow.
std::vector<Trail::Mark> Trail::marks_off(c10::Stream stream, bool with_kernel) {
    auto is_off = [&](const Mark &mark) { return mark.stream != stream; };
    std::vector<Mark> found;
    std::ranges::copy_if(copies_, std::back_inserter(found), is_off);
    if (with_kernel && kernel_ && is_off(*kernel_))
        found.push_back(*kernel_);
    return found;
}

uint64_t Trail::precede(const Group &group, c10::Stream stream, bool stages_inputs) {
    std::unique_lock lock(mutex_);
    uint64_t number = ++last_number_;
    std::vector<Mark> marks = marks_off(stream, stages_inputs);
    lock.unlock();
    uint64_t capture = marks.empty() ? 0 : capture_on(stream);
    for (const Mark &mark : marks) {
        // A capture cannot depend on work outside it, nor the reverse.
        bool may_follow = mark.capture == capture;
        if (mark.handle && may_follow) {
            group.check(muster_work_wait_stream(mark.handle.get(), handle_of(stream)));
        } else if (mark.copies && may_follow && (capture || !has_happened(mark.copies->done))) {
            mark.copies->done.block(stream);
        } else if (mark.copies && (may_follow || mark.capture)) {
            std::lock_guard forgetting(mutex_);
            std::erase_if(copies_, [&](const Mark &old) { return old.copies == mark.copies; });
        }
    }
    return number;
}

} // namespace muster_torch
