// spillway._native. The package calls it from a thread or a process of its own; _native.pyi has the types.

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "optim/data/python.h"
#include "runtime/kernels/gpu_libraries.h"
#include "tools/python/native/bindings.h"
#include "tools/track/tracked_training.h"

namespace spillway::python {
namespace {

void use_environment(const std::filesystem::path& python, std::vector<std::filesystem::path> gpu_library_folders) {
  data::prefer_python(python);
  prefer_gpu_libraries_in(std::move(gpu_library_folders));
}

void join(JoinedWorld* place, const Settings& settings, const Notify& notify, const Notify& on_end) {
  new (place) JoinedWorld{join_world({settings.timeout, notify, settings.device != DeviceKind::kCpu, on_end})};
}

void train(const Settings& settings, const Notify& notify, const JoinedWorld& joined,
           const std::function<bool(const std::string&)>& observe) {
  bool stop = false;
  train_tracked(
      settings, *joined.world, notify,
      {.on_metrics = [&](const std::string& line) { stop = observe(line); }, .wants_stop = [&] { return stop; }});
}

void bind(nb::module_& module) {
  module.attr("__version__") = SPILLWAY_VERSION;
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  error.attr("__doc__") = "Something went wrong while running.";
  const nb::exception<Refusal> refusal(module, "Refusal", nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  refusal.attr("__doc__") = "What was asked for cannot be done, and nothing was changed.";
  for (const nb::handle type : {nb::handle(error), nb::handle(refusal)}) type.attr("__module__") = "spillway";

  module.def("use_environment", use_environment);
  bind_settings(module);
  nb::class_<JoinedWorld>(module, "World")
      .def("__init__", join, WithoutGil())
      .def(
          "leave", [](JoinedWorld& joined) { joined.world.reset(); }, WithoutGil());
  bind_session(module);
  module.def("train", train, WithoutGil());
}

}  // namespace
}  // namespace spillway::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // A session's thread may outlast the interpreter.
  spillway::python::bind(module);
}
