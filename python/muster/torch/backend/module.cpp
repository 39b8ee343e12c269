// What Python sees. PyTorch has bound the methods of c10d::Backend already.
#include "backend.h"
#include "interpreter.h"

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

static void define(py::module_ &module) {
    using Settings = Backend::Settings;
    using Released = py::call_guard<py::gil_scoped_release>;
    set_main_thread(
        py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>());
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
        .def("host_group",
             [](Backend &self) { return reinterpret_cast<uintptr_t>(self.host_group()); })
        // new_group calls it on the ranks that it leaves out, which have nothing to do here.
        .def("perform_nocolor_split", [](Backend & /*self*/, const py::handle & /*device*/) {});
    module.def("create", create, Released());
    module.def("end_all", Backend::end_all, Released());
}

} // namespace muster_torch

PYBIND11_MODULE(muster_torch_backend, module) {
    muster_torch::define(module);
}
