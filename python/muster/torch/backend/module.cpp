// What Python sees. PyTorch has bound the methods of c10d::Backend already.
#include "backend.h"
#include "device_operation.h"
#include "host_operation.h"
#include "interpreter.h"
#include "recorder.h"
#include "views.h"

#include <pybind11/chrono.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/utils/pybind.h>

namespace muster_torch {

using Released = py::call_guard<py::gil_scoped_release>;
using PythonFuture = torch::jit::PythonFutureWrapper;

static PyObject *futures_module; // _futures.py
static PyObject *groups_module;  // _groups.py

c10::intrusive_ptr<Settings> ask_for_child_settings(const c10::intrusive_ptr<Settings> &parent,
                                                    const c10::intrusive_ptr<Options> &options) {
    py::gil_scoped_acquire gil;
    py::object settings = py::handle(groups_module).attr("child_settings")(parent, options);
    return c10::make_intrusive<Settings>(settings.cast<const Settings &>());
}

c10::intrusive_ptr<c10d::Backend> ask_for_backend(const Store &store, int rank, int size,
                                                  const c10::intrusive_ptr<Settings> &settings) {
    py::gil_scoped_acquire gil;
    py::object backend = py::handle(groups_module).attr("make")(store, rank, size, settings);
    return backend.cast<c10::intrusive_ptr<Backend>>();
}

static py::module_ reconfigure_module() {
    return py::module_::import("muster.torch._reconfigure");
}

std::string ask_for_handle(const Store &store) {
    py::gil_scoped_acquire gil;
    return reconfigure_module().attr("make_handle")(store).cast<std::string>();
}

Meeting ask_for_meeting(const std::string &own_handle, const std::vector<std::string> &handles,
                        int64_t uuid, milliseconds timeout) {
    py::gil_scoped_acquire gil;
    auto [address, name, store, rank] =
        reconfigure_module()
            .attr("plan_meeting")(own_handle, handles, uuid, timeout)
            .cast<std::tuple<std::string, std::string, Store, int>>();
    return {{address, name}, store, rank, static_cast<int>(handles.size())};
}

// ---- Works ----

static py::object to_python(const Future &future) {
    return future ? py::cast(std::make_shared<PythonFuture>(future)) : py::none();
}

// PyTorch's own binding cannot turn its result into a Python object.
static py::object exception_of(const c10d::Work &work) {
    std::exception_ptr error;
    {
        py::gil_scoped_release released;
        error = work.exception();
    }
    try {
        if (error)
            std::rethrow_exception(error);
        return py::none();
    } catch (const c10::Error &cause) {
        auto kind = py::module_::import("torch.distributed").attr("DistBackendError");
        return kind(cause.what_without_backtrace());
    }
}

// PyTorch gives Python a work as its most derived class that is bound.
template <typename Class> static auto define_work(py::module_ &module, const char *name) {
    return py::class_<Class, c10d::Work, c10::intrusive_ptr<Class>>(module, name)
        .def("exception", exception_of);
}

template <typename Class>
static auto define_work(py::module_ &module, const char *name, const char *future_class) {
    auto get_future = [future_class](const py::object &self) {
        py::object future = to_python(self.cast<Class &>().getFuture());
        return py::handle(futures_module).attr(future_class).attr("adopt")(future, self);
    };
    return define_work<Class>(module, name)
        .def("get_future", get_future)
        .def_static("share_future",
                    [](PythonFuture &to, const PythonFuture &from) { to.fut = from.fut; });
}

static void define_works(py::module_ &module) {
    define_work<DeviceOperation>(module, "DeviceOperation");
    define_work<HostTransfer>(module, "Transfer", "Future");
    define_work<Bundle>(module, "Bundle", "Future");
    define_work<HostCollective>(module, "Collective", "OrderedFuture")
        .def("take_turn", [](HostCollective &self) { return to_python(self.take_turn()); })
        .def(
            "await_future",
            [](HostCollective &self, const PythonFuture &future) { self.await_future(future.fut); },
            Released());
}

// ---- The flight recorder ----

static py::list frames_of(const Record &record, const torch::SymbolizedTracebacks &symbols,
                          size_t index) {
    py::list frames;
    for (uint64_t at : record.traceback ? symbols.tracebacks[index] : std::vector<uint64_t>()) {
        const auto &frame = symbols.all_frames[at];
        frames.append(py::make_tuple(frame.funcname, frame.filename, frame.lineno));
    }
    return frames;
}

static py::list tensors_of(const Record &record) {
    py::list tensors;
    for (const int64_t *at = record.tensors.begin(); at < record.tensors.end(); at += 3 + at[2])
        tensors.append(py::make_tuple(at[0] != 0, c10::toString(static_cast<at::ScalarType>(at[1])),
                                      std::vector<int64_t>(at + 3, at + 3 + at[2])));
    return tensors;
}

// Each has the fields of Record in _recorder.py.
static py::list records() {
    std::vector<Record> all;
    std::vector<torch::CapturedTraceback *> tracebacks;
    {
        py::gil_scoped_release released;
        all = Recorder::instance().records();
    }
    for (const Record &record : all) {
        if (record.traceback) // all have one, or none has
            tracebacks.push_back(record.traceback.get());
    }
    torch::SymbolizedTracebacks symbols = torch::symbolize(tracebacks);
    py::list found;
    for (const Record &record : all) {
        const Identity &group = *record.group;
        py::list transfers;
        for (const Transfer &transfer : record.transfers)
            transfers.append(py::make_tuple(transfer.sends, transfer.peer));
        found.append(py::make_tuple(
            group.id, group.rank, group.name, group.description, group.job_ranks, record.number,
            record.name, transfers, tensors_of(record), record.created_ns, record.timeout_ms,
            static_cast<int>(record.status), frames_of(record, symbols, found.size())));
    }
    return found;
}

static void define_recorder(py::module_ &module) {
    module.def("records", records);
    module.def("clear_records", [] { Recorder::instance().clear(); });
    module.def("start_recorder", [](size_t capacity, bool takes_tracebacks) {
        Recorder::instance().configure(capacity, takes_tracebacks);
    });
    module.def("on_failure", [](const py::handle &dump) { set_failure_dumper(dump.ptr()); });
}

// ---- Backends ----

static void define_settings(py::module_ &module) {
    // PyTorch 2.8 sets attributes of NCCL's options on those of any group that it splits.
    py::class_<Settings, Options, c10::intrusive_ptr<Settings>>(module, "Settings",
                                                                py::dynamic_attr())
        .def(py::init<std::string>())
        .def_readwrite("is_high_priority", &Settings::is_high_priority)
        .def_readwrite("checks_nan", &Settings::checks_nan)
        .def_readwrite("has_blocking_wait", &Settings::has_blocking_wait)
        .def_readwrite("min_ctas", &Settings::min_ctas)
        .def_readwrite("max_ctas", &Settings::max_ctas)
        .def_readwrite("gpu_lanes", &Settings::gpu_lanes)
        .def_readwrite("stock_options", &Settings::stock_options)
        .def("__deepcopy__", [](const Settings &self, const py::handle & /*memo*/) {
            return c10::make_intrusive<Settings>(self);
        });
}

// _extras.py adds the methods that need no C++.
static void define_backend(py::module_ &module) {
    py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
        .def_property_readonly("options", &Backend::getBackendOptions)
        .def_property_readonly("settings", &Backend::settings)
        .def_property_readonly("uid", &Backend::id)
        .def_property("bound_device_id", &Backend::getBoundDeviceId, &Backend::setBoundDeviceId)
        .def("flush", &Backend::flush, Released())
        .def("suspend", &Backend::suspend, Released())
        .def("resume", &Backend::resume, Released())
        .def("set_job_ranks", &Backend::set_job_ranks)
        .def("adopt_names", [](Backend &self) { self.identity(); })
        .def("descend_from", &Backend::descend_from, Released())
        .def("abort_tree", &Backend::abort_tree, Released())
        .def("register_memory", &Backend::register_memory, Released())
        .def("deregister_memory", &Backend::deregister_memory, Released())
        .def(
            "shrink_host_group",
            [](Backend &self, int min_size, uintptr_t place) {
                return static_cast<int>(
                    self.shrink_host_group(min_size, std::bit_cast<muster_group **>(place)));
            },
            Released())
        // So that releases of PyTorch without `reconfigure` can test these.
        .def("_reconfigure_handle", &Backend::reconfigure_handle)
        .def("_reconfigure_with", &Backend::reconfigure_with)
        .def("straggler", &Backend::straggler, Released())
        .def("get_error", &Backend::getError, Released())
        .def("comm_split_count", &Backend::split_count)
        .def("_is_initialized", [](Backend &self) { return self.device().has_value(); })
        .def("_set_default_timeout", &Backend::setTimeout, py::arg("timeout"))
        .def("_add_ephemeral_timeout", &Backend::addEphemeralTimeout, py::arg("timeout"));
}

static void define(py::module_ &module) {
    receive_views_unresolved();
    define_works(module);
    define_recorder(module);
    define_settings(module);
    define_backend(module);
    module.def(
        "create",
        [](const std::string &address, const std::string &name, const Store &store, int rank,
           int size, const Settings &settings) {
            return Backend::create({address, name}, store, rank, size, settings);
        },
        Released());
    module.def("allocate_shared", [](const std::vector<int64_t> &sizes, const at::Tensor &like) {
        return allocate_shared(sizes, like.scalar_type());
    });
    module.def("stop_connecting", stop_connecting);
    module.def("await_launches", Backend::await_launches, Released());
    module.def("suspend_all", Backend::suspend_all, Released());
    module.def("resume_all", Backend::resume_all, Released());
    module.def("release_all_finished", Backend::release_all_finished, Released());
    module.def("reclaim_all", Backend::reclaim_all, Released());
    module.def("abort_all", Backend::abort_all, Released());
    module.def("close_all", Backend::close_all, Released());
    module.def("note_all_raised", Backend::note_all_raised, Released());
    module.def("connect",
               [](const py::handle &ending, const py::handle &futures, const py::handle &groups) {
                   set_ending_module(ending.ptr());
                   futures_module = futures.inc_ref().ptr();
                   groups_module = groups.inc_ref().ptr();
               });
}

} // namespace muster_torch

PYBIND11_MODULE(muster_torch_backend, module) {
    muster_torch::define(module);
}
