#include "bundle.h"

#include "device_operation.h"
#include "interpreter.h"

namespace muster_torch {

void Bundle::add(const muster_torch::Work &part) {
    parts_.push_back(part);
    add(part->result());
}

void Bundle::add(at::TensorList outputs) {
    outputs_.insert(outputs_.end(), outputs.begin(), outputs.end());
}

bool Bundle::isCompleted() {
    return std::all_of(parts_.begin(), parts_.end(),
                       [](const auto &part) { return part->isCompleted(); });
}

std::exception_ptr Bundle::exception() const {
    for (const auto &part : parts_) {
        if (auto error = part->exception())
            return error;
    }
    return nullptr;
}

bool Bundle::isSuccess() const {
    return std::ranges::all_of(parts_, [](const auto &part) { return part->isSuccess(); });
}

std::vector<at::Tensor> Bundle::result() {
    return outputs_;
}

void Bundle::synchronize() {
    for (const auto &part : parts_)
        part->synchronize();
}

void Bundle::blockCurrentStream() {
#if MUSTER_TORCH_RELEASE >= 209
    for (const auto &part : parts_)
        part->blockCurrentStream();
#endif
}

bool Bundle::wait(std::chrono::milliseconds timeout) {
    auto start = std::chrono::steady_clock::now();
    for (const auto &part : parts_) {
        auto spent = std::chrono::floor<milliseconds>(std::chrono::steady_clock::now() - start);
        part->wait(timeout > kNoTimeout ? std::max(timeout - spent, milliseconds(1)) : kNoTimeout);
    }
    return true;
}

void Bundle::abort() {
    for (const auto &part : parts_)
        part->abort();
}

Future Bundle::getFuture() {
    WithoutGil released;
    if (!outputs_.empty() && !outputs_.front().is_cpu())
        return future_on_device(*this, outputs_.front().device());
    c10::List<Future> futures(c10::FutureType::create(c10::ListType::ofTensors()));
    for (const auto &part : parts_)
        futures.push_back(part->getFuture());
    auto give_outputs = [outputs = outputs_](c10::ivalue::Future &all) {
        all.value(); // throws the first error
        return c10::IValue(outputs);
    };
    return c10::collectAll(futures)->then(give_outputs, c10::ListType::ofTensors());
}

Future Bundle::getFutureResult() {
    WithoutGil released;
    c10::List<Future> results(c10::FutureType::create(c10::AnyEnumType::get()));
    for (const auto &part : parts_)
        results.push_back(part->getFutureResult());
    auto give_worst = [results](c10::ivalue::Future & /*all*/) {
        auto worst = static_cast<int64_t>(c10d::WorkResult::SUCCESS);
        for (const Future &result : results.vec())
            worst = std::max(worst, result->value().toInt());
        return c10::IValue(worst);
    };
    return c10::collectAll(results)->then(give_worst, c10::AnyEnumType::get());
}

uint64_t Bundle::getSequencenumber() const {
    return parts_.empty() ? 0 : parts_.back()->getSequencenumber();
}

float Bundle::getDuration() const {
    refuse_timing("_get_duration");
}

} // namespace muster_torch
