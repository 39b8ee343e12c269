#include "recorder.h"

#include "buffers.h"

#include <c10/util/ApproximateClock.h>

#include <pthread.h>

namespace muster_torch {

Recorder &Recorder::instance() {
    static auto *const recorder = new Recorder; // outlives every static destructor
    return *recorder;
}

void Recorder::configure(size_t capacity, bool takes_tracebacks) {
    ring_.resize(capacity);
    takes_tracebacks_ = takes_tracebacks;
    auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
}

static void add_tensor(Record &record, bool is_output, at::ScalarType dtype,
                       at::IntArrayRef sizes) {
    record.tensors.append(
        {is_output, static_cast<int64_t>(dtype), static_cast<int64_t>(sizes.size())});
    record.tensors.append(sizes.begin(), sizes.end());
}

// PyTorch's analyser wants a list that holds one block for each rank as a single tensor.
static void add_tensors(Record &record, bool are_outputs, const Request &request) {
    at::TensorList tensors = are_outputs ? request.outputs : request.inputs;
    if (request.kind.type ==
        (are_outputs ? c10d::OpType::ALLGATHER : c10d::OpType::REDUCE_SCATTER)) {
        add_tensor(record, are_outputs, tensors.front().scalar_type(), count_elements(tensors));
        return;
    }
    for (const at::Tensor &tensor : tensors)
        add_tensor(record, are_outputs, tensor.scalar_type(), tensor.sizes());
}

uint64_t Recorder::add(const std::shared_ptr<const Identity> &group, const Request &request) {
    if (ring_.empty())
        return 0;
    // What the record held before is released after the lock.
    Handle handle;
    auto traceback =
        takes_tracebacks_ ? torch::CapturedTraceback::gather(true, true, false) : nullptr;
    std::lock_guard lock(mutex_);
    Record &record = ring_[++last_id_ % ring_.size()];
    if (record.group != group)
        record.group = group;
    record.id = last_id_;
    record.number = request.number;
    record.name = request.kind.recorded;
    record.transfers.assign(request.transfers.begin(), request.transfers.end());
    record.tensors.clear();
    add_tensors(record, false, request);
    add_tensors(record, true, request);
    record.created_ns = c10::getTime();
    record.timeout_ms = request.timeout.count();
    record.traceback.swap(traceback);
    record.handle.swap(handle);
    record.status = MUSTER_PENDING;
    return last_id_;
}

Record *Recorder::find(uint64_t id) {
    Record &record = ring_[id % ring_.size()];
    return record.id == id ? &record : nullptr;
}

void Recorder::note_posted(uint64_t id, Handle handle) {
    std::lock_guard lock(mutex_);
    if (Record *record = id ? find(id) : nullptr)
        record->handle.swap(handle);
}

void Recorder::note_over(uint64_t id, muster_status status) {
    Handle handle;
    std::lock_guard lock(mutex_);
    if (Record *record = id ? find(id) : nullptr) {
        record->status = status;
        record->handle.swap(handle);
    }
}

void Recorder::note_closed(uint64_t backend_id) {
    std::vector<std::pair<uint64_t, Handle>> held;
    std::unique_lock lock(mutex_);
    for (const Record &record : ring_) {
        if (record.handle && record.group->id == backend_id)
            held.emplace_back(record.id, record.handle);
    }
    lock.unlock();
    for (const auto &[id, handle] : held)
        note_over(id, muster_work_wait(handle.get(), 0));
}

std::vector<Record> Recorder::records() {
    std::vector<Record> all;
    std::unique_lock lock(mutex_);
    std::ranges::copy_if(ring_, std::back_inserter(all),
                         [this](const Record &record) { return record.id > last_cleared_; });
    lock.unlock();
    std::ranges::sort(all, {}, &Record::id);
    for (Record &record : all) {
        if (Handle handle = std::move(record.handle))
            record.status = muster_work_wait(handle.get(), 0);
    }
    return all;
}

void Recorder::clear() {
    std::lock_guard lock(mutex_);
    last_cleared_ = last_id_;
}

} // namespace muster_torch
