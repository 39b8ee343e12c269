#include "interpreter.h"

#include <pybind11/pybind11.h>

namespace muster_torch {

static unsigned long main_thread;

void set_main_thread(unsigned long id) {
    main_thread = id;
}

// Only the main thread runs handlers, and any other may be killed for asking for the GIL at exit.
void check_signals() {
    if (PyThread_get_thread_ident() != main_thread || !Py_IsInitialized())
        return;
    pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0)
        throw pybind11::error_already_set();
}

WithoutGil::WithoutGil()
    : saved_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {
}

WithoutGil::~WithoutGil() {
    if (saved_)
        PyEval_RestoreThread(saved_);
}

} // namespace muster_torch
