#include "timeouts.h"

namespace muster_torch {

void Timeouts::extend(milliseconds extra) {
    std::lock_guard lock(mutex_);
    extensions_.push_back({extra, nullptr});
    is_extended_ = true;
}

milliseconds Timeouts::extra() {
    std::lock_guard lock(mutex_);
    std::erase_if(extensions_, [](const Extension &extension) {
        return extension.first && muster_work_wait(extension.first.get(), 0) != MUSTER_PENDING;
    });
    is_extended_ = !extensions_.empty();
    milliseconds total{};
    for (const Extension &extension : extensions_)
        total += extension.extra;
    return total;
}

void Timeouts::note_posted(const Handle &handle) {
    if (!is_extended_)
        return;
    std::lock_guard lock(mutex_);
    for (Extension &extension : extensions_)
        extension.first = extension.first ? extension.first : handle;
}

} // namespace muster_torch
