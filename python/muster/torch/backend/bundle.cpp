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
    for (const auto &part : parts_)
        part->blockCurrentStream();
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

} // namespace muster_torch
