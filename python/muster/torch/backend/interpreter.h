// What a waiting thread owes the Python interpreter.
#pragma once

#include <Python.h>

#include <cstdint>

namespace muster_torch {

// Waits are cut into slices of this length, with a look at the signals between them.
constexpr int64_t SLICE_MS = 50;

void set_main_thread(unsigned long id);
// Runs Python's signal handlers, and throws what they raise.
void check_signals();

// PyTorch calls some of a backend's methods with the GIL and some without.
class WithoutGil {
  public:
    WithoutGil();
    ~WithoutGil();
    WithoutGil(const WithoutGil &) = delete;
    WithoutGil &operator=(const WithoutGil &) = delete;

  private:
    PyThreadState *saved_;
};

} // namespace muster_torch
