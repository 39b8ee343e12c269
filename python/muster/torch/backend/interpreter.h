// What a waiting thread owes the Python interpreter, and what it may ask of it.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>

namespace muster_torch {

// Waits are cut into slices of this length, with a look at the signals between them.
constexpr int64_t SLICE_MS = 50;

// Runs Python's signal handlers, and throws what they raise.
void check_signals();

// `module` is _ending.py, whose functions of the same names the next two call.
void set_ending_module(PyObject *module);
std::string failure_in_flight();
bool is_exiting();

// Has _recorder.py write its dump, if the user has asked for one.
void set_failure_dumper(PyObject *function);
void dump_after_failure();

// From then on no thread of the backend's may run Python code or release a tensor.
void note_interpreter_ends();
bool interpreter_ends();

// Whether this thread runs a backward pass, on behalf of whichever thread started it.
bool is_in_backward();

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
