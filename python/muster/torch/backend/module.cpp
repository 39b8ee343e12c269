// What Python sees. PyTorch has bound the methods of c10d::Backend already.
#include "backend.h"
#include "host_operation.h"
#include "interpreter.h"
#include "views.h"

#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

namespace muster_torch {

static c10::intrusive_ptr<Backend> create(const std::string &address, const std::string &name,
                                          int rank, int size, int64_t timeout_ms,
                                          bool is_high_priority, int min_ctas, int max_ctas) {
    Backend::Settings settings;
    settings.timeout = std::chrono::milliseconds(timeout_ms);
    settings.is_high_priority = is_high_priority;
    settings.min_ctas = min_ctas;
    settings.max_ctas = max_ctas;
    return Backend::create({address, name}, rank, size, settings);
}

using Released = py::call_guard<py::gil_scoped_release>;
using PythonFuture = torch::jit::PythonFutureWrapper;

static PyObject *futures_module; // _futures.py

static py::object to_python(const Future &future) {
    return future ? py::cast(std::make_shared<PythonFuture>(future)) : py::none();
}

// PyTorch gives Python a work as its most derived class that is bound.
template <typename Kind>
static auto define_work(py::module_ &module, const char *name, const char *future_class) {
    auto get_future = [future_class](const py::object &self) {
        py::object future = to_python(self.cast<Kind &>().getFuture());
        return py::handle(futures_module).attr(future_class).attr("adopt")(future, self);
    };
    return py::class_<Kind, c10d::Work, c10::intrusive_ptr<Kind>>(module, name)
        .def("get_future", get_future)
        .def_static("share_future",
                    [](PythonFuture &to, const PythonFuture &from) { to.fut = from.fut; });
}

static void define_works(py::module_ &module) {
    define_work<HostTransfer>(module, "Transfer", "Future");
    define_work<Bundle>(module, "Bundle", "Future");
    define_work<HostCollective>(module, "Collective", "OrderedFuture")
        .def("take_turn", [](HostCollective &self) { return to_python(self.take_turn()); })
        .def(
            "await_future",
            [](HostCollective &self, const PythonFuture &future) { self.await_future(future.fut); },
            Released());
}

static void define(py::module_ &module) {
    using Settings = Backend::Settings;
    receive_views_unresolved();
    define_works(module);
    py::class_<Settings, c10d::Backend::Options, c10::intrusive_ptr<Settings>>(module, "Settings")
        .def_readonly("is_high_priority", &Settings::is_high_priority)
        .def_readonly("min_ctas", &Settings::min_ctas)
        .def_readonly("max_ctas", &Settings::max_ctas)
        .def("__deepcopy__", [](const Settings &self, const py::handle & /*memo*/) {
            return c10::make_intrusive<Settings>(self);
        });
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def_property_readonly("options", &Backend::settings)
        .def("flush", &Backend::flush, Released())
        .def(
            "shrink_host_group",
            [](Backend &self, int min_size, uintptr_t place) {
                return static_cast<int>(
                    self.shrink_host_group(min_size, std::bit_cast<muster_group **>(place)));
            },
            Released())
        // new_group calls it on the ranks that it leaves out, which have nothing to do here.
        .def("perform_nocolor_split", [](Backend & /*self*/, const py::handle & /*device*/) {});
    module.def("create", create, Released());
    module.def("abort_all", Backend::abort_all, Released());
    module.def("close_all", Backend::close_all, Released());
    module.def("note_all_raised", Backend::note_all_raised, Released());
    module.def("connect", [](const py::handle &ending, const py::handle &futures) {
        set_ending_module(ending.ptr());
        futures_module = futures.inc_ref().ptr();
    });
}

} // namespace muster_torch

PYBIND11_MODULE(muster_torch_backend, module) {
    muster_torch::define(module);
}
