#include "interpreter.h"

#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/graph_task.h>

#include <alarm.h>

#include <atomic>

namespace muster_torch {

static PyObject *ending_module;
static PyObject *failure_dumper;
static std::atomic<bool> is_ending = false;

// Only the main thread runs handlers, and any other may be killed for asking for the GIL at exit.
void check_signals() {
    if (!muster_alarms_is_main_thread() || !Py_IsInitialized())
        return;
    pybind11::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0)
        throw pybind11::error_already_set();
}

void set_ending_module(PyObject *module) {
    ending_module = Py_NewRef(module);
}

static bool may_run_python() {
    return Py_IsInitialized() && !is_ending && PyGILState_GetThisThreadState();
}

template <typename Result> static Result ask_python(const char *function) {
    if (!may_run_python())
        return {};
    pybind11::gil_scoped_acquire gil;
    pybind11::error_scope unwinding; // a destructor may get here while an exception is set
    return pybind11::handle(ending_module).attr(function)().cast<Result>();
}

std::string failure_in_flight() {
    return ask_python<std::string>("failure_in_flight");
}

bool is_exiting() {
    return ask_python<bool>("is_exiting");
}

void set_failure_dumper(PyObject *function) {
    failure_dumper = Py_NewRef(function);
}

void dump_after_failure() {
    if (!failure_dumper || !may_run_python())
        return;
    pybind11::gil_scoped_acquire gil;
    pybind11::error_scope unwinding;
    pybind11::handle{failure_dumper}();
}

void note_interpreter_ends() {
    is_ending = true;
}

bool interpreter_ends() {
    return is_ending;
}

bool is_in_backward() {
    return torch::autograd::get_current_graph_task_id() != -1;
}

WithoutGil::WithoutGil()
    : saved_(Py_IsInitialized() && PyGILState_Check() ? PyEval_SaveThread() : nullptr) {
}

WithoutGil::~WithoutGil() {
    if (saved_)
        PyEval_RestoreThread(saved_);
}

} // namespace muster_torch
