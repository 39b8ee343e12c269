// How a backend is to behave. _options.py fills it in.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

namespace muster_torch {

using Options = c10d::Backend::Options;

struct Settings : Options {
    // The name is "muster", or that of the backend which this one replaces.
    explicit Settings(const std::string &name) : Options(name) {
    }

    // Later releases have it as a virtual method.
    c10::intrusive_ptr<Options> clone() const {
        return c10::make_intrusive<Settings>(*this);
    }

    bool replaces_gloo() const {
        return backend == "gloo";
    }
    bool has_group_lanes() const {
        return gpu_lanes == "group";
    }

    bool is_high_priority = false;
    bool checks_nan = false;
    bool has_blocking_wait = false;
    int min_ctas = 0;
    int max_ctas = 0;
    std::string gpu_lanes;
    // What the program sees instead of these, in the class of the backend that is replaced.
    c10::intrusive_ptr<Options> stock_options;
};

} // namespace muster_torch
